"""Conversions between quantized and float tensors, and the integer primitives for lowering them."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from ulna.ir.conditions import require
from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Array,
    DType,
    Quantization,
    TensorType,
    is_integer,
    limits,
)
from ulna.ops.elementwise import broadcast_shapes, cast

Scheme = Literal["float", "double", "single", "float64"]


class Convert(Op):
    """Quantize, dequantize or requantize: the operand's and the result's types say which.

    With `through_floats`, requantizing must give the same bits as dequantizing and then quantizing.

    `literal` marks the quantization of floats that the model's own engine really computes, as in
    TFLite. It is false in ONNX's QDQ format, where the floats between two conversions are only a
    notation for an integer operator.
    """

    through_floats: bool = False
    literal: bool = False
    elementwise = True

    def decompose(self, x: Value) -> Value:
        return x


class RawIntegers(Op):
    """The elementwise `op`, in the cases where LiteRT's kernel does not rescale its operands.

    That kernel compares the stored integers whatever their scales, or adds int16 tensors with
    power-of-two scales after a rounding shift. Reference rounding does the same. Nearest rounding
    just computes `op`.
    """

    op: Op
    elementwise = True

    def decompose(self, a: Value, b: Value) -> Value:
        return self.op(a, b)


class Reinterpret(Op):
    """Attach another quantization to the same stored integers, or remove it."""

    quantization: Quantization | None
    takes_quantized_types = True

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.shape, x.dtype, self.quantization)

    def evaluate(self, x: Array) -> Array:
        return x


class Recenter(Op):
    """`x + offset` as `dtype`, to add or remove a zero point. The caller ensures that it fits."""

    dtype: DType
    offset: int = 0
    elementwise = True

    def infer(self, x: TensorType) -> TensorType:
        require(is_integer(x.dtype) and x.dtype.itemsize <= 4, "it needs integers up to 32 bits")
        require(is_integer(self.dtype) or self.dtype == FLOAT32, "it cannot give {}", self.dtype)
        return TensorType(x.shape, self.dtype)

    def evaluate(self, x: Array) -> Array:
        return x.astype(np.int64) + self.offset

    def decompose(self, x: Value) -> Value:
        wide = cast(x, INT64 if self.dtype.itemsize == 8 else INT32)
        return cast(wide + self.offset if self.offset else wide, self.dtype)


class Rescale(Op):
    """Requantize `a`: scale it, round it, add `zero_point`, and clamp to `bounds` or to `dtype`.

    | Scheme  | Operands after `a`    | Rounded value, for a scale of `M * 2^(e-31)`       |
    |---------|-----------------------|----------------------------------------------------|
    | float   | float32 scale         | `float32(a) * scale`, ties to even                 |
    | float64 | float64 scale         | `a * scale` in float64, ties away from zero        |
    | single  | int32 `M`, int32 `e`  | `(a * M + 2^(30-e)) >> (31-e)`                     |
    | double  | int32 `M`, int32 `e`  | `((a << max(e,0)) * M + 2^30) >> 31`, then divided |
    |         |                       | by `2^max(-e,0)`, ties away from zero              |

    `a` is int32 or int64. The two float schemes also take float32, and treat NaN as zero. The
    integer schemes, "single" and "double", are named for how often they round. They compute in
    wrapping int64, and need `-31 <= e <= 30`.
    """

    scheme: Scheme
    dtype: DType
    zero_point: int = 0
    bounds: tuple[int, int] | None = None
    elementwise = True

    @property
    def range(self) -> tuple[int, int]:
        return self.bounds or limits(self.dtype)

    def infer(self, a: TensorType, *scale: TensorType) -> TensorType:
        expected = {"float": [FLOAT32], "float64": [FLOAT64]}.get(self.scheme, [INT32, INT32])
        require([s.dtype for s in scale] == expected, "the scale must be {}", expected)
        sources = (INT32, INT64, FLOAT32) if len(scale) == 1 else (INT32, INT64)
        require(a.dtype in sources, "the {} scheme does not take {}", self.scheme, a.dtype)
        require(is_integer(self.dtype), "the result must be an integer")
        (least, greatest), (low, high) = limits(self.dtype), self.range
        require(least <= low <= high <= greatest < 2**31, "the bounds must fit it and int32")
        return TensorType(broadcast_shapes(a.shape, *(s.shape for s in scale)), self.dtype)

    def evaluate(self, a: Array, *scale: Array) -> Any:
        low, high = self.range
        rounded = self._real(a, *scale) if len(scale) == 1 else self._fixed(a, *scale)
        return np.clip(rounded, low - self.zero_point, high - self.zero_point) + self.zero_point

    def _real(self, a: Array, scale: Array) -> Array:
        scaled = np.nan_to_num(a.astype(scale.dtype) * scale).astype(np.float64)
        if self.scheme == "float":
            return np.asarray(np.rint(scaled))
        whole = np.trunc(scaled)
        return np.asarray(whole + np.trunc(2 * (scaled - whole)))

    def _fixed(self, a: Array, multiplier: Array, exponent: Array) -> Any:
        a, exponent = a.astype(np.int64), exponent.astype(np.int64)
        if self.scheme == "single":
            return (a * multiplier + (1 << (30 - exponent))) >> (31 - exponent)
        high = ((a << np.maximum(exponent, 0)) * multiplier + 2**30) >> 31
        shift = np.maximum(-exponent, 0)
        return np.sign(high) * ((np.abs(high) + ((1 << shift) >> 1)) >> shift)


class Table(Op):
    """A lookup table with an entry for every value of an 8 or 16-bit `x`, from the lowest up."""

    def infer(self, x: TensorType, table: TensorType) -> TensorType:
        require(is_integer(x.dtype) and x.dtype.itemsize <= 2, "it needs 8 or 16-bit integers")
        require(table.shape == (256**x.dtype.itemsize,), "it needs an entry for every value")
        return TensorType(x.shape, table.dtype)

    def evaluate(self, x: Array, table: Array) -> Any:
        return table[x.astype(np.int32) - limits(x.dtype)[0]]


def quantize(x: Value, quantization: Quantization) -> Value:
    return x if x.quantization == quantization else Convert()(x, quantization=quantization)


def dequantize(x: Value) -> Value:
    return x if x.quantization is None else Convert()(x)


def reinterpreted(x: Value, quantization: Quantization | None) -> Value:
    """`Reinterpret`, but a constant is folded at once, so that the result has `data` too."""
    if x.quantization == quantization:
        return x
    if x.data is None:
        return Reinterpret(quantization)(x)
    return constant(x.data, quantization=quantization)
