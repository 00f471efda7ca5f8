"""Sums, means and products."""

from __future__ import annotations

import dataclasses

from ulna.ir.dims import product
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT32
from ulna.ops.elementwise import as_value, cast
from ulna.ops.movement import full, reshape, transpose
from ulna.ops.pooling import Pool
from ulna.ops.recurrent import scan
from ulna.ops.reduction import Mean, Reduce
from ulna.passes.quantization.conversion import to_real, to_stored
from ulna.passes.quantization.scaling import dtype_span, rescale, sum_dtype
from ulna.passes.quantization.site import Lowered, Site


def reduce_sum(site: Site[Reduce]) -> Lowered:
    if not site.is_8_or_16_bit or site.op.function != "add":
        return None
    (x,) = site.operands
    return rescale(x.summed(site.op.axes)[0], x.scale / site.target.scale, site.target)


def mean(site: Site[Mean]) -> Lowered:
    if not site.is_8_or_16_bit:
        return None
    (x,) = site.operands
    sums, count = x.summed(site.op.axes)
    return rescale(sums, x.scale / site.target.scale / as_value(count, FLOAT32), site.target)


def pool(site: Site[Pool]) -> Lowered:
    if not site.is_8_or_16_bit or site.op.function not in ("add", "average"):
        return None
    (x,), op = site.operands, site.op
    terms = x.centred(sum_dtype(dtype_span(x.value.dtype), product(op.window)))
    factor = as_value(x.scale / site.target.scale, FLOAT32)
    if op.function == "average":
        factor /= cast(op.counts(terms.shape), FLOAT32)
    return rescale(dataclasses.replace(op, function="add")(terms), factor, site.target)


def reduced_axes_first(x: Value, axes: tuple[int, ...]) -> Value:
    """Merge `axes` into one axis, and move it to the front."""
    others = [axis for axis in range(x.rank) if axis not in axes]
    shape = (product(x.shape[axis] for axis in axes), *(x.shape[axis] for axis in others))
    return reshape(transpose(x, (*axes, *others)), shape)


def reduce_product(site: Site[Reduce]) -> Lowered:
    """Multiply sequentially, since another order would round differently."""
    if not site.is_8_or_16_bit or site.op.function != "mul":
        return None
    factors = reduced_axes_first(to_real(site.operands[0]), site.op.axes)
    (result,) = scan(lambda a, b: [a * b], [full(factors.shape[1:], 1, FLOAT32)], [factors])
    return reshape(to_stored(result, site.target, "nearest"), site.results[0].shape)
