"""An operator for SiLU in float32, and its code."""

from __future__ import annotations

import math

import numpy as np

from ulna.backends.codegen.mathematics import LN2_HIGH, LN2_LOW, polynomial
from ulna.backends.codegen.number import ROUNDER
from ulna.backends.cpu.irbuilder.function import function_of
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.ir.types import FLOAT32, INT32, UINT32, TensorType
from ulna.ops.activations import Activation

# At the lower bound the scale has infinity's exponent, and at the upper one the sigmoid is 1.
_LOWEST_BITS, _HIGHEST_BITS = int(np.float32(-88.7).view(UINT32)), int(np.float32(20).view(INT32))
# The series of `r * coth(r / 2)` in `r^2`, highest first.
_COTH = [-1 / 360, 1 / 6, 2]


class Silu(Activation):
    """`x * sigmoid(slope * x)`, to a few ulps, with few instructions on the multipliers' pipes.

    With `p = r * coth(r / 2)`, `exp(-r)` is `(p - r) / (p + r)`. That needs a much shorter series
    than `exp` itself, and its division merges with the sigmoid's own.
    """

    slope: float

    def infer(self, x: TensorType) -> TensorType:
        return x

    def emit(self, x: Vector) -> Vector:
        # A signed minimum of the bits clamps positive floats, and an unsigned one negative floats.
        # A NaN comes back with the last factor.
        bits = (x if self.slope == 1 else x * self.slope).bits_as(INT32).at_most(_HIGHEST_BITS)
        clamped = bits.bits_as(UINT32).at_most(_LOWEST_BITS).bits_as(FLOAT32)
        rounded = clamped.fma(-1 / math.log(2), ROUNDER + 127)
        n = rounded - (ROUNDER + 127)
        if function_of(x).isa.has_fma:
            # ln 2 happens to be within 2e-9 of a float32, so one unrounded product is enough.
            r = n.fma(math.log(2), clamped)
        else:
            r = n.fma(LN2_LOW, n.fma(LN2_HIGH, clamped))
        scale = (rounded.bits_as(INT32) << 23).bits_as(FLOAT32)
        p = polynomial(_COTH, r * r)
        return x * ((p + r) / (p - r).fma(scale, p + r))
