"""MediaPipe's custom operators. Their options are C structs."""

from __future__ import annotations

import struct

from ulna.formats.tflite.call import Call, custom
from ulna.formats.tflite.operators.layers import contracted, require_rank
from ulna.ir import dims
from ulna.ir.conditions import require
from ulna.ir.nodes import Value
from ulna.ops.contraction import ConvTranspose

_SAME = 1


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
