"""MediaPipe's custom operators. The first three store their options as a raw C struct."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import numpy as np

from ulna.errors import UnsupportedError
from ulna.flatbuffers import element
from ulna.formats.tflite.context import OperatorContext
from ulna.formats.tflite.operators.common import apply_activation
from ulna.formats.tflite.operators.layers import apply_weights, pads_for, require_rank
from ulna.formats.tflite.options import ActivationOptions
from ulna.formats.tflite.registry import custom
from ulna.ir import dims
from ulna.ir.conditions import require
from ulna.ir.dims import Dim
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, INT32
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.elementwise import binary, cast, equal, unary, where
from ulna.ops.indexing import take
from ulna.ops.movement import concat, expand_dims, iota, pad, reshape, squeeze, transpose
from ulna.ops.pooling import Pool
from ulna.ops.rearrange import stack
from ulna.ops.reduction import ArgExtreme, reduce
from ulna.ops.sampling import GridSample

_SAME = 1
_ACTIVATIONS = ActivationOptions.fused_activation_function.names


def _leading_integers(context: OperatorContext, count: int) -> tuple[int, ...]:
    raw = context.custom_options
    require(len(raw) >= 4 * count, f"expected {4 * count} bytes of options, got {len(raw)}")
    return struct.unpack_from(f"<{count}i", raw)


@custom("Convolution2DTransposeBias")
def convolution_2d_transpose_bias(
    context: OperatorContext, x: Value, weights: Value, bias: Value
) -> Value:
    padding, stride_w, stride_h = _leading_integers(context, 3)
    require_rank(4, x, weights)
    require(min(stride_h, stride_w) > 0, "strides must be positive")
    strides = stride_h, stride_w
    totals = [
        dims.maximum(taps - 1 - (size - 1) % stride, 0) if padding == _SAME else 0
        for size, taps, stride in zip(x.shape[1:3], weights.shape[1:3], strides, strict=True)
    ]
    pads = tuple((total // 2, total - total // 2) for total in totals)
    return apply_weights(context, ConvTranspose(strides, pads, (1, 1)), x, weights, bias)


def _pool(context: OperatorContext, size: Sequence[Dim] | None = None) -> tuple[Pool, str]:
    """The max pool and the activation that the options describe. Without `size` it is unpadded."""
    padding, stride_w, stride_h, width, height, activation = _leading_integers(context, 6)
    window, strides = (height, width), (stride_h, stride_w)
    pads = pads_for(
        "SAME" if size and padding == _SAME else "VALID", size or window, window, strides, (1, 1)
    )
    return Pool("max", window, strides, pads, (1, 1)), element(
        _ACTIVATIONS, activation, "activation"
    )


@custom("MaxPoolingWithArgmax2D")
def max_pooling_with_argmax_2d(context: OperatorContext, x: Value) -> tuple[Value, Value]:
    """The second output is each maximum's index within its window, plus 0.1, as in MediaPipe."""
    require_rank(4, x)
    pool, activation = _pool(context, x.shape[1:3])
    peaks, windows = pool(x), transpose(pool.windows(x, -math.inf), (0, 1, 3, 2, 4, 5))
    taps = reshape(windows, (*peaks.shape[:3], dims.product(pool.window), x.shape[3]))
    places = squeeze(ArgExtreme("max", 3, INT32)(taps), 3)
    return apply_activation(peaks, activation), cast(places, FLOAT32) + 0.1


@custom("MaxUnpooling2D")
def max_unpooling_2d(context: OperatorContext, x: Value, places: Value) -> Value:
    require_rank(4, x, places)
    pool, _ = _pool(context)
    if pool.window != pool.strides:
        raise UnsupportedError("its windows must be as large as its strides")
    (batch, rows, columns, channels), (height, width) = x.shape, pool.window
    taps = iota(height, INT32, 3) * width + iota(width, INT32, 1)
    x, places = (expand_dims(value, 2, 4) for value in (x, cast(places, INT32)))
    spread = where(equal(places, taps), x, 0)
    return reshape(spread, (batch, rows * height, columns * width, channels))


def _sample_bilinear(image: Value, x: Value, y: Value) -> Value:
    """Bilinear samples at pixel coordinates. The image is zero outside."""
    height, width = image.shape[1:3]
    grid = stack([(x * 2 + 1) / width - 1, (y * 2 + 1) / height - 1], -1)
    return GridSample()(image, grid)


@custom("Resampler")
def resampler(context: OperatorContext, image: Value, points: Value) -> Value:
    require_rank(4, image, points)
    return _sample_bilinear(image, points[..., 0], points[..., 1])


def _transform_points(context: OperatorContext, matrix: Value, x: Value, y: Value) -> list[Value]:
    """The 2D points `(x, y)`, transformed by a 4x4 affine matrix."""
    _require_second_version(context)
    rows = reshape(matrix, (4, 4))
    return [x * rows[n, 0] + y * rows[n, 1] + rows[n, 3] for n in (0, 1)]


def _require_second_version(context: OperatorContext) -> None:
    version = context.scope.file.model.operator_codes[context.table.opcode_index].version
    if version != 2:
        raise UnsupportedError(f"only version 2 of it is supported, not {version}")


@custom("TransformLandmarks")
def transform_landmarks(context: OperatorContext, landmarks: Value, matrix: Value) -> Value:
    mapped = _transform_points(context, matrix, landmarks[..., :1], landmarks[..., 1:2])
    return concat([*mapped, landmarks[..., 2:]], -1)


@custom("TransformTensorBilinear")
def transform_tensor_bilinear(context: OperatorContext, image: Value, matrix: Value) -> Value:
    require_rank(4, image)
    height, width = (
        context.named_options.integer(f"output_{side}") for side in ("height", "width")
    )
    x, y = (
        v[None]
        for v in _transform_points(context, matrix, iota(width, FLOAT32), iota(height, FLOAT32, 1))
    )
    inside = (x >= 0) & (x <= image.shape[2] - 1) & (y >= 0) & (y <= image.shape[1] - 1)
    return where(inside[..., None], _sample_bilinear(image, x, y), 0)


@custom("Landmarks2TransformMatrix")
def landmarks_to_transform_matrix(context: OperatorContext, landmarks: Value) -> Value:
    """The matrix that maps an upright crop onto the rotated bounding box of some landmarks."""
    _require_second_version(context)
    options, points = context.named_options, reshape(landmarks, (-1, 3))[:, :2]
    left, right = (points[options.integer(f"{side}_rotation_idx")] for side in ("left", "right"))
    slope = right - left
    angle = options.number("target_rotation_radians") - binary("atan2", slope[1], slope[0])
    cosine, sine = unary("cos", angle), unary("sin", angle)
    back = reshape(stack([cosine, sine, -sine, cosine], 0), (2, 2))
    upright = take(points, constant(options.integers("subset_idxs"), INT32), 0) @ back
    low, high = (reduce(function, upright, [0], keep=False) for function in ("min", "max"))
    crop = np.array([options.integer(f"output_{side}") for side in ("width", "height")], FLOAT32)
    margins = np.array([options.number(f"scale_{axis}") for axis in "xy"], FLOAT32)
    linear = back * ((high - low) * margins / crop)
    shift = back @ ((low + high) * 0.5) - linear @ constant(crop / 2)
    top = concat([pad(linear, [(0, 0), (0, 1)]), shift[:, None]], 1)
    return concat([top, constant(np.eye(4)[2:], FLOAT32)], 0)[None]
