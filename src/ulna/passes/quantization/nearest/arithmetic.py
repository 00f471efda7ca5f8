"""Binary arithmetic and resizing, computed in float32 on the centred integers."""

from __future__ import annotations

import math

import numpy as np

from ulna.ir.nodes import Value
from ulna.ir.types import INT32
from ulna.ops.activations import Prelu, SquaredDifference
from ulna.ops.elementwise import Binary, Compare
from ulna.ops.resize import Resize
from ulna.passes.quantization.conversion import to_real
from ulna.passes.quantization.scaling import float32_product, rescale
from ulna.passes.quantization.site import Lowered, Site, StoredTensor, is_8_or_16_bit


def _in_steps_of_second(a: StoredTensor, b: StoredTensor) -> tuple[Value, Value]:
    return a.centred() if a.scale == b.scale else a.centred() * (a.scale / b.scale), b.centred()


def _sum(site: Site[Binary], a: StoredTensor, b: StoredTensor) -> Value:
    """Add or subtract. 8-bit operands use 21-bit fixed point with ties up, bit-exact with XNNPACK.

    Matching it matters because a deep network amplifies rare one-step differences until they show.
    """
    target = site.target
    factors = float32_product([a.scale, b.scale], over=target.scale)
    shift = 21 - math.frexp(factors.max())[1]
    are_bytes = a.value.dtype.itemsize == b.value.dtype.itemsize == 1
    if site.op.through_floats or not are_bytes or not 12 <= shift <= 30:
        return rescale(site.op(*_in_steps_of_second(a, b)), b.scale / target.scale, target)
    multipliers = np.rint(factors * 2.0**shift).astype(INT32)
    terms = (x.centred(INT32) * m for x, m in zip((a, b), multipliers, strict=True))
    return rescale(site.op(*terms), 2.0**-shift, target, "single")


def arithmetic(site: Site[Binary]) -> Lowered:
    if not site.is_8_or_16_bit:
        return None
    (a, b), target = site.operands, site.target
    if site.op.function in ("add", "sub"):
        return _sum(site, a, b)
    if site.op.function in ("mul", "div"):
        unit = a.scale * b.scale if site.op.function == "mul" else a.scale / b.scale
        return rescale(site.op(a.centred(), b.centred()), unit / target.scale, target)
    return None


def squared_difference(site: Site[SquaredDifference]) -> Lowered:
    if not site.is_8_or_16_bit:
        return None
    (a, b), target = site.operands, site.target
    return rescale(site.op(*_in_steps_of_second(a, b)), b.scale**2 / target.scale, target)


def comparison(site: Site[Compare]) -> Lowered:
    a, b = site.operands
    alike = is_8_or_16_bit(a.quantization) and a.quantization == b.quantization
    return site.op(a.value, b.value) if alike else None


def prelu(site: Site[Prelu]) -> Lowered:
    x, alpha = site.operands
    if not (is_8_or_16_bit(x.quantization) and is_8_or_16_bit(site.results[0].quantization)):
        return None
    return rescale(site.op(x.centred(), to_real(alpha)), x.scale / site.target.scale, site.target)


def interpolation(site: Site[Resize]) -> Lowered:
    if not site.is_8_or_16_bit or site.op.fill:
        return None
    (x,) = site.operands
    return rescale(site.op(x.centred()), x.scale / site.target.scale, site.target)
