"""`Rescale` on vectors. It ends nearly every integer kernel, so each instruction counts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ulna.backends.codegen.arithmetic import clamp, fixed_point
from ulna.backends.codegen.kernel_key import rescale_facts
from ulna.backends.cpu.irbuilder.function import function_of
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.ir.nodes import Node
from ulna.ir.types import FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8, UINT16
from ulna.ops.quantized import Rescale

# `Isa.round_to_int32` is exact up to this magnitude on every instruction set.
_EXACT = 2**22


def rescale(node: Node, operands: Sequence[Vector]) -> Vector:
    op = node.op
    assert isinstance(op, Rescale)
    (low, high), zero = op.range, op.zero_point
    packs = op.dtype in (INT8, UINT8, INT16) and low - zero >= -(2**15) and high - zero < 2**15
    rounded = _in_32_bits(node, operands) if packs and abs(zero) < 2**15 else None
    if rounded is None:
        return (rescale_centred(node, operands) + zero).to(op.dtype)
    # Saturating packs do the clamping, so later operations need a half or a quarter of the
    # registers.
    isa = function_of(operands[0]).isa
    if (op.dtype, zero, low) == (INT16, 0, 0):
        return isa.narrow(rounded, UINT16).each(lambda x: x.at_most(high)).bits_as(INT16)
    x = isa.narrow(rounded, INT16)
    if zero:
        x = x.each(lambda x: x.add_saturating(zero))
    if op.dtype != INT16:
        x = isa.narrow(x, op.dtype)
    return x.each(lambda x: clamp(x, low, high))


def rescale_centred(node: Node, operands: Sequence[Vector]) -> Vector:
    """The result minus its zero point, as a wide integer."""
    op = node.op
    assert isinstance(op, Rescale)
    low, high = (bound - op.zero_point for bound in op.range)
    a, *scale = operands
    is_exact = max(-low, high) < (_EXACT if op.scheme == "float" else 2**31 + (op.zero_point == 0))
    if is_exact and (rounded := _in_32_bits(node, operands)):
        return clamp(rounded, low, high)
    if len(scale) == 1:
        scaled = a.to(scale[0].dtype) * scale[0]
        x = clamp(scaled.where(scaled.equals(scaled), 0).to(FLOAT64), low, high)
        if op.scheme == "float":
            return x.apply("rint").truncated(INT64)
        whole = x.apply("trunc")
        return (whole + ((x - whole) * 2).apply("trunc")).truncated(INT64)
    return clamp(fixed_point(op.scheme, operands, rescale_facts(node).shifts_left), low, high)


def _in_32_bits(node: Node, operands: Sequence[Vector]) -> Vector | None:
    """The rounded value using only 32-bit lanes, or None if that is not enough.

    In the float scheme it is correct for magnitudes up to `_EXACT`.
    """
    assert isinstance(node.op, Rescale)
    if node.op.scheme == "float":
        return _rounded(node, *operands)
    facts = rescale_facts(node)
    if node.op.scheme == "single" and facts.only_shifts:
        return _halved(operands[0] >> -operands[2])
    if not facts.is_narrow:
        return None
    a, multiplier, exponent = operands
    is_double = node.op.scheme == "double"
    exponent = exponent if is_double else exponent + 2
    a = (a << exponent.at_least(0) if facts.shifts_left else a).splat(
        max(x.lanes for x in operands)
    )
    multiply = partial(function_of(a).isa.multiply_high, a, multiplier, is_double)
    if is_double and facts.is_small and node.op.range[0] >= node.op.zero_point:
        # Negative results are clamped away, so ties may as well go up.
        shift = (-1 - exponent).at_least(1)
        return multiply(32) + (shift.like(1) << shift - 1) >> shift
    shift = (-exponent).at_least(0)
    if not is_double:
        return _halved(multiply(32) >> shift)
    high = multiply(31)
    mask = (shift.like(1) << shift) - 1
    # Adding the sign bit turns rounding up into rounding away from zero.
    return (high >> shift) + ((high & mask) + (high >> 31) > mask >> 1).to(INT32)


def _halved(x: Vector) -> Vector:
    """Half of `x`, with ties up."""
    return x - (x >> 1)


def _rounded(node: Node, a: Vector, scale: Vector) -> Vector:
    scaled = a.to(FLOAT32) if scale.known == 1 else a.to(FLOAT32) * scale
    facts = rescale_facts(node)
    if facts.may_be_nan:
        scaled = scaled.where(scaled.equals(scaled), 0)
    if facts.may_overflow:
        scaled = clamp(scaled, -_EXACT, _EXACT)
    return function_of(a).isa.round_to_int32(scaled).to(INT32)
