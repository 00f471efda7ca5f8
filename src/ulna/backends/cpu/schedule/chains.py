"""Run neighbouring tasks row by row, so that what passes between them stays in the cache.

In a chain only the last task's result reaches memory. Every other goes to a ring of a few rows,
and each thread works down its own stretch of the image with no barrier between the layers.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ulna.backends.codegen.buffers import Buffer, BufferView, as_images
from ulna.backends.codegen.indices import Position, unbroadcast
from ulna.backends.codegen.statements import Fusion, PaddingFill, Statement, any_index
from ulna.backends.codegen.symbols import IndexVariable
from ulna.backends.cpu.lowering.tiled import Contract, Tiled, typical_size
from ulna.backends.cpu.lowering.winograd import Transform, WinogradInput, WinogradOutput
from ulna.backends.cpu.machine import Machine
from ulna.ir.dims import Dim, Expr, Shape, bounds, is_static, product, substitute, symbols_of
from ulna.ops.movement import Pad

_LONGEST = 12
# Bytes a cycle, beyond what arithmetic hides: to the shared cache and back, and between cores.
_BANDWIDTH, _BETWEEN_CORES = 24, 8
# The cycles that threads lose at a barrier, and that each call for one row costs.
_BARRIER, _CALL = 2500, 60

# A task's cycles, in the usual way or by rows.
Cost = Callable[[Fusion, bool], Dim]


class Rows(NamedTuple):
    """Row `n` of something later needs rows `rate * n + low` to `rate * n + high`."""

    rate: int
    low: int
    high: int


class Stage(NamedTuple):
    fusion: Fusion
    rows: Rows


@dataclass(eq=False)
class Chain:
    """Tasks that take turns, row by row. `rings` has the rows needed of each buffer, and held."""

    stages: list[Stage]
    rings: dict[Buffer, tuple[Rows, int]]
    borders: list[PaddingFill]


def rows_of(fusion: Fusion) -> Shape:
    """The images, and the rows of each, that a chain runs a task for."""
    if fusion.anchor and isinstance(fusion.anchor.op, WinogradOutput):
        return fusion.anchor.inputs[0].shape[:2]
    return as_images(fusion.value.shape)[:2]


class _Uses(NamedTuple):
    """The rows of each buffer that one row of a task touches; None where there is no such rule."""

    written: Rows | None
    read: list[tuple[Buffer, Rows | None]]


def find_chains(
    steps: Sequence[Statement], machine: Machine, cost: Cost
) -> list[Statement | Chain]:
    """`steps`, with the runs of them that gain most made into chains."""
    return _Finder(steps, machine, cost).run()


def _touched(step: Statement) -> Iterator[Buffer]:
    if isinstance(step, Fusion):
        operands = (v for n in step.nodes for v in n.inputs if v in step.views)
        places = [
            step.view,
            *(step.views[v] for v in (*operands, step.value) if v in step.views),
        ]
        yield from (place.buffer.owner for place in places)
        return
    for part in vars(step).values():
        if isinstance(part, BufferView):
            yield part.buffer.owner
        elif isinstance(part, list):
            yield from (buffer for inner in part for buffer in _touched(inner))


class _Finder:
    def __init__(self, steps: Sequence[Statement], machine: Machine, cost: Cost) -> None:
        self.steps, self.machine, self.cost = steps, machine, cost
        self.order = [step for step in steps if not isinstance(step, PaddingFill)]
        self.borders: dict[Buffer, list[PaddingFill]] = defaultdict(list)
        self.users: dict[Buffer, list[int]] = defaultdict(list)
        self._uses: dict[Fusion, _Uses] = {}
        self._costs: dict[tuple[Fusion, bool], int] = {}
        for step in steps:
            if isinstance(step, PaddingFill):
                self.borders[step.view.buffer].append(step)
        for number, step in enumerate(self.order):
            for buffer in _touched(step):
                self.users[buffer].append(number)

    def run(self) -> list[Statement | Chain]:
        # best[n] is the greatest gain from the first n steps, and the chains that give it.
        best: list[tuple[float, Chain | None]] = [(0, None)]
        for last in range(len(self.order)):
            options = [
                (best[last][0], None),
                *(
                    (best[last + 1 - len(c.stages)][0] + gain, c)
                    for gain, c in self._ending_at(last)
                ),
            ]
            best.append(max(options, key=lambda option: option[0]))
        replaced: dict[Statement, Chain | None] = {}
        end = len(self.order)
        while end:
            if chain := best[end][1]:
                replaced.update(dict.fromkeys([*(s.fusion for s in chain.stages), *chain.borders]))
                replaced[chain.stages[-1].fusion] = chain
                for buffer, (_, size) in chain.rings.items():
                    buffer.ring = size
            end -= len(chain.stages) if chain else 1
        return [new for step in self.steps if (new := replaced.get(step, step))]

    def _ending_at(self, last: int) -> Iterator[tuple[float, Chain]]:
        """The chains that end at a step, each one task longer than the one before."""
        final = self.order[last]
        if not (isinstance(final, Fusion) and _has_rows(final)):
            return
        stages, rings = [Stage(final, Rows(1, 0, 0))], dict[Buffer, tuple[Rows, int]]()
        for first in range(last - 1, max(last - _LONGEST, -1), -1):
            fusion = self.order[first]
            if not (
                isinstance(fusion, Fusion)
                and _has_rows(fusion)
                and rows_of(fusion)[0] == rows_of(final)[0]
            ):
                return
            buffer, written = (
                fusion.view.buffer,
                self.uses(fusion).written if self._may_ring(fusion, last) else None,
            )
            if not written or not (ring := self._ring(buffer, stages)):
                return
            rings[buffer] = ring
            rate, low, high = ring[0]
            stages.insert(0, Stage(fusion, Rows(rate, low - written.low, high - written.low)))
            if all(self.users[buffer][0] >= first for buffer in rings):
                borders = [border for buffer in rings for border in self.borders[buffer]]
                chain = Chain(list(stages), dict(rings), borders)
                if not self._fits(chain):
                    return
                yield self._gain(chain), chain

    def _may_ring(self, fusion: Fusion, last: int) -> bool:
        buffer = fusion.view.buffer
        shape = buffer.type.shape
        if not buffer.is_temporary or self.users[buffer][-1] > last or len(shape) < 2:
            return False
        # A small buffer is worth a ring only between large ones, as a row's sum is.
        is_large = any(
            typical_size(b.type.nbytes) >= self.machine.caches.level1
            for b in _touched(fusion)
            if b.data is None
        )
        if not is_large or not is_static(as_images(shape)[1:]):
            return False
        return all(
            len(shape) > 2
            and b.view.shape == shape
            and isinstance(b.node.op, Pad)
            and b.node.op.pads[0] == (0, 0)
            for b in self.borders[buffer]
        )

    def _ring(self, buffer: Buffer, stages: Sequence[Stage]) -> tuple[Rows, int] | None:
        """The rows of `buffer` that one last row needs, and how many must be held at once."""
        needs, oldest = [], []
        for fusion, own in stages:
            for reach in (rows for read, rows in self.uses(fusion).read if read is buffer):
                if reach is None:
                    return None
                step = reach.rate
                needs.append(
                    Rows(step * own.rate, step * own.low + reach.low, step * own.high + reach.high)
                )
                oldest.append(step * (own.high - own.rate + 1) + reach.low)
        if len({need.rate for need in needs}) != 1:
            return None
        rows = Rows(needs[0].rate, min(n.low for n in needs), max(n.high for n in needs))
        return rows, max(rows.high - min(oldest) + 1, rows.rate)

    def uses(self, fusion: Fusion) -> _Uses:
        if fusion not in self._uses:
            self._uses[fusion] = _uses(fusion)
        return self._uses[fusion]

    def _fits(self, chain: Chain) -> bool:
        if any(
            isinstance(stage.fusion.anchor and stage.fusion.anchor.op, Transform)
            for stage in chain.stages
        ):
            return True  # Its blocks were sized for the cache.
        rings = sum(size * int(buffer.row_bytes) for buffer, (_, size) in chain.rings.items())
        read = {buffer for stage in chain.stages for buffer, _ in self.uses(stage.fusion).read}
        weights = sum(buffer.data.nbytes for buffer in read if buffer.data is not None)
        level2, whole = (
            self.machine.caches.level2,
            sum(typical_size(b.type.nbytes) for b in chain.rings),
        )
        # The shared cache is still much nearer than memory.
        return rings + weights <= max(level2 * 0.6, min(4 * level2, whole / 16))

    def _gain(self, chain: Chain) -> float:
        threads, level2 = self.machine.threads, self.machine.caches.level2
        images, rows = map(typical_size, rows_of(chain.stages[-1].fusion))
        if images * rows < threads:
            return -1
        # A ring saves a trip to memory, and so does each further stage that reads the same rows.
        readers = Counter(
            buffer
            for fusion, _ in chain.stages
            for buffer in {b for b, rows in self.uses(fusion).read if rows}
        )
        again = (readers - Counter(readers.keys())).elements()
        sizes = [(buffer, typical_size(buffer.type.nbytes)) for buffer in (*chain.rings, *again)]
        # Arithmetic hides much of a tiled kernel's traffic, and none of a plain loop's.
        exposed = {
            b for fusion, _ in chain.stages if not fusion.anchor for b, _ in self.uses(fusion).read
        }
        gain = sum(
            size
            * min(size / threads / level2, 1) ** 2
            * (3 if buffer in exposed else 1)
            / _BANDWIDTH
            for buffer, size in sizes
        )
        if threads > 1:
            # Arena memory has often just been another core's, and a ring never is.
            gain += _BARRIER * (len(chain.stages) - 1) + sum(n for _, n in sizes) / _BETWEEN_CORES
        idle = -(images * rows) % threads / (images * rows)
        for fusion, (rate, low, high) in chain.stages:
            repeated = (
                max(high - low + 1 - rate, 0)
                * (threads - 1)
                / typical_size(product(rows_of(fusion)))
            )
            gain += self._cost(fusion, False) - self._cost(fusion, True) * (1 + repeated + idle)
            gain -= images * rows * _CALL
        return gain

    def _cost(self, fusion: Fusion, by_rows: bool) -> int:
        if (fusion, by_rows) not in self._costs:
            self._costs[fusion, by_rows] = typical_size(self.cost(fusion, by_rows))
        return self._costs[fusion, by_rows]


def _has_rows(fusion: Fusion) -> bool:
    op, shape = fusion.anchor and fusion.anchor.op, fusion.value.shape
    has_rank = len(shape) >= (4 if op else 2)
    return (op is None or isinstance(op, Tiled)) and has_rank and is_static(as_images(shape)[1:])


def _uses(fusion: Fusion) -> _Uses:
    index, node = any_index("chain", fusion.value.shape), fusion.anchor
    images, height = rows_of(fusion)
    (image,), symbol = any_index("image", (images,)), IndexVariable("row", height)
    row = symbol.expr

    def reach(place: BufferView, index: Position) -> Rows | None:
        at = as_images(place.locate(index), 0)
        if len(at) < 3 or at[0] != image:
            return None
        rest = substitute(at[1], {symbol: 0})
        rate = substitute(at[1], {symbol: 1}) - rest if height != 1 else 1
        if isinstance(rate, Expr) or (height != 1 and at[1] != rest + row * rate):
            return None
        low, high = bounds(rest)
        is_free = not symbols_of([rest]) & symbols_of([image, row]) and high - low < 64
        return Rows(rate, int(low), int(high)) if rate > 0 and is_free else None

    index = (image, row, *as_images(index, 0)[2:])[-len(index) :]
    written, read = (
        reach(fusion.view, index),
        [(p.buffer, reach(p, i)) for p, i in fusion.reads(fusion.value, index)],
    )
    if node and isinstance(node.op, WinogradOutput):
        # Its rows are blocks of tiles, which its epilogue's operands know nothing of.
        written, read = None, [(buffer, None) for buffer, _ in read]
    for position, value in enumerate(node.inputs if node else ()):
        assert node and isinstance(node.op, Tiled)
        place, at = fusion.views[value], _anchor_index(node.op, position, value.shape, index)
        read.append((place.buffer, reach(place, at)))
    is_whole = written is not None and written.rate == 1 and written.low == written.high
    return _Uses(written if is_whole else None, read)


def _anchor_index(op: Tiled, position: int, shape: Position, index: Position) -> Position:
    """Stands for all of an operand that the row at `index` is made from."""
    anywhere = any_index("operand", shape)
    if position == 0 and op.window:
        (tap,) = any_index("tap", op.window[:1])
        return (index[0], index[1] * op.strides[0] + tap * op.dilations[0], *anywhere[2:])
    if isinstance(op, Contract) and not op.window and position < 2:
        own = 5 if position else 2
        return (*unbroadcast(index[:-2], shape[:-own]), *anywhere[-own:])
    if position == 0 and not isinstance(op, WinogradInput):
        return (*index[:2], *anywhere[2:])
    return anywhere
