"""The arena planner: it assigns offsets to blocks with known lifetimes, and can check a plan."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ulna.ir.dims import Dim, Expr, Symbol, ceil_div, maximum, static, substitute, symbols_of

ALIGNMENT = 64
# A plan this close to the peak is not worth improving.
_TIGHT = 1.03
# These bound the work for each block, however many are alive at once.
_HOLES_TRIED = 32
_NEIGHBOURS = 100
# The value assumed for each symbolic dimension when sizes must be compared.
_TYPICAL_SIZE = 128


class Block(NamedTuple):
    """`size` bytes that are in use from step `first` to step `last`, both included."""

    size: Dim
    first: int
    last: int


@dataclass(frozen=True)
class Plan:
    """`offsets[n]` is where `blocks[n]` starts in an arena of `size` bytes."""

    blocks: tuple[Block, ...]
    offsets: tuple[Dim, ...]
    size: Dim

    @cached_property
    def peak(self) -> Dim:
        """The most bytes that are in use at one step, each block counted with its padding."""
        return _peak([block._replace(size=aligned(block.size)) for block in self.blocks])

    def at(self, sizes: Mapping[Symbol, int]) -> Plan:
        """This plan with values for its symbols."""
        return Plan(
            tuple(block._replace(size=substitute(block.size, sizes)) for block in self.blocks),
            tuple(substitute(offset, sizes) for offset in self.offsets),
            substitute(self.size, sizes),
        )


def aligned(size: Dim) -> Dim:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def plan(blocks: Sequence[Block]) -> Plan:
    """Assign offsets. Blocks of static size are packed first, and those of symbolic size follow."""
    padded = [block._replace(size=aligned(block.size)) for block in blocks]
    fixed = [n for n, block in enumerate(padded) if isinstance(block.size, int) and block.size]
    symbolic = [n for n, block in enumerate(padded) if not isinstance(block.size, int)]
    front, start = _pack([padded[n] for n in fixed])
    ways = (way([padded[n] for n in symbolic], start) for way in (_pack_multiples, _share_slots))
    back, size = min(ways, key=lambda way: _estimate(way[1]))
    offsets = dict(zip(fixed + symbolic, [*front, *back], strict=True))
    return Plan(tuple(blocks), tuple(offsets.get(n, 0) for n in range(len(blocks))), size)


def validate(plan: Plan, sizes: Mapping[Symbol, int] | None = None) -> None:
    """Raise a `ValueError` unless the blocks are aligned, in the arena, and disjoint while live.

    A symbolic plan is checked at `sizes`.
    """
    plan = plan.at(sizes or {})
    live: list[tuple[int, int, int]] = []
    for n, begins in _events(plan.blocks):
        start, end = static((plan.offsets[n], plan.offsets[n] + plan.blocks[n].size))
        if start % ALIGNMENT or not 0 <= start <= end <= int(plan.size):
            raise ValueError(f"block {n}, at {start}..{end}, is misaligned or outside the arena")
        if start == end:
            continue
        position = bisect.bisect_left(live, (start, end, n))
        if not begins:
            del live[position]
            continue
        for other_start, other_end, other in live[max(position - 1, 0) : position + 1]:
            if other_start < end and start < other_end:
                raise ValueError(f"blocks {other} and {n} overlap at step {plan.blocks[n].first}")
        live.insert(position, (start, end, n))


def _events(blocks: Sequence[Block]) -> Iterator[tuple[int, bool]]:
    """Each block's number when its life begins (True) and when it ends, in order of time."""
    begins = ((block.first, False, n) for n, block in enumerate(blocks))
    ends = ((block.last, True, n) for n, block in enumerate(blocks))
    return ((n, not is_end) for _, is_end, n in sorted(itertools.chain(begins, ends)))


def _peak(blocks: Sequence[Block]) -> Dim:
    events = [*_events(blocks)]
    in_use = itertools.accumulate(blocks[n].size * (1 if begins else -1) for n, begins in events)
    # The total is highest where a block's beginning is followed by one's end.
    steps = zip(in_use, itertools.pairwise(begins for _, begins in events), strict=False)
    totals = {total for total, pair in steps if pair == (True, False)}
    fixed = max((total for total in totals if isinstance(total, int)), default=0)
    symbolic = [total for total in totals if not isinstance(total, int)]
    return maximum(*sorted(symbolic, key=_estimate, reverse=True), fixed)


def _pack(blocks: Sequence[Block]) -> tuple[list[int], int]:
    """The offsets and arena size of the first arrangement near the peak, or else the smallest."""
    sizes, peak = static(block.size for block in blocks), int(_peak(blocks))
    tried: list[tuple[int, list[int]]] = []
    for offsets in _arrangements(blocks, sizes):
        tried.append((max(map(sum, zip(offsets, sizes, strict=True)), default=0), offsets))
        if tried[-1][0] <= peak * _TIGHT:
            break
    size, offsets = min(tried)
    return offsets, size


