"""The fused nodes of a task, on vectors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from ulna.backends.codegen.arithmetic import recenter
from ulna.backends.codegen.facts import literal, stays_below
from ulna.backends.codegen.indices import Position, View, unbroadcast
from ulna.backends.codegen.places import Place
from ulna.backends.codegen.steps import Task, any_index
from ulna.backends.codegen.symbols import Lane
from ulna.backends.codegen.walk import Walk
from ulna.backends.cpu.isa.base import Isa
from ulna.backends.cpu.kernels.arithmetic import ARITHMETIC, binary
from ulna.backends.cpu.kernels.kernel import Kernel
from ulna.backends.cpu.kernels.rescale import rescale, rescale_centred
from ulna.backends.cpu.kernels.summation import REDUCTION_BLOCK, BlockedSums
from ulna.backends.cpu.kernels.sweep import Spot, Sweep, best_sweep
from ulna.backends.cpu.prepare.tiled import typical
from ulna.backends.cpu.vocabulary import halves
from ulna.backends.cpu.vocabulary.function import Function, Variable
from ulna.backends.cpu.vocabulary.memory import by_lane
from ulna.backends.cpu.vocabulary.vector import Vector, join
from ulna.ir.dims import Dim, Expr, Shape, ceil_div, is_static, product
from ulna.ir.nodes import Node, Value
from ulna.ir.types import FLOAT32, INT8, INT64, UINT8, UINT64, DType, is_half, limits
from ulna.ops.activations import Gelu
from ulna.ops.elementwise import Unary
from ulna.ops.quantized import Recenter, Rescale, Table
from ulna.ops.reduction import Reduce, identity_of

_CHEAP = ("abs", "neg", "not", "sign", "floor", "ceil", "round", "trunc")


def operations(task: Task) -> int:
    """Roughly, the vector instructions that one vector of the task's result takes."""

    def count(node: Node) -> int:
        if isinstance(node.op, Table | Gelu) or (
            isinstance(node.op, Unary) and node.op.function not in _CHEAP
        ):
            return 20
        return 0 if isinstance(node.op, View) else 4 if isinstance(node.op, Rescale) else 1

    return sum(map(count, task.nodes))


