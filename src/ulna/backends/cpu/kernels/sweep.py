"""Ways to cover a shape with vectors, and the choice of one for the memory that it touches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ulna.backends.codegen.buffers import BufferView
from ulna.backends.codegen.indices import Position, unflatten
from ulna.backends.codegen.statements import any_index
from ulna.backends.cpu.irbuilder.function import Function
from ulna.backends.cpu.irbuilder.lanes import analyse, lane, runs
from ulna.backends.cpu.irbuilder.memory import BRIDGED_GAP
from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.backends.cpu.lowering.tiled import typical_size
from ulna.ir import dims
from ulna.ir.dims import Dim, Expr, Shape, ceil_div, product
from ulna.ir.types import FLOAT32, INT32

Touches = Callable[[Position], Iterable[tuple[BufferView, Position]]]


@dataclass(frozen=True)
class VectorIndex:
    """The elements that one vector stands for. Lanes outside `mask` are past the end."""

    index: Position
    lanes: int
    mask: Vector | None = None


@dataclass(frozen=True)
class LoopNest:
    """The axes from `split` on are taken as one, `width` elements at a time.

    With `across`, a vector is a square that also spans `width` of that axis: a transposition.
    If elements `may_repeat`, a row ends with whole vectors that overlap the ones before.
    """

    shape: Shape
    split: int
    width: int
    across: int | None = None
    may_repeat: bool = False

    @property
    def length(self) -> Dim:
        return product(self.shape[self.split :])

    @property
    def outer(self) -> Shape:
        return tuple(
            ceil_div(size, self.width) if axis == self.across else size
            for axis, size in enumerate(self.shape[: self.split])
        )

    def elements(
        self, outer: Position, start: Dim, width: int, mask: Vector | None = None
    ) -> VectorIndex:
        height = 1 if self.across is None else self.width
        if self.across is not None:
            top = dims.minimum(outer[self.across] * height, self.shape[self.across] - height)
            rows = top + lane(tuple(np.repeat(range(height), width).tolist()))
            outer = tuple(rows if axis == self.across else n for axis, n in enumerate(outer))
        inner = unflatten(start + lane(tuple(range(width)) * height), self.shape[self.split :])
        return VectorIndex((*outer, *inner), width * height, mask)

    def row(
        self, k: Function, outer: Position, part: Dim = 0, parts: Dim = 1
    ) -> Iterator[VectorIndex]:
        """The vectors of one row, or of one of its `parts`."""
        steps, rest = self.length // self.width, self.length % self.width
        if parts == 1:
            chosen = k.loop(steps)
        else:
            chosen = k.between(steps * part // parts, steps * (part + 1) // parts, steps)
        for step in chosen:
            yield self.elements(outer, step * self.width, self.width)
        if rest != 0 and parts == 1:
            yield from self._tail(k, outer, steps * self.width, rest)
        elif rest != 0:
            with k.when(k.integer(part).equals(k.integer(parts - 1))):
                yield from self._tail(k, outer, steps * self.width, rest)

    def _tail(self, k: Function, outer: Position, start: Dim, rest: Dim) -> Iterator[VectorIndex]:
        if not isinstance(rest, Expr):
            unit = k.isa.lanes(FLOAT32)
            while unit > 4 and (unit >= 2 * rest or unit > start + rest):
                unit //= 2
            odd = rest % unit if self.may_repeat and unit <= min(start + rest, self.width) else 0
            if rest > odd:
                yield self.elements(outer, start, rest - odd)
            if odd:
                yield self.elements(outer, start + rest - unit, unit)
            return
        width = min(self.width, k.isa.lanes(FLOAT32))
        for step in k.loop(ceil_div(rest, width)):
            mask = first_lanes(k, rest - step * width, width)
            yield self.elements(outer, start + step * width, width, mask)

    def cost(self, isa: Isa, touches: Touches, operations: int) -> float:
        """Roughly, cycles for each element."""
        length = typical_size(self.length)
        outer, (step,) = (
            any_index("row", self.outer),
            any_index("step", (self.length // self.width,)),
        )
        elements = self.elements(outer, step * self.width, min(self.width, length))
        each = operations * math.ceil(elements.lanes / isa.lanes(FLOAT32)) / 2 + 1
        each += sum(
            _access_cost(isa, place, index, elements.lanes)
            for place, index in touches(elements.index)
        )
        steps, rest = divmod(length, self.width)
        tail = 0 if not rest else 1 if not steps else 0.3 + rest / self.width
        return (each * (steps + tail) + 3) / (length * (1 if self.across is None else self.width))


def first_lanes(k: Function, count: Dim, lanes: int) -> Vector:
    numbers = Vector.listing(k, np.arange(lanes, dtype=np.int32))
    return numbers < k.integer(dims.minimum(count, lanes)).to(INT32)


def _access_cost(isa: Isa, place: BufferView, index: Position, lanes: int) -> float:
    access, size = analyse(place.offset(index)), place.buffer.type.dtype.itemsize
    if access.pattern is None:
        return 3 * lanes
    stretches = runs(access.pattern, BRIDGED_GAP)
    loads = sum(math.ceil(len(run) * size / isa.vector_bytes) for run in stretches)
    in_order = access.is_uniform or sorted(access.pattern) == list(access.pattern)
    whole = sum(map(len, stretches)) == len(access.pattern) or access.is_uniform
    return loads * (1 if in_order and whole else 2.5) * (0.5 if len(stretches) == 1 else 0.8)


def best_loop_nest(
    isa: Isa, shape: Shape, touches: Touches, operations: int, unmerged: int = 0
) -> tuple[float, LoopNest]:
    """The cheapest sweep and its cost. The first `unmerged` axes stay outside the vectors."""
    vector = isa.lanes(FLOAT32)
    width = vector * (4 if operations <= 32 else 2 if operations <= 96 else 1)
    nests: list[LoopNest] = []
    for split in reversed(range(unmerged, len(shape))):
        length, row = product(shape[split:]), product(shape[split + 1 :])
        if length == 1 or shape[split] == 1 or 0 in shape or isinstance(row, Expr):
            continue
        nests.append(LoopNest(shape, split, width))
        if width % row and row % width and row <= 6 * vector:
            # Whole rows to a vector keep what is broadcast along them a fixed pattern.
            rows = math.lcm(row, vector) // row
            nests.append(LoopNest(shape, split, row * (rows if rows * row <= 6 * vector else 1)))
    if not nests:
        return operations + 2, LoopNest(shape, len(shape), 1)
    costs = [(nest.cost(isa, touches, operations), nest) for nest in nests]
    last, side = nests[0].split, min(vector, 8)
    if min(cost for cost, _ in costs) > 0.4 + operations / vector and dims.is_static(shape[last:]):
        tall = (a for a in range(unmerged, last) if dims.bounds(shape[a])[0] >= side)
        squares = (LoopNest(shape, last, side, axis) for axis in tall)
        costs += [(nest.cost(isa, touches, operations), nest) for nest in squares]
    return min(costs, key=lambda item: item[0])
