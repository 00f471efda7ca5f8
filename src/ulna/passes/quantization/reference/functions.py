"""Functions of one narrow tensor, each as a table of what LiteRT gives for every input."""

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
from ulna.passes.quantization.reference.fixed_point import Q15, inverse_root, scale_by, shift_right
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


def _library(function: Callable[[Array], Array], x: Array) -> Any:
    """A function of the C library on float32, which is taken to round correctly."""
    return function(x.astype(FLOAT64)).astype(FLOAT32)


def _in_float32(op: Op, x: Array, target: Quantization) -> Any:
    match op:
        case Unary("sigmoid"):
            return 1 / (1 + _library(np.exp, -x))
        case Unary("log"):
            return np.where(x > 0, _library(np.log, x), np.float32(-32768 * target.scale))
        case Rsqrt():
            return np.where(x > 0, 1 / np.sqrt(x), np.float32(32767 * target.scale))
        case Gelu(approximate=True):
            inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
            return 0.5 * x * (1 + _library(np.tanh, inner))
        case Gelu():
            return 0.5 * x * _library(np.vectorize(math.erfc), x * -math.sqrt(0.5))
    return _library(lambda wide: evaluate_function(op, wide), x)


def interpolated(function: Callable[[Array], Array], ends: Array, output_span: Array) -> Array:
    """A table for int16 that joins 513 samples between `ends`, each moved to halve the error."""
    step, inverse = (ends[1] - ends[0]) / 512, 65536 / output_span
    places = ends[0] + np.arange(513, dtype=ends.dtype) * step
    exact, middle = function(places) * inverse, _rounded(function(places[:-1] + step / 2) * inverse)
    samples = _rounded(exact)
    samples[:-1] -= _rounded((_rounded((exact[1:] + samples[:-1]) / 2) - middle) / 2)
    samples[-1:] = _rounded(function(ends[1:]) * inverse)
    # Past the range of float32 the error is NaN, and the sample itself is kept.
    samples = saturate_steps(np.where(np.isnan(samples), exact, samples), Quantization(INT16, 1))
    rises = np.diff(samples).astype(INT32)[:, None] * np.arange(128)
    return np.asarray(samples[:-1, None] + ((rises + 64) >> 7)).astype(INT16).ravel()


def _sigmoid_samples() -> Array:
    """`sigmoid(n / 24)` in 16 bits, each moved to halve the error of joining it to the next."""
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
    places = (every_value(INT16).astype(INT64) * multiplier + (1 << shift >> 1)) >> shift
    bits, samples = 8 if op == TANH else 9, _sigmoid_samples()
    index, rest = np.minimum(np.abs(places) >> bits, 255), np.abs(places) & (1 << bits) - 1
    joined = (samples[index] << bits) + rest * np.append(np.diff(samples), 0)[index]
    if op == TANH:
        return np.where(places >= 0, joined - 2**23 + 128, 2**23 - joined + 127) >> 8
    joined = np.where(index == 255, 32767 << 10, joined)
    return np.where(places >= 0, joined + 512, 2**25 - joined + 511) >> 10


def _hard_swish(steps: Value, x: StoredTensor, target: Quantization) -> Value:
    fine, step = steps << 7, x.scale / 128
    multiplier, exponent = quantize_multiplier(float32_product(step, over=3 / 32768))
    gate = Q15.shift_left(fine, min(int(exponent) - 1, 16)) if exponent > 0 else fine
    gate = Q15.multiply(gate, reduce_multiplier(multiplier))
    gate = Q15.shift_left(gate, 1) if exponent > 0 else shift_right(gate, -int(exponent))
    multiplier, exponent = quantize_multiplier(float32_product(step, over=target.scale))
    product = ((gate + 2**15) >> 1) * Q15.multiply(fine, reduce_multiplier(multiplier))
    return shift_right(product / 2**15, -int(exponent))


def _inverse_root(steps: Value, x: StoredTensor, target: Quantization) -> Value:
    multiplier, exponent = inverse_root(steps)
    fine = scale_by(as_value(1, INT32), multiplier, exponent + 20, ACCUMULATOR)
    factor = 1 / float(float32_product(np.sqrt(np.float32(x.scale)), target.scale))
    return where(steps > 0, rescale(fine, factor / 2**20, ACCUMULATOR, "double"), 2**16)


def _steps(op: Op, x: StoredTensor, target: Quantization) -> Array | None:
    """The result for every input, less its zero point."""
    centred = every_value(x.value.dtype).astype(INT32) - x.zero
    real = centred.astype(FLOAT32) * x.scale
    if op == Unary("sqrt"):
        return np.asarray(np.trunc(np.sqrt(real) / target.scale))
    if x.value.dtype.itemsize == 1:
        if isinstance(op, HardSwish) and x.scale < 127 * target.scale:
            return evaluate_function(lambda steps: _hard_swish(steps, x, target), centred)
        if isinstance(op, Rsqrt):
            return evaluate_function(lambda steps: _inverse_root(steps, x, target), centred)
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
