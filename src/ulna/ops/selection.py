"""NonZero, Compress and Unique, whose result sizes depend on data.

Each defines a new symbol for its size with a host operator, so the graph is partitioned there.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ulna.ir.conditions import require
from ulna.ir.dims import Dim, product
from ulna.ir.nodes import Value, constant
from ulna.ir.types import BOOL, FLOAT64, INT32, INT64
from ulna.ops.elementwise import as_value, cast, equal
from ulna.ops.host import define_sizes
from ulna.ops.indexing import ArgSort, Scatter, take
from ulna.ops.known import known
from ulna.ops.movement import check_axis, concat, full, iota, move_axis, narrow, pad, reshape
from ulna.ops.rearrange import stack
from ulna.ops.recurrent import scan
from ulna.ops.reduction import Cumulative, reduce


def flat_nonzero(x: Value) -> Value:
    """The int32 positions, in the flattened `x`, of the elements that are not zero."""
    size = x.type.size
    chosen = cast(reshape(x, [size]), BOOL)
    if (mask := known(chosen)) is not None and mask.dtype == BOOL:
        return constant(np.flatnonzero(mask), INT32)
    # Stream compaction: every position is written to the next free slot, and is then overwritten
    # unless its element is non-zero.
    totals = Cumulative("add", 0)(pad(cast(chosen, INT32), [(1, 0)]))
    packed = Scatter()(totals, iota(size, INT32), narrow(totals, 0, 0, size))
    (count,) = define_sizes(narrow(totals, 0, size, 1))
    return narrow(packed, 0, 0, count)


def nonzero(x: Value, axis: int = 0) -> Value:
    """The non-zero elements' int64 coordinates: `[rank, count]`, or transposed if `axis` is 1."""
    positions = flat_nonzero(x)
    if not x.rank:
        return move_axis(full((0, *positions.shape), 0, INT64), 0, axis)
    coordinates = []
    for size in x.shape[:0:-1]:
        outer = quotient(positions, size)
        coordinates.append(positions - outer * size)
        positions = outer
    return stack([cast(each, INT64) for each in (positions, *coordinates[::-1])], axis)


def quotient(positions: Value, size: Dim) -> Value:
    """`positions // size` for non-negative int32 positions.

    SIMD units have no integer division, so it is done in float64, where it is exact.
    """
    return cast(cast(positions, FLOAT64) / size, INT32)


def compress(x: Value, condition: Value, axis: int | None = None) -> Value:
    """The slices along `axis` where `condition` is true. With no axis, `x` is flattened."""
    require(condition.rank == 1, "the condition must be a vector")
    source = reshape(x, [x.type.size]) if axis is None else x
    return take(source, flat_nonzero(condition), axis or 0)


class Unique(NamedTuple):
    """The results of `unique`. `values[inverse]` is the input. The others are int64 vectors."""

    values: Value
    first_places: Value
    inverse: Value
    counts: Value


def unique(x: Value, axis: int | None = None, ascending: bool = False) -> Unique:
    """The distinct slices along `axis`, sorted if `ascending`, or else by first occurrence.

    With no axis, `x` is flattened.
    """
    if axis is None:
        x, axis = reshape(x, [x.type.size]), 0
    leading = move_axis(x, check_axis(axis, x.rank), 0)
    size = leading.shape[0]
    rows = reshape(leading, (size, product(leading.shape[1:])))
    order = _row_order(rows)
    ordered = take(rows, order, 0)
    before = narrow(pad(ordered, [(1, 0), (0, 0)]), 0, 0, size)
    is_new = reduce("max", ~equal(ordered, before), [1], keep=False) | equal(iota(size), 0)
    starts = cast(flat_nonzero(is_new), INT64)
    (count,) = starts.shape
    counts = narrow(concat([starts, as_value(size, INT64)[None]], 0), 0, 1, count) - starts
    first_places = take(order, starts, 0)
    inverse = _scattered(Cumulative("add", 0)(cast(is_new, INT64)) - 1, order)
    if not ascending:
        by_position = ArgSort(count)(first_places)
        first_places, counts = (take(vector, by_position, 0) for vector in (first_places, counts))
        inverse = take(_scattered(iota(count), by_position), inverse, 0)
    return Unique(take(x, first_places, axis), first_places, inverse, counts)


def _scattered(values: Value, permutation: Value) -> Value:
    return Scatter()(values, values, permutation)


def _row_order(rows: Value) -> Value:
    """The indices that sort rows lexicographically: a stable sort by each column, last first."""
    size, width = rows.shape
    if width == 1:
        return ArgSort(size)(rows[:, 0])

    def by_column(order: Value, column: Value) -> list[Value]:
        return [take(order, ArgSort(size)(take(column, order, 0)), 0)]

    return scan(by_column, [iota(size)], [move_axis(rows, 1, 0)[::-1]])[0]