def _arrangements(blocks: Sequence[Block], sizes: Sequence[int]) -> Iterator[list[int]]:
    yield _in_order_of_time(blocks, sizes)
    neighbours = _neighbours(blocks)
    if neighbours is None:
        return
    numbers = range(len(blocks))
    lives = [block.last - block.first + 1 for block in blocks]
    order = sorted(numbers, key=lambda n: -sizes[n])
    yield _lowest_first(order, sizes, neighbours)
    yield _lowest_first(sorted(numbers, key=lambda n: -sizes[n] * lives[n]), sizes, neighbours)
    yield _lowest_first(sorted(numbers, key=lambda n: (-lives[n], -sizes[n])), sizes, neighbours)
    for _ in range(16):
        # The blocks that ended at the top of the arena in the last attempt are placed first.
        offsets = _lowest_first(order, sizes, neighbours)
        yield offsets
        top = max(offset + size for offset, size in zip(offsets, sizes, strict=True))
        order.sort(key=lambda n: offsets[n] + sizes[n] < top)


def _in_order_of_time(blocks: Sequence[Block], sizes: Sequence[int]) -> list[int]:
    """Give each block the most recently freed hole that fits it, which is likely still cached."""
    offsets, top = [0] * len(blocks), 0
    ends: dict[int, int] = {}
    starts: dict[int, int] = {}

    def take(start: int) -> int:
        del starts[ends[start]]
        return ends.pop(start)

    for n, begins in _events(blocks):
        if begins:
            recent = itertools.islice(reversed(ends), _HOLES_TRIED)
            offsets[n] = next((at for at in recent if ends[at] - at >= sizes[n]), top)
            start = offsets[n] + sizes[n]
            end = start if offsets[n] == top else take(offsets[n])
            top = max(top, end)
        else:
            start, end = offsets[n], offsets[n] + sizes[n]
            if start in starts:
                take(start := starts[start])
            if end in ends:
                end = take(end)
        if start < end == top:
            top = start
        elif start < end:
            ends[start], starts[end] = end, start
    return offsets


def _neighbours(blocks: Sequence[Block]) -> list[list[int]] | None:
    """The interference graph: the blocks live together with each. None if it is too large."""
    neighbours: list[list[int]] = [[] for _ in blocks]
    live: set[int] = set()
    budget = _NEIGHBOURS * len(blocks)
    for n, begins in _events(blocks):
        if not begins:
            live.remove(n)
            continue
        if (budget := budget - len(live)) < 0:
            return None
        neighbours[n] += live
        for other in live:
            neighbours[other].append(n)
        live.add(n)
    return neighbours


def _lowest_first(
    order: Sequence[int], sizes: Sequence[int], neighbours: Sequence[Sequence[int]]
) -> list[int]:
    """First fit: give each block in `order` the lowest offset that its neighbours leave free."""
    offsets = [-1] * len(sizes)
    for n in order:
        offset = 0
        for start, size in sorted((offsets[m], sizes[m]) for m in neighbours[n] if offsets[m] >= 0):
            if start >= offset + sizes[n]:
                break
            offset = max(offset, start + size)
        offsets[n] = offset
    return offsets


def _estimate(size: Dim) -> int:
    return int(substitute(size, dict.fromkeys(symbols_of([size]), _TYPICAL_SIZE)))


def _pack_multiples(blocks: Sequence[Block], start: Dim) -> tuple[list[Dim], Dim]:
    """Pack sizes that are multiples of one expression, such as the batch, by their factors."""
    groups: dict[Dim, dict[int, Block]] = defaultdict(dict)
    for n, block in enumerate(blocks):
        assert isinstance(block.size, Expr)
        factor = math.gcd(block.size.constant, *block.size.terms.values())
        groups[block.size // factor][n] = block._replace(size=factor)
    offsets: dict[int, Dim] = {}
    for unit, group in groups.items():
        multiples, total = _pack(list(group.values()))
        offsets.update(zip(group, (start + unit * count for count in multiples), strict=True))
        start += unit * total
    return [offsets[n] for n in range(len(blocks))], start


def _share_slots(blocks: Sequence[Block], start: Dim) -> tuple[list[Dim], Dim]:
    """A slot holds one block at a time, and is as large as the largest that it ever holds."""
    estimates = {size: _estimate(size) for size in {block.size for block in blocks}}
    slots: list[list[Dim]] = []
    free: dict[int, list[int]] = defaultdict(list)
    slot_of = [0] * len(blocks)
    for n, begins in _events(blocks):
        size = blocks[n].size
        if not begins:
            free[max(estimates[held] for held in slots[slot_of[n]])].append(slot_of[n])
            continue
        if rooms := [room for room, numbers in free.items() if numbers]:
            fitting = [room for room in rooms if room >= estimates[size]]
            slot_of[n] = free[min(fitting, default=max(rooms))].pop()
        else:
            slot_of[n] = len(slots)
            slots.append([])
        if size not in slots[slot_of[n]]:
            slots[slot_of[n]].append(size)
    starts: list[Dim] = [start]
    for held in slots:
        starts.append(starts[-1] + maximum(*held))
    return [starts[slot] for slot in slot_of], starts[-1]
