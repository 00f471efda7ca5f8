"""The fused nodes of a task, on vectors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from ulna.backends.codegen.arithmetic import recenter
from ulna.backends.codegen.buffers import BufferView
from ulna.backends.codegen.evaluator import FusionEvaluator
from ulna.backends.codegen.indices import Position, View, unbroadcast
from ulna.backends.codegen.kernel_key import inlined_scalar, is_in_bounds
from ulna.backends.codegen.statements import Fusion, any_index
from ulna.backends.codegen.symbols import LaneVariable
from ulna.backends.cpu.irbuilder import float16
from ulna.backends.cpu.irbuilder.function import Function, Variable
from ulna.backends.cpu.irbuilder.memory import by_lane
from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.irbuilder.vector import Vector, concat
from ulna.backends.cpu.kernel import Kernel
from ulna.backends.cpu.kernels.arithmetic import ARITHMETIC, binary
from ulna.backends.cpu.kernels.rescale import rescale, rescale_centred
from ulna.backends.cpu.kernels.summation import REDUCTION_BLOCK, BlockedSums
from ulna.backends.cpu.kernels.sweep import LoopNest, VectorIndex, best_loop_nest
from ulna.backends.cpu.lowering.tiled import typical_size
from ulna.ir.dims import Dim, Expr, Shape, ceil_div, is_static, product
from ulna.ir.nodes import Node, Value
from ulna.ir.types import FLOAT32, INT8, INT64, UINT8, UINT64, DType, is_half, limits
from ulna.ops.activations import Gelu
from ulna.ops.elementwise import Unary
from ulna.ops.quantized import Recenter, Rescale, Table
from ulna.ops.reduction import Reduce, identity_of

_CHEAP = ("abs", "neg", "not", "sign", "floor", "ceil", "round", "trunc")


def operations(fusion: Fusion) -> int:
    """Roughly, the vector instructions that one vector of the task's result takes."""

    def count(node: Node) -> int:
        if isinstance(node.op, Table | Gelu) or (
            isinstance(node.op, Unary) and node.op.function not in _CHEAP
        ):
            return 20
        return 0 if isinstance(node.op, View) else 4 if isinstance(node.op, Rescale) else 1

    return sum(map(count, fusion.nodes))


