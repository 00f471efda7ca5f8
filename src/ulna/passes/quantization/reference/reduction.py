"""Sums, means and products."""

from __future__ import annotations

import dataclasses

from ulna.ir import dims
from ulna.ir.dims import Dim, product
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT32, INT32, INT64
from ulna.ops.elementwise import as_value, cast, maximum, minimum, unary
from ulna.ops.movement import pad, reshape
from ulna.ops.pooling import Pool
from ulna.ops.quantized import Recenter, Rescale
from ulna.ops.recurrent import scan
from ulna.ops.reduction import Mean, Reduce
from ulna.passes.quantization.nearest.reduction import reduced_axes_first
from ulna.passes.quantization.reference.fixed_point import leading_zeros
from ulna.passes.quantization.scaling import (
    double_scheme_limit,
    dtype_span,
    largest_centred,
    quantize_multiplier,
    rescale_sum,
    rescale_wide,
    with_float_fallback,
)
from ulna.passes.quantization.site import Lowered, Site, StoredTensor


def _largest_sum(x: StoredTensor, count: Dim) -> float:
    return largest_centred(x.value.dtype, x.zero) * dims.bounds(count)[1]


def reduce_sum(site: Site[Reduce]) -> Lowered:
    if not site.is_8_or_16_bit or site.op.function != "add":
        return None
    (x,), target = site.operands, site.target
    sums, count = x.summed(site.op.axes)
    return rescale_sum(sums, _largest_sum(x, count), x.scale / target.scale, target)


def mean(site: Site[Mean]) -> Lowered:
    """As LiteRT: divide the multiplier by the count, shifted left first to keep precision."""
    if not site.is_8_or_16_bit:
        return None
    (x,), target = site.operands, site.target
    sums, terms = x.summed(site.op.axes)
    count = maximum(as_value(terms, INT64), 1)
    multiplier, exponent = map(int, quantize_multiplier(x.scale / target.scale))
    shift = minimum(63 - leading_zeros(count), min(32, 31 + exponent))
    scale = ((as_value(multiplier, INT64) << shift) / count, exponent - shift)
    op = Rescale("double", target.dtype, target.zero_point)
    fixed = op(sums, *(cast(n, INT32) for n in scale))
    if _largest_sum(x, terms) < double_scheme_limit(x.scale / target.scale):
        return fixed
    limit = as_value(2**32, INT64) >> maximum(scale[1], 0)
    factor = x.scale / target.scale / cast(count, FLOAT32)
    return with_float_fallback(limit, fixed, sums, factor, target)


def reduce_product(site: Site[Reduce]) -> Lowered:
    """As LiteRT: rescale after each multiplication, by an equal share of the whole scale."""
    if not site.is_8_or_16_bit or site.op.function != "mul":
        return None
    (x,), target = site.operands, site.target
    factors = reduced_axes_first(x.centred(INT32), site.op.axes)
    count = factors.shape[0]
    if not isinstance(count, int) or count == 0:
        return None
    share = x.scale / target.scale ** (1 / count)

    def step(running: Value, factor: Value) -> list[Value]:
        return [rescale_wide(cast(running, INT64) * cast(factor, INT64), share)]

    (result,) = scan(step, [factors[0]], [factors[1:]]) if count > 1 else [factors[0]]
    return reshape(rescale_wide(result, share, target), site.results[0].shape)


def average_pool(site: Site[Pool]) -> Lowered:
    """The mean of the stored integers, with ties away from zero."""
    (x,), op = site.operands, site.op
    if not site.is_8_or_16_bit or op.function != "average" or x.quantization != site.target:
        return None
    stored = x.value
    if op.counts_padding and any(map(any, op.pads)):
        if op.rounds_up:
            return None
        # This is a PAD layer that was folded into the pool, and must round as it did before.
        stored = pad(stored, ((0, 0), *op.pads, (0, 0)), x.zero)
        op = dataclasses.replace(op, pads=((0, 0),) * len(op.pads))
    add, counts = dataclasses.replace(op, function="add"), maximum(op.counts(stored.shape), 1)
    if dtype_span(stored.dtype) * dims.bounds(product(op.window))[1] >= 2**28:
        sums, divisor = add(Recenter(INT64)(stored)), cast(counts, INT64)
        return cast((sums + unary("sign", sums) * (divisor >> 1)) / divisor, stored.dtype)
    # The multiplier is slightly above 1 / count, which changes only the ties, to away from zero.
    bits = 32 - leading_zeros(counts - 1)
    multiplier = (as_value(2**30 + 1, INT64) << cast(bits, INT64)) / cast(counts, INT64)
    sums = add(Recenter(INT32)(stored))
    return Rescale("single", stored.dtype)(sums, cast(multiplier, INT32), 1 - bits)
