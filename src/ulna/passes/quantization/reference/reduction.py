"""Sums, means and products."""

from __future__ import annotations

import dataclasses

from ulna.ir.nodes import Value
from ulna.ir.types import INT32, INT64
from ulna.ops.elementwise import as_value, cast, maximum, minimum
from ulna.ops.movement import reshape
from ulna.ops.pooling import Pool
from ulna.ops.quantized import Recenter, Rescale
from ulna.ops.recurrent import scan
from ulna.ops.reduction import Mean, Reduce
from ulna.passes.quantization.nearest.reduction import factors_first
from ulna.passes.quantization.reference.fixed_point import leading_zeros
from ulna.passes.quantization.scaling import fixed_point, rescale, rescale_wide
from ulna.passes.quantization.site import Lowered, Site


def total(site: Site[Reduce]) -> Lowered:
    if not site.is_narrow or site.op.function != "add":
        return None
    (x,), target = site.operands, site.target
    return rescale(x.summed(site.op.axes)[0], x.scale / target.scale, target, "double")


def mean(site: Site[Mean]) -> Lowered:
    """The count divides the multiplier, which is first shifted left to keep its precision."""
    if not site.is_narrow:
        return None
    (x,), target = site.operands, site.target
    sums, terms = x.summed(site.op.axes)
    count = maximum(as_value(terms, INT64), 1)
    multiplier, exponent = map(int, fixed_point(x.scale / target.scale))
    shift = minimum(63 - leading_zeros(count), min(32, 31 + exponent))
    scale = ((as_value(multiplier, INT64) << shift) / count, exponent - shift)
    return Rescale("double", target.dtype, target.zero_point)(
        sums, *(cast(n, INT32) for n in scale)
    )


def running_product(site: Site[Reduce]) -> Lowered:
    """Each factor is followed by an equal share of the scaling."""
    if not site.is_narrow or site.op.function != "mul":
        return None
    (x,), target = site.operands, site.target
    factors = factors_first(x.centred(INT32), site.op.axes)
    count = factors.shape[0]
    if not isinstance(count, int) or count == 0:
        return None
    share = x.scale / target.scale ** (1 / count)

    def step(product: Value, factor: Value) -> list[Value]:
        return [rescale_wide(cast(product, INT64) * cast(factor, INT64), share)]

    (product,) = scan(step, [factors[0]], [factors[1:]]) if count > 1 else [factors[0]]
    return reshape(rescale_wide(product, share, target), site.results[0].shape)


def average_pool(site: Site[Pool]) -> Lowered:
    """The mean of the stored integers, with ties away from zero.

    The multiplier is a little more than the count's inverse, which tips the ties and nothing else.
    """
    (x,), op = site.operands, site.op
    if not site.is_narrow or op.function != "average" or op.counts_padding:
        return None
    if x.quantization != site.target:
        return None
    sums = dataclasses.replace(op, function="add")(Recenter(INT32)(x.value))
    counts = maximum(op.counts(x.value.shape), 1)
    bits = 32 - leading_zeros(counts - 1)
    multiplier = (as_value(2**30 + 1, INT64) << cast(bits, INT64)) / cast(counts, INT64)
    return Rescale("single", x.value.dtype)(sums, cast(multiplier, INT32), 1 - bits)
