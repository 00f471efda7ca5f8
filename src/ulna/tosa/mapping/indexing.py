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
from ulna.ops.movement import concat, full, iota, move_axis, replaced, reshape, transpose
from ulna.ops.recurrent import scan
from ulna.ops.reduction import Reduce
from ulna.tosa.mapping.mapper import Mapper, maps

# More steps than this make a loop, which needs the control-flow extension.
_MAX_UNROLLED_STEPS = 16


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
    """SCATTER may not name a row twice, so updates that may are made in rounds.

    In an export, run-time indices that only set elements are trusted not to repeat.
    """
    if x.dtype == BOOL:
        return cast(op(cast(x, INT8), cast(updates, INT8), *indices), BOOL)
    table, rows = _rows(m, op, x, indices)
    start = _rows_first(table)
    given = _rows_first(reshape(updates, replaced(table.shape, 1, rows.shape[1])))
    once = Scatter(1, op.combine)
    rounds = [] if rows.data is None else _conflict_free_rounds(rows.data.ravel())
    is_trusted = op.combine == "set" and not m.exact
    if len(rounds) == 1 or rows.shape[1] == 1 or (not rounds and is_trusted):
        if op.combine != "set":
            given = binary(op.combine, Gather(1)(start, rows[0]), given)
        result = m.emit("SCATTER", m[start], rows, m[given])
    elif rounds and len(rounds) <= _MAX_UNROLLED_STEPS:
        result = start
        for positions in (constant(places, INT32) for places in rounds):
            result = once(result, Gather(1)(given, positions), Gather()(rows[0], positions))
    else:
        steps = [move_axis(given, 1, 0), rows[0]]
        (result,) = scan(lambda *operands: [once(*operands)], [start], steps)
    return reshape(_rows_second(result, table), x.shape)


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
