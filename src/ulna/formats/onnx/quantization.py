"""Converts between ONNX's and Ulna's representations of quantized tensors.

In ONNX a quantized tensor is plain integers, and each operator takes the scale and zero point as
further inputs. In Ulna's IR they are part of the tensor's type.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ulna.formats.onnx.node import OnnxNode
from ulna.ir.conditions import require
from ulna.ir.dims import Shape
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, INT32, INT64, UINT8, DType, Quantization, is_integer
from ulna.ops.blocks import DecodeBlocks, repeat_blocks
from ulna.ops.elementwise import Clamp, cast, equal, maximum, minimum, unary, where, widen
from ulna.ops.known import known, precomputed
from ulna.ops.movement import check_axis, reshape
from ulna.ops.quantized import Reinterpret, dequantize, quantize
from ulna.ops.reduction import reduce
from ulna.ops.small_types import convert, decode, is_small_type, small_type_info


def raw_integers(x: Value) -> Value:
    """The plain integers of a quantized tensor."""
    return Reinterpret(None)(x)


def as_quantized(x: Value) -> Value:
    """The quantized tensor whose plain integers `x` is, or else `x` itself."""
    source = x.made_by(Reinterpret)
    return source[1][0] if source and x.quantization is None else x


def attach_quantization(x: Value, quantization: Quantization) -> Value:
    """Attach `quantization` to a tensor of plain integers."""
    if x.data is not None:
        require(x.dtype == quantization.dtype, f"{x.dtype} has a {quantization.dtype} zero point")
        return constant(x.data, quantization=quantization)
    x = as_quantized(x)
    return x if x.quantization == quantization else Reinterpret(quantization)(x)


class QuantParams(NamedTuple):
    """A scale and a zero point: per tensor, per channel along `axis`, or per `block` of it."""

    scale: Value
    zero: Value | None
    axis: int = 1
    block: int = 0

    @staticmethod
    def at(node: OnnxNode, position: int, axis: int = 1, block: int = 0) -> QuantParams:
        """Read the scale from input `position`, and the zero point from the next input."""
        return QuantParams(node.input(position), node.optional(position + 1), axis, block)

    def quantization(self, dtype: DType, shape: Shape) -> Quantization | None:
        """These parameters as part of a tensor type, or None if a type cannot hold them.

        A type holds constant, positive float32 scales, per tensor or per channel.
        """
        if self.block or self.scale.dtype != FLOAT32 or self.scale.rank > 1:
            return None
        scale, zero = known(self.scale), known(decode(self.zero)) if self.zero else np.array(0)
        if scale is None or zero is None or not is_integer(dtype):
            return None
        if not np.all(np.isfinite(scale) & (scale > 0)):
            return None
        if scale.size == 1:
            return Quantization(dtype, scale, zero)
        axis = check_axis(self.axis, len(shape))
        return Quantization(dtype, scale, zero, axis) if shape[axis] == scale.size else None

    def broadcastable(self, parameter: Value, x: Value) -> Value:
        """The scale or the zero point, shaped to broadcast over `x`."""
        if 1 in (parameter.type.size, self.scale.type.size):
            return reshape(parameter, ())
        axis = check_axis(self.axis, x.rank)
        if not self.block:
            return reshape(parameter, (x.shape[axis],) + (1,) * (x.rank - 1 - axis))
        require(self.block > 0 and parameter.rank == x.rank, "it needs a scale for each block")
        return repeat_blocks(parameter, axis, self.block, x.shape[axis])

    def decode(self, x: Value, dtype: DType | None = None) -> Value:
        """Dequantize `x`."""
        dtype = dtype or self.scale.dtype
        x = folded(decode(x))
        if quantization := self.quantization(x.dtype, x.shape):
            return cast(dequantize(attach_quantization(x, quantization)), dtype)
        if (
            self.block
            and self.scale.type.size != 1
            and is_integer(x.dtype)
            and x.dtype.itemsize == 1
        ):
            zero = folded(decode(self.zero)) if self.zero else constant(0, x.dtype)
            blocks = DecodeBlocks(check_axis(self.axis, x.rank), self.block)
            return cast(blocks(x, convert(self.scale, FLOAT32), zero), dtype)
        steps = x
        if self.zero:
            exact = (INT32 if x.dtype.itemsize < 4 else INT64) if is_integer(x.dtype) else FLOAT32
            steps = cast(x, exact) - self.broadcastable(convert(self.zero, exact), x)
        return cast(
            cast(steps, FLOAT32) * self.broadcastable(convert(self.scale, FLOAT32), x), dtype
        )

    def encode(
        self, x: Value, dtype: DType, precision: DType | None = None, saturates: bool = True
    ) -> Value:
        """Quantize `x` to `dtype`. The division by the scale is done in `precision`."""
        quantization = self.quantization(dtype, x.shape)
        if quantization and precision in (None, FLOAT32):
            return raw_integers(quantize(cast(x, FLOAT32), quantization))
        precision = precision or widen(decode(self.scale)).dtype
        steps = widen(cast(x, precision) / self.broadcastable(convert(self.scale, precision), x))
        whole = "int" in dtype.name
        steps = unary("round", cast(steps, FLOAT32)) if whole else steps
        if self.zero:
            steps += self.broadcastable(convert(self.zero, steps.dtype), x)
        if whole and is_small_type(dtype):
            steps = Clamp(int(small_type_info(dtype).min), int(small_type_info(dtype).max))(steps)
        return convert(steps, dtype, saturates)


def folded(x: Value) -> Value:
    """Constant-fold `x` if its direct operands are constants, as for unpacked weights."""
    return precomputed(x) if x.node and all(v.data is not None for v in x.node.inputs) else x


def quantize_dynamically(x: Value) -> tuple[Value, Value, Value]:
    """Quantize `x` to uint8 over its own range, extended to include zero.

    Returns the integers, the scale and the zero point.
    """
    x = cast(x, FLOAT32)
    low = minimum(reduce("min", x, keep=False), 0)
    span = maximum(reduce("max", x, keep=False), 0) - low
    scale = where(equal(span, 0), 1, span / 255)
    zero = unary("round", Clamp(0, 255)(-low / scale))
    return cast(unary("round", x / scale) + zero, UINT8), scale, cast(zero, UINT8)
