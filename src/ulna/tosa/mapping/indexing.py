"""Rules for gather, scatter and sorting."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ulna.ir.dims import static
from ulna.ir.nodes import Value, constant
from ulna.ir.types import BOOL, INT8, INT32, INT64, Array, is_float, limits
from ulna.ops.elementwise import binary, cast, equal, where
from ulna.ops.indexing import ArgSort, Gather, Scatter
from ulna.ops.movement import (
    concat,
    full,
    iota,
    move_axis,
    narrow,
    pad,
    replaced,
    reshape,
    transpose,
)
from ulna.ops.recurrent import scan
from ulna.ops.reduction import Reduce
from ulna.tosa.mapping.mapper import Mapper, maps

# More steps than this make a loop, which needs the control-flow extension.
_MAX_UNROLLED_STEPS = 16
# Finding repeats among run-time indices compares every pair, so beyond this a loop is used.
_MAX_COMPARED_INDICES = 4096


def _rows(
    m: Mapper, op: Gather | Scatter, x: Value, indices: Sequence[Value]
) -> tuple[Value, Value]:
    """`x` reshaped to `[outer, row, inner]`, and `indices` as row numbers of shape `[1, count]`."""
    extents = static(x.shape[op.axis : op.axis + len(indices)])
    row = None
    for given, extent in zip(indices, extents, strict=True):
        index = m.to_int32(given)
        if op.wraps and m.ranges[index][0] < 0:
            index = where(index < 0, index + extent, index)
        row = index if row is None else row * extent + index
    assert row is not None
    shape = (math.prod(static(x.shape[: op.axis])), math.prod(extents), -1)
    return reshape(x, shape), m[reshape(row, (1, -1))]


def _rows_first(x: Value) -> Value:
    return reshape(transpose(x, (1, 0, 2)), (1, x.shape[1], -1))


def _rows_second(x: Value, outer: Value) -> Value:
    return transpose(reshape(x, (x.shape[1], outer.shape[0], -1)), (1, 0, 2))


@maps(Gather)
def _gather(m: Mapper, op: Gather, x: Value, *indices: Value) -> Value:
    if x.dtype == BOOL:
        return cast(op(cast(x, INT8), *indices), BOOL)
    table, rows = _rows(m, op, x, indices)
    taken = m.emit("GATHER", m[_rows_first(table)], rows)
    return reshape(_rows_second(taken, table), op(x, *indices).shape)


@maps(Scatter)
def _scatter(m: Mapper, op: Scatter, x: Value, updates: Value, *indices: Value) -> Value:
    """SCATTER is undefined if it names a row twice, whereas Ulna applies updates in order.

    Constant indices are split into rounds without repeats. Run-time indices that set elements have
    their overwritten updates diverted. Anything else is a loop over the updates.
    """
    if x.dtype == BOOL:
        return cast(op(cast(x, INT8), cast(updates, INT8), *indices), BOOL)
    table, rows = _rows(m, op, x, indices)
    start = _rows_first(table)
    given = _rows_first(reshape(updates, replaced(table.shape, 1, rows.shape[1])))
    once = Scatter(1, op.combine)
    rounds = [] if rows.data is None else _conflict_free_rounds(rows.data.ravel())
    if len(rounds) == 1 or rows.shape[1] == 1:
        if op.combine != "set":
            given = binary(op.combine, Gather(1)(start, rows[0]), given)
        result = m.emit("SCATTER", m[start], rows, m[given])
    elif rounds and len(rounds) <= _MAX_UNROLLED_STEPS:
        result = start
        for positions in (constant(places, INT32) for places in rounds):
            result = once(result, Gather(1)(given, positions), Gather()(rows[0], positions))
    elif op.combine == "set" and int(rows.shape[1]) <= _MAX_COMPARED_INDICES:
        result = _scatter_last_updates(m, start, rows, given)
    else:
        steps = [move_axis(given, 1, 0), rows[0]]
        (result,) = scan(lambda *operands: [once(*operands)], [start], steps)
    return reshape(_rows_second(result, table), x.shape)


def _scatter_last_updates(m: Mapper, table: Value, rows: Value, updates: Value) -> Value:
    """One SCATTER, in which each update that a later one overwrites goes to its own spare row."""
    size, count = int(table.shape[1]), int(rows.shape[1])
    positions = iota(count, INT32)
    is_repeat, is_later = equal(reshape(rows, (-1, 1)), rows), positions[:, None] < positions
    is_overwritten = reshape(Reduce("max", (1,))(is_repeat & is_later), rows.shape)
    # The spare rows must not make an index that is out of range valid.
    rows = where(is_overwritten, positions + size, where(rows < size, rows, -1))
    padded = pad(table, ((0, 0), (0, count), (0, 0)))
    return narrow(m.emit("SCATTER", m[padded], m[rows], m[updates]), 1, 0, size)


def _conflict_free_rounds(rows: Array) -> list[Array]:
    """Split the positions in `rows` into rounds: round `n` has each row's `n`th occurrence."""
    order = np.argsort(rows, kind="stable")
    earlier = np.arange(rows.size) - np.searchsorted(rows[order], rows[order])
    return np.split(order[np.argsort(earlier, kind="stable")], np.cumsum(np.bincount(earlier))[:-1])


@maps(ArgSort)
def _sort(m: Mapper, op: ArgSort, x: Value) -> Value:
    """Selection sort: each step takes the best of the elements that are not yet taken."""
    x = cast(x, INT8) if x.dtype == BOOL else x
    size, count, last = int(x.shape[-1]), int(op.count), (x.rank - 1,)
    worst = limits(x.dtype)[not op.descending]

    def step(free: Value, *_: Value) -> list[Value]:
        places = iota(size, INT32)
        is_nan = ~equal(x, x) if is_float(x.dtype) else None
        numbers = where(free & ~is_nan if is_nan else free, x, worst)
        best = Reduce("max" if op.descending else "min", last)(numbers)
        # The element with the least key in `ranks` is taken. NaN sorts above every number.
        ranks = where(equal(x, best), places + size, 3 * size)
        if is_nan:
            ranks = where(is_nan, places if op.descending else places + 2 * size, ranks)
        taken = Reduce("min", last)(where(free, ranks, 3 * size)) % size
        return [free & ~equal(places, taken), taken]

    free, found = full(x.shape, True, BOOL), []
    if count > _MAX_UNROLLED_STEPS:
        _, stacked = scan(step, [free], [iota(count, INT32)])
        return cast(move_axis(stacked[..., 0], 0, -1), INT64)
    for _ in range(count):
        free, taken = step(free)
        found.append(taken)
    return cast(concat(found, -1), INT64)
