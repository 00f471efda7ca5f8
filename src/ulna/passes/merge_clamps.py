"""Merge minimums, maximums and clamps with constant bounds into one `Clamp`."""

import math

from ulna.ir.nodes import Node
from ulna.ir.rewrite import Replacement, Uses
from ulna.ir.types import BOOL
from ulna.ops.elementwise import Binary, Clamp
from ulna.passes.rules import both_orders, match_producer, on, splat_value


@on(Binary)
def extreme_as_clamp(op: Binary, node: Node, uses: Uses) -> Replacement:
    """`max(x, c)` and `min(x, c)`."""
    if op.function not in ("max", "min") or node.is_quantized or node.output.dtype == BOOL:
        return None
    for x, other in both_orders(node.inputs):
        bound = splat_value(other)
        if bound is not None and not math.isnan(bound) and x.type == node.output.type:
            return (Clamp(low=bound) if op.function == "max" else Clamp(high=bound))(x)
    return None


@on(Clamp)
def merge_clamps(op: Clamp, node: Node, uses: Uses) -> Replacement:
    made = match_producer(node.inputs[0], Clamp)
    if not made or node.is_quantized:
        return None
    first, x = made
    ends = (min(first.low, first.high), first.high)
    merged = Clamp(*(min(max(end, op.low), op.high) for end in ends))
    if merged == first:
        return node.inputs[0]
    return merged(x) if uses.once(node.inputs[0]) else None
