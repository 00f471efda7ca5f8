"""Softmax, its logarithm, and L2 normalization."""

from __future__ import annotations

import functools
import math

import numpy as np

from ulna.ir.nodes import Value, constant
from ulna.ir.types import INT16, INT32, UINT8, Array, Quantization, limits
from ulna.ops.elementwise import cast, maximum, minimum
from ulna.ops.normalization import L2Normalize, LogSoftmax, Softmax
from ulna.ops.quantized import Recenter, Rescale
from ulna.ops.reduction import Reduce
from ulna.passes.quantization.nearest.normalization import sum_of_squares
from ulna.passes.quantization.reference.fixed_point import (
    Q31,
    inverse_sqrt,
    leading_zeros,
    logarithm,
    reciprocal,
    scale_by,
    shift_right,
)
from ulna.passes.quantization.reference.functions import interpolated
from ulna.passes.quantization.scaling import (
    ACCUMULATOR,
    dtype_span,
    rescale,
    saturate,
    sum_dtype,
)
from ulna.passes.quantization.site import Lowered, Site
from ulna.passes.quantization.tables import distance_from_max, evaluate_function, look_up


def _is_quantized_as(target: Quantization, scale: float, zero_point: int) -> bool:
    return target.zero_point == zero_point and math.isclose(target.scale, scale, rel_tol=1e-3)


def _narrowed(total: Value, step: int = 1) -> tuple[Value, Value]:
    """Shift a non-negative sum right until it fits in int32. Returns it and the shift.

    The shift is a multiple of `step`. It is zero wherever LiteRT's own sum does not overflow.
    """
    if total.dtype == INT32:
        return total, constant(0, INT32)
    excess = (maximum(33 - leading_zeros(total), 0) + (step - 1)) & -step
    return cast(total >> excess, INT32), cast(excess, INT32)


def _total(terms: Value, axis: int, largest: int) -> tuple[Value, Value]:
    """The sum along `axis` and its shift, as `_narrowed` gives them."""
    return _narrowed(Reduce("add", (axis,))(cast(terms, sum_dtype(largest, terms.shape[axis]))))


def _exp_tables(step: float) -> tuple[Array, Array]:
    """Two tables, indexed by the distance from the row's maximum.

    The first has `-distance * step` with 5 integer bits, and the second has its exponential.
    """
    factor = min(step * 2**26, 2**31 - 1)
    distances = np.arange(256, dtype=INT32)
    near = distances <= (31 << 26) >> math.frexp(factor)[1]
    differences = evaluate_function(
        lambda x: rescale(x, factor, ACCUMULATOR, "double"), -distances * near
    )
    return np.where(near, differences, -(2**31)), evaluate_function(
        lambda x: Q31.exp(x, 5), differences
    ) * near


def _sum_of_exponentials(exponentials: Value, axis: int) -> tuple[Value, Value]:
    """The sum of the exponentials with 12 integer bits, and its shift as `_narrowed` gives it."""
    return _total(((exponentials >> 11) + 1) >> 1, axis, 2**19)


@functools.cache
def _tables_for_int16() -> tuple[Array, Array]:
    """The lookup tables of `exp(x)` over -10..0, and of `1 / (1 + x)` over 0..1."""
    inverse = interpolated(lambda x: 1 / (1 + x), np.array([0.0, 1.0]), np.array(2.0))
    return interpolated(np.exp, np.array([-10.0, 0.0]), np.array(2.0)), inverse


def _softmax_of_int16(site: Site[Softmax]) -> Value:
    (x,), axis, (exp_table, inverses) = site.operands, site.op.axis, _tables_for_int16()
    steps = Recenter(INT32)(x.value)
    factor = x.scale * site.op.beta / (10 / 65535)
    max_at_top = Quantization(INT16, 1, 32767)
    differences = rescale(steps - Reduce("max", (axis,))(steps), factor, max_at_top, "double")
    exponentials = cast(look_up(differences, exp_table), INT32)
    total, excess = _total(exponentials, axis, 2**15)
    zeros = leading_zeros(total)
    mantissa = saturate(((((total << zeros - 1) >> 13) + 1) >> 1) - 3 * 2**15, INT16)
    inverse = cast(look_up(mantissa, inverses), INT32)
    return Rescale("single", INT16, bounds=(0, 32767))(exponentials, inverse, zeros - excess)


def softmax(site: Site[Softmax]) -> Lowered:
    if not site.is_8_or_16_bit or site.op.beta * site.operands[0].scale * 2**26 <= 1:
        return None
    (x,), axis, target = site.operands, site.op.axis, site.target
    if x.value.dtype == target.dtype == INT16 and _is_quantized_as(target, 2**-15, 0):
        return _softmax_of_int16(site)
    bits = 8 * target.dtype.itemsize
    if x.value.dtype.itemsize > 1 or not _is_quantized_as(
        target, 2.0**-bits, limits(target.dtype)[0]
    ):
        return None
    exponentials = look_up(distance_from_max(x.value, axis), _exp_tables(site.op.beta * x.scale)[1])
    total, excess = _sum_of_exponentials(exponentials, axis)
    inverse, exponent = reciprocal(total)
    return scale_by(exponentials, inverse, exponent - excess + (bits - 12), target)


def log_softmax(site: Site[LogSoftmax]) -> Lowered:
    (x,), axis = site.operands, site.op.axis
    if (
        not site.is_8_or_16_bit
        or dtype_span(x.value.dtype) != dtype_span(UINT8)
        or site.op.beta * x.scale < 2**-26
    ):
        return None
    high = limits(site.target.dtype)[1]
    if site.target.dtype.itemsize > 1 or not _is_quantized_as(site.target, 1 / 16, high):
        return None
    distance = distance_from_max(x.value, axis)
    differences, exponentials = _exp_tables(site.op.beta * x.scale)
    total, excess = _sum_of_exponentials(look_up(distance, exponentials), axis)
    log_total = logarithm(total) + minimum(excess, 12) * Q31.number(math.log(2), 5)
    # Any result below -16 saturates, so the clamp only keeps the difference from overflowing.
    log_probability = maximum(look_up(distance, differences), log_total + (-17 << 26)) - log_total
    return saturate(shift_right(log_probability, 22) + high, site.target.dtype)


def l2_normalize(site: Site[L2Normalize]) -> Lowered:
    (x,) = site.operands
    if not site.is_8_or_16_bit or x.value.dtype.itemsize > 1 or site.target.scale != 1 / 128:
        return None
    steps = x.centred(INT32)
    total, excess = _narrowed(sum_of_squares(steps, site.op.axes, dtype_span(UINT8)), 2)
    multiplier, exponent = inverse_sqrt(total)
    exponent -= excess >> 1
    if x.value.dtype == UINT8:
        return scale_by(steps << 7, multiplier, exponent, site.target)
    return scale_by(steps, multiplier, exponent + 7, site.target)
