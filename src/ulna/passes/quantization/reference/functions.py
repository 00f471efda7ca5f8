"""Unary functions on 8 or 16 bits, each as a lookup table of LiteRT's result for every input."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ulna.ir.nodes import Op, Value
from ulna.ir.types import FLOAT32, FLOAT64, INT16, INT32, INT64, Array, Quantization
from ulna.ops.activations import Gelu, HardSwish, Rsqrt
from ulna.ops.elementwise import Unary, as_value, where
from ulna.ops.recurrent import SIGMOID, TANH
from ulna.passes.quantization.conversion import round_away
from ulna.passes.quantization.reference.fixed_point import Q15, inverse_sqrt, scale_by, shift_right
from ulna.passes.quantization.scaling import (
    ACCUMULATOR,
    float32_product,
    quantize_multiplier,
    reduce_multiplier,
    rescale,
)
from ulna.passes.quantization.site import Lowered, Site, StoredTensor
from ulna.passes.quantization.tables import (
    evaluate_function,
    every_value,
    fits_lookup_table,
    look_up,
    saturate_steps,
)


def _rounded(x: Array) -> Array:
    return evaluate_function(round_away, x)


def _as_libm(function: Callable[[Array], Array], x: Array) -> Any:
    """`function` as the C library computes it on float32, assuming that it rounds correctly."""
    return function(x.astype(FLOAT64)).astype(FLOAT32)


def _in_float32(op: Op, x: Array, target: Quantization) -> Any:
    match op:
        case Unary("sigmoid"):
            return 1 / (1 + _as_libm(np.exp, -x))
        case Unary("log"):
            return np.where(x > 0, _as_libm(np.log, x), np.float32(-32768 * target.scale))
        case Rsqrt():
            return np.where(x > 0, 1 / np.sqrt(x), np.float32(32767 * target.scale))
        case Gelu(approximate=True):
            inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
            return 0.5 * x * (1 + _as_libm(np.tanh, inner))
        case Gelu():
            return 0.5 * x * _as_libm(np.vectorize(math.erfc), x * -math.sqrt(0.5))
    return _as_libm(lambda wide: evaluate_function(op, wide), x)


def interpolated(function: Callable[[Array], Array], ends: Array, output_span: Array) -> Array:
    """LiteRT's int16 lookup, expanded to all 65,536 inputs.

    It interpolates linearly between 513 samples over the range `ends`. Each sample is biased by
    half of the interpolation error at the midpoint of its segment.
    """
    step, inverse = (ends[1] - ends[0]) / 512, 65536 / output_span
    positions = ends[0] + np.arange(513, dtype=ends.dtype) * step
    exact, middle = (
        function(positions) * inverse,
        _rounded(function(positions[:-1] + step / 2) * inverse),
    )
    samples = _rounded(exact)
    samples[:-1] -= _rounded((_rounded((exact[1:] + samples[:-1]) / 2) - middle) / 2)
    samples[-1:] = _rounded(function(ends[1:]) * inverse)
    # Past the range of float32 the error is NaN, and the sample itself is kept.
    samples = saturate_steps(np.where(np.isnan(samples), exact, samples), Quantization(INT16, 1))
    rises = np.diff(samples).astype(INT32)[:, None] * np.arange(128)
    return np.asarray(samples[:-1, None] + ((rises + 64) >> 7)).astype(INT16).ravel()


def _sigmoid_samples() -> Array:
    """LiteRT's 16-bit table of `sigmoid(n / 24)`, biased to halve the interpolation error."""
    exact, middle, after = (65536 / (1 + np.exp(-(np.arange(256) + n) / 24)) for n in (0, 0.5, 1))
    return np.asarray([*np.rint(exact + (middle - (exact + after) / 2) / 2)[:-1], 65535], INT64)


