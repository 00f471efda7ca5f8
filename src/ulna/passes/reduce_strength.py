"""Strength reduction: float powers and divisions by constants become multiplications."""

import numpy as np

from ulna.ir.nodes import Node, constant
from ulna.ir.rewrite import Replacement, Uses
from ulna.ir.types import FLOAT32, FLOAT64
from ulna.ops.elementwise import Binary
from ulna.passes.rules import are_powers_of_two, on, splat_value


def _is_float(node: Node) -> bool:
    return not node.is_quantized and node.output.dtype in (FLOAT32, FLOAT64)


@on(Binary)
def power_as_product(op: Binary, node: Node, uses: Uses) -> Replacement:
    if op.function != "pow" or not _is_float(node):
        return None
    x, exponent = node.inputs[0], splat_value(node.inputs[1])
    return x * x if exponent == 2 else x * x * x if exponent == 3 else None


@on(Binary)
def divide_as_multiply(op: Binary, node: Node, uses: Uses) -> Replacement:
    """Only for powers of two, whose reciprocal is exact. `41 * (1 / 41)` is less than 1."""
    if op.function != "div" or not _is_float(node):
        return None
    x, divisor = node.inputs
    if divisor.data is None:
        return None
    with np.errstate(all="ignore"):
        factor = 1 / divisor.data
    if not np.all(np.isfinite(factor) & (np.abs(factor) >= np.finfo(x.dtype).smallest_normal)):
        return None
    return x * constant(factor) if are_powers_of_two(divisor.data) else None
