"""Recognize softmax and log-softmax that are written out with `exp(x - max(x))` and its sum."""

from ulna.ir.nodes import Node, Value
from ulna.ir.rewrite import Replacement, Uses
from ulna.ops.elementwise import Binary
from ulna.ops.normalization import LogSoftmax, Softmax
from ulna.ops.reduction import Reduce
from ulna.passes.rules import applied, match_producer, on


@on(Binary)
def recognise_softmax(op: Binary, node: Node, uses: Uses) -> Replacement:
    if quotient := applied(node.output, "div"):
        shifted = applied(quotient[0], "exp")
        found = shifted and _source(shifted[0], quotient[1])
        return Softmax(found[0])(found[1]) if found else None
    if difference := applied(node.output, "sub"):
        total = applied(difference[1], "log")
        found = total and _source(difference[0], total[0])
        return LogSoftmax(found[0])(found[1]) if found else None
    return None


def _source(shifted: Value, total: Value) -> tuple[int, Value] | None:
    """The axis and `x`, if `shifted` is `x - max(x)` and `total` is the sum of its exponentials."""
    difference, summed = applied(shifted, "sub"), match_producer(total, Reduce)
    if not difference or not summed or applied(summed[1], "exp") != (shifted,):
        return None
    (x, maximum), axes = difference, summed[0].axes
    fits = summed[0].function == "add" and match_producer(maximum, Reduce) == (
        Reduce("max", axes),
        x,
    )
    return (axes[0], x) if fits and len(axes) == 1 else None
