"""Quantizing, dequantizing and requantizing."""

from __future__ import annotations

import math

import numpy as np

from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import FLOAT32, FLOAT64, INT32, INT64, Quantization, dequantize_array, limits
from ulna.ops.elementwise import cast, equal, unary, where
from ulna.ops.quantized import Convert, Recenter
from ulna.options import Rounding
from ulna.passes.quantization.scaling import rescale
from ulna.passes.quantization.site import Site, StoredTensor, is_8_or_16_bit
from ulna.passes.quantization.tables import (
    evaluate_function,
    every_value,
    fits_lookup_table,
    look_up,
)


def to_real(x: StoredTensor) -> Value:
    """Dequantize `x` to float32. A tensor that is not quantized is returned as it is."""
    if x.quantization is None:
        return x.value
    if x.value.data is not None:
        return constant(dequantize_array(x.value.data, x.quantization))
    scales, zeros = x.quantization.arrays(x.value.rank)
    if is_8_or_16_bit(x.quantization):
        return x.centred() * scales
    return cast(cast(x.value, INT64) - zeros if zeros.any() else x.value, FLOAT32) * scales


def to_stored(real: Value, target: Quantization | None, rounding: Rounding) -> Value:
    """Quantize `real` to `target`, if that is not None, and return the plain integers.

    Ties round to even in nearest rounding, and away from zero in reference rounding.
    """
    if target is None:
        return real
    scales, zeros = target.arrays(real.rank)
    steps = real / scales
    if target.axis is None and limits(target.dtype)[1] < 2**31:
        return rescale(steps, 1, target, "float" if rounding == "nearest" else "float64")
    steps = where(equal(steps, steps), steps, 0)
    wide = cast(steps, FLOAT64) if target.dtype.itemsize > 2 else steps
    whole = unary("round", wide) if rounding == "nearest" else round_away(wide)
    return cast(whole + zeros, target.dtype)


def round_away(x: Value) -> Value:
    """The nearest whole numbers, with ties away from zero."""
    half_below = np.nextafter(x.dtype.type(0.5), x.dtype.type(0))
    return unary("trunc", x + unary("sign", x) * half_below)


def quantize_number(real: float, target: Quantization, rounding: Rounding) -> int:
    """Quantize one number, such as a clamp's bound or a pad's value, to `target`."""
    with np.errstate(all="ignore"):
        steps = float(np.nan_to_num(np.float32(real) / np.float32(target.scale)))
    whole = round(steps) if rounding == "nearest" else int(steps + math.copysign(0.5, steps))
    low, high = limits(target.dtype)
    return int(min(max(whole + target.zero_point, low), high))


def _is_rescalable(quantization: Quantization) -> bool:
    if quantization.dtype == INT32:
        return quantization.axis is None and quantization.scale > 0 and not quantization.zero_point
    return is_8_or_16_bit(quantization)


def convert(x: StoredTensor, target: Quantization | None, rounding: Rounding) -> Value:
    """Quantize, dequantize or requantize `x` to `target`."""
    source = x.quantization
    if source == target:
        return x.value
    if not (source and target and _is_rescalable(source) and _is_rescalable(target)):
        return to_stored(to_real(x), target, rounding)
    offset, (low, high) = target.zero_point - x.zero, limits(target.dtype)
    if x.scale == target.scale and all(low <= n + offset <= high for n in limits(source.dtype)):
        return Recenter(target.dtype, offset)(x.value)
    if rounding == "nearest":
        return rescale(x.centred(), x.scale / target.scale, target)
    return rescale(x.centred(INT32), x.scale / target.scale, target, "double")


def conversion(site: Site[Convert]) -> Value:
    (x,), target = site.operands, site.results[0].quantization
    direct = convert(x, target, site.rounding)
    if not site.op.through_floats:
        return direct
    if not fits_lookup_table(site):
        return to_stored(to_real(x), target, site.rounding)
    inputs = every_value(x.value.dtype)
    table = evaluate_function(
        lambda v: to_stored(to_real(x._replace(value=v)), target, site.rounding), inputs
    )
    rescaled = evaluate_function(
        lambda v: convert(x._replace(value=v), target, site.rounding), inputs
    )
    return direct if np.array_equal(rescaled, table) else look_up(x.value, table)


def float_fallback(site: Site[Op]) -> list[Value]:
    """The lowering of last resort: dequantize, compute in float32, and quantize the results."""
    results = site.op.apply([to_real(x) for x in site.operands]).outputs
    return [
        to_stored(real, type.quantization, site.rounding)
        for real, type in zip(results, site.results, strict=True)
    ]