def _sigmoid_or_tanh(op: Op, x: StoredTensor) -> Any:
    """Both come from one table, as `tanh(x)` is `2 * sigmoid(2x) - 1`."""
    exponent = math.log2(x.scale) + 12
    if any(abs(exponent - whole) < 1e-3 for whole in ((0, 1) if op == TANH else (0,))):
        multiplier, shift = 3 << round(exponent), 0
    else:
        shift = next((n for n in range(31) if x.scale * 12288 * 2**n > 32767 / 2), 31)
        multiplier = int(min(x.scale * 12288 * 2**shift, 2**31))
    positions = (every_value(INT16).astype(INT64) * multiplier + (1 << shift >> 1)) >> shift
    bits, samples = 8 if op == TANH else 9, _sigmoid_samples()
    index, rest = np.minimum(np.abs(positions) >> bits, 255), np.abs(positions) & (1 << bits) - 1
    interpolation = (samples[index] << bits) + rest * np.append(np.diff(samples), 0)[index]
    if op == TANH:
        return (
            np.where(positions >= 0, interpolation - 2**23 + 128, 2**23 - interpolation + 127) >> 8
        )
    interpolation = np.where(index == 255, 32767 << 10, interpolation)
    return np.where(positions >= 0, interpolation + 512, 2**25 - interpolation + 511) >> 10


def _hard_swish(steps: Value, x: StoredTensor, target: Quantization) -> Value:
    fine, step = steps << 7, x.scale / 128
    multiplier, exponent = quantize_multiplier(float32_product(step, over=3 / 32768))
    gate = Q15.shift_left(fine, min(int(exponent) - 1, 16)) if exponent > 0 else fine
    gate = Q15.multiply(gate, reduce_multiplier(multiplier))
    gate = Q15.shift_left(gate, 1) if exponent > 0 else shift_right(gate, -int(exponent))
    multiplier, exponent = quantize_multiplier(float32_product(step, over=target.scale))
    product = ((gate + 2**15) >> 1) * Q15.multiply(fine, reduce_multiplier(multiplier))
    return shift_right(product / 2**15, -int(exponent))


def _rsqrt(steps: Value, x: StoredTensor, target: Quantization) -> Value:
    multiplier, exponent = inverse_sqrt(steps)
    fine = scale_by(as_value(1, INT32), multiplier, exponent + 20, ACCUMULATOR)
    factor = 1 / float(float32_product(np.sqrt(np.float32(x.scale)), target.scale))
    return where(steps > 0, rescale(fine, factor / 2**20, ACCUMULATOR, "double"), 2**16)


def _steps(op: Op, x: StoredTensor, target: Quantization) -> Array | None:
    """The quantized result for every possible input, before its zero point is added."""
    centred = every_value(x.value.dtype).astype(INT32) - x.zero
    real = centred.astype(FLOAT32) * x.scale
    if op == Unary("sqrt"):
        return np.asarray(np.trunc(np.sqrt(real) / target.scale))
    if x.value.dtype.itemsize == 1:
        if isinstance(op, HardSwish) and x.scale < 127 * target.scale:
            return evaluate_function(lambda steps: _hard_swish(steps, x, target), centred)
        if isinstance(op, Rsqrt):
            return evaluate_function(lambda steps: _rsqrt(steps, x, target), centred)
        return _rounded(_in_float32(op, real, target) * (1 / np.float32(target.scale)))
    if (x.value.dtype, x.zero, target.dtype, target.zero_point) != (INT16, 0, INT16, 0):
        return None
    if op in (SIGMOID, TANH):
        return _sigmoid_or_tanh(op, x) if abs(math.log2(target.scale) + 15) < 1e-3 else None
    if op not in (Unary("exp"), Unary("log"), Rsqrt(), Gelu(False), Gelu(True)):
        return None
    low, high = np.array([-32768, 32767], FLOAT32) * target.scale
    return interpolated(lambda at: _in_float32(op, at, target), real[[0, -1]], high - low)


def function(site: Site[Op]) -> Lowered:
    if not fits_lookup_table(site):
        return None
    (x,) = site.operands
    with np.errstate(all="ignore"):
        steps = _steps(site.op, x, site.target)
    return None if steps is None else look_up(x.value, saturate_steps(steps, site.target))
