"""Helpers for the rewrites that move transposes and reshapes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ulna.ir.dims import Shape
from ulna.ir.nodes import Node, Op, Value
from ulna.ops.movement import Transpose, reshape, transpose
from ulna.ops.quantized import Reinterpret, Table
from ulna.passes.rules import match_producer

Order = Sequence[int]


def inverse(order: Order) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def with_unit_axes(order: Iterable[int], rank: int) -> list[int]:
    """Complete `order`, which omits the axes of size 1, to a permutation that keeps them."""
    listed = list(order)
    for axis in sorted(set(range(rank)) - set(listed)):
        listed.insert(axis, axis)
    return listed


def moves_elements(order: Order, shape: Shape) -> bool:
    """Whether transposing a tensor of `shape` is more than a reshape."""
    axes = [axis for axis in order if shape[axis] != 1]
    return axes != sorted(axes)


def untransposed(value: Value, order: Order) -> Value:
    """The tensor that gives `value` when it is transposed by `order`, allowing for broadcasting."""
    if value.type.size == 1:
        return value
    value = reshape(value, (1,) * (len(order) - value.rank) + value.shape)
    if made := match_producer(value, Transpose):
        return transpose(made[1], [made[0].order[axis] for axis in inverse(order)])
    return transpose(value, inverse(order))


def is_per_tensor(node: Node) -> bool:
    """Whether none of the operands and results has a per-axis quantization."""
    encodings = (value.type.quantization for value in node.inputs + node.outputs)
    return all(encoding is None or encoding.axis is None for encoding in encodings)


def pointwise_operands(node: Node) -> tuple[Value, ...]:
    """The leading operands that `node` reads elementwise. A lookup table, for one, is left out."""
    if node.op.elementwise:
        return node.inputs
    return node.inputs[:1] if isinstance(node.op, Table | Reinterpret) else ()


def with_layout(node: Node, op: Op, operands: Sequence[Value], shapes: Iterable[Shape]) -> Node:
    """A copy of `node` with `op`, `operands` and result `shapes`. The type rule is skipped."""
    types = [v.type.with_shape(shape) for v, shape in zip(node.outputs, shapes, strict=True)]
    return Node(op, operands, types, node.conditions)


def with_origin_of(movement: Node, value: Value, operand: Value) -> Value:
    """Attribute `value`, a transpose or reshape of `operand`, to the layers of `movement`."""
    if value is not operand and value.node:
        value.node.origin = movement.origin
    return value
