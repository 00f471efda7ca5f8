"""Convolutions, matrix products, pooling, resizing and normalization."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ulna.errors import UnsupportedError
from ulna.formats.tflite import options as tables
from ulna.formats.tflite.context import OperatorContext
from ulna.formats.tflite.operators.common import (
    apply_activation,
    bias_for,
    sizes,
    stored,
    weights_for,
)
from ulna.formats.tflite.registry import builtin
from ulna.ir.conditions import require
from ulna.ir.dims import Dim
from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import INT32, UINT8, Quantization, is_integer
from ulna.ops.contraction import Conv, FullyConnected, MatMul, same_pads
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.movement import Pads, check_axis, reshape, transposed
from ulna.ops.normalization import L2Normalize, LocalResponseNormalize, LogSoftmax, Softmax
from ulna.ops.pooling import Pool
from ulna.ops.quantized import reinterpreted
from ulna.ops.resize import Convention, Resize

PerAxis = tuple[int, ...]


def require_rank(rank: int, *operands: Value) -> None:
    for operand in operands:
        require(operand.rank == rank, f"expected {rank} axes, got {operand.type.stored}")


def pads_for(
    padding: str, size: Sequence[Dim], kernel: Sequence[Dim], strides: PerAxis, dilations: PerAxis
) -> Pads:
    if padding == "VALID":
        return ((0, 0),) * len(size)
    return same_pads(size, kernel, strides, dilations)


def apply_weights(
    context: OperatorContext, op: Op, x: Value, weights: Value, bias: Value | None
) -> Value:
    weights = weights_for(x, weights)
    quantization = (
        context.output().declared_quantization if x.quantization else context.quantization
    )
    return op(x, weights, *bias_for(x, weights, bias), quantization=quantization)


def _geometry(
    options: tables.Conv2DOptions | tables.DepthwiseConv2DOptions | tables.Conv3DOptions,
) -> tuple[PerAxis, PerAxis]:
    strides = options.stride_h, options.stride_w
    dilations = options.dilation_h_factor, options.dilation_w_factor
    if isinstance(options, tables.Conv3DOptions):
        return (options.stride_d, *strides), (options.dilation_d_factor, *dilations)
    return strides, dilations


def _convolution(
    context: OperatorContext,
    options: tables.Conv2DOptions | tables.DepthwiseConv2DOptions | tables.Conv3DOptions,
    x: Value,
    weights: Value,
    bias: Value | None,
) -> Value:
    strides, dilations = _geometry(options)
    require_rank(len(strides) + 2, x, weights)
    require(weights.shape[-1], "the filter has no channels")
    pads = pads_for(options.padding, x.shape[1:-1], weights.shape[1:-1], strides, dilations)
    channels, depth = x.shape[-1], weights.shape[-1]
    groups = int(channels // depth) if isinstance(channels, int) or depth == 1 else 1
    op = Conv(strides, pads, dilations, groups)
    return apply_activation(
        apply_weights(context, op, x, weights, bias), options.fused_activation_function
    )


@builtin("CONV_2D")
def conv_2d(context: OperatorContext, x: Value, weights: Value, bias: Value | None = None) -> Value:
    return _convolution(context, context.options(tables.Conv2DOptions), x, weights, bias)


@builtin("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(
    context: OperatorContext, x: Value, weights: Value, bias: Value | None = None
) -> Value:
    require(weights.shape[:1] == (1,), "the filter must be [1, height, width, channels]")
    options = context.options(tables.DepthwiseConv2DOptions)
    return _convolution(context, options, x, transposed(weights, (3, 1, 2, 0)), bias)


@builtin("CONV_3D")
def conv_3d(context: OperatorContext, x: Value, weights: Value, bias: Value | None = None) -> Value:
    options = context.options(tables.Conv3DOptions)
    return _convolution(context, options, x, transposed(weights, (4, 0, 1, 2, 3)), bias)


def _transposed_convolution(
    padding: str, shape: Value, x: Value, weights: Value, strides: PerAxis, dilations: PerAxis
) -> ConvTranspose:
    """The transposed convolution of `x`, with pads that give an output of `shape`."""
    require_rank(len(strides) + 2, x, weights)
    size, kernel = sizes(shape, x.rank)[1:-1], weights.shape[1:-1]
    pads = []
    for n, (before, _) in enumerate(pads_for(padding, size, kernel, strides, dilations)):
        uncut = (x.shape[n + 1] - 1) * strides[n] + (kernel[n] - 1) * dilations[n] + 1
        pads.append((before, uncut - before - size[n]))
    return ConvTranspose(strides, tuple(pads), dilations)


@builtin("TRANSPOSE_CONV")
def transpose_conv(
    context: OperatorContext, shape: Value, weights: Value, x: Value, bias: Value | None = None
) -> Value:
    options = context.options(tables.TransposeConvOptions)
    strides = options.stride_h, options.stride_w
    op = _transposed_convolution(options.padding, shape, x, weights, strides, (1, 1))
    return apply_activation(
        apply_weights(context, op, x, weights, bias), options.fused_activation_function
    )


@builtin("CONV_3D_TRANSPOSE")
def conv_3d_transpose(
    context: OperatorContext, shape: Value, weights: Value, x: Value, bias: Value | None = None
) -> Value:
    options = context.options(tables.Conv3DOptions)
    weights = transposed(weights, (3, 0, 1, 2, 4))
    op = _transposed_convolution(options.padding, shape, x, weights, *_geometry(options))
    return apply_activation(
        apply_weights(context, op, x, weights, bias), options.fused_activation_function
    )


def _unshuffled(weights: Value) -> Value:
    """Shuffled weights lie in blocks of 4 rows by 16 columns, with their top bits flipped."""
    if (data := weights.data) is None or data.dtype != UINT8:
        raise UnsupportedError("shuffled weights must be uint8 constants")
    rows, depth = data.shape
    require(rows % 4 == depth % 16 == 0, f"{rows} by {depth} weights are not in blocks of 4 by 16")
    blocks = data.reshape(rows // 4, depth // 16, 4, 16) ^ 0x80
    return constant(blocks.swapaxes(1, 2).reshape(data.shape), quantization=weights.quantization)


@builtin("FULLY_CONNECTED")
def fully_connected(
    context: OperatorContext, x: Value, weights: Value, bias: Value | None = None
) -> list[Value]:
    options = context.options(tables.FullyConnectedOptions)
    require_rank(2, weights)
    rows = x if options.keep_num_dims else reshape(x, (-1, weights.shape[1]))
    is_shuffled = options.weights_format != "DEFAULT"
    weights = _unshuffled(weights) if is_shuffled else weights
    product = apply_weights(context, FullyConnected(), rows, weights, bias)
    result = apply_activation(product, options.fused_activation_function)
    # A shuffled layer's second output is only scratch space for LiteRT's kernel.
    return [result, x] if is_shuffled else [result]


@builtin("BATCH_MATMUL")
def batch_matmul(context: OperatorContext, a: Value, b: Value) -> Value:
    def adjoint(x: Value, wanted: bool) -> Value:
        return transposed(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2)) if wanted else x

    options = context.options(tables.BatchMatMulOptions)
    a, b = adjoint(a, options.adj_x), adjoint(b, options.adj_y)
    if context.dtype == INT32:
        return MatMul()(stored(a), stored(b))
    return apply_weights(context, MatMul(), a, b, None)


def _with_unit_scale(x: Value) -> Value:
    """Give unquantized 8 and 16-bit integers a scale of 1, so that they round as quantized ones."""
    is_plain = x.quantization is None and is_integer(x.dtype) and x.dtype.itemsize <= 2
    return reinterpreted(x, Quantization(x.dtype, 1)) if is_plain else x


def _pool(function: str, context: OperatorContext, x: Value) -> Value:
    options = context.options(tables.Pool2DOptions)
    require_rank(4, x)
    window = options.filter_height, options.filter_width
    strides = options.stride_h, options.stride_w
    pads = pads_for(options.padding, x.shape[1:3], window, strides, (1, 1))
    x, op = _with_unit_scale(x), Pool(function, window, strides, pads, (1, 1))
    result = op(x, quantization=context.quantization or x.quantization)
    return apply_activation(result, options.fused_activation_function)


builtin("AVERAGE_POOL_2D")(partial(_pool, "average"))
builtin("MAX_POOL_2D")(partial(_pool, "max"))
builtin("L2_POOL_2D")(partial(_pool, "l2"))


def _convention(
    options: tables.ResizeBilinearOptions | tables.ResizeNearestNeighborOptions, centred: Convention
) -> Convention:
    if not options.half_pixel_centers:
        return "align_corners" if options.align_corners else "asymmetric"
    if options.align_corners:
        raise UnsupportedError("align_corners and half_pixel_centers exclude each other")
    return centred


@builtin("RESIZE_BILINEAR")
def resize_bilinear(context: OperatorContext, x: Value, size: Value) -> Value:
    convention = _convention(context.options(tables.ResizeBilinearOptions), "half_pixel")
    x = _with_unit_scale(x)
    return Resize((1, 2), sizes(size, 2), "linear", convention)(x, quantization=x.quantization)


@builtin("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest_neighbor(context: OperatorContext, x: Value, size: Value) -> Value:
    options = context.options(tables.ResizeNearestNeighborOptions)
    op = partial(Resize, (1, 2), sizes(size, 2), "nearest")
    convention = _convention(options, "tf_half_pixel_for_nn")
    return op(convention, "round_prefer_ceil" if options.align_corners else "floor")(x)


@builtin("SOFTMAX")
def softmax(context: OperatorContext, x: Value) -> Value:
    op = Softmax(check_axis(-1, x.rank), context.options(tables.SoftmaxOptions).beta)
    return op(x, quantization=context.quantization)


@builtin("LOG_SOFTMAX")
def log_softmax(context: OperatorContext, x: Value) -> Value:
    return LogSoftmax(check_axis(-1, x.rank))(x, quantization=context.quantization)


@builtin("L2_NORMALIZATION")
def l2_normalization(context: OperatorContext, x: Value) -> Value:
    result = L2Normalize((check_axis(-1, x.rank),))(x, quantization=context.quantization)
    return apply_activation(result, context.options(tables.L2NormOptions).fused_activation_function)


@builtin("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(context: OperatorContext, x: Value) -> Value:
    options = context.options(tables.LocalResponseNormalizationOptions)
    window = (check_axis(-1, x.rank),), options.radius, options.radius
    op = LocalResponseNormalize(*window, options.bias, options.alpha, options.beta)
    return op(x, quantization=context.quantization)
