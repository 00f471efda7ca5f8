"""Remove nodes whose result equals one of their operands."""

import math

from ulna.ir.nodes import Node, Op
from ulna.ir.rewrite import Replacement, Uses
from ulna.ir.types import is_float, limits
from ulna.ops.assumptions import Assume
from ulna.ops.elementwise import Binary, Bitcast, Cast, Clamp, Select
from ulna.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose, broadcast_to
from ulna.ops.quantized import Convert, Recenter, Reinterpret
from ulna.ops.reduction import Mean, Reduce
from ulna.passes.rules import both_orders, on, splat_value


@on(Assume, Reshape, Broadcast, Pad, Concat, Cast, Bitcast, Convert, Reinterpret, Reduce, Mean)
def drop_same_type(op: Op, node: Node, uses: Uses) -> Replacement:
    """Each of these operators is the identity if its result has its operand's type."""
    x = node.inputs[0]
    return x if x.type == node.output.type else None


@on(Transpose, Slice, Recenter, Clamp)
def drop_neutral_parameters(op: Op, node: Node, uses: Uses) -> Replacement:
    x = node.inputs[0]
    if x.type != node.output.type:
        return None
    if isinstance(op, Transpose):
        return x if op.order == tuple(range(x.rank)) else None
    if isinstance(op, Slice):
        forward = (step > 0 or size == 1 for step, size in zip(op.steps, op.sizes, strict=True))
        return x if all(forward) else None
    if isinstance(op, Clamp):
        least, greatest = limits(x.type.real.dtype)
        return x if op.low <= least and op.high >= greatest else None
    return x if op == Recenter(x.dtype) else None


_NEUTRAL = {
    **dict.fromkeys(("mul", "div", "pow"), 1),
    **dict.fromkeys(("add", "sub", "or", "xor", "shift_left", "shift_right"), 0),
}
_COMMUTATIVE = ("mul", "add", "or", "xor")


@on(Binary)
def drop_neutral_operand(op: Binary, node: Node, uses: Uses) -> Replacement:
    """Remove `x * 1`, `x - 0` and the like. For floats `x + 0` stays, since it turns -0 into 0."""
    if op.function not in _NEUTRAL or node.is_quantized:
        return None
    for x, other in both_orders(node.inputs)[: 2 if op.function in _COMMUTATIVE else 1]:
        number = splat_value(other)
        if number != _NEUTRAL[op.function] or x.type != node.output.type:
            continue
        if not is_float(x.dtype) or (math.copysign(1, number) < 0) == (op.function == "add"):
            return x
    return None


@on(Select)
def drop_constant_select(op: Select, node: Node, uses: Uses) -> Replacement:
    condition, chosen, other = node.inputs
    decision = True if chosen is other else splat_value(condition)
    if decision is None or node.is_quantized:
        return None
    return broadcast_to(chosen if decision else other, node.output.shape)
