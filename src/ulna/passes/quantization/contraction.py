"""Convolutions and matrix products: an integer accumulator, and one `Rescale`."""

from __future__ import annotations

import dataclasses
from typing import TypeAlias

import numpy as np

from ulna.ir.dims import product
from ulna.ir.nodes import Value, constant
from ulna.ir.types import (
    FLOAT32,
    FLOAT64,
    INT16,
    INT32,
    INT64,
    UINT8,
    Array,
    DType,
    Quantization,
    limits,
)
from ulna.ops.contraction import Conv, FullyConnected, MatMul
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.elementwise import cast
from ulna.ops.known import known
from ulna.ops.movement import full
from ulna.passes.quantization.conversion import decode, encode
from ulna.passes.quantization.scaling import in_float32, rescale, rescale_wide, span, sum_dtype
from ulna.passes.quantization.site import Lowered, Site, Stored, is_narrow

Contraction: TypeAlias = Conv | ConvTranspose | FullyConnected | MatMul


def channel_axis(op: Contraction, weights: Stored) -> int:
    """The weights' axis of output channels."""
    return weights.value.rank - 1 if isinstance(op, MatMul) else 0


def summed_axes(op: Contraction, weights: Stored) -> tuple[int, ...]:
    rank = weights.value.rank
    return (rank - 2,) if isinstance(op, MatMul) else tuple(range(1, rank))


def are_integer_weights(op: Contraction, weights: Stored) -> bool:
    """Whether they are narrow, with one zero point, and at most a scale for each channel."""
    held = weights.quantization
    if held is None or held.dtype.itemsize > 2:
        return False
    return held.axis is None or (
        held.axis == channel_axis(op, weights) and len(set(weights.zero)) == 1
    )


def weight_zero(weights: Stored) -> int:
    return int(weights.zero[0] if isinstance(weights.zero, tuple) else weights.zero)


def _with_one_zero(weights: Stored) -> Stored:
    """Bytes that have a zero point for each channel are centred, in 16 bits."""
    held = weights.quantization
    if not held or held.axis is None or held.dtype.itemsize > 1 or len(set(held.zero_point)) == 1:
        return weights
    centred = cast(weights.value, INT16) - held.arrays(weights.value.rank)[1]
    return Stored(centred, Quantization(INT16, held.scale, 0, held.axis))


def bias_in_steps(bias: Stored, steps: Array) -> Value | None:
    """The bias in units of the accumulator, if that can hold it."""
    integral = bias.quantization and bias.value.dtype in (INT32, INT64) and not np.any(bias.zero)
    if integral and np.allclose(bias.scale, steps, rtol=1e-4, atol=0):
        return bias.value
    real = known(decode(bias))
    if real is None:
        return None
    with np.errstate(all="ignore"):
        whole = np.rint(real.astype(FLOAT64) / steps)
    return constant(whole, INT32) if np.all(np.abs(whole) < 2**30) else None


def _accumulator_dtype(op: Contraction, x: Stored, weights: Stored, bias: Value | None) -> DType:
    """int32 where no input can overflow it."""
    axes, largest = summed_axes(op, weights), max(abs(n - x.zero) for n in limits(x.value.dtype))
    depth = product(weights.value.shape[axis] for axis in axes)
    on_bytes = x.value.dtype.itemsize == weights.value.dtype.itemsize == 1
    # Converters choose scales under which an int32 bias on bytes fits.
    if on_bytes and not (bias and bias.dtype == INT64):
        if not isinstance(depth, int) or sum_dtype(largest * span(UINT8), depth) == INT32:
            return INT32
        bias = None
    data, offsets = known(weights.value), known(bias) if bias else np.zeros(())
    if data is None or offsets is None:
        return INT64 if bias else sum_dtype(largest * span(weights.value.dtype), depth)
    sizes = np.abs(data.astype(INT32) - weight_zero(weights)).sum(axes, FLOAT64)
    return INT32 if np.all(sizes * largest + np.abs(offsets.astype(FLOAT64)) < 2**31) else INT64


def accumulate(op: Contraction, x: Stored, weights: Stored, bias: Value | None = None) -> Value:
    """The sums of the products of the centred integers, plus `bias`."""
    dtype = _accumulator_dtype(op, x, weights, bias)
    if dtype == INT64 and not bias:
        bias = full([weights.value.shape[channel_axis(op, weights)]], 0, INT64)
    op = dataclasses.replace(op, input_zero=x.zero, weight_zero=weight_zero(weights))
    return op(x.value, weights.value, *([cast(bias, dtype)] if bias else []))


def _rescaled_as_litert(site: Site[Contraction], total: Value) -> Value:
    op, (x, weights, *bias), target = site.op, site.operands, site.target
    factor = x.scale * np.array(weights.scale) / target.scale
    if isinstance(op, FullyConnected) and weights.value.dtype.itemsize == 1:
        return rescale(total, factor, target, "float64")
    narrow_bias = isinstance(op, Conv | ConvTranspose) and bias and bias[0].value.dtype == INT32
    if x.value.dtype.itemsize == 1 or narrow_bias:
        return rescale(total, factor, target, "double")
    return rescale_wide(total, factor, target)


def contraction(site: Site[Contraction]) -> Lowered:
    op, (x, weights, *bias), target = site.op, site.operands, site.results[0].quantization
    weights = _with_one_zero(weights)
    if not (is_narrow(x.quantization) and are_integer_weights(op, weights)):
        return None
    steps = x.scale * np.array(weights.scale)
    offsets = [bias_in_steps(vector, steps) for vector in bias]
    if not is_narrow(target) or None in offsets:
        real = cast(accumulate(op, x, weights), FLOAT32) * constant(steps, FLOAT32)
        return encode(sum(map(decode, bias), real), target, site.rounding)
    total = accumulate(op, x, weights, *offsets)
    if site.rounding == "reference":
        return _rescaled_as_litert(site, total)
    return rescale(total, in_float32(steps, over=site.target.scale), site.target)
