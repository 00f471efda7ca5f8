"""Convolutions and matrix products: an integer accumulator, and one `Rescale`."""

from __future__ import annotations

import dataclasses
from typing import TypeAlias

import numpy as np

from ulna.ir.dims import product
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, FLOAT64, INT32, INT64, Array, DType, limits
from ulna.ops.contraction import Conv, ConvTranspose, FullyConnected, MatMul
from ulna.ops.elementwise import cast, unary
from ulna.ops.movement import full
from ulna.passes.quantization.conversion import decode, encode
from ulna.passes.quantization.scaling import rescale, span, sum_dtype
from ulna.passes.quantization.site import Lowered, Site, Stored, is_narrow

Contraction: TypeAlias = Conv | ConvTranspose | FullyConnected | MatMul


def channel_axis(site: Site[Contraction]) -> int:
    """The weights' axis of output channels."""
    return site.operands[1].value.rank - 1 if isinstance(site.op, MatMul) else 0


def has_integer_weights(site: Site[Contraction]) -> bool:
    """Whether the weights are narrow, with one zero point, and a scale at most per channel."""
    weights = site.operands[1].quantization
    if weights is None or weights.dtype.itemsize > 2:
        return False
    one_zero = weights.axis is None or len(set(weights.zero_point)) == 1
    return one_zero and weights.axis in (None, channel_axis(site))


def _weight_zero(weights: Stored) -> int:
    return int(np.ravel(weights.zero)[0])


def _bias_in_steps(bias: Stored, steps: Array) -> Value:
    """The bias in units of the accumulator."""
    stored_so = bias.quantization and not np.any(bias.zero)
    if stored_so and np.allclose(bias.scale, steps, rtol=1e-4, atol=0):
        return bias.value
    return cast(unary("round", cast(decode(bias), FLOAT64) / steps), INT64)


def _accumulator_dtype(site: Site[Contraction]) -> DType:
    """int32 where no input can overflow it, or where both operands are bytes."""
    x, weights = site.operands[:2]
    if x.value.dtype.itemsize == weights.value.dtype.itemsize == 1:
        return INT32
    axis, data = channel_axis(site), weights.value.data
    summed = [axis - 1] if isinstance(site.op, MatMul) else range(1, weights.value.rank)
    largest = max(abs(end - x.zero) for end in limits(x.value.dtype))
    if data is None:
        depth = product(weights.value.shape[n] for n in summed)
        return sum_dtype(largest * span(weights.value.dtype), depth)
    sizes = np.abs(data.astype(np.int32) - _weight_zero(weights)).sum(tuple(summed), np.int64)
    return sum_dtype(largest, int(sizes.max(initial=0)))


def accumulate(site: Site[Contraction], steps: Array) -> Value:
    """The sums of products and the bias, in units of `steps`."""
    x, weights, *rest = site.operands
    op = dataclasses.replace(site.op, input_zero=x.zero, weight_zero=_weight_zero(weights))
    dtype = _accumulator_dtype(site)
    if not rest:
        channels = weights.value.shape[channel_axis(site)]
        return op(x.value, weights.value, *[full([channels], 0, INT64)][: dtype == INT64])
    return op(x.value, weights.value, cast(_bias_in_steps(rest[0], steps), dtype))


def contraction(site: Site[Contraction]) -> Lowered:
    x, weights = site.operands[:2]
    if not (is_narrow(x.quantization) and has_integer_weights(site)):
        return None
    steps = x.scale * np.array(weights.scale)
    total, target = accumulate(site, steps), site.results[0].quantization
    if not (target and is_narrow(target)):
        return encode(cast(total, FLOAT32) * constant(steps, FLOAT32), target, site.rounding)
    if site.rounding == "reference":
        return rescale(total, steps / target.scale, target, "double")
    return rescale(total, steps.astype(FLOAT32) / np.float32(target.scale), target)