class Expression(Walk[Vector]):
    """Evaluates at one spot. It must not outlive the scope that it was made in."""

    def __init__(self, k: Kernel, task: Task, spot: Spot, anchor: Vector | None = None) -> None:
        super().__init__(ARITHMETIC, task, anchor)
        self.k, self.spot = k, spot

    def store(self) -> None:
        """Compute the task's value and put it in its place."""
        self.put(self.at(self.task.value, self.spot.index))

    def put(self, result: Vector) -> None:
        place = self.task.place
        self.k.writing(place).store(place.offset(self.spot.index), result, self.spot.mask)

    def _load(self, value: Value, index: Position) -> Vector:
        if (number := literal(value)) is not None:
            return self.k.constant(number, value.dtype)
        place = self.task.places[value]
        return self.k.reading(place).load(place.offset(index), self.spot.mask)

    def _count(self, position: Dim, dtype: DType) -> Vector:
        return halves.narrow(by_lane(self.k, position), dtype)

    def _rescale(self, node: Node, operands: list[Vector]) -> Vector:
        return rescale(node, operands)

    def _recenter(self, op: Recenter, x: Value, index: Position) -> Vector:
        source = x.node
        if (
            source
            and x in self.task.fused
            and isinstance(source.op, Rescale)
            and op.dtype.itemsize > 2
        ):
            # Narrowing, only to widen again, would be wasted.
            centred = rescale_centred(source, self._operands(source, index))
            return recenter(centred, op.dtype, op.offset + source.op.zero_point)
        return super()._recenter(op, x, index)

    def positions(
        self, tensors: list[Value], index: Position, shape: Shape, wraps: bool
    ) -> Position:
        k, found = self.k, []
        for tensor, extent in zip(tensors, shape, strict=False):
            where = unbroadcast(index, tensor.shape)
            if (counted := self._counting(tensor, where, extent)) is not None:
                found.append(counted)
                continue
            given = position = self.at(tensor, where).to(INT64)
            if not stays_below(tensor, extent):
                if wraps and tensor.dtype.kind == "i":
                    position = (given + k.integer(extent)).where(given < 0, given)
                outside = position.bits_as(UINT64) >= k.integer(extent).bits_as(UINT64)
                if self.spot.mask and outside.lanes > 1:
                    outside &= self.spot.mask
                node = self.task.indexing_node(tensor, shape)
                k.fail_on_index(outside, given, extent, self.task.indexing_nodes.index(node))
            if position.lanes == 1:
                found.append(k.index(position, extent))
            else:
                symbol = Lane(k.fresh(), extent, None)
                k.bind(symbol, position)
                found.append(symbol.expr)
        return tuple(found)

    def _look_up(self, x: Vector, table: Value) -> Vector:
        k, place = self.k, self.task.places[table]
        entries = k.reading(place)
        unsigned = np.dtype(f"u{x.dtype.itemsize}")
        position = recenter(x, unsigned, -limits(x.dtype)[0])
        of_bytes = unsigned == UINT8 and table.dtype in (INT8, UINT8)
        if of_bytes and (found := k.isa.lookup(entries.as_type(UINT8).vector, position)):
            return found.bits_as(table.dtype)
        return join([entries.vector(k.index(one)) for one in position.split(1)])

    def _reduce(self, node: Node, op: Reduce, index: Position) -> Vector:
        k, (x,) = self.k, node.inputs
        dtype = FLOAT32 if is_half(x.dtype) else x.dtype
        identity = k.constant(identity_of(op.function, dtype), dtype)
        extents = tuple(x.shape[axis] for axis in op.axes)
        is_across = self.spot.lanes > 1 or 0 in extents
        sweep = None if is_across else reduction_sweep(k.isa, self.task, node)[1]
        lanes = sweep.width if sweep else self.spot.lanes
        count = product(sweep.outer) * ceil_div(sweep.length, lanes) if sweep else product(extents)
        total = Variable(start := identity.spread(lanes))
        blocked = BlockedSums(k, [total], count if op.function == "add" else 0, REDUCTION_BLOCK)
        if sweep:
            spots = (spot for outer in nested(k, sweep.outer) for spot in sweep.row(k, outer))
        else:
            spots = (Spot(inner, lanes, self.spot.mask) for inner in nested(k, extents, unroll=9))
        for spot in spots:
            blocked.make_room(1)
            terms = halves.widen(
                Expression(k, self.task, spot).at(x, _within(index, op, spot.index))
            )
            terms = terms.spread(spot.lanes)
            terms = terms.where(spot.mask, identity) if spot.mask else terms
            if spot.lanes < lanes:
                terms = join([terms, identity.spread(lanes - spot.lanes)])
            total.set(terms if total.get() is start else binary(op.function, total.get(), terms))
        blocked.finish()
        result = total.get()
        while result.lanes > self.spot.lanes:
            half = 1 << (result.lanes - 1).bit_length() - 1
            if result.lanes < 2 * half:
                result = join([result, identity.spread(2 * half - result.lanes)])
            result = binary(op.function, *result.split(half))
        return halves.narrow(result, x.dtype)


def _within(index: Position, op: Reduce, inner: Position) -> Position:
    places = dict(zip(op.axes, inner, strict=True))
    return tuple(places.get(axis, position) for axis, position in enumerate(index))


def reduction_sweep(isa: Isa, task: Task, node: Node) -> tuple[float, Sweep]:
    """How to cover a reduction's own axes with vectors, and the cycles for each of its results."""
    op, (x,) = node.op, node.inputs
    assert isinstance(op, Reduce)
    extents, index = (
        tuple(x.shape[axis] for axis in op.axes),
        any_index("result", node.output.shape),
    )

    def touches(inner: Position) -> Iterator[tuple[Place, Position]]:
        return task.reads(x, _within(index, op, inner))

    cost, sweep = best_sweep(isa, extents, touches, operations(task))
    width = sweep.width
    if not isinstance(sweep.length, Expr) and sweep.length < 2 * width:
        # A short row is not worth several sums, which would have to be folded together.
        width = min(isa.lanes(x.dtype), 1 << max(sweep.length, 1).bit_length() - 1, width)
    sweep = Sweep(extents, sweep.split, width, may_repeat=op.function in ("min", "max"))
    return cost * typical(product(extents)) + 2 * math.log2(sweep.width), sweep


def nested(k: Function, shape: Shape, unroll: int = 1) -> Iterator[Position]:
    """Every index of `shape`, in loops, or as straight code if there are at most `unroll`."""
    if is_static(shape) and product(shape) <= unroll:
        yield from itertools.product(*(range(int(size)) for size in shape))
        return
    for position in k.loop(shape[0]):
        for rest in nested(k, shape[1:], unroll):
            yield (position, *rest)
