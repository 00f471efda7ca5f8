"""What the rewrites that move transposes and reshapes have in common."""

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
    """An order of all axes from one of those that are not of size 1; the others stay in place."""
    listed = list(order)
    for axis in sorted(set(range(rank)) - set(listed)):
        listed.insert(axis, axis)
    return listed


def moves_elements(order: Order, shape: Shape) -> bool:
    """Whether transposing a tensor of `shape` is more than a reshape."""
    axes = [axis for axis in order if shape[axis] != 1]
    return axes != sorted(axes)


def untransposed(value: Value, order: Order) -> Value:
    """What, transposed by `order`, broadcasts as `value` does."""
    if value.type.size == 1:
        return value
    value = reshape(value, (1,) * (len(order) - value.rank) + value.shape)
    if made := match_producer(value, Transpose):
        return transpose(made[1], [made[0].order[axis] for axis in inverse(order)])
    return transpose(value, inverse(order))


def is_per_tensor(node: Node) -> bool:
    """Whether no operand or result has a quantization that is tied to an axis."""
    encodings = (value.type.quantization for value in node.inputs + node.outputs)
    return all(encoding is None or encoding.axis is None for encoding in encodings)


def pointwise_operands(node: Node) -> tuple[Value, ...]:
    """The first operands, of which each result element reads just the element in its place."""
    if node.op.elementwise:
        return node.inputs
    return node.inputs[:1] if isinstance(node.op, Table | Reinterpret) else ()


def in_shapes(node: Node, op: Op, operands: Sequence[Value], shapes: Iterable[Shape]) -> Node:
    """`node` in another layout, where its results have `shapes`. No type rule is run again."""
    types = [v.type.with_shape(shape) for v, shape in zip(node.outputs, shapes, strict=True)]
    return Node(op, operands, types, node.conditions)


def as_part_of(movement: Node, value: Value, operand: Value) -> Value:
    """`value`, a movement of `operand`, marked as coming from the layers that `movement` did."""
    if value is not operand and value.node:
        value.node.origin = movement.origin
    return value
