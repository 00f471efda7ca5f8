"""Powers and divisions by constants become multiplications. Floats only, before lowering."""

import numpy as np

from ulna.ir.nodes import Node, constant
from ulna.ir.rewrite import Replacement, Uses
from ulna.ir.types import FLOAT32, FLOAT64
from ulna.ops.elementwise import Binary
from ulna.passes.hoist_elementwise import contraction_behind, moves_behind
from ulna.passes.rules import on, uniform


def _is_float(node: Node) -> bool:
    return not node.is_quantized and node.output.dtype in (FLOAT32, FLOAT64)


@on(Binary)
def power_as_product(op: Binary, node: Node, uses: Uses) -> Replacement:
    if op.function != "pow" or not _is_float(node):
        return None
    x, exponent = node.inputs[0], uniform(node.inputs[1])
    return x * x if exponent == 2 else x * x * x if exponent == 3 else None


@on(Binary)
def divide_as_multiply(op: Binary, node: Node, uses: Uses) -> Replacement:
    """By a power of two it is exact. Otherwise only a contraction's inexact result may change.

    Elsewhere the quotient may be an index, and `floor(41 * (1 / 41))` is 0.
    """
    if op.function != "div" or not _is_float(node):
        return None
    x, divisor = node.inputs
    if divisor.data is None:
        return None
    with np.errstate(all="ignore"):
        factor = 1 / divisor.data
    if not np.all(np.isfinite(factor) & (np.abs(factor) >= np.finfo(x.dtype).smallest_normal)):
        return None
    is_exact = np.all(np.abs(np.frexp(divisor.data)[0]) == 0.5)
    return x * constant(factor) if is_exact or contraction_behind(moves_behind(x)[1]) else None
