"""Reductions, scans, sorting and distances."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ulna.formats.pt2.operands import axis_of, common_dtype, computed_in, with_an_axis
from ulna.formats.pt2.registry import Site, operator
from ulna.ir import dims
from ulna.ir.conditions import require
from ulna.ir.dims import Dim, product
from ulna.ir.nodes import Value, constant
from ulna.ir.types import BOOL, INT64, is_integer
from ulna.limits import check_table
from ulna.ops.accumulation import LogCumSumExp, log_sum_exp, norm
from ulna.ops.elementwise import (
    as_value,
    binary,
    broadcast_shapes,
    cast,
    equal,
    maximum,
    unary,
    where,
    widen,
)
from ulna.ops.indexing import take
from ulna.ops.known import precomputed
from ulna.ops.movement import broadcast_to, expand_dims, iota, reshape, squeeze
from ulna.ops.reduction import ArgExtreme, Cumulative, TopK, reduce, sorted_axes

_FUNCTIONS = {"sum": "add", "prod": "mul", "mean": "mean", "any": "max", "all": "min"}
_FUNCTIONS |= {"amax": "max", "amin": "min", "max": "max", "min": "min"}


def _axes(x: Value, dim: Sequence[int] | None) -> tuple[int, ...]:
    """An empty list means every axis, as None does."""
    return sorted_axes(dim or None, x.rank) if x.rank else ()


def _reduced(function: str, x: Value, axes: tuple[int, ...]) -> Value:
    return reduce(function, x, axes) if axes else x


def _kept(x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    return x if keepdim else squeeze(x, *axes)


@operator("sum sum.dim_IntList prod prod.dim_int mean mean.dim amax amin max min")
def _reduce(site: Site, x: Value, dim: Sequence[int] | None = None, keepdim: bool = False) -> Value:
    axes, wide = _axes(x, dim), INT64 if site.dtype == BOOL else computed_in(site.dtype)
    terms = cast(cast(x, site.dtype), wide)
    return _kept(_reduced(_FUNCTIONS[site.operator], terms, axes), axes, keepdim)


@operator("any any.dim any.dims all all.dim all.dims")
def _truth(site: Site, x: Value, dim: Sequence[int] | None = None, keepdim: bool = False) -> Value:
    axes = () if dim == () else _axes(x, dim)
    return _kept(_reduced(_FUNCTIONS[site.operator], cast(x, BOOL), axes), axes, keepdim)


@operator("argmax argmin")
def _arg_extreme(site: Site, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    op = ArgExtreme(site.operator[-3:], 0 if dim is None else axis_of(x, dim))
    if dim is None or not x.rank:
        return reshape(op(reshape(x, [x.type.size])), (1,) * x.rank if keepdim else ())
    return _kept(op(x), [op.axis], keepdim)


@operator("max.dim min.dim")
def _extreme(site: Site, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    return [_reduce(site, x, [dim], keepdim), _arg_extreme(site, x, dim, keepdim)]


@operator("var.correction std.correction var_mean.correction std_mean.correction")
def _variance(
    site: Site,
    x: Value,
    dim: Sequence[int] | None = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> list[Value]:
    axes, x = _axes(x, dim), widen(x)
    mean = _reduced("mean", x, axes)
    centred = x - mean
    if correction == 0:
        spread = _reduced("mean", centred * centred, axes)
    else:
        count = as_value(product(x.shape[axis] for axis in axes), x.dtype)
        freedom = maximum(count - (1 if correction is None else correction), 0)
        spread = _reduced("add", centred * centred, axes) / freedom
    spread = unary("sqrt", spread) if site.operator.startswith("std") else spread
    return [_kept(result, axes, keepdim) for result in (spread, mean)]


@operator("var.dim std.dim var_mean.dim")
def _unbiased_variance(
    site: Site, x: Value, dim: Sequence[int] | None, unbiased: bool = True, keepdim: bool = False
) -> list[Value]:
    return _variance(site, x, dim, int(unbiased), keepdim)


def _norm(x: Value, order: float, axes: tuple[int, ...]) -> Value:
    if math.isinf(order):
        return _reduced("max" if order > 0 else "min", unary("abs", x), axes)
    if order == 0:
        return _reduced("add", cast(binary("not_equal", x, 0), x.dtype), axes)
    if order < 0:
        return 1 / _norm(1 / x, -order, axes)
    return norm(x, order, axes) if axes else unary("abs", x)


@operator("linalg_vector_norm")
def _vector_norm(
    site: Site, x: Value, ord: float = 2, dim: Sequence[int] | None = None, keepdim: bool = False
) -> Value:
    axes = _axes(x, dim)
    return _kept(_norm(cast(x, computed_in(site.dtype)), ord, axes), axes, keepdim)


@operator("logsumexp")
def _log_sum_exp(site: Site, x: Value, dim: Sequence[int], keepdim: bool = False) -> Value:
    axes, x = _axes(x, dim), cast(x, computed_in(site.dtype))
    return _kept(log_sum_exp(x, axes), axes, keepdim) if axes else x


@operator("cumsum cumprod")
def _cumulative(site: Site, x: Value, dim: int) -> Value:
    op = Cumulative("add" if site.operator == "cumsum" else "mul", axis_of(x, dim))
    wide = INT64 if site.dtype == BOOL else computed_in(site.dtype)
    return reshape(op(cast(cast(with_an_axis(x), site.dtype), wide)), x.shape)


@operator("logcumsumexp")
def _log_cum_sum_exp(site: Site, x: Value, dim: int) -> Value:
    return reshape(LogCumSumExp(axis_of(x, dim))(with_an_axis(x)), x.shape)


@operator("cummax cummin")
def _running_extreme(site: Site, x: Value, dim: int) -> list[Value]:
    axis, terms = axis_of(x, dim), cast(with_an_axis(x), computed_in(x.dtype))
    extremes = Cumulative(site.operator[3:], axis)(terms)
    # The index is that of the latest element to equal the extreme, or of the latest NaN.
    is_extreme = equal(terms, extremes) | ~equal(terms, terms)
    places = iota(terms.shape[axis], INT64, terms.rank - 1 - axis)
    indices = Cumulative("max", axis)(where(is_extreme, places, 0))
    return [reshape(result, x.shape) for result in (extremes, indices)]


@operator("topk")
def _topk(
    site: Site, x: Value, k: Dim, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Sequence[Value]:
    if not x.rank:
        return x, constant(0, INT64)
    return TopK(k, axis_of(x, dim), bool(largest)).apply([x]).outputs


@operator("sort sort.stable")
def _sort(
    site: Site, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> Sequence[Value]:
    return _topk(site, x, with_an_axis(x).shape[axis_of(x, dim)], dim, descending)


@operator("argsort argsort.stable")
def _argsort(
    site: Site, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> Value:
    return _sort(site, x, dim, descending)[1]


@operator("_weight_norm")
def _weight_norm(site: Site, v: Value, g: Value, dim: int = 0) -> Value:
    """Here a `dim` of -1 means the norm of the whole tensor."""
    others = tuple(axis for axis in range(v.rank) if dim == -1 or axis != axis_of(v, dim))
    return precomputed(widen(v) * (widen(g) / _norm(widen(v), 2, others)))


@operator("cosine_similarity")
def _cosine_similarity(site: Site, a: Value, b: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    shape = broadcast_shapes(a.shape, b.shape)
    a, b = (broadcast_to(cast(x, computed_in(site.dtype)), shape) for x in (a, b))
    axes = _axes(a, [dim])
    a, b = (x / maximum(_norm(x, 2, axes), eps) for x in (a, b))
    return squeeze(_reduced("add", a * b, axes), *axes)


@operator("pairwise_distance")
def _pairwise_distance(
    site: Site, a: Value, b: Value, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Value:
    dtype = computed_in(site.dtype)
    # PyTorch subtracts integers in their own type, in which they may wrap.
    wraps = is_integer(a.dtype) and is_integer(b.dtype)
    common = common_dtype(site, a, b) if wraps else dtype
    differences = cast(cast(a, common) - cast(b, common), dtype)
    return _vector_norm(site, differences + eps, p, [-1], keepdim)


def _distances(differences: Value, p: float) -> Value:
    last = differences.rank - 1
    # The maximum of no differences is 0, and not minus infinity.
    return squeeze(maximum(_norm(differences, p, (last,)), 0), last)


@operator("_cdist_forward cdist")
def _cdist(site: Site, a: Value, b: Value, p: float = 2, compute_mode: int | None = None) -> Value:
    require(min(a.rank, b.rank) >= 2, "each operand needs two axes")
    return _distances(expand_dims(widen(a), -2) - expand_dims(widen(b), -3), p)


@operator("_pdist_forward pdist")
def _pdist(site: Site, x: Value, p: float = 2) -> Value:
    require(x.rank == 2, "it needs a matrix")
    (count,) = dims.static(x.shape[:1])
    check_table(count, count)
    first, second = (take(widen(x), constant(rows), 0) for rows in np.triu_indices(count, 1))
    return _distances(first - second, p)
