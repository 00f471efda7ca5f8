"""Binary arithmetic, comparisons, concatenation and piecewise linear activations."""

from __future__ import annotations

import math

import numpy as np

from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, INT16, INT32, UINT8, Quantization
from ulna.ops.activations import LeakyRelu, Prelu, SquaredDifference
from ulna.ops.elementwise import Binary, Clamp, Compare, Unary, cast, where
from ulna.ops.movement import Concat
from ulna.ops.quantized import RawIntegers, Recenter, Rescale
from ulna.passes.quantization.conversion import quantize_number
from ulna.passes.quantization.reference.fixed_point import (
    Q31,
    leading_zeros,
    reciprocal,
    scale_by,
    shift_right,
)
from ulna.passes.quantization.scaling import (
    ACCUMULATOR,
    double_scheme_limit,
    largest_centred,
    quantize_multiplier,
    rescale,
    saturate,
)
from ulna.passes.quantization.site import Lowered, Site, StoredTensor, is_8_or_16_bit


def _scaled(a: Value, *factors: float, target: Quantization) -> Value:
    """Requantize `a` times `factors` to `target`, with double rounding.

    The scheme's left shift cannot overflow for the result of a `Recenter`, which has at most 17
    bits, unless the factor is huge. Other values are clamped first if the factor is at least 1.
    """
    factor = math.prod(factors) / target.scale
    if factor >= 2**14 or (factor >= 1 and not a.made_by(Recenter)):
        # The clamp changes no result, which saturates well before the left shift would overflow.
        limit = int(double_scheme_limit(factor)) // 2
        a = Clamp(-limit, limit)(a)
    return rescale(a, factor, target, "double")


def _on_one_scale(a: StoredTensor, b: StoredTensor, headroom: int) -> tuple[Value, Value, float]:
    """Shift both tensors left by `headroom` and give them one scale. Returns that scale too."""
    twice = 2 * max(a.scale, b.scale)
    first, second = (
        rescale(x.centred(INT32) << headroom, x.scale / twice, ACCUMULATOR, "double")
        for x in (a, b)
    )
    return first, second, twice / 2**headroom


def _product(a: StoredTensor, b: StoredTensor, target: Quantization) -> Value:
    product = a.centred(INT32) * b.centred(INT32)
    if a.scale == b.scale == 2**-15 and target.scale == 2**-7 and target.dtype.itemsize == 1:
        op = Rescale("double", target.dtype, target.zero_point)
        return op(product, constant(2**16, INT32), constant(-8, INT32))
    return _scaled(product, a.scale, b.scale, target=target)


def _quotient(a: StoredTensor, b: StoredTensor, target: Quantization) -> Value:
    divisor = b.centred(INT32)
    dividend = where(divisor < 0, -a.centred(INT32), a.centred(INT32))
    inverse, inverse_exponent = reciprocal(Unary("abs")(divisor))
    headroom = leading_zeros(dividend ^ (dividend >> 31)) - 1
    multiplier, exponent = quantize_multiplier(a.scale / (b.scale * target.scale))
    # At an exponent of zero the result already saturates.
    total = Clamp(high=0)(inverse_exponent - headroom + exponent)
    return scale_by(Q31.multiply(dividend << headroom, inverse), multiplier, total, target)


def arithmetic(site: Site[Binary]) -> Lowered:
    if not site.is_8_or_16_bit:
        return None
    (a, b), target = site.operands, site.target
    if site.op.function in ("add", "sub"):
        wide = max(a.value.dtype.itemsize, b.value.dtype.itemsize) == 2
        first, second, step = _on_one_scale(a, b, 15 if wide else 20)
        return _scaled(site.op(first, second), step, target=target)
    lowering = {"mul": _product, "div": _quotient}.get(site.op.function)
    centred = all(
        x.value.dtype.itemsize == 1 or (x.value.dtype, x.zero) == (INT16, 0) for x in (a, b)
    )
    return lowering(a, b, target) if lowering and centred else None


def squared_difference(site: Site[SquaredDifference]) -> Lowered:
    if not site.is_8_or_16_bit or any(x.value.dtype.itemsize > 1 for x in site.operands):
        return None
    a, b = site.operands
    first, second, step = _on_one_scale(a, b, 7)
    return _scaled(site.op(first, second), step, step, target=site.target)


def raw_integers(site: Site[RawIntegers]) -> Lowered:
    """For a sum, shift each operand to the result's scale. Otherwise ignore the scales."""
    op = site.op.op
    if not (isinstance(op, Binary) and op.function in ("add", "sub")):
        return op(*(x.value for x in site.operands))
    shifts = (round(math.log2(site.target.scale / x.scale)) for x in site.operands)
    terms = map(shift_right, (x.centred(INT32) for x in site.operands), shifts)
    return saturate(op(*terms), INT16)


def comparison(site: Site[Compare]) -> Lowered:
    """Compare the real values in units of 1/256.

    LiteRT's less-than and greater-than do not rescale int16, so this declines those.
    """
    if site.op.function.startswith("less") and site.operands[0].value.dtype.itemsize > 1:
        return None
    if not all(is_8_or_16_bit(x.quantization) and x.scale < 1 for x in site.operands):
        return None
    return site.op(
        *(rescale(x.centred(INT32) << 8, x.scale, ACCUMULATOR, "double") for x in site.operands)
    )


def prelu(site: Site[Prelu]) -> Lowered:
    if not site.is_8_or_16_bit:
        return None
    (x, alpha), target = site.operands, site.target
    if math.prod(largest_centred(t.value.dtype, t.zero) for t in (x, alpha)) >= 2**31:
        return None
    steps = x.centred(INT32)
    negative_part = _scaled(steps * alpha.centred(INT32), x.scale, alpha.scale, target=target)
    return where(steps < 0, negative_part, _scaled(steps, x.scale, target=target))


def leaky_relu(site: Site[LeakyRelu]) -> Lowered:
    if not site.is_8_or_16_bit:
        return None
    (x,), alpha, target = site.operands, site.op.alpha, site.target
    steps = x.centred(INT32)
    size = rescale(steps, x.scale * abs(alpha) / target.scale, ACCUMULATOR, "double")
    negative_part = saturate((-size if alpha < 0 else size) + target.zero_point, target.dtype)
    return where(steps < 0, negative_part, _scaled(steps, x.scale, target=target))


def absolute(site: Site[Unary]) -> Lowered:
    if not site.is_8_or_16_bit or site.op.function != "abs":
        return None
    (x,) = site.operands
    return _scaled(site.op(x.centred(INT32)), x.scale, target=site.target)


def relu(site: Site[Clamp]) -> Lowered:
    (x,) = site.operands
    if not site.is_8_or_16_bit or x.quantization == site.target:
        return None
    bounds = (quantize_number(end, site.target, "reference") for end in (site.op.low, site.op.high))
    return Clamp(*bounds)(_scaled(x.centred(INT32), x.scale, target=site.target))


def concatenation(site: Site[Concat]) -> Lowered:
    """LiteRT requantizes the parts of a uint8 concatenation in float32."""
    if not site.is_8_or_16_bit or any(x.value.dtype != UINT8 for x in site.operands):
        return None

    def requantized(x: StoredTensor) -> Value:
        factor = np.float32(x.scale) * (1 / np.float32(site.target.scale))
        steps = cast(x.value, FLOAT32) * factor + -x.zero * factor
        return rescale(steps, 1, site.target, "float64")

    return site.op(
        *(x.value if x.quantization == site.target else requantized(x) for x in site.operands)
    )
