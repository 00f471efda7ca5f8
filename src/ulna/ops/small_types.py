"""The small types: floats of up to 8 bits and integers of up to 4, stored one to a byte.

No primitive computes on them. They are decoded with a lookup table, and encoded with integer
arithmetic.
"""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from ulna.ir.conditions import require
from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import FLOAT32, FLOAT64, INT8, INT32, UINT8, DType, is_float
from ulna.ops.elementwise import Bitcast, cast, equal, maximum, minimum, unary, where
from ulna.ops.quantized import Table

PowerRounding = Literal["up", "down", "nearest"]


def is_small_type(dtype: DType) -> bool:
    return dtype.itemsize == 1 and dtype.name not in ("bool", "int8", "uint8")


def small_type_info(dtype: DType) -> Any:
    """The `finfo` or `iinfo` of a small type."""
    import ml_dtypes

    describe: Any = ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo
    return describe(dtype)


class Decode(Op):
    """Convert from a small type to int8 or float32, which is exact."""

    elementwise = True

    def decompose(self, x: Value) -> Value:
        require(is_small_type(x.dtype), "it needs a small type")
        codes = np.arange(256, dtype=np.uint8) & np.uint8(2 ** small_type_info(x.dtype).bits - 1)
        numbers = codes.view(x.dtype).astype(INT8 if "int" in x.dtype.name else FLOAT32)
        return Table()(Bitcast(UINT8)(x), constant(numbers))


class Encode(Op):
    """Convert to the small type `dtype`.

    For an integer type, integers wrap around and floats that are out of range give zero, as in
    ml_dtypes. For a float type, ties round to even. A number that is too large gives the largest
    finite value if `saturates`, and otherwise whatever infinity converts to. `power_rounding`
    applies to float8_e8m0fnu, which holds only powers of two.
    """

    dtype: DType
    saturates: bool = True
    power_rounding: PowerRounding = "up"
    elementwise = True

    def decompose(self, x: Value) -> Value:
        require(is_small_type(self.dtype), f"{self.dtype} is not a small type")
        limits = small_type_info(self.dtype)
        if "int" in self.dtype.name:
            codes = cast(x, INT32)
            if is_float(x.dtype):
                codes = where((codes >= int(limits.min)) & (codes <= int(limits.max)), codes, 0)
            codes &= 2**limits.bits - 1
        else:
            x = x if x.dtype == FLOAT64 else cast(x, FLOAT32)
            codes = self._float(x) if limits.nmant else self._power(x)
            codes = where(equal(x, x), codes, self._code(np.nan))
        return Bitcast(self.dtype)(cast(codes, UINT8))

    def _code(self, number: float) -> int:
        return int(np.array(number, np.float32).astype(self.dtype).view(np.uint8))

    def _capped(self, codes: Value) -> Value:
        greatest = self._code(float(small_type_info(self.dtype).max))
        return where(codes > greatest, greatest if self.saturates else self._code(np.inf), codes)

    def _float(self, x: Value) -> Value:
        small, large = small_type_info(self.dtype), np.finfo(x.dtype)
        size = minimum(unary("abs", x), 2 * float(small.max))
        bias = large.maxexp - 1
        exponent = maximum((_bits(size) >> large.nmant) - bias, small.minexp)
        per_step = Bitcast(x.dtype)((small.nmant + bias - exponent) << large.nmant)
        # A mantissa that rounds up to the next power carries into the exponent by itself.
        steps = cast(unary("round", size * per_step), exponent.dtype)
        codes = self._capped(steps + ((exponent - small.minexp) << small.nmant))
        negative = _bits(x) < 0
        if self._code(-0.0) == 0:
            negative &= codes > 0
        return where(negative, codes | 2 ** (small.bits - 1), codes)

    def _power(self, x: Value) -> Value:
        # The smallest float8_e8m0fnu is subnormal in float32, so its exponent is read from a
        # float64.
        bits, double = _bits(unary("abs", cast(x, FLOAT64))), np.finfo(FLOAT64)
        carry = {"up": 2**double.nmant - 1, "nearest": 2 ** (double.nmant - 1), "down": 0}
        exponent = ((bits + carry[self.power_rounding]) >> double.nmant) - (double.maxexp - 1)
        return self._capped(maximum(exponent + 127, 0))


def _bits(x: Value) -> Value:
    return Bitcast(np.dtype(f"i{x.dtype.itemsize}"))(x)


def decode(x: Value) -> Value:
    """`x` in a dtype that primitives compute on."""
    return Decode()(x) if is_small_type(x.dtype) else x


def convert(
    x: Value, dtype: DType, saturates: bool = True, power_rounding: PowerRounding = "up"
) -> Value:
    """Like `cast`, but either dtype may be a small type."""
    if x.type.real.dtype == dtype:
        return x
    if is_small_type(dtype):
        return Encode(dtype, saturates, power_rounding)(decode(x))
    return cast(decode(x), dtype)
