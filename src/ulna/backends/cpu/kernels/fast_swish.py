"""An operator for SiLU and GELU in lower precision, and its code."""

from __future__ import annotations

import math

from ulna.backends.codegen.mathematics import polynomial
from ulna.backends.codegen.number import ROUNDER
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.ir.types import FLOAT32, INT32, TensorType
from ulna.ops.activations import Activation

# The bits of 255.0, which as a biased exponent encodes infinity.
_LARGEST_EXPONENT = 0x437F0000
# The minimax cubic for 2^r within a half of zero that is exact there. Its error is 1e-4.
_EXP2 = [0.05500857, 0.2422118, 0.6932831, 1]


class FastSwish(Activation):
    """`x * sigmoid(x * p(x^2))`, to about 1e-4. `slope` has `p`'s coefficients, highest first."""

    slope: tuple[float, ...]

    def infer(self, x: TensorType) -> TensorType:
        return x

    def emit(self, x: Vector) -> Vector:
        exponent = x.fma(polynomial([-c / math.log(2) for c in self.slope], x * x), 127)
        # Clamping the bits leaves the multipliers' pipes free. A NaN comes back with the dividend.
        exponent = exponent.bits_as(INT32).at_least(0).at_most(_LARGEST_EXPONENT).bits_as(FLOAT32)
        rounded = exponent + ROUNDER
        fraction = exponent - (rounded - ROUNDER)
        scale = (rounded.bits_as(INT32) << 23).bits_as(FLOAT32)
        return x / polynomial(_EXP2, fraction).fma(scale, 1)
