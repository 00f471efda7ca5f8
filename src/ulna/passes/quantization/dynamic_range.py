"""Dynamic-range quantization: with 8-bit weights, float activations are quantized at run time."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from ulna.ir.dims import static
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, INT64, UINT8, Quantization
from ulna.ops.contraction import Conv, FullyConnected, MatMul
from ulna.ops.elementwise import cast, maximum, minimum, unary
from ulna.ops.known import known
from ulna.ops.movement import pad
from ulna.ops.reduction import Reduce
from ulna.passes.quantization.contraction import (
    accumulate,
    are_integer_weights,
    channel_axis,
    summed_axes,
    weight_zero,
)
from ulna.passes.quantization.conversion import to_real, to_stored
from ulna.passes.quantization.scaling import rescale
from ulna.passes.quantization.site import Lowered, Site, StoredTensor

_BYTES = Quantization(UINT8, 1)
# With fewer weights, or fewer outputs for each activation, quantizing costs more than it saves.
_LEAST_WEIGHTS, _LEAST_OUTPUTS = 1 << 14, 64
# A convolution uses its weights for every pixel, so it needs only enough of them for each output.
_LEAST_CONV_DEPTH = 64


def is_worth_quantizing(op: Conv | FullyConnected | MatMul, weights: StoredTensor) -> bool:
    if not are_integer_weights(op, weights) or weights.value.dtype.itemsize > 1:
        return False
    if known(weights.value) is None:
        return False
    shape = static(weights.value.shape)
    outputs = shape[channel_axis(op, weights)] // (op.groups if isinstance(op, Conv) else 1)
    is_deep = isinstance(op, Conv) and math.prod(shape[1:]) >= _LEAST_CONV_DEPTH
    return (is_deep or math.prod(shape) >= _LEAST_WEIGHTS) and outputs >= _LEAST_OUTPUTS


def dynamic_product(op: Conv | FullyConnected | MatMul, x: Value, weights: StoredTensor) -> Value:
    """The product, with each row or image of `x` quantized to uint8 by its own range.

    That range is widened to include zero.
    """
    axes = tuple(range(1, x.rank)) if isinstance(op, Conv) else (x.rank - 1,)
    low, high = minimum(Reduce("min", axes)(x), 0), maximum(Reduce("max", axes)(x), 0)
    scale = maximum((high - low) * (1 / 255), np.finfo(FLOAT32).tiny)
    zero = unary("round", -low / scale)
    if isinstance(op, Conv):
        x = pad(x, ((0, 0), *op.pads, (0, 0)))
        op = dataclasses.replace(op, pads=((0, 0),) * len(op.pads))
    total = accumulate(
        op, StoredTensor(rescale(x * (1 / scale) + zero, 1, _BYTES), _BYTES), weights
    )
    data = np.asarray(known(weights.value))
    summed = summed_axes(op, weights)
    sums = data.sum(summed, INT64, keepdims=isinstance(op, MatMul))
    sums -= weight_zero(weights) * math.prod(data.shape[axis] for axis in summed)
    centred = total - cast(zero, total.dtype) * constant(sums, total.dtype)
    return cast(centred, FLOAT32) * scale * constant(weights.scale, FLOAT32)


def dynamic_range(site: Site[Conv | FullyConnected | MatMul]) -> Lowered:
    x, weights, *bias = site.operands
    if x.quantization or not is_worth_quantizing(site.op, weights):
        return None
    real = sum(map(to_real, bias), dynamic_product(site.op, x.value, weights))
    return to_stored(real, site.results[0].quantization, site.rounding)
