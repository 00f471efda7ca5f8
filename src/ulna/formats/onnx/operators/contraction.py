"""Convolutions and matrix products."""

from __future__ import annotations

from ulna.formats.onnx.layout import (
    auto_pad,
    kernel_shape,
    pad_pairs,
    strides_and_dilations,
    window_geometry,
)
from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.registry import operator
from ulna.ir import dims
from ulna.ir.conditions import require, require_equal
from ulna.ir.dims import Dim, Shape
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT64, Quantization, is_integer
from ulna.ops.contraction import Conv, FullyConnected, matmul
from ulna.ops.conv_transpose import ConvTranspose, from_inputs_first
from ulna.ops.elementwise import cast, widen
from ulna.ops.movement import (
    Pads,
    broadcast_to,
    channels_first,
    channels_last,
    move_axis,
    reshape,
    transpose,
)


def conv_of(node: OnnxNode, x: Value, w: Value) -> Conv:
    """The `Conv` that a node's attributes describe. `x` and `w` are channels-first."""
    return Conv(
        *window_geometry(node, x.shape[2:], kernel_shape(node, x, w)), node.integer("group", 1)
    )


def convolve(
    op: Conv, x: Value, w: Value, bias: Value | None, quantization: Quantization | None = None
) -> Value:
    """Apply `op` to channels-first operands, and return a channels-first result."""
    operands = filter(None, (channels_last(x), channels_last(w), bias))
    return channels_first(op(*operands, quantization=quantization))


@operator("Conv")
def _conv(node: OnnxNode) -> Value:
    x, w = node.input(0), node.input(1)
    return convolve(conv_of(node, x, w), x, w, node.optional(2))


@operator("ConvTranspose")
def _conv_transpose(node: OnnxNode) -> Value:
    x, w, groups = node.input(0), node.input(1), node.integer("group", 1)
    kernel = kernel_shape(node, x, w)
    strides, dilations = strides_and_dilations(node, len(kernel))
    require(groups > 0, f"there cannot be {groups} groups")
    require_equal(w.shape[0] % groups, 0, f"{groups} groups do not fit")
    reach = [
        (size - 1) * stride + (taps - 1) * dilation + 1
        for size, stride, taps, dilation in zip(
            x.shape[2:], strides, kernel, dilations, strict=True
        )
    ]
    op = ConvTranspose(strides, _crops(node, x.shape[2:], reach, strides), dilations, groups)
    w = from_inputs_first(w, groups)
    return channels_first(op(*filter(None, (channels_last(x), w, node.optional(2)))))


def _crops(node: OnnxNode, sizes: Shape, reach: list[Dim], strides: tuple[int, ...]) -> Pads:
    """What to crop from both ends of each axis of the full result, whose sizes are `reach`."""
    rank, mode = len(sizes), auto_pad(node)
    extra = node.integers("output_padding", ()) or (0,) * rank
    listed = pad_pairs(node.integers("pads", ()) or (0,) * 2 * rank, rank)
    wanted: Shape = node.integers("output_shape", ())[-rank:]
    require(len(extra) == rank and len(wanted) in (0, rank), f"it has {rank} spatial axes")
    crops = []
    for n in range(rank):
        if not wanted and not mode.startswith("SAME"):
            before, after = (0, 0) if mode == "VALID" else listed[n]
            crops.append((before, after - extra[n]))
            continue
        excess = reach[n] - (wanted[n] if wanted else sizes[n] * strides[n])
        total = dims.maximum(excess + extra[n], 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        crops.append((before, excess - before))
    return tuple(crops)


@operator("MatMul")
def _matmul(node: OnnxNode) -> Value:
    a, b = node.input(0), node.input(1)
    require(a.rank and b.rank, "each operand needs an axis")
    return cast(matmul(a, b), a.dtype)


def gemm_operands(node: OnnxNode, a: Value, b: Value) -> tuple[Value, Value]:
    """Apply transA and transB, giving `a` as `[rows, depth]` and `b` as `[columns, depth]`."""
    require(a.rank >= 1 and b.rank == 2, "it needs a vector or more, and a matrix")
    a = move_axis(a, -1, -2) if node.flag("transA") and a.rank > 1 else a
    return a, b if node.flag("transB") else transpose(b, (1, 0))


@operator("Gemm")
def _gemm(node: OnnxNode) -> Value:
    node.ignore("broadcast")
    a, weights = gemm_operands(node, node.input(0), node.input(1))
    alpha, beta, columns = node.real("alpha", 1.0), node.real("beta", 1.0), weights.shape[0]
    c = node.optional(2) if beta else None
    if alpha == beta == 1 and c and c.shape in ((columns,), (1, columns)):
        return FullyConnected()(a, weights, reshape(c, [columns]))
    y = _scaled(FullyConnected()(widen(a), widen(weights)), alpha)
    if c:
        term = broadcast_to(_scaled(widen(c), beta), y.shape)
        dtype = FLOAT64 if FLOAT64 in (y.dtype, term.dtype) else y.dtype
        y = cast(y, dtype) + cast(term, dtype)
    return cast(y, a.dtype)


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return (cast(x, FLOAT64) if is_integer(x.dtype) and factor % 1 else x) * factor