class VectorEvaluator(FusionEvaluator[Vector]):
    """Evaluates at one spot. It must not outlive the scope that it was made in."""

    def __init__(
        self, k: Kernel, fusion: Fusion, elements: VectorIndex, anchor: Vector | None = None
    ) -> None:
        super().__init__(ARITHMETIC, fusion, anchor)
        self.k, self.elements = k, elements

    def store(self) -> None:
        """Compute the task's value and put it in its place."""
        self.put(self.at(self.fusion.value, self.elements.index))

    def put(self, result: Vector) -> None:
        place = self.fusion.view
        self.k.writing(place).store(place.offset(self.elements.index), result, self.elements.mask)

    def _load(self, value: Value, index: Position) -> Vector:
        if (number := inlined_scalar(value)) is not None:
            return self.k.constant(number, value.dtype)
        place = self.fusion.views[value]
        return self.k.reading(place).load(place.offset(index), self.elements.mask)

    def _count(self, position: Dim, dtype: DType) -> Vector:
        return float16.narrow(by_lane(self.k, position), dtype)

    def _rescale(self, node: Node, operands: list[Vector]) -> Vector:
        return rescale(node, operands)

    def _recenter(self, op: Recenter, x: Value, index: Position) -> Vector:
        source = x.node
        if (
            source
            and x in self.fusion.fused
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
            if not is_in_bounds(tensor, extent):
                if wraps and tensor.dtype.kind == "i":
                    position = (given + k.integer(extent)).where(given < 0, given)
                outside = position.bits_as(UINT64) >= k.integer(extent).bits_as(UINT64)
                if self.elements.mask and outside.lanes > 1:
                    outside &= self.elements.mask
                node = self.fusion.indexing_node(tensor, shape)
                k.fail_on_index(outside, given, extent, self.fusion.indexing_nodes.index(node))
            if position.lanes == 1:
                found.append(k.index(position, extent))
            else:
                symbol = LaneVariable(k.fresh(), extent, None)
                k.bind(symbol, position)
                found.append(symbol.expr)
        return tuple(found)

    def _look_up(self, x: Vector, table: Value) -> Vector:
        k, place = self.k, self.fusion.views[table]
        entries = k.reading(place)
        unsigned = np.dtype(f"u{x.dtype.itemsize}")
        position = recenter(x, unsigned, -limits(x.dtype)[0])
        of_bytes = unsigned == UINT8 and table.dtype in (INT8, UINT8)
        if of_bytes and (found := k.isa.lookup(entries.as_type(UINT8).vector, position)):
            return found.bits_as(table.dtype)
        return concat([entries.vector(k.index(one)) for one in position.split(1)])

    def _reduce(self, node: Node, op: Reduce, index: Position) -> Vector:
        k, (x,) = self.k, node.inputs
        dtype = FLOAT32 if is_half(x.dtype) else x.dtype
        identity = k.constant(identity_of(op.function, dtype), dtype)
        extents = tuple(x.shape[axis] for axis in op.axes)
        is_across = self.elements.lanes > 1 or 0 in extents
        nest = None if is_across else reduction_loop_nest(k.isa, self.fusion, node)[1]
        lanes = nest.width if nest else self.elements.lanes
        count = product(nest.outer) * ceil_div(nest.length, lanes) if nest else product(extents)
        total = Variable(start := identity.splat(lanes))
        blocked = BlockedSums(k, [total], count if op.function == "add" else 0, REDUCTION_BLOCK)
        if nest:
            element_sets = (
                elements for outer in nested(k, nest.outer) for elements in nest.row(k, outer)
            )
        else:
            element_sets = (
                VectorIndex(inner, lanes, self.elements.mask)
                for inner in nested(k, extents, unroll=9)
            )
        for elements in element_sets:
            blocked.make_room(1)
            terms = float16.widen(
                VectorEvaluator(k, self.fusion, elements).at(x, _within(index, op, elements.index))
            )
            terms = terms.splat(elements.lanes)
            terms = terms.where(elements.mask, identity) if elements.mask else terms
            if elements.lanes < lanes:
                terms = concat([terms, identity.splat(lanes - elements.lanes)])
            total.set(terms if total.get() is start else binary(op.function, total.get(), terms))
        blocked.finish()
        result = total.get()
        while result.lanes > self.elements.lanes:
            half = 1 << (result.lanes - 1).bit_length() - 1
            if result.lanes < 2 * half:
                result = concat([result, identity.splat(2 * half - result.lanes)])
            result = binary(op.function, *result.split(half))
        return float16.narrow(result, x.dtype)


def _within(index: Position, op: Reduce, inner: Position) -> Position:
    places = dict(zip(op.axes, inner, strict=True))
    return tuple(places.get(axis, position) for axis, position in enumerate(index))


def reduction_loop_nest(isa: Isa, fusion: Fusion, node: Node) -> tuple[float, LoopNest]:
    """How to cover a reduction's own axes with vectors, and the cycles for each of its results."""
    op, (x,) = node.op, node.inputs
    assert isinstance(op, Reduce)
    extents, index = (
        tuple(x.shape[axis] for axis in op.axes),
        any_index("result", node.output.shape),
    )

    def touches(inner: Position) -> Iterator[tuple[BufferView, Position]]:
        return fusion.reads(x, _within(index, op, inner))

    cost, nest = best_loop_nest(isa, extents, touches, operations(fusion))
    width = nest.width
    if not isinstance(nest.length, Expr) and nest.length < 2 * width:
        # A short row is not worth several sums, which would have to be folded together.
        width = min(isa.lanes(x.dtype), 1 << max(nest.length, 1).bit_length() - 1, width)
    nest = LoopNest(extents, nest.split, width, may_repeat=op.function in ("min", "max"))
    return cost * typical_size(product(extents)) + 2 * math.log2(nest.width), nest


def nested(k: Function, shape: Shape, unroll: int = 1) -> Iterator[Position]:
    """Every index of `shape`, in loops, or as straight code if there are at most `unroll`."""
    if is_static(shape) and product(shape) <= unroll:
        yield from itertools.product(*(range(int(size)) for size in shape))
        return
    for position in k.loop(shape[0]):
        for rest in nested(k, shape[1:], unroll):
            yield (position, *rest)
