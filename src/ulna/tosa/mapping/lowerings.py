"""Lowerings of quantized operators that replace the usual ones when a TOSA file is written.

They are for the cases where reference rounding computes in floats, which the integer profile lacks,
and for those where TOSA lacks the integer types.
"""

from __future__ import annotations

import numpy as np

from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import INT8, INT16, INT32
from ulna.ops.contraction import Conv, FullyConnected, MatMul
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.elementwise import Clamp
from ulna.ops.indexing import Gather
from ulna.ops.normalization import Softmax
from ulna.ops.quantized import Recenter, Rescale
from ulna.ops.reduction import Reduce
from ulna.ops.resize import Resize
from ulna.passes.quantization import reference
from ulna.passes.quantization.conversion import float_fallback
from ulna.passes.quantization.reference.fixed_point import Q31, leading_zeros, reciprocal, scale_by
from ulna.passes.quantization.scaling import (
    ACCUMULATOR,
    quantize_multiplier,
    rescale,
    rescale_wide,
    sum_dtype,
)
from ulna.passes.quantization.site import Lowered, Lowerings, Site, StoredTensor
from ulna.tosa.mapping.mapper import signed_offset
from ulna.tosa.mapping.sampling import as_resample, litert_fixed_point_resample


def _contraction(site: Site[Op]) -> Lowered:
    """Compute in floats for dynamic-range weights, or if TOSA lacks the integer product."""
    return (
        None
        if site.operands[0].quantization and _fits_tosa_integers(site)
        else float_fallback(site)
    )


def _fits_tosa_integers(site: Site[Op]) -> bool:
    """Whether TOSA can compute this product in integers.

    The limits are on 16-bit operands: they have no zero point, and nothing but a constant bias can
    be added to their int48 sums.
    """
    x, weights, *bias = site.operands
    wide = [each for each in (x, weights) if each.quantization and each.value.dtype.itemsize == 2]
    if not wide or not weights.quantization:
        return True
    are_centred = not any(
        np.any(np.add(each.zero, signed_offset(each.value.dtype))) for each in wide
    )
    if weights.value.data is None or weights.value.dtype.itemsize == 2:
        if isinstance(site.op, Conv | ConvTranspose):
            return x.value.dtype.itemsize == 1 and weights.value.data is not None
        return are_centred and not bias
    return np.ptp(weights.zero) == 0 and (are_centred or not isinstance(site.op, ConvTranspose))


def _bilinear(site: Site[Resize]) -> Lowered:
    (x,) = site.operands
    if not site.is_8_or_16_bit or site.op.method != "linear":
        return None
    exact, resample = reference.resize.bilinear(site), as_resample(site.op, x.value.shape)
    if exact and x.value.dtype == INT8:
        return exact
    if exact and x.value.dtype == INT16:
        resample = litert_fixed_point_resample(site.op, x.value.shape) or resample
    target = site.target
    if resample is None or (x.value.dtype.itemsize == 2 and (x.value.dtype, x.zero) != (INT16, 0)):
        return None
    units = resample.rows.unit * resample.columns.unit
    factor = x.scale / target.scale / units
    if x.value.dtype == INT16:
        return rescale_wide(resample(x.value), factor, target)
    # Measured from the least 8-bit value, no sum is negative. So adding 1 to the multiplier makes
    # every tie round up.
    offset = signed_offset(x.value.dtype)
    start = -128 - offset if x.quantization == target else x.zero
    sums: Value = resample(Recenter(INT8, offset)(x.value)) - (start + offset) * units
    multiplier, exponent = quantize_multiplier(factor)
    op = Rescale("single", target.dtype, start if x.quantization == target else target.zero_point)
    return op(sums, constant(min(int(multiplier) + 1, 2**31 - 1), INT32), constant(exponent))


def _softmax(site: Site[Softmax]) -> Lowered:
    """LiteRT's integer softmax if it applies, and otherwise one with 30 bits of fraction.

    LiteRT's supports only one scale and zero point for the output.
    """
    if (exact := reference.normalization.softmax(site)) or not site.is_8_or_16_bit:
        return exact
    (x,), axis = site.operands, site.op.axis
    if site.op.beta < 0 or sum_dtype(2**15, x.value.shape[axis]) != INT32:
        return None
    powers = _exponentials(x, site.op)
    # The sum may overflow int32, so its low 15 bits and the rest are summed separately, and only
    # the leading bits of the total are kept.
    total = Reduce("add", (axis,))
    low = total(powers & 2**15 - 1)
    high = total(powers >> 15) + (low >> 15)
    spare = Clamp(0, 15)(leading_zeros(high) - 1)
    inverse, _ = reciprocal((high << spare) + ((low & 2**15 - 1) >> 15 - spare))
    shares = scale_by(powers, inverse, spare - 15, ACCUMULATOR)
    return rescale(shares, 2**-30 / site.target.scale, site.target, "single")


def _exponentials(x: StoredTensor, op: Softmax) -> Value:
    """`exp(beta * (x - peak))` with 30 bits of fraction, from a table for each byte."""

    def factor(byte: Value, step: float, one: int) -> Value:
        return Gather()(constant(np.rint(one * np.exp(-step * np.arange(256))), INT32), byte)

    steps, step = Recenter(INT32)(x.value), op.beta * x.scale
    distance = Reduce("max", (op.axis,))(steps) - steps
    if x.value.dtype.itemsize == 1:
        return factor(distance, step, 2**30)
    coarse = factor(distance >> 8, step * 256, 2**30)
    return Q31.multiply(coarse, factor(distance & 255, step, 2**31 - 1))


LOWERINGS: Lowerings = {
    **dict.fromkeys((Conv, ConvTranspose, FullyConnected, MatMul), _contraction),
    Resize: _bilinear,
    Softmax: _softmax,
}
