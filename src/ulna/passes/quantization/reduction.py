"""Sums and means, in nearest rounding: an integer sum, and one `Rescale`."""

from __future__ import annotations

import dataclasses

from ulna.ir.dims import Dim, product
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT32
from ulna.ops.elementwise import as_value, cast
from ulna.ops.pooling import Pool
from ulna.ops.reduction import Mean, Reduce
from ulna.passes.quantization.scaling import rescale, span, sum_dtype
from ulna.passes.quantization.site import Lowered, Site, Stored


def centred_sum(x: Stored, axes: tuple[int, ...]) -> tuple[Value, Dim]:
    """The sum of `stored - zero_point` over `axes`, and how many terms it has."""
    count = product(x.value.shape[axis] for axis in axes)
    return Reduce("add", axes)(x.centred(sum_dtype(span(x.value.dtype), count))), count


def total(site: Site[Reduce]) -> Lowered:
    if not site.is_narrow or site.op.function != "add":
        return None
    (x,) = site.operands
    return rescale(centred_sum(x, site.op.axes)[0], x.scale / site.target.scale, site.target)


def mean(site: Site[Mean]) -> Lowered:
    if not site.is_narrow:
        return None
    (x,) = site.operands
    sums, count = centred_sum(x, site.op.axes)
    return rescale(sums, x.scale / site.target.scale / as_value(count, FLOAT32), site.target)


def pool(site: Site[Pool]) -> Lowered:
    if not site.is_narrow or site.op.function not in ("add", "average"):
        return None
    (x,), op = site.operands, site.op
    terms = x.centred(sum_dtype(span(x.value.dtype), product(op.window)))
    factor = as_value(x.scale / site.target.scale, FLOAT32)
    if op.function == "average":
        factor /= cast(op.counts(terms.shape), FLOAT32)
    return rescale(dataclasses.replace(op, function="add")(terms), factor, site.target)
