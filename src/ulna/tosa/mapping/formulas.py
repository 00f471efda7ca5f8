"""Float functions that TOSA lacks, as formulas in the operators that it has."""

from __future__ import annotations

import math
from collections.abc import Callable

from ulna.ir.nodes import Value, constant
from ulna.ops.activations import Rsqrt
from ulna.ops.elementwise import cast, equal, maximum, minimum, unary, where
from ulna.passes.rules import applied

# Below this magnitude the usual formulas lose precision, and a short series is accurate.
_SMALL = 2**-8


def _abs(x: Value) -> Value:
    return unary("abs", x)


def _sqrt(x: Value) -> Value:
    return 1 / Rsqrt()(x)


def _round(x: Value) -> Value:
    below = unary("floor", x)
    past, is_odd = x - below, unary("floor", below * 0.5) * 2 < below
    return where((past > 0.5) | (equal(past, 0.5) & is_odd), below + 1, below)


def _sign(x: Value) -> Value:
    return where(x > 0, constant(1, x.dtype), where(x < 0, constant(-1, x.dtype), x))


def _expm1(x: Value) -> Value:
    large = unary("tanh", x * 0.5) * (unary("exp", x) + 1)
    return where(_abs(x) < _SMALL, x + x * x * (0.5 + x / 6), large)


def _log1p(x: Value) -> Value:
    return where(_abs(x) < _SMALL, x - x * x * (0.5 - x / 3), unary("log", x + 1))


def _has_sign_bit(x: Value) -> Value:
    return (x < 0) | (1 / x < 0)


def atan2(y: Value, x: Value) -> Value:
    """A Taylor series on half the angle to the nearer axis, whose tangent is at most 0.42."""
    up, across = _abs(y), _abs(x)
    diagonal = cast(up > 0, x.dtype)
    slope = where(equal(up, across), diagonal, minimum(up, across) / maximum(up, across))
    half = slope / (_sqrt(slope * slope + 1) + 1)
    square, series = half * half, constant(1 / 17, x.dtype)
    for power in range(15, 0, -2):
        series = 1 / power - series * square
    angle = series * half * 2
    angle = where(up > across, math.pi / 2 - angle, angle)
    angle = where(_has_sign_bit(x), math.pi - angle, angle)
    return where(_has_sign_bit(y), -angle, angle)


def _sqrt_one_minus_square(x: Value) -> Value:
    return _sqrt((1 - x) * (1 + x))


def snap_exact_quotient(x: Value) -> Value:
    """If `x` is a quotient, make it exact where it is whole, for a floor or ceiling to follow.

    TOSA divides by multiplying with the reciprocal, and `41 * (1 / 41)` is just below 1.
    """
    if not (divided := applied(x, "div")):
        return x
    nearest = unary("floor", x + 0.5)
    return where(equal(nearest * divided[1], divided[0]), nearest, x)


def _trunc(x: Value) -> Value:
    x = snap_exact_quotient(x)
    return where(x < 0, unary("ceil", x), unary("floor", x))


FORMULAS: dict[str, Callable[[Value], Value]] = {
    "round": _round,
    "sign": _sign,
    "trunc": _trunc,
    "sqrt": _sqrt,
    "expm1": _expm1,
    "log1p": _log1p,
    "tan": lambda x: unary("sin", x) / unary("cos", x),
    "asin": lambda x: atan2(x, _sqrt_one_minus_square(x)),
    "acos": lambda x: atan2(_sqrt_one_minus_square(x), x),
    "atan": lambda x: atan2(x, constant(1, x.dtype)),
    "sinh": lambda x: unary("tanh", x) * unary("cosh", x),
    "cosh": lambda x: (unary("exp", x) + unary("exp", -x)) * 0.5,
    "asinh": lambda x: _sign(x) * unary("log", _abs(x) + _sqrt(x * x + 1)),
    "acosh": lambda x: unary("log", x + _sqrt(x * x - 1)),
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) * 0.5,
}
