"""Polynomial approximations of float32 functions, accurate to a few ulps."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ulna.backends.codegen.number import ROUNDER, N
from ulna.ir.types import FLOAT32, INT32

# ln 2 in two parts (Cody-Waite). The first has so few bits that multiplying it by an exponent is
# exact.
LN2_HIGH = 355 / 512
LN2_LOW = math.log(2) - LN2_HIGH
SMALLEST = float(np.finfo(np.float32).tiny)


@cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Coefficients, highest first, that interpolate at Chebyshev's points: nearly minimax."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return list(series.convert(kind=np.polynomial.Polynomial).coef[::-1])


def approximate(
    function: Callable[[float], float], x: N, low: float, high: float, degree: int
) -> N:
    return polynomial(_fit(function, low, high, degree), x)


def polynomial(coefficients: list[float], x: N) -> N:
    highest, *others = coefficients
    total = x.like(highest)
    for coefficient in others:
        total = total.fma(x, coefficient)
    return total


def exp_tail(r: float) -> float:
    return sum(r**n / math.factorial(n + 2) for n in range(16))


def _reduced_exp(x: N) -> tuple[N, N]:
    """`q` and `n << 23` such that `exp(x) = (1 + q) * 2^n`."""
    rounded = x.fma(1 / math.log(2), ROUNDER)
    n = rounded - ROUNDER
    r = n.fma(-LN2_LOW, n.fma(-LN2_HIGH, x))
    tail = approximate(exp_tail, r, -0.35, 0.35, 4)
    return (r * r).fma(tail, r), rounded.bits_as(INT32) << 23


def exp(x: N) -> N:
    """Subnormal results are flushed to zero, because they would slow down later arithmetic."""
    return _exp_in_range(x.at_least(-87.9).at_most(89))


def exp_of_nonpositive(x: N) -> N:
    """A shorter `exp` for the arguments of a softmax, which are at most zero, or NaN.

    Its range reduction has one step, so its error grows with `-x`, as the result matters less.
    """
    # At the lower bound the scale has zero's exponent.
    x = x.at_least(-88)
    rounded = x.fma(1 / math.log(2), ROUNDER + 127)
    r = x.fma(1 / math.log(2), (ROUNDER + 127) - rounded)
    scale = (rounded.bits_as(INT32) << 23).bits_as(FLOAT32)
    return approximate(_exp2_slope, r, -0.5, 0.5, 4).fma(r, 1) * scale


def _exp_in_range(x: N) -> N:
    # With the exponent rounded down, the two ends of its range encode zero and infinity.
    rounded = x.fma(1 / math.log(2), -0.49999997) + (ROUNDER + 127)
    n = rounded - (ROUNDER + 127)
    r = n.fma(-LN2_LOW, n.fma(-LN2_HIGH, x))
    mantissa = approximate(_exp_slope, r, 0, math.log(2), 5).fma(r, 1)
    return mantissa * (rounded.bits_as(INT32) << 23).bits_as(FLOAT32)


def _exp_slope(r: float) -> float:
    return math.expm1(r) / r


def _expm1_in_range(x: N) -> N:
    q, exponent = _reduced_exp(x)
    scale = (exponent + (127 << 23)).bits_as(FLOAT32)
    return q.fma(scale, scale - 1)


def expm1(x: N) -> N:
    return _expm1_in_range(x.at_least(-20)).where(x < 20, exp(x))


def _exp_of_negative(r: float) -> float:
    return math.exp(-r)


def sigmoid(x: N) -> N:
    # At the lower bound the scale has infinity's exponent, so the quotient is zero.
    x = x.at_least(-88.7).at_most(20)
    rounded = x.fma(-1 / math.log(2), ROUNDER + 127)
    n = rounded - (ROUNDER + 127)
    r = n.fma(LN2_LOW, n.fma(LN2_HIGH, x))
    scale = (rounded.bits_as(INT32) << 23).bits_as(FLOAT32)
    return 1 / approximate(_exp_of_negative, r, -0.347, 0.347, 5).fma(scale, 1)


def tanh(x: N) -> N:
    less_one = _expm1_in_range((x.apply("fabs") * -2).at_least(-20))
    return (less_one / (less_one + 2)).apply("copysign", x)


@cache
def _weighted_fit(
    function: Callable[[float], tuple[float, float]], high: float, degree: int
) -> list[float]:
    """Like `_fit` on [0, high], but `function` returns a value and the weight of its error."""
    points = (np.polynomial.chebyshev.chebpts1(100) + 1) * high / 2
    values, weights = np.vectorize(function)(points)
    emphasis = weights
    # Lawson's algorithm: give the worst points more weight until the error is level.
    for _ in range(12):
        coefficients = np.polyfit(points, values, degree, w=emphasis)
        emphasis = emphasis * np.sqrt(weights * np.abs(np.polyval(coefficients, points) - values))
        emphasis /= emphasis.max()
    return list(coefficients)


def _log_erfc_slope(x: float) -> tuple[float, float]:
    return math.log(math.erfc(x)) / x + 1, x * math.erfc(x) / math.erf(x)


def erf(x: N) -> N:
    size = x.apply("fabs").at_most(4)
    logarithm = polynomial(_weighted_fit(_log_erfc_slope, 4, 7), size).fma(size, -size)
    return _expm1_in_range(logarithm).apply("copysign", x)


def _log2_normal_tail(t: float) -> tuple[float, float]:
    tail = math.erfc(t * math.sqrt(0.5)) / 2
    return math.log2(tail), tail


def _exp2_slope(r: float) -> float:
    return _exp_slope(r * math.log(2)) * math.log(2) if r else math.log(2)


@cache
def _gelu_fit() -> tuple[list[float], int]:
    """The fit of the tail's logarithm, and the bits of the size that gives it zero's exponent."""
    coefficients = _weighted_fit(_log2_normal_tail, 5.8, 6)
    roots = np.roots(np.polyadd(coefficients, [127]))
    size = min(root.real for root in roots if root.imag == 0 and root.real > 0)
    return coefficients, int(np.float32(size).view(INT32))


def gelu(x: N) -> N:
    """GELU computed directly. `erf` would cost more, since it must also be accurate near zero."""
    coefficients, largest_bits = _gelu_fit()
    # Clamping the bits leaves the multipliers' pipes free. A NaN comes back with the last factor.
    size = (x.bits_as(INT32) & 0x7FFFFFFF).at_most(largest_bits).bits_as(FLOAT32)
    power = polynomial(coefficients, size)
    rounded = power + (ROUNDER + 127)
    r = power - (rounded - (ROUNDER + 127))
    scale = (rounded.bits_as(INT32) << 23).bits_as(FLOAT32)
    tail = approximate(_exp2_slope, r, -0.5, 0.5, 4).fma(r, 1) * scale
    return x * tail.where(x.bits_as(INT32) < 0, 1 - tail)


def sine_tail(square: float) -> float:
    return sum((-square) ** n / -math.factorial(2 * n + 3) for n in range(12))


def _log_tail(f: float) -> float:
    return sum((-f) ** n / -(n + 2) for n in range(60))


def split_exponent(x: N) -> tuple[N, N]:
    """`n` and `m` such that `x = m * 2^n`, with `m` between sqrt(1/2) and sqrt(2)."""
    bits = x.bits_as(INT32)
    n = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    return n, (bits - (n << 23)).bits_as(FLOAT32)


def log(x: N) -> N:
    tiny = x < SMALLEST
    n, mantissa = split_exponent((x * 2.0**23).where(tiny, x))
    f = mantissa - 1
    exponent = n.to(FLOAT32) - x.like(23).where(tiny, 0)
    small = (f * f).fma(approximate(_log_tail, f, -0.3, 0.42, 8), exponent * LN2_LOW)
    result = exponent.fma(LN2_HIGH, f + small).where(x < math.inf, x)
    return result.where(x > 0, x.like(-math.inf).where(x.equals(0), math.nan))


def log1p(x: N) -> N:
    total = x + 1
    # The quotient undoes the rounding of the sum.
    corrected = log(total) * (x / (total - 1))
    return x.where(total.equals(1) | x.equals(math.inf), corrected)


FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    function.__name__: function for function in (exp, expm1, sigmoid, tanh, erf, log, log1p)
}
