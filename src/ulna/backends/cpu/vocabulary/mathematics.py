"""Functions of floats. The common ones are float32 vector code, good to a few ulps.

The rest, and all in float64, call the C library for each lane.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from ulna.backends.cpu.vocabulary.function import Variable
from ulna.backends.cpu.vocabulary.vector import Vector, join
from ulna.ir.types import FLOAT32, FLOAT64, INT32, INT64

# Adding this to a float32 rounds it to an integer, which then is in the low bits.
ROUNDER = 1.5 * 2**23
# ln 2 in two parts, the first so short that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_SMALLEST = float(np.finfo(np.float32).tiny)


def library(name: str, *operands: Vector) -> Vector:
    first = operands[0]
    lanes = max(operand.lanes for operand in operands)
    name += "f" if first.dtype == FLOAT32 else ""
    by_lane = zip(*(operand.spread(lanes).split(1) for operand in operands), strict=True)
    k = first.k
    return join([k.result(k.call_text(name, xs[0].type, xs), first.dtype) for xs in by_lane])


@cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Coefficients, highest first, that interpolate at Chebyshev's points: nearly minimax."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return list(series.convert(kind=np.polynomial.Polynomial).coef[::-1])


def _approximate(
    function: Callable[[float], float], x: Vector, low: float, high: float, degree: int
) -> Vector:
    highest, *others = _fit(function, low, high, degree)
    total = x.like(highest)
    for coefficient in others:
        total = total.fma(x, coefficient)
    return total


def _exp_tail(r: float) -> float:
    return sum(r**n / math.factorial(n + 2) for n in range(16))


def _reduced_exp(x: Vector) -> tuple[Vector, Vector]:
    """`q` and `n << 23` such that `exp(x) = (1 + q) * 2^n`."""
    rounded = x.fma(1 / math.log(2), ROUNDER)
    n = rounded - ROUNDER
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    tail = _approximate(_exp_tail, r, -0.35, 0.35, 4)
    return (r * r).fma(tail, r), rounded.bits_as(INT32) << 23


def exp(x: Vector) -> Vector:
    """Results too small to be normal are zero; they would slow all that follows."""
    return _exp_in_range(x.at_least(-87.9).at_most(89))


def _exp_in_range(x: Vector) -> Vector:
    # Rounding the exponent down puts zero and infinity at the two ends of its range.
    rounded = x.fma(1 / math.log(2), -0.49999997) + (ROUNDER + 127)
    n = rounded - (ROUNDER + 127)
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    mantissa = _approximate(_exp_slope, r, 0, math.log(2), 5).fma(r, 1)
    return mantissa * (rounded.bits_as(INT32) << 23).bits_as(FLOAT32)


def _exp_slope(r: float) -> float:
    return math.expm1(r) / r


def _expm1_in_range(x: Vector) -> Vector:
    q, exponent = _reduced_exp(x)
    scale = (exponent + (127 << 23)).bits_as(FLOAT32)
    return q.fma(scale, scale - 1)


def expm1(x: Vector) -> Vector:
    return _expm1_in_range(x.at_least(-20)).where(x < 20, exp(x))


def _exp_of_negative(r: float) -> float:
    return math.exp(-r)


def sigmoid(x: Vector) -> Vector:
    if x.dtype == FLOAT64:
        return 1 / (library("exp", -x) + 1)
    # At the lower bound the scale has infinity's exponent, so the quotient is zero.
    x = x.at_least(-88.7).at_most(20)
    rounded = x.fma(-1 / math.log(2), ROUNDER + 127)
    n = rounded - (ROUNDER + 127)
    r = n.fma(_LN2_LOW, n.fma(_LN2_HIGH, x))
    scale = (rounded.bits_as(INT32) << 23).bits_as(FLOAT32)
    return 1 / _approximate(_exp_of_negative, r, -0.347, 0.347, 5).fma(scale, 1)


def tanh(x: Vector) -> Vector:
    less_one = _expm1_in_range((x.apply("fabs") * -2).at_least(-20))
    return (less_one / (less_one + 2)).apply("copysign", x)


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _log_erfc(x: float) -> float:
    return math.log(math.erfc(x + 2.5))


def erf(x: Vector) -> Vector:
    size = x.apply("fabs").at_most(4)
    near = size * _approximate(_erf_over_x, size * size, 0, 1, 6)
    far = 1 - _exp_in_range(_approximate(_log_erfc, size - 2.5, -1.5, 1.5, 8))
    return far.where(size > 1, near).apply("copysign", x)


def _log_tail(f: float) -> float:
    return sum((-f) ** n / -(n + 2) for n in range(60))


def _split_exponent(x: Vector) -> tuple[Vector, Vector]:
    """`n` and `m` with `x = m * 2^n`, and `m` between the roots of a half and of two."""
    bits = x.bits_as(INT32)
    n = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    return n, (bits - (n << 23)).bits_as(FLOAT32)


def log(x: Vector) -> Vector:
    tiny = x < _SMALLEST
    n, mantissa = _split_exponent((x * 2.0**23).where(tiny, x))
    f = mantissa - 1
    exponent = n.to(FLOAT32) - x.like(23).where(tiny, 0)
    small = (f * f).fma(_approximate(_log_tail, f, -0.3, 0.42, 8), exponent * _LN2_LOW)
    result = exponent.fma(_LN2_HIGH, f + small).where(x < math.inf, x)
    return result.where(x > 0, x.like(-math.inf).where(x.equals(0), math.nan))


def log1p(x: Vector) -> Vector:
    total = x + 1
    # The quotient undoes the rounding of the sum.
    corrected = log(total) * (x / (total - 1))
    return x.where(total.equals(1) | x.equals(math.inf), corrected)


def _sine_tail(square: float) -> float:
    return sum((-square) ** n / -math.factorial(2 * n + 3) for n in range(12))


def _sinusoid(name: str, x: Vector) -> Vector:
    """The argument is reduced in float64, which is exact enough up to a million."""
    shift = 0.5 if name == "cos" else 0.0
    wide, rounder = x.to(FLOAT64), 1.5 * 2**52
    rounded = wide.fma(1 / math.pi, shift) + rounder
    turns = rounded - rounder - shift
    pi_high = float(np.float32(math.pi))
    r = turns.fma(pi_high - math.pi, turns.fma(-pi_high, wide)).to(FLOAT32)
    square = r * r
    sine = (r * square).fma(_approximate(_sine_tail, square, 0, 2.5, 4), r).at_most(1).at_least(-1)
    odd = rounded.bits_as(INT64).to(INT32) << 31
    result = Variable((sine.bits_as(INT32) ^ odd).bits_as(FLOAT32))
    huge = x.apply("fabs") > 1e6
    with x.k.when(huge.any()):
        result.set(library(name, x).where(huge, result.get()))
    return result.get()


def power(x: Vector, y: Vector) -> Vector:
    """Positive bases go through a float64 logarithm, whose error the exponent cannot blow up."""
    lanes = max(x.lanes, y.lanes)
    x, y = x.spread(lanes), y.spread(lanes)
    n, mantissa = _split_exponent(x)
    wide = mantissa.to(FLOAT64)
    s = (wide - 1) / (wide + 1)
    logarithm = n.to(FLOAT64).fma(math.log(2), s * _approximate(_atanh_ratio, s * s, 0, 0.03, 5))
    product = logarithm * y.to(FLOAT64)
    rounded = product.to(FLOAT32)
    coarse = exp(rounded)
    result = Variable(coarse.fma((product - rounded.to(FLOAT64)).to(FLOAT32), coarse))
    usual = (x >= _SMALLEST) & (x < math.inf) & (rounded.apply("fabs") < 87)
    vanishes = x.equals(0) & (y > 0) & x.bits_as(INT32).equals(0)
    result.set(x.where(vanishes, result.get()))
    with x.k.when((~(usual | vanishes)).any()):
        result.set(result.get().where(usual, library("pow", x, y)))
    return result.get()


def _atanh_ratio(square: float) -> float:
    return sum(2 * square**n / (2 * n + 1) for n in range(16))


_VECTORISED: dict[str, Callable[[Vector], Vector]] = {
    **{function.__name__: function for function in (exp, expm1, tanh, erf, log, log1p)},
    "sin": lambda x: _sinusoid("sin", x),
    "cos": lambda x: _sinusoid("cos", x),
}
_EXACT = ("round", "floor", "ceil", "trunc", "sqrt")


def function(name: str, x: Vector) -> Vector:
    """A float function by its name in `ulna.ops.elementwise.UNARY`."""
    if name in _EXACT:
        return x.apply("rint" if name == "round" else name)
    if name == "sigmoid":
        return sigmoid(x)
    if x.dtype == FLOAT32 and name in _VECTORISED:
        return _VECTORISED[name](x)
    return library(name, x)
