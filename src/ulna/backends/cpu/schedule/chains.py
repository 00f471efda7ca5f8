"""Run neighbouring tasks row by row, so that what passes between them stays in the cache.

In a chain only the last task's result reaches memory. Every other goes to a ring of a few rows,
and each thread works down its own stretch of the image with no barrier between the layers.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ulna.backends.codegen.indices import Position, unbroadcast
from ulna.backends.codegen.places import Buffer, Place, as_images
from ulna.backends.codegen.steps import Border, Step, Task, any_index
from ulna.backends.codegen.symbols import Index
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.prepare.tiled import Contract, Tiled, typical
from ulna.backends.cpu.prepare.winograd import Transform, WinogradInput, WinogradOutput
from ulna.ir.dims import Dim, Expr, Shape, bounds, is_static, product, substitute, symbols_of
from ulna.ops.movement import Pad

_LONGEST = 12
# Bytes a cycle, beyond what arithmetic hides: to the shared cache and back, and between cores.
_BANDWIDTH, _BETWEEN_CORES = 24, 8
# The cycles that threads lose at a barrier, and that each call for one row costs.
_BARRIER, _CALL = 2500, 60

# A task's cycles, in the usual way or by rows.
Cost = Callable[[Task, bool], Dim]


class Rows(NamedTuple):
    """Row `n` of something later needs rows `rate * n + low` to `rate * n + high`."""

    rate: int
    low: int
    high: int


class Stage(NamedTuple):
    task: Task
    rows: Rows


@dataclass(eq=False)
class Chain:
    """Tasks that take turns, row by row. `rings` has the rows needed of each buffer, and held."""

    stages: list[Stage]
    rings: dict[Buffer, tuple[Rows, int]]
    borders: list[Border]


def rows_of(task: Task) -> Shape:
    """The images, and the rows of each, that a chain runs a task for."""
    if task.anchor and isinstance(task.anchor.op, WinogradOutput):
        return task.anchor.inputs[0].shape[:2]
    return as_images(task.value.shape)[:2]


class _Uses(NamedTuple):
    """The rows of each buffer that one row of a task touches; None where there is no such rule."""

    written: Rows | None
    read: list[tuple[Buffer, Rows | None]]


def find_chains(steps: Sequence[Step], machine: Machine, cost: Cost) -> list[Step | Chain]:
    """`steps`, with the runs of them that gain most made into chains."""
    return _Finder(steps, machine, cost).run()


def _touched(step: Step) -> Iterator[Buffer]:
    if isinstance(step, Task):
        operands = (v for n in step.nodes for v in n.inputs if v in step.places)
        places = [
            step.place,
            *(step.places[v] for v in (*operands, step.value) if v in step.places),
        ]
        yield from (place.buffer.owner for place in places)
        return
    for part in vars(step).values():
        if isinstance(part, Place):
            yield part.buffer.owner
        elif isinstance(part, list):
            yield from (buffer for inner in part for buffer in _touched(inner))


class _Finder:
    def __init__(self, steps: Sequence[Step], machine: Machine, cost: Cost) -> None:
        self.steps, self.machine, self.cost = steps, machine, cost
        self.order = [step for step in steps if not isinstance(step, Border)]
        self.borders: dict[Buffer, list[Border]] = defaultdict(list)
        self.users: dict[Buffer, list[int]] = defaultdict(list)
        self._uses: dict[Task, _Uses] = {}
        self._costs: dict[tuple[Task, bool], int] = {}
        for step in steps:
            if isinstance(step, Border):
                self.borders[step.place.buffer].append(step)
        for number, step in enumerate(self.order):
            for buffer in _touched(step):
                self.users[buffer].append(number)

    def run(self) -> list[Step | Chain]:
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
        replaced: dict[Step, Chain | None] = {}
        end = len(self.order)
        while end:
            if chain := best[end][1]:
                replaced.update(dict.fromkeys([*(s.task for s in chain.stages), *chain.borders]))
                replaced[chain.stages[-1].task] = chain
                for buffer, (_, size) in chain.rings.items():
                    buffer.ring = size
            end -= len(chain.stages) if chain else 1
        return [new for step in self.steps if (new := replaced.get(step, step))]

    def _ending_at(self, last: int) -> Iterator[tuple[float, Chain]]:
        """The chains that end at a step, each one task longer than the one before."""
        final = self.order[last]
        if not (isinstance(final, Task) and _has_rows(final)):
            return
        stages, rings = [Stage(final, Rows(1, 0, 0))], dict[Buffer, tuple[Rows, int]]()
        for first in range(last - 1, max(last - _LONGEST, -1), -1):
            task = self.order[first]
            if not (
                isinstance(task, Task) and _has_rows(task) and rows_of(task)[0] == rows_of(final)[0]
            ):
                return
            buffer, written = (
                task.place.buffer,
                self.uses(task).written if self._may_ring(task, last) else None,
            )
            if not written or not (ring := self._ring(buffer, stages)):
                return
            rings[buffer] = ring
            rate, low, high = ring[0]
            stages.insert(0, Stage(task, Rows(rate, low - written.low, high - written.low)))
            if all(self.users[buffer][0] >= first for buffer in rings):
                borders = [border for buffer in rings for border in self.borders[buffer]]
                chain = Chain(list(stages), dict(rings), borders)
                if not self._fits(chain):
                    return
                yield self._gain(chain), chain

    def _may_ring(self, task: Task, last: int) -> bool:
        buffer = task.place.buffer
        shape = buffer.type.shape
        if not buffer.is_temporary or self.users[buffer][-1] > last or len(shape) < 2:
            return False
        # A small buffer is worth a ring only between large ones, as a row's sum is.
        is_large = any(
            typical(b.type.nbytes) >= self.machine.caches.level1
            for b in _touched(task)
            if b.data is None
        )
        if not is_large or not is_static(as_images(shape)[1:]):
            return False
        return all(
            len(shape) > 2
            and b.place.shape == shape
            and isinstance(b.node.op, Pad)
            and b.node.op.pads[0] == (0, 0)
            for b in self.borders[buffer]
        )

    def _ring(self, buffer: Buffer, stages: Sequence[Stage]) -> tuple[Rows, int] | None:
        """The rows of `buffer` that one last row needs, and how many must be held at once."""
        needs, oldest = [], []
        for task, own in stages:
            for reach in (rows for read, rows in self.uses(task).read if read is buffer):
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

    def uses(self, task: Task) -> _Uses:
        if task not in self._uses:
            self._uses[task] = _uses(task)
        return self._uses[task]

    def _fits(self, chain: Chain) -> bool:
        if any(
            isinstance(stage.task.anchor and stage.task.anchor.op, Transform)
            for stage in chain.stages
        ):
            return True  # Its blocks were sized for the cache.
        rings = sum(size * int(buffer.row_bytes) for buffer, (_, size) in chain.rings.items())
        read = {buffer for stage in chain.stages for buffer, _ in self.uses(stage.task).read}
        weights = sum(buffer.data.nbytes for buffer in read if buffer.data is not None)
        level2, whole = self.machine.caches.level2, sum(typical(b.type.nbytes) for b in chain.rings)
        # The shared cache is still much nearer than memory.
        return rings + weights <= max(level2 * 0.6, min(4 * level2, whole / 16))

    def _gain(self, chain: Chain) -> float:
        threads, level2 = self.machine.threads, self.machine.caches.level2
        images, rows = map(typical, rows_of(chain.stages[-1].task))
        if images * rows < threads:
            return -1
        # A ring saves a trip to memory, and so does each further stage that reads the same rows.
        readers = Counter(
            buffer
            for task, _ in chain.stages
            for buffer in {b for b, rows in self.uses(task).read if rows}
        )
        again = (readers - Counter(readers.keys())).elements()
        sizes = [(buffer, typical(buffer.type.nbytes)) for buffer in (*chain.rings, *again)]
        # Arithmetic hides much of a tiled kernel's traffic, and none of a plain loop's.
        exposed = {
            b for task, _ in chain.stages if not task.anchor for b, _ in self.uses(task).read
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
        for task, (rate, low, high) in chain.stages:
            repeated = (
                max(high - low + 1 - rate, 0) * (threads - 1) / typical(product(rows_of(task)))
            )
            gain += self._cost(task, False) - self._cost(task, True) * (1 + repeated + idle)
            gain -= images * rows * _CALL
        return gain

    def _cost(self, task: Task, by_rows: bool) -> int:
        if (task, by_rows) not in self._costs:
            self._costs[task, by_rows] = typical(self.cost(task, by_rows))
        return self._costs[task, by_rows]


def _has_rows(task: Task) -> bool:
    op, shape = task.anchor and task.anchor.op, task.value.shape
    has_rank = len(shape) >= (4 if op else 2)
    return (op is None or isinstance(op, Tiled)) and has_rank and is_static(as_images(shape)[1:])


def _uses(task: Task) -> _Uses:
    index, node = any_index("chain", task.value.shape), task.anchor
    images, height = rows_of(task)
    (image,), symbol = any_index("image", (images,)), Index("row", height)
    row = symbol.expr

    def reach(place: Place, index: Position) -> Rows | None:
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
        reach(task.place, index),
        [(p.buffer, reach(p, i)) for p, i in task.reads(task.value, index)],
    )
    if node and isinstance(node.op, WinogradOutput):
        # Its rows are blocks of tiles, which its epilogue's operands know nothing of.
        written, read = None, [(buffer, None) for buffer, _ in read]
    for position, value in enumerate(node.inputs if node else ()):
        assert node and isinstance(node.op, Tiled)
        place, at = task.places[value], _anchor_index(node.op, position, value.shape, index)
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
