"""The float32 functions that the cpu backend computes in float64 or with the C library.

WGSL has neither. These are accurate to a few ulps, whether or not the driver's `fma` is fused.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from ulna.backends.codegen import mathematics
from ulna.backends.codegen.mathematics import (
    LN2_HIGH,
    LN2_LOW,
    SMALLEST,
    approximate,
    exp_tail,
    log,
    log1p,
    sine_tail,
    split_exponent,
)
from ulna.backends.gpu.wgsl.scalar import Scalar
from ulna.ir.types import FLOAT32, INT32, INT64, UINT32

# From here on, `x * x + 1` rounds as `x * x` does.
_LARGE = 2.0**13


def _exact_sum(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """TwoSum: the rounded sum, and its rounding error."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _exact_product(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """Dekker's product: the rounded product, and its error. 12-bit halves multiply exactly."""
    a_high, b_high = ((x.bits_as(UINT32) & 0xFFFFF000).bits_as(FLOAT32) for x in (a, b))
    a_low, b_low, product = a - a_high, b - b_high, a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _is_negative(x: Scalar) -> Scalar:
    """True of minus zero too."""
    return x.bits_as(INT32) < 0


def _atanh_tail(square: float) -> float:
    return sum(2 * square**n / (2 * n + 3) for n in range(16))


def _long_log(x: Scalar) -> tuple[Scalar, Scalar]:
    """The logarithm of a normal number as a sum of two floats, from `2 atanh((m-1) / (m+1))`."""
    exponent, m = split_exponent(x)
    n, above, below = exponent.to(FLOAT32), m + 1, m - 1
    s = below / above
    product, lost = _exact_product(s, above)
    s_low = (below - product - lost - s * (m - (above - 1))) / above
    square = s * s
    tail = square * s * approximate(_atanh_tail, square, 0, 0.03, 3)
    high, low = _exact_sum(n * LN2_HIGH, s * 2)
    return _exact_sum(high, low + n * LN2_LOW + s_low * square.fma(2, 2) + tail)


def _long_exp(high: Scalar, low: Scalar, halvings: int = 0) -> Scalar:
    """`exp(high + low) / 2^halvings`, accurate enough that a representable result is exact."""
    bounded = high.at_least(-110).at_most(110)
    n = (bounded * (1 / math.log(2))).apply("round")
    r, lost = _exact_sum(bounded - n * LN2_HIGH, low.where(bounded.equals(high), 0) - n * LN2_LOW)
    near, rest = _exact_sum(r.like(1), r)
    mantissa = near + (r * r).fma(approximate(exp_tail, r, -0.35, 0.35, 5), lost.fma(near, rest))
    # The scale is in two factors, since it may lie beyond the floats' range.
    exponent = n.to(INT32) - halvings
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        mantissa *= (part + 127 << 23).bits_as(FLOAT32)
    return mantissa


def power(x: Scalar, y: Scalar) -> Scalar:
    size = x.apply("fabs")
    high, low = _long_log(size)
    high = high.like(-math.inf).where(size < SMALLEST, high.where(size < math.inf, size))
    product, lost = _exact_product(high, y)
    result = _long_exp(product, low.fma(y, lost))
    result = result.like(1).where(size.equals(1) & ~y.is_nan(), result)
    is_whole, half = y.apply("trunc").equals(y), y * 0.5
    result = (-result).where(_is_negative(x) & is_whole & half.apply("trunc").differs(half), result)
    result = result.like(math.nan).where((x < 0) & (size < math.inf) & ~is_whole, result)
    return result.like(1).where(y.equals(0) | x.equals(1), result)


def _cosine_tail(square: float) -> float:
    return sum((-square) ** n / -math.factorial(2 * n + 2) for n in range(12))


def _sine_and_cosine(x: Scalar) -> tuple[Scalar, Scalar]:
    turns, is_small = x.made(x.library("turns64"), INT64), x.apply("fabs") < math.pi / 4
    nearest = (turns + 2**61 >> 62).to(INT32).where(~is_small, 0)
    r = x.apply("fabs").where(is_small, (turns << 2).to(FLOAT32) * (math.pi / 2**65))
    r = r.where(x.apply("fabs") < math.inf, math.nan)
    square = r * r
    sine = (r * square).fma(approximate(sine_tail, square, 0, 0.62, 3), r)
    cosine = square.fma(approximate(_cosine_tail, square, 0, 0.62, 3), 1)
    is_odd, is_opposite = ((nearest & bit).differs(0) for bit in (1, 2))
    sine, cosine = cosine.where(is_odd, sine), (-sine).where(is_odd, cosine)
    return (-sine).where(is_opposite ^ _is_negative(x), sine), (-cosine).where(is_opposite, cosine)


def tan(x: Scalar) -> Scalar:
    sine, cosine = _sine_and_cosine(x)
    return sine / cosine


def _atan_tail(square: float) -> float:
    return (math.atan(math.sqrt(square)) / math.sqrt(square) - 1) / square


def atan2(y: Scalar, x: Scalar) -> Scalar:
    rise, run = y.apply("fabs"), x.apply("fabs")
    is_steep = rise > run
    slope = run.where(is_steep, rise) / rise.where(is_steep, run)
    # Two zeros have slope 0, and two infinities slope 1.
    slope = (rise > 0).to(FLOAT32).where(rise.equals(run), slope)
    square = slope * slope
    angle = (slope * square).fma(approximate(_atan_tail, square, 0, 1, 8), slope)
    angle = (math.pi / 2 - angle).where(is_steep, angle)
    return (math.pi - angle).where(_is_negative(x), angle).apply("copysign", y)


def _other_leg(x: Scalar) -> Scalar:
    return ((1 - x) * (x + 1)).apply("sqrt")


def _sinh_tail(square: float) -> float:
    return -sine_tail(-square)


def sinh(x: Scalar) -> Scalar:
    size, square = x.apply("fabs"), x * x
    half = _long_exp(size, x.like(0), halvings=1)
    near = (size * square).fma(approximate(_sinh_tail, square, 0, 1, 3), size)
    return near.where(size < 1, half - 0.25 / half).apply("copysign", x)


def cosh(x: Scalar) -> Scalar:
    half = _long_exp(x.apply("fabs"), x.like(0), halvings=1)
    return half + 0.25 / half


def asinh(x: Scalar) -> Scalar:
    size, square = x.apply("fabs"), x * x
    near = log1p(size + square / ((square + 1).apply("sqrt") + 1))
    return near.where(size < _LARGE, log(size) + math.log(2)).apply("copysign", x)


def acosh(x: Scalar) -> Scalar:
    excess = x - 1
    near = log1p(excess + (excess * (x + 1)).apply("sqrt"))
    return near.where(x < _LARGE, log(x) + math.log(2)).where(x >= 1, math.nan)


def atanh(x: Scalar) -> Scalar:
    size = x.apply("fabs")
    return (log1p(size * 2 / (1 - size)) * 0.5).apply("copysign", x)


FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    **mathematics.FUNCTIONS,
    **{function.__name__: function for function in (tan, atan2, sinh, cosh, asinh, acosh, atanh)},
    "pow": power,
    "fmod": lambda a, b: a.made(a.library("remainder", b)),
    "sin": lambda x: _sine_and_cosine(x)[0],
    "cos": lambda x: _sine_and_cosine(x)[1],
    "atan": lambda x: atan2(x, x.like(1)),
    "asin": lambda x: atan2(x, _other_leg(x)),
    "acos": lambda x: atan2(_other_leg(x), x),
}
