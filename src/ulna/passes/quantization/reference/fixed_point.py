"""gemmlowp's fixed-point functions, on int32 tensors that hold 16 or 32-bit numbers.

A number with `n` integer bits has a sign bit, `n` bits before the binary point, and the rest after
it. The integer bits of a product are the sum of those of its factors.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ulna.ir.nodes import Operand, Value, constant
from ulna.ir.types import INT32, Quantization
from ulna.ops.elementwise import Clamp, as_value, equal, maximum, minimum, unary, where
from ulna.ops.quantized import Rescale


def shift_right(x: Value, count: int) -> Value:
    """`x / 2^count`, with ties away from zero."""
    if count == 0:
        return x
    half = (x >> 8 * x.dtype.itemsize - 1) + (1 << count - 1)
    return (x >> count) + (((x & (1 << count) - 1) + half) >> count)


def scale_by(a: Value, multiplier: Operand, exponent: Value, target: Quantization) -> Value:
    """`a * multiplier * 2^(exponent - 31)`, rounded twice, with an exponent of any size."""
    kept = where(exponent < -31, 0, as_value(multiplier, INT32))
    return Rescale("double", target.dtype, target.zero_point)(a, kept, Clamp(-31, 30)(exponent))


def leading_zeros(x: Value) -> Value:
    return unary("leading_zeros", x)


@dataclass(frozen=True)
class FixedPoint:
    """Arithmetic on fixed-point numbers that are `bits` wide."""

    bits: int

    def number(self, real: float, integer_bits: int = 0) -> int:
        """The constant `real` as a fixed-point number with `integer_bits`."""
        fine, cut = round(math.ldexp(abs(real), 31 - integer_bits)), 32 - self.bits
        magnitude = min((fine + (1 << cut >> 1)) >> cut, (1 << self.bits - 1) - 1)
        return magnitude if real >= 0 else -magnitude

    def _scaled(self, a: Value, multiplier: Operand, exponent: Operand) -> Value:
        bounds = (-(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1)
        op = Rescale("single", INT32, bounds=bounds)
        return op(a, as_value(multiplier, INT32), as_value(exponent, INT32))

    def multiply(self, a: Value, b: Operand) -> Value:
        """The saturating, rounding, doubling high multiply."""
        return self._scaled(a, b, 32 - self.bits)

    def shift_left(self, x: Value, count: Value | int) -> Value:
        """`x * 2^count`, saturating."""
        return self._scaled(x, 2**30, count + 1)

    def exp(self, x: Value, integer_bits: int) -> Value:
        """`exp(x)` for `x <= 0`. The result has no integer bits.

        A series covers the part of `x` within -1/4..0, and each higher bit multiplies in a
        constant.
        """
        fraction_bits = self.bits - 1 - integer_bits
        quarter = 1 << fraction_bits - 2
        rest = (x & quarter - 1) - quarter
        result = self._exp_near_zero(self.shift_left(rest, integer_bits))
        for exponent in range(-2, min(integer_bits, 5)):
            smaller = self.multiply(result, self.number(math.exp(-(2.0**exponent))))
            result = where(equal((rest - x) & (1 << fraction_bits + exponent), 0), result, smaller)
        if integer_bits > 5:
            result = where(x < -32 << fraction_bits, 0, result)
        return where(equal(x, 0), self.number(1), result)

    def _exp_near_zero(self, x: Value) -> Value:
        x += self.number(1 / 8)
        square = self.multiply(x, x)
        higher = shift_right(self.multiply(square, square), 2) + self.multiply(square, x)
        series = x + shift_right(self.multiply(higher, self.number(1 / 3)) + square, 1)
        base = self.number(math.exp(-1 / 8))
        return minimum(self.multiply(series, base), self.number(1) - base) + base

    def _two_over_one_plus(self, x: Value) -> Value:
        """`2 / (1 + x)` for `x` in 0..1, with two integer bits, by three Newton-Raphson steps."""
        half = (x >> 1) + self.number(0.5)
        guess = self.multiply(half, self.number(-32 / 17, 2)) + self.number(48 / 17, 2)
        for _ in range(3):
            error = self.number(1, 2) - self.multiply(half, guess)
            guess += self.shift_left(self.multiply(guess, error), 2)
        return guess

    def one_over_one_plus(self, x: Value) -> Value:
        return self.shift_left(self._two_over_one_plus(x), 1)

    def sigmoid(self, x: Value, integer_bits: int) -> Value:
        upper = self.one_over_one_plus(self.exp(-unary("abs", x), integer_bits))
        return where(equal(x, 0), self.number(0.5), where(x > 0, upper, self.number(1) - upper))

    def tanh(self, x: Value, integer_bits: int) -> Value:
        power = self.exp(-unary("abs", x), integer_bits + 1)
        size = self.shift_left(self._two_over_one_plus(power) - self.number(1, 2), 2)
        return unary("sign", x) * size


Q15, Q31 = FixedPoint(16), FixedPoint(32)


def reciprocal(x: Value) -> tuple[Value, Value]:
    """`M` and `e` such that `1 / x = M * 2^(e-31)`, for a positive integer `x`."""
    zeros = leading_zeros(x)
    return Q31.one_over_one_plus((x << zeros) & 2**31 - 1), zeros - 31


def inverse_sqrt(x: Value) -> tuple[Value, Value]:
    """`M` and `e` such that `1 / sqrt(x) = M * 2^(e-31)`. An integer `x` below 1 counts as 1."""
    pairs = ((leading_zeros(x) - 1) >> 1) - 1
    normal = where(pairs < 0, x >> 2, x << pairs * 2)
    half, guess = shift_right(normal >> 1, 1), constant(Q31.number(1, 3), INT32)
    for _ in range(5):
        cube = Q31.shift_left(Q31.multiply(Q31.multiply(guess, guess), guess), 6)
        step = Q31.multiply(guess, Q31.number(1.5, 3)) - Q31.multiply(half, cube)
        guess = Q31.shift_left(step, 3)
    multiplier = Q31.multiply(guess, Q31.number(math.sqrt(0.5))) << maximum(pairs - 11, 0)
    return where(x <= 1, 2**31 - 1, multiplier), minimum(pairs - 11, 0)


def logarithm(x: Value) -> Value:
    """`log(x)` for `x >= 1` with 12 integer bits. The result has 5, and intermediates have 6."""
    multiply, number = Q31.multiply, Q31.number
    root, fourth_root = number(math.sqrt(0.5)), 2**0.25
    # Two ways to write x as a power of two times a mantissa; the smaller mantissa is taken.
    first, second = leading_zeros(x), leading_zeros(multiply(x, root)) - 1
    lowered = Q31.shift_left(multiply(x << first - 1, root), 1)
    mantissa = minimum(lowered, Q31.shift_left(x, second))
    quarter = number(0.25, 6)
    power = maximum(((12 - first) << 25) + quarter, ((12 - second) << 25) - quarter)
    centre = number(1 / fourth_root)
    mean, gap = (mantissa >> 1) + (centre + 1) // 2, (mantissa - centre) * 2
    square = multiply(gap, gap)
    numerator = multiply(gap, mantissa) + multiply(
        multiply(gap, square), number(11 / 240 * fourth_root)
    )
    series = (
        gap + multiply(square, number(fourth_root / 20)) + number(2 / fourth_root - fourth_root)
    )
    denominator = multiply(mean, series) + multiply(gap, number(fourth_root / 4))
    fraction = multiply(shift_right(numerator, 6), Q31.one_over_one_plus(denominator))
    return Q31.shift_left(multiply(power, number(math.log(2))) + fraction, 1)
