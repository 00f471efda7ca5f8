"""Recognize layer norm and RMS norm that are written out as `x / sqrt(mean(x * x) + epsilon)`.

It is a layer norm if `x` is a tensor minus its own mean.
"""

from ulna.ir.nodes import Node, Value
from ulna.ir.rewrite import Replacement, Uses
from ulna.ir.types import FLOAT32, FLOAT64
from ulna.ops.activations import Rsqrt
from ulna.ops.elementwise import Binary
from ulna.ops.normalization import LayerNorm, RmsNormalize
from ulna.ops.reduction import Mean
from ulna.passes.rules import applied, both_orders, match_producer, on, splat_value


@on(Binary)
def recognise_norm(op: Binary, node: Node, uses: Uses) -> Replacement:
    if node.output.dtype not in (FLOAT32, FLOAT64):
        return None
    for x, radicand in _match_division_by_sqrt(node.output):
        for mean_square, other in both_orders(applied(radicand, "add")):
            mean, epsilon = match_producer(mean_square, Mean), splat_value(other)
            if not mean or epsilon is None or applied(mean[1], "mul") != (x, x):
                continue
            difference = applied(x, "sub")
            if difference and match_producer(difference[1], Mean) == (mean[0], difference[0]):
                return LayerNorm(mean[0].axes, epsilon)(difference[0])
            return RmsNormalize(mean[0].axes, epsilon)(x)
    return None


def _match_division_by_sqrt(value: Value) -> list[tuple[Value, Value]]:
    """Each `x` and `y` for which `value` is `x / sqrt(y)`."""
    found = []
    if (quotient := applied(value, "div")) and (root := applied(quotient[1], "sqrt")):
        found.append((quotient[0], root[0]))
    for x, factor in both_orders(applied(value, "mul")):
        if made := match_producer(factor, Rsqrt):
            found.append((x, made[1]))
        elif applied(factor, "div"):
            found += [(x, y) for one, y in _match_division_by_sqrt(factor) if splat_value(one) == 1]
    return found
