"""Gathers and scatters. An index that is out of range ends a run with an error."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ulna.errors import UnsupportedError
from ulna.formats.pt2.operands import axis_of, common_dtype, computed_in, converted, with_an_axis
from ulna.formats.pt2.operators.movement import position
from ulna.formats.pt2.registry import Scalar, Site, operator
from ulna.ir import dims
from ulna.ir.conditions import require, require_equal
from ulna.ir.dims import Dim, product
from ulna.ir.nodes import Value
from ulna.ir.types import BOOL, INT64, UINT8, is_float
from ulna.ops.elementwise import broadcast_shapes, cast, maximum, minimum, where
from ulna.ops.host import define_sizes
from ulna.ops.indexing import Gather, Scatter, rows_along_axis, take, take_along_axis
from ulna.ops.movement import (
    broadcast_to,
    check_axis,
    concat,
    expand_dims,
    full,
    iota,
    narrow,
    padded_to,
    reshape,
    slice_range,
    transpose,
)
from ulna.ops.reduction import Cumulative, identity_of, reduce
from ulna.ops.selection import compress, nonzero, unique

_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}
_BAG_MODES = ("sum", "mean", "amax")
_MOST_SEARCHED = 2**32 - 1


@operator("embedding")
def _embedding(site: Site, weight: Value, indices: Value, *for_gradients: Any) -> Value:
    return take(weight, indices, 0)


@operator("index_select")
def _index_select(site: Site, x: Value, dim: int, index: Value) -> Value:
    result = take(with_an_axis(x), with_an_axis(index), dim)
    return result if x.rank else reshape(result, ())


@operator("gather")
def _gather(site: Site, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if index.type.size == 0:
        return full(index.shape, 0, x.dtype)
    return reshape(take_along_axis(with_an_axis(x), with_an_axis(index), dim), index.shape)


@operator("nonzero")
def _nonzero(site: Site, x: Value) -> Value:
    return nonzero(x, axis=1)


@operator("masked_select")
def _masked_select(site: Site, x: Value, mask: Value) -> Value:
    shape = broadcast_shapes(x.shape, mask.shape)
    return compress(broadcast_to(x, shape), reshape(broadcast_to(mask, shape), [product(shape)]))


@operator("repeat_interleave.Tensor")
def _repeated_indices(site: Site, repeats: Value, output_size: Dim | None = None) -> Value:
    """Each position, as often as `repeats` has there."""
    require(repeats.rank == 1, "it needs a vector")
    counts = cast(repeats, INT64)
    total = define_sizes(reduce("add", counts))[0] if output_size is None else output_size
    # A negative count is made an index that is out of range, so that it ends the run.
    ends = where(counts < 0, -1, Cumulative("add", 0)(counts))
    steps = Scatter(0, "add")(full([total + 1], 0, INT64), full(ends.shape, 1, INT64), ends)
    return narrow(Cumulative("add", 0)(steps), 0, 0, total)


@operator("searchsorted.Tensor searchsorted.Scalar")
def _searchsorted(
    site: Site,
    sequence: Value,
    x: Scalar,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    """A binary search, unrolled."""
    require(sequence.rank > 0, "the sequence needs an axis")
    dtype, count = common_dtype(site, sequence, x), sequence.shape[-1]
    sequence, x = (cast(converted(each, dtype), computed_in(dtype)) for each in (sequence, x))
    if sorter is not None:
        sequence = take_along_axis(sequence, sorter, -1)
    sequence = padded_to(sequence, sequence.rank - 1, dims.maximum(count, 1))
    low, high = full(x.shape, 0, INT64), broadcast_to(converted(count, INT64), x.shape)
    for _ in range(int(min(dims.bounds(count)[1], _MOST_SEARCHED)).bit_length()):
        middle = (low + high) >> 1
        place = minimum(middle, sequence.shape[-1] - 1)
        found = (take if sequence.rank == 1 else take_along_axis)(sequence, place, -1)
        is_later = (low < high) & ~(found > x if right or side == "right" else found >= x)
        low, high = where(is_later, middle + 1, low), where(is_later, high, middle)
    return low


@operator("bucketize.Tensor bucketize.Scalar")
def _bucketize(
    site: Site, x: Scalar, boundaries: Value, out_int32: bool = False, right: bool = False
) -> Value:
    return _searchsorted(site, boundaries, x, out_int32, right)


@operator("_unique2")
def _unique(
    site: Site,
    x: Value,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> list[Value]:
    found, nothing = unique(x, ascending=True), full([0], 0, INT64)
    inverse = reshape(found.inverse, x.shape) if return_inverse else nothing
    return [found.values, inverse, found.counts if return_counts else nothing]


def _by_axis(x: Value, indices: Sequence[Value | None]) -> dict[int, Value]:
    """The integer index of each indexed axis. A mask stands for its coordinates."""
    found: dict[int, Value] = {}
    axis = 0
    for index in indices:
        if index is not None and index.dtype in (BOOL, UINT8):
            require(0 < index.rank <= x.rank - axis, "a mask does not fit the axes")
            coordinates = nonzero(index)
            for n, size in enumerate(index.shape):
                require_equal(size, x.shape[axis + n], "a mask must have its axes' sizes")
                found[axis + n] = coordinates[n]
            axis += index.rank
        else:
            found |= {} if index is None else {axis: index}
            axis += 1
    require(found and axis <= x.rank, "the indices do not fit the axes")
    return found


def _made_adjacent(rank: int, axes: Sequence[int]) -> tuple[list[int], int]:
    """An order of the axes in which the indexed `axes` are together, and where they start."""
    if axes[-1] - axes[0] == len(axes) - 1:
        return list(range(rank)), axes[0]
    return [*axes, *(axis for axis in range(rank) if axis not in axes)], 0


@operator("index.Tensor _unsafe_index.Tensor")
def _index(site: Site, x: Value, indices: Sequence[Value | None]) -> Value:
    found = _by_axis(x, indices)
    order, first = _made_adjacent(x.rank, list(found))
    return Gather(first, wraps=True)(transpose(x, order), *found.values())


@operator("index_put _unsafe_index_put")
def _index_put(
    site: Site, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    dtype = computed_in(x.dtype) if accumulate else x.dtype
    x, values = cast(x, dtype), cast(values, dtype)
    masks = [index for index in indices if index is not None]
    if len(masks) == 1 and masks[0].dtype == BOOL and values.type.size == 1:
        # `x[mask] = number` needs no coordinates, whose count only a run could tell.
        later = x.rank - masks[0].rank - indices.index(masks[0])
        mask, value = reshape(masks[0], masks[0].shape + (1,) * later), reshape(values, ())
        return where(mask, x + value if accumulate else value, x)
    found = _by_axis(x, indices)
    order, first = _made_adjacent(x.rank, list(found))
    x = transpose(x, order)
    shape = Gather(first).infer(x.type, *(index.type for index in found.values())).shape
    updates = broadcast_to(reshape(values, values.shape[max(values.rank - len(shape), 0) :]), shape)
    op = Scatter(first, "add" if accumulate else "set", wraps=True)
    return transpose(op(x, updates, *found.values()), map(order.index, range(x.rank)))


@operator("index_copy")
def _index_copy(site: Site, x: Value, dim: int, index: Value, source: Value) -> Value:
    op = Scatter(axis_of(x, dim))
    return reshape(op(*map(with_an_axis, (x, source, index))), x.shape)


def _scattered(x: Value, dim: int, index: Value, source: Scalar, combine: str) -> Value:
    if index.type.size == 0:
        return x
    index, updates = with_an_axis(index), converted(source, x.dtype)
    require(updates.rank in (0, index.rank), "the source and the index differ in rank")
    for axis in range(updates.rank):
        updates = narrow(updates, axis, 0, index.shape[axis])
    target = with_an_axis(x)
    operands = target, broadcast_to(updates, index.shape), *rows_along_axis(target, index, dim)
    return reshape(Scatter(0, combine)(*operands), x.shape)


@operator("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def _scatter(
    site: Site, x: Value, dim: int, index: Value, source: Scalar, reduce: str | None = None
) -> Value:
    if reduce is None:
        return _scattered(x, dim, index, source, "set")
    require(reduce in ("add", "multiply"), "the reduction is unknown")
    reduction = "sum" if reduce == "add" else "prod"
    return _scatter_reduce(site, x, dim, index, converted(source, x.dtype), reduction)


@operator("scatter_add scatter_reduce.two")
def _scatter_reduce(
    site: Site,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str = "sum",
    include_self: bool = True,
) -> Value:
    require(reduce in _REDUCTIONS, "the reduction is unknown")
    x, combine = cast(x, INT64 if x.dtype == BOOL else computed_in(x.dtype)), _REDUCTIONS[reduce]
    if not include_self:
        x = _scattered(x, dim, index, identity_of(combine, x.dtype), "set")
    totals = _scattered(x, dim, index, source, combine)
    if reduce != "mean":
        return totals
    counts = maximum(_scattered(full(x.shape, int(include_self), x.dtype), dim, index, 1, "add"), 1)
    return totals / counts if is_float(x.dtype) else totals // counts


def _overwritten(x: Value, source: Value, axis: int, start: Dim, step: int = 1) -> Value:
    require(source.rank == x.rank, "the source has another rank")
    size, source = source.shape[axis], cast(source, x.dtype)
    # A model's input or state may be a KV cache, which a scatter can update in place.
    may_be_cache = x.node is None and x.data is None and axis < x.rank - 1
    if step != 1 or (may_be_cache and size != x.shape[axis]):
        return Scatter(axis)(x, source, iota(size) * step + start)
    after = narrow(x, axis, start + size, x.shape[axis] - start - size)
    parts = [part for part in (narrow(x, axis, 0, start), source, after) if part.shape[axis] != 0]
    return concat(parts, axis) if parts else x


@operator("slice_scatter")
def _slice_scatter(
    site: Site,
    x: Value,
    source: Value,
    dim: int = 0,
    start: Dim | None = None,
    end: Dim | None = None,
    step: int = 1,
) -> Value:
    axis = check_axis(dim, x.rank)
    first, _, step = slice_range(slice(start, end, step), x.shape[axis])
    return _overwritten(x, source, axis, first, step)


@operator("select_scatter")
def _select_scatter(site: Site, x: Value, source: Value, dim: int, index: Dim) -> Value:
    axis = check_axis(dim, x.rank)
    return _overwritten(x, expand_dims(source, axis), axis, position(index, x.shape[axis]))


@operator("masked_scatter")
def _masked_scatter(site: Site, x: Value, mask: Value, source: Value) -> Value:
    shape = broadcast_shapes(x.shape, mask.shape)
    chosen = broadcast_to(cast(mask, BOOL), shape)
    counts = Cumulative("add", 0)(cast(reshape(chosen, [chosen.type.size]), INT64))
    # The positions before the first chosen one read an element too, even of an empty source.
    elements = padded_to(reshape(source, [source.type.size]), 0, dims.maximum(source.type.size, 1))
    return where(chosen, reshape(take(elements, maximum(counts - 1, 0), 0), shape), x)


@operator("_embedding_bag _embedding_bag_forward_only embedding_bag.padding_idx embedding_bag")
def _embedding_bag(
    site: Site,
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Value:
    require(weight.rank == 2 and offsets.rank == 1 and 0 <= mode < 3, "its operands do not fit")
    if indices.rank != 1:
        raise UnsupportedError("its indices must be a vector")
    (count,), bags = indices.shape, offsets.shape[0] - int(include_last_offset)
    rows = cast(take(weight, indices, 0), computed_in(weight.dtype))
    if per_sample_weights is not None:
        rows *= cast(reshape(per_sample_weights, (count, 1)), rows.dtype)
    starts = Scatter(0, "add")(full([count + 1], 0, INT64), full(offsets.shape, 1, INT64), offsets)
    owners = narrow(Cumulative("add", 0)(starts), 0, 0, count) - 1
    # To the inner operators -1 means no padding, and to the outer one the last row.
    if padding_idx is not None and (padding_idx != -1 or site.operator == "embedding_bag"):
        # Rows that belong to no bag are gathered in one more, which is then dropped.
        skipped = position(padding_idx, weight.shape[0])
        owners = where((indices < skipped) | (indices > skipped), owners, bags)
    combine = _REDUCTIONS[_BAG_MODES[mode]]
    empty = full((bags + 1, weight.shape[1]), identity_of(combine, rows.dtype), rows.dtype)
    totals = narrow(Scatter(0, combine)(empty, rows, owners), 0, 0, bags)
    if _BAG_MODES[mode] == "sum":
        return totals
    ones = full((count, 1), 1, rows.dtype)
    sizes = narrow(Scatter(0, "add")(full((bags + 1, 1), 0, rows.dtype), ones, owners), 0, 0, bags)
    return totals / maximum(sizes, 1) if combine == "add" else where(sizes > 0, totals, 0)
