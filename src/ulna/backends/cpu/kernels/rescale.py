"""`Rescale` on vectors. It ends nearly every integer kernel, so each instruction counts."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ulna.backends.cpu.kernels.arithmetic import clamp
from ulna.backends.cpu.vocabulary.vector import Vector
from ulna.ir.nodes import Node, Value
from ulna.ir.types import FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8, is_integer, limits
from ulna.ops.elementwise import Binary, Cast, Clamp
from ulna.ops.quantized import Recenter, Rescale

# Every instruction set rounds floats up to this size exactly.
_EXACT = 2**22


def rescale(node: Node, operands: Sequence[Vector]) -> Vector:
    op = node.op
    assert isinstance(op, Rescale)
    (low, high), zero = op.range, op.zero_point
    packs = op.dtype in (INT8, UINT8, INT16) and low - zero >= -(2**15) and high - zero < 2**15
    if op.scheme != "float" or not packs or abs(zero) >= 2**15:
        return (rescale_centred(node, operands) + zero).to(op.dtype)
    # Saturating packs do the clamping, on half and then a quarter as many registers.
    isa = operands[0].k.isa
    x = isa.narrow(_rounded(node, *operands), INT16)
    if zero:
        x = x.each(lambda x: x.add_saturating(zero))
    if op.dtype != INT16:
        x = isa.narrow(x, op.dtype)
    return x.each(lambda x: clamp(x, low, high))


def rescale_centred(node: Node, operands: Sequence[Vector]) -> Vector:
    """The result less its zero point, as a wide integer."""
    op = node.op
    assert isinstance(op, Rescale)
    low, high = (bound - op.zero_point for bound in op.range)
    a, *scale = operands
    if op.scheme == "float" and max(-low, high) < _EXACT:
        return clamp(_rounded(node, *operands), low, high)
    if len(scale) == 1:
        scaled = a.to(scale[0].dtype) * scale[0]
        x = clamp(scaled.where(scaled.equals(scaled), 0).to(FLOAT64), low, high)
        if op.scheme == "float":
            return x.apply("rint").truncated(INT64)
        whole = x.apply("trunc")
        return (whole + ((x - whole) * 2).apply("trunc")).truncated(INT64)
    a, multiplier, exponent = (x.to(INT64) for x in operands)
    exponent, one = clamp(exponent, -31, 30), a.k.constant(1)
    if op.scheme == "single":
        return clamp((a * multiplier + (one << 30 - exponent)) >> 31 - exponent, low, high)
    exponents = node.inputs[2].data
    if exponents is None or exponents.max() > 0:
        a <<= exponent.at_least(0)
    x, shift = (a * multiplier + 2**30) >> 31, (-exponent).at_least(0)
    # Taking one off a negative number first turns rounding up into rounding away from zero.
    nudged = x + ((one << shift) >> 1) - ((x < 0) & (shift > 0)).to(INT64)
    return clamp(nudged >> shift, low, high)


def _rounded(node: Node, a: Vector, scale: Vector) -> Vector:
    scaled = a.to(FLOAT32) if scale.known == 1 else a.to(FLOAT32) * scale
    size = _magnitude(node.inputs[0]) * _magnitude(node.inputs[1])
    if not math.isfinite(size):
        scaled = scaled.where(scaled.equals(scaled), 0)
    if not size < 0.99 * 2**31:
        scaled = clamp(scaled, -_EXACT, _EXACT)
    return a.k.isa.round_to_int32(scaled).to(INT32)


def _magnitude(value: Value, depth: int = 8) -> float:
    """A bound on the size of the elements. If it is finite, none is NaN."""
    if value.data is not None:
        return float(np.abs(value.data.astype(np.float64)).max(initial=0))
    if is_integer(value.dtype):
        return float(max(map(abs, limits(value.dtype))))
    node = value.node
    if node is None or depth == 0:
        return math.inf
    op = node.op
    if isinstance(op, Recenter | Cast | Clamp):
        size = _magnitude(node.inputs[0], depth - 1)
        if isinstance(op, Clamp):
            return max(size, op.low, -op.high)
        return size + abs(getattr(op, "offset", 0))
    if isinstance(op, Binary) and op.function in ("add", "sub", "mul", "min", "max"):
        a, b = (_magnitude(operand, depth - 1) for operand in node.inputs)
        size = a * b if op.function == "mul" else a + b
        return size if size < 1e38 else math.inf
    return math.inf
