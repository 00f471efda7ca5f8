"""Ways to cover a tensor with vectors, and the choice among them by the memory that they touch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ulna.backends.codegen.buffers import BufferView
from ulna.backends.codegen.indices import Position, unflatten
from ulna.backends.codegen.statements import any_index
from ulna.backends.cpu.irbuilder.lanes import lane, runs
from ulna.backends.cpu.irbuilder.memory import BRIDGED_GAP
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.schedule.base import typical_size
from ulna.ir import dims
from ulna.ir.dims import Dim, Expr, Shape, ceil_div, product
from ulna.ir.types import FLOAT32

# The loads and stores that computing the element at an index takes.
Accesses = Callable[[Position], Iterable[tuple[BufferView, Position]]]
# The most registers that one vector of whole rows may fill, and the side of a transposed square.
_MAX_REGISTERS, _MAX_SQUARE = 6, 8


@dataclass(frozen=True)
class VectorIndex:
    """The elements that one vector holds. Lanes outside `mask` are past the end of the row."""

    index: Position
    lanes: int
    mask: Vector | None = None


@dataclass(frozen=True)
class LoopNest:
    """Loops over the axes before `split`, round a vector loop over all the others as one row.

    A vector has `width` elements of the row. With `across`, it also spans `width` positions of that
    outer axis, which transposes a square in registers. If `may_repeat`, computing an element twice
    is harmless, so a row may end with a whole vector that overlaps the one before.
    """

    shape: Shape
    split: int
    width: int
    across: int | None = None
    may_repeat: bool = False

    @property
    def length(self) -> Dim:
        """The number of elements in a row."""
        return product(self.shape[self.split :])

    @property
    def outer(self) -> Shape:
        """The extents of the outer loops."""
        return tuple(
            ceil_div(size, self.width) if axis == self.across else size
            for axis, size in enumerate(self.shape[: self.split])
        )

    @property
    def may_be_too_small(self) -> bool:
        """Whether it transposes squares, and a run may have too few elements on a side for one."""
        if self.across is None:
            return False
        sides = (self.shape[self.across], self.length)
        return any(isinstance(n, Expr) and dims.bounds(n)[0] < self.width for n in sides)

    def vector_at(
        self, outer: Position, start: Dim, width: int, mask: Vector | None = None
    ) -> VectorIndex:
        """The `width` elements from `start` on, of the row that the outer loops are at."""
        height = 1 if self.across is None else self.width
        if self.across is not None:
            top = dims.minimum(outer[self.across] * height, self.shape[self.across] - height)
            rows = top + lane(tuple(np.repeat(range(height), width).tolist()))
            outer = tuple(rows if axis == self.across else n for axis, n in enumerate(outer))
        inner = unflatten(start + lane(tuple(range(width)) * height), self.shape[self.split :])
        return VectorIndex((*outer, *inner), width * height, mask)


def best_loop_nest(
    machine: Machine, shape: Shape, accesses: Accesses, operations: int, outer_axes: int = 0
) -> tuple[float, LoopNest]:
    """The fastest nest, and its cycles for each element. `outer_axes` stay outside the vectors."""
    lanes = machine.isa.lanes(FLOAT32)
    nests = list(_row_candidates(machine, shape, operations, outer_axes))
    if not nests:
        return operations + 2, LoopNest(shape, len(shape), 1)
    estimates = [(_estimate(nest, machine, accesses, operations), nest) for nest in nests]
    least, last = min(cycles for cycles, _ in estimates), nests[0].split
    is_slow = least > machine.core.min_transposed_cycles + operations / lanes
    if is_slow:
        side = min(lanes, _MAX_SQUARE)
        tall = (axis for axis in range(outer_axes, last) if typical_size(shape[axis]) >= side)
        squares = (LoopNest(shape, last, side, axis) for axis in tall)
        estimates += [(_estimate(nest, machine, accesses, operations), nest) for nest in squares]
    return min(estimates, key=lambda estimate: estimate[0])


def _row_candidates(
    machine: Machine, shape: Shape, operations: int, outer_axes: int
) -> Iterator[LoopNest]:
    """The nests that do not transpose, with the shortest row first."""
    core, lanes = machine.core, machine.isa.lanes(FLOAT32)
    limits = ((4, core.unroll_by_4_operations), (2, core.unroll_by_2_operations))
    width = lanes * next((unroll for unroll, most in limits if operations <= most), 1)
    for split in reversed(range(outer_axes, len(shape))):
        length, inner = product(shape[split:]), product(shape[split + 1 :])
        if length == 1 or shape[split] == 1 or 0 in shape or isinstance(inner, Expr):
            continue
        yield LoopNest(shape, split, width)
        if width % inner and inner % width and inner <= _MAX_REGISTERS * lanes:
            # If a vector holds whole inner rows, what is broadcast along them has a fixed pattern.
            whole = math.lcm(inner, lanes)
            yield LoopNest(shape, split, whole if whole <= _MAX_REGISTERS * lanes else inner)


def _estimate(nest: LoopNest, machine: Machine, accesses: Accesses, operations: int) -> float:
    """Roughly, the cycles for each element."""
    core, length = machine.core, typical_size(nest.length)
    outer, (step,) = any_index("row", nest.outer), any_index("step", (nest.length // nest.width,))
    vector = nest.vector_at(outer, step * nest.width, min(nest.width, length))
    registers = math.ceil(vector.lanes / machine.isa.lanes(FLOAT32))
    each = operations * registers / core.operations_per_cycle + 1
    each += sum(
        _access_cycles(machine, view, index, vector.lanes) for view, index in accesses(vector.index)
    )
    steps, rest = divmod(length, nest.width)
    tail = 0 if not rest else 1 if not steps else core.tail_penalty + rest / nest.width
    height = 1 if nest.across is None else nest.width
    return (each * (steps + tail) + core.row_setup_cycles) / (length * height)


def _access_cycles(machine: Machine, view: BufferView, index: Position, lanes: int) -> float:
    core, found = machine.core, runs(view.offset(index), BRIDGED_GAP)
    if found is None:
        return core.gather_lane_cycles * lanes
    itemsize, order = view.buffer.type.dtype.itemsize, list(found.order)
    loads = sum(math.ceil(length * itemsize / machine.isa.vector_bytes) for length in found.lengths)
    is_in_order = sorted(order) == order and sum(found.lengths) == len(order)
    each = core.contiguous_access_cycles if len(found.starts) == 1 else core.split_access_cycles
    return loads * (1 if is_in_order else core.shuffled_access_factor) * each
