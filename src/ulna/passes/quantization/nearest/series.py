"""Approximations of transcendental functions that give the same bits on every machine."""

from __future__ import annotations

import math

from ulna.ir.nodes import Op, Value
from ulna.ir.types import FLOAT32, INT32
from ulna.ops.elementwise import Bitcast, Clamp, cast


class RationalTanh(Op):
    """Lambert's continued fraction to seven terms, which is within 0.0001 of tanh."""

    def decompose(self, x: Value) -> Value:
        x = Clamp(-4.97, 4.97)(x)
        square = x * x
        numerator = ((square + 378) * square + 17325) * square + 135135
        denominator = ((square * 28 + 3150) * square + 62370) * square + 135135
        return x * numerator / denominator


class RationalSigmoid(Op):
    def decompose(self, x: Value) -> Value:
        return RationalTanh().decompose(x * 0.5) * 0.5 + 0.5


def logarithm(x: Value) -> Value:
    """The natural logarithm of a positive float32, within 0.00001.

    It adds the exponent times log(2) to a series in the mantissa.
    """
    bits = Bitcast(INT32)(x)
    mantissa = Bitcast(FLOAT32)((bits & 0x7FFFFF) | (127 << 23))
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    series = (((square * (2 / 9) + 2 / 7) * square + 2 / 5) * square + 2 / 3) * square + 2
    return cast((bits >> 23) - 127, FLOAT32) * math.log(2) + ratio * series
