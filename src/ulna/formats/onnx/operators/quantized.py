"""QuantizeLinear, DequantizeLinear, and the standard's integer convolutions and matrix products."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.operators.contraction import conv_of, convolve
from ulna.formats.onnx.quantization import (
    QuantParams,
    attach_quantization,
    quantize_dynamically,
    raw_integers,
)
from ulna.formats.onnx.registry import MICROSOFT, operator
from ulna.ir.conditions import require
from ulna.ir.nodes import Value
from ulna.ir.types import INT16, INT32, UINT8, DType, Quantization, is_integer
from ulna.ops.contraction import MatMul, matmul
from ulna.ops.elementwise import cast
from ulna.ops.known import known
from ulna.ops.movement import channels_first, channels_last, pad_with, reshape
from ulna.ops.reduction import reduce


def _quant_params(node: OnnxNode) -> QuantParams:
    return QuantParams.at(node, 1, node.integer("axis", 1), node.integer("block_size", 0))


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain=MICROSOFT)
def _quantize(node: OnnxNode) -> Value:
    params = _quant_params(node)
    dtype = node.dtype("output_dtype", params.zero.dtype if params.zero else UINT8)
    precision = node.dtype("precision") if node.integer("precision", 0) else None
    return params.encode(node.input(0), dtype, precision, node.flag("saturate", True))


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain=MICROSOFT)
def _dequantize(node: OnnxNode) -> Value:
    return _quant_params(node).decode(
        node.input(0), node.dtype("output_dtype", node.input(1).dtype)
    )


@operator("DynamicQuantizeLinear")
def _dynamic_quantize(node: OnnxNode) -> tuple[Value, Value, Value]:
    return quantize_dynamically(node.input(0))


def quantization_at(
    node: OnnxNode, position: int, dtype: DType, axis: int | None = None
) -> Quantization:
    """The scale at input `position` and the zero point after it, both read as constants."""
    zero = node.optional_constant(position + 1)
    dtype = dtype if zero is None else zero.dtype
    return Quantization(dtype, node.constant(position), 0 if zero is None else zero, axis)


def quantized_at(node: OnnxNode, position: int, axis: int | None = None) -> Value:
    """An input as a quantized tensor, with the scale and zero point in the next two inputs.

    `axis` is the channel axis for per-channel scales, and may be negative.
    """
    x = node.input(position)
    axis = axis if axis is None else axis % max(x.rank, 1)
    return attach_quantization(x, quantization_at(node, position + 1, x.dtype, axis))


def bias_of(bias: Value | None, x: Value, w: Value) -> Value | None:
    """An int32 bias as a quantized tensor, whose scale is that of `x` times that of `w`."""
    assert x.quantization and w.quantization
    steps = np.multiply(x.quantization.scale, w.quantization.scale)
    return bias and attach_quantization(bias, Quantization(INT32, steps, 0, bias.rank - 1))


@operator("QLinearConv")
@operator("QLinearConv", domain=MICROSOFT)
def _quantized_conv(node: OnnxNode) -> Value:
    x, w, is_last = quantized_at(node, 0), quantized_at(node, 3, 0), node.flag("channels_last")
    x = channels_first(x) if is_last else x
    bias, target = bias_of(node.optional(8), x, w), quantization_at(node, 6, x.dtype)
    y = convolve(conv_of(node, x, w), x, w, bias, target)
    return raw_integers(channels_last(y) if is_last else y)


@operator("QLinearMatMul")
def _quantized_matmul(node: OnnxNode) -> Value:
    a, b = quantized_at(node, 0, -2), quantized_at(node, 3, -1)
    return raw_integers(
        matmul(a, b, partial(MatMul(), quantization=quantization_at(node, 6, a.dtype)))
    )


def _uniform_zero_point(zero: Value | None) -> int | None:
    """The zero point as an integer if it is constant and uniform, and otherwise None."""
    array: Any = np.array([0]) if zero is None else known(zero)
    return int(array.flat[0]) if array is not None and len(set(array.flat)) == 1 else None


def _require_narrow(*operands: Value) -> None:
    narrow = all(is_integer(x.dtype) and x.dtype.itemsize <= 2 for x in operands)
    require(narrow, "it needs integers of 8 or 16 bits")


def integer_product(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    """`(a - a_zero) @ (b - b_zero)` in int32.

    A zero point may be per tensor, per row of `a` or per column of `b`. `MatMul` takes only a
    constant per-tensor one. Any other is corrected for afterwards, using the other operand's sums.
    """
    _require_narrow(a, b)
    a_fixed, b_fixed = _uniform_zero_point(a_zero), _uniform_zero_point(b_zero)

    def product(a: Value, b: Value) -> Value:
        total = MatMul(a_fixed or 0, b_fixed or 0)(a, b)
        centred = cast(a, INT32) - (a_fixed or 0)
        if a_zero and a_fixed is None:
            by_row = cast(a_zero[:, None] if a_zero.rank == 1 else a_zero, INT32)
            total -= by_row * reduce("add", cast(b, INT32) - (b_fixed or 0), [-2])
            centred -= by_row
        if b_zero and b_fixed is None:
            total -= cast(b_zero, INT32) * reduce("add", centred, [-1])
        return total

    return matmul(a, b, product)


@operator("MatMulInteger")
@operator("MatMulInteger16", domain=MICROSOFT)
def _matmul_integer(node: OnnxNode) -> Value:
    return integer_product(node.input(0), node.input(1), node.optional(2), node.optional(3))


@operator("ConvInteger")
def _conv_integer(node: OnnxNode) -> Value:
    x, w, x_zero, w_zero = node.input(0), node.input(1), node.optional(2), node.optional(3)
    _require_narrow(x, w)
    x_fixed, w_fixed = _uniform_zero_point(x_zero), _uniform_zero_point(w_zero)
    if w_zero and w_fixed is None:
        w = cast(w, INT16) - reshape(cast(w_zero, INT16), (-1,) + (1,) * (w.rank - 1))
    op = dataclasses.replace(conv_of(node, x, w), input_zero=x_fixed or 0, weight_zero=w_fixed or 0)
    if not x_zero or x_fixed is not None:
        return convolve(op, x, w, None)
    # The input zero point is known only at run time. Pad with it explicitly, and subtract its
    # product with the sums of the weights through the bias.
    padded = channels_first(pad_with(channels_last(x), ((0, 0), *op.pads, (0, 0)), x_zero))
    sums = reduce("add", cast(w, INT32) - op.weight_zero, range(1, w.rank), keep=False)
    bias = -reshape(cast(x_zero, INT32), ()) * sums
    return convolve(dataclasses.replace(op, pads=((0, 0),) * len(op.pads)), padded, w, bias)
