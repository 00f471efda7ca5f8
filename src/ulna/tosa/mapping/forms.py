"""Integer forms for the quantized operators whose reference forms compute in floats."""

from __future__ import annotations

import dataclasses

from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import INT8, INT16, INT32, Quantization, TensorType
from ulna.ops.contraction import Conv, FullyConnected, MatMul
from ulna.ops.normalization import Softmax
from ulna.ops.quantized import Recenter, Rescale
from ulna.ops.resize import Resize
from ulna.passes.quantization import reference
from ulna.passes.quantization.conversion import convert, in_floats
from ulna.passes.quantization.scaling import fixed_point, rescale_wide
from ulna.passes.quantization.site import Forms, Lowered, Site, Stored
from ulna.tosa.mapping.mapper import held_offset
from ulna.tosa.mapping.sampling import as_resample, in_ten_bits


def _float_activations(site: Site[Op]) -> Lowered:
    """Weights are decoded, where Ulna itself would quantize the activations at run time."""
    return None if site.operands[0].quantization else in_floats(site)


def _bilinear(site: Site[Resize]) -> Lowered:
    (x,) = site.operands
    if not site.is_narrow or site.op.method != "linear":
        return None
    exact, resample = reference.resize.bilinear(site), as_resample(site.op, x.value.shape)
    if exact and x.value.dtype == INT8:
        return exact
    if exact and x.value.dtype == INT16:
        resample = in_ten_bits(site.op, x.value.shape) or resample
    target = site.target
    if resample is None or (x.value.dtype.itemsize == 2 and (x.value.dtype, x.zero) != (INT16, 0)):
        return None
    units = resample.rows.unit * resample.columns.unit
    factor = x.scale / target.scale / units
    if x.value.dtype == INT16:
        return rescale_wide(resample(x.value), factor, target)
    # Counted from the least byte, no sum is negative, and a multiplier one greater tips ties up.
    held = held_offset(x.value.dtype)
    start = -128 - held if x.quantization == target else x.zero
    sums: Value = resample(Recenter(INT8, held)(x.value)) - (start + held) * units
    multiplier, exponent = fixed_point(factor)
    op = Rescale("single", target.dtype, start if x.quantization == target else target.zero_point)
    return op(sums, constant(min(int(multiplier) + 1, 2**31 - 1), INT32), constant(exponent))


def _softmax(site: Site[Softmax]) -> Lowered:
    """For a result with any quantization: LiteRT's form with 16 bits, and then a conversion."""
    if (exact := reference.normalization.softmax(site)) or not site.is_narrow:
        return exact
    bytewise = site.operands[0].value.dtype.itemsize == 1
    fine = Quantization(INT16, 2**-16, -32768) if bytewise else Quantization(INT16, 2**-15)
    results = [TensorType(site.results[0].shape, INT16, fine)]
    powers = reference.normalization.softmax(dataclasses.replace(site, results=results))
    return (
        convert(Stored(powers, fine), site.target, "reference")
        if isinstance(powers, Value)
        else None
    )


FORMS: Forms = {
    **dict.fromkeys((Conv, FullyConnected, MatMul), _float_activations),
    Resize: _bilinear,
    Softmax: _softmax,
}
