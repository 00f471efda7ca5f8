"""MediaPipe's custom operators. The first three have a C struct for their options."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import numpy as np

from ulna.errors import UnsupportedError
from ulna.flatbuffers import element
from ulna.formats.tflite.call import Call, custom
from ulna.formats.tflite.operators.common import activated
from ulna.formats.tflite.operators.layers import contracted, pads_for, require_rank
from ulna.formats.tflite.options import Activated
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
_ACTIVATIONS = Activated.fused_activation_function.names


def _leading_integers(call: Call, count: int) -> tuple[int, ...]:
    raw = call.custom_options
    require(len(raw) >= 4 * count, f"expected {4 * count} bytes of options, got {len(raw)}")
    return struct.unpack_from(f"<{count}i", raw)


@custom("Convolution2DTransposeBias")
def convolution_2d_transpose_bias(call: Call, x: Value, weights: Value, bias: Value) -> Value:
    padding, stride_w, stride_h = _leading_integers(call, 3)
    require_rank(4, x, weights)
    require(min(stride_h, stride_w) > 0, "strides must be positive")
    strides = stride_h, stride_w
    totals = [
        dims.maximum(taps - 1 - (size - 1) % stride, 0) if padding == _SAME else 0
        for size, taps, stride in zip(x.shape[1:3], weights.shape[1:3], strides, strict=True)
    ]
    pads = tuple((total // 2, total - total // 2) for total in totals)
    return contracted(call, ConvTranspose(strides, pads, (1, 1)), x, weights, bias)


def _pool(call: Call, size: Sequence[Dim] | None = None) -> tuple[Pool, str]:
    """The pooling of an image of `size`, and its activation. Without a size it has no padding."""
    padding, stride_w, stride_h, width, height, activation = _leading_integers(call, 6)
    window, strides = (height, width), (stride_h, stride_w)
    pads = pads_for(
        "SAME" if size and padding == _SAME else "VALID", size or window, window, strides, (1, 1)
    )
    return Pool("max", window, strides, pads, (1, 1)), element(
        _ACTIVATIONS, activation, "activation"
    )


@custom("MaxPoolingWithArgmax2D")
def max_pooling_with_argmax_2d(call: Call, x: Value) -> tuple[Value, Value]:
    """The second result is each maximum's place within its window, plus a tenth."""
    require_rank(4, x)
    pool, activation = _pool(call, x.shape[1:3])
    peaks, windows = pool(x), transpose(pool.windows(x, -math.inf), (0, 1, 3, 2, 4, 5))
    taps = reshape(windows, (*peaks.shape[:3], dims.product(pool.window), x.shape[3]))
    places = squeeze(ArgExtreme("max", 3, INT32)(taps), 3)
    return activated(peaks, activation), cast(places, FLOAT32) + 0.1


@custom("MaxUnpooling2D")
def max_unpooling_2d(call: Call, x: Value, places: Value) -> Value:
    require_rank(4, x, places)
    pool, _ = _pool(call)
    if pool.window != pool.strides:
        raise UnsupportedError("its windows must be as large as its strides")
    (batch, rows, columns, channels), (height, width) = x.shape, pool.window
    taps = iota(height, INT32, 3) * width + iota(width, INT32, 1)
    x, places = (expand_dims(value, 2, 4) for value in (x, cast(places, INT32)))
    spread = where(equal(places, taps), x, 0)
    return reshape(spread, (batch, rows * height, columns * width, channels))


def _sampled(image: Value, x: Value, y: Value) -> Value:
    """Bilinear samples at pixel coordinates. The image is zero outside."""
    height, width = image.shape[1:3]
    grid = stack([(x * 2 + 1) / width - 1, (y * 2 + 1) / height - 1], -1)
    return GridSample()(image, grid)


@custom("Resampler")
def resampler(call: Call, image: Value, points: Value) -> Value:
    require_rank(4, image, points)
    return _sampled(image, points[..., 0], points[..., 1])


def _mapped(call: Call, matrix: Value, x: Value, y: Value) -> list[Value]:
    """Points of the plane, through a 4x4 matrix."""
    _require_second_version(call)
    rows = reshape(matrix, (4, 4))
    return [x * rows[n, 0] + y * rows[n, 1] + rows[n, 3] for n in (0, 1)]


def _require_second_version(call: Call) -> None:
    version = call.scope.file.model.operator_codes[call.table.opcode_index].version
    if version != 2:
        raise UnsupportedError(f"only version 2 of it is supported, not {version}")


@custom("TransformLandmarks")
def transform_landmarks(call: Call, landmarks: Value, matrix: Value) -> Value:
    mapped = _mapped(call, matrix, landmarks[..., :1], landmarks[..., 1:2])
    return concat([*mapped, landmarks[..., 2:]], -1)


@custom("TransformTensorBilinear")
def transform_tensor_bilinear(call: Call, image: Value, matrix: Value) -> Value:
    require_rank(4, image)
    height, width = (call.named_options.integer(f"output_{side}") for side in ("height", "width"))
    x, y = (v[None] for v in _mapped(call, matrix, iota(width, FLOAT32), iota(height, FLOAT32, 1)))
    inside = (x >= 0) & (x <= image.shape[2] - 1) & (y >= 0) & (y <= image.shape[1] - 1)
    return where(inside[..., None], _sampled(image, x, y), 0)


@custom("Landmarks2TransformMatrix")
def landmarks_to_transform_matrix(call: Call, landmarks: Value) -> Value:
    """The matrix that maps an upright crop onto the turned box round some of the landmarks."""
    _require_second_version(call)
    options, points = call.named_options, reshape(landmarks, (-1, 3))[:, :2]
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
