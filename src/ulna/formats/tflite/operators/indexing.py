"""Gathers, scatters and other operators that take indices as an operand."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from ulna.formats.tflite import options as tables
from ulna.formats.tflite.context import OperatorContext
from ulna.formats.tflite.operators.common import sizes, stored, weights_for
from ulna.formats.tflite.registry import builtin
from ulna.ir.conditions import require, require_at_most
from ulna.ir.dims import Dim
from ulna.ir.nodes import Value, constant
from ulna.ir.types import BOOL, FLOAT32, INT32, UINT8, is_float
from ulna.ops import selection
from ulna.ops.elementwise import cast, equal, maximum, minimum, unary, where
from ulna.ops.indexing import Gather, Scatter, coordinates, take
from ulna.ops.movement import (
    broadcast_to,
    check_axis,
    expand_dims,
    full,
    iota,
    narrow,
    pad,
    replaced,
    reshape,
)
from ulna.ops.rearrange import reverse_sequences
from ulna.ops.reduction import ArgExtreme, identity_of, reduce


def _per_row(vector: Value, rank: int) -> Value:
    """`vector` shaped to broadcast over a tensor of `rank` from its first axis."""
    return reshape(vector, vector.shape + (1,) * (rank - vector.rank))


@builtin("GATHER")
def gather(context: OperatorContext, x: Value, indices: Value) -> Value:
    options = context.options(tables.GatherOptions)
    axis, indices = check_axis(options.axis, x.rank), stored(indices)
    batches = options.batch_dims + (indices.rank if options.batch_dims < 0 else 0)
    require(0 <= batches <= min(axis, indices.rank), f"batch_dims cannot be {options.batch_dims}")
    if not batches:
        return take(x, indices, axis)
    spread = expand_dims(indices, *range(batches, axis))
    leading = [iota(size, INT32, spread.rank - 1 - n) for n, size in enumerate(x.shape[:axis])]
    return Gather()(x, *leading, spread)


@builtin("GATHER_ND")
def gather_nd(context: OperatorContext, x: Value, indices: Value) -> Value:
    columns = coordinates(stored(indices), x.rank)
    return Gather()(x, *columns) if columns else broadcast_to(x, indices.shape[:-1] + x.shape)


@builtin("EMBEDDING_LOOKUP")
def embedding_lookup(context: OperatorContext, ids: Value, table: Value) -> Value:
    """Only the rows that are looked up are dequantized, not the whole table."""
    if not is_float(context.dtype):
        return take(table, ids, 0)
    table = weights_for(constant(0, FLOAT32), table) if table.quantization else table
    rows = cast(take(stored(table), ids, 0), FLOAT32)
    if quantization := table.quantization:
        scales = constant(quantization.arrays(table.rank)[0])
        rows *= take(scales, ids, 0) if quantization.axis == 0 else scales
    return cast(rows, context.dtype)


@builtin("EMBEDDING_LOOKUP_SPARSE")
def embedding_lookup_sparse(
    context: OperatorContext, ids: Value, indices: Value, shape: Value, weights: Value, table: Value
) -> Value:
    combiner = context.options(tables.EmbeddingLookupSparseOptions).combiner
    buckets = (1, *sizes(shape)[:-1])
    places = [full(ids.shape, 0, INT32), *coordinates(stored(indices), len(buckets))[:-1]]

    def totals(terms: Value) -> Value:
        return Scatter(0, "add")(full(buckets + terms.shape[1:], 0, FLOAT32), terms, *places)[0]

    result = totals(take(table, ids, 0) * _per_row(weights, table.rank))
    if combiner == "SUM":
        return result
    divisor = totals(weights) if combiner == "MEAN" else unary("sqrt", totals(weights * weights))
    return result / _per_row(where(equal(divisor, 0), 1, divisor), result.rank)


@builtin("HASHTABLE_LOOKUP")
def hashtable_lookup(
    context: OperatorContext, wanted: Value, keys: Value, values: Value
) -> tuple[Value, Value]:
    require(wanted.rank == keys.rank == 1, "the keys must be vectors")
    matches = equal(wanted[:, None], keys)
    hits = reduce("max", matches, [1], keep=False)
    rows = take(stored(values), ArgExtreme("max", 1)(matches)[:, 0], 0)
    return where(_per_row(hits, rows.rank), rows, 0), cast(hits, UINT8)


@builtin("SCATTER_ND")
def scatter_nd(context: OperatorContext, indices: Value, updates: Value, shape: Value) -> Value:
    op = Scatter(0, "max" if updates.dtype == BOOL else "add")
    zeros = full(sizes(shape), 0, updates.dtype)
    return op(zeros, stored(updates), *coordinates(stored(indices), zeros.rank))


@builtin("SPARSE_TO_DENSE")
def sparse_to_dense(
    context: OperatorContext, indices: Value, shape: Value, values: Value, rest: Value
) -> Value:
    dense = broadcast_to(reshape(stored(rest), ()), sizes(shape))
    rows = indices if indices.rank == 2 else reshape(indices, (indices.type.size, 1))
    columns = coordinates(stored(rows), dense.rank)
    require(columns, "the indices have no coordinates")
    return Scatter()(dense, broadcast_to(stored(values), columns[0].shape), *columns)


@builtin("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(context: OperatorContext, x: Value, update: Value, starts: Value) -> Value:
    """The start indices are clamped so that the update fits inside `x`."""
    require(update.rank == x.rank and starts.shape == (x.rank,), "the operands differ in rank")
    partly = [axis for axis in range(x.rank) if update.shape[axis] != x.shape[axis]]
    if not partly:
        return update
    places = []
    for axis in range(partly[0], partly[-1] + 1):
        size, extent = update.shape[axis], x.shape[axis]
        require_at_most(size, extent, "the update is larger than the tensor")
        start = minimum(maximum(starts[axis], 0), extent - size)
        places.append(iota(size, starts.dtype, partly[-1] - axis) + start)
    return Scatter(partly[0])(stored(x), stored(update), *places)


@builtin("ONE_HOT")
def one_hot(context: OperatorContext, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    axis = check_axis(context.options(tables.OneHotOptions).axis, indices.rank + 1)
    classes = iota(sizes(depth, 1)[0], indices.dtype, indices.rank - axis)
    return where(
        equal(expand_dims(indices, axis), classes), *(reshape(stored(x), ()) for x in (on, off))
    )


def _by_segment(function: str, x: Value, ids: Value, count: Dim) -> Value:
    """A segment reduction. Negative ids go to an extra first segment, which is then dropped."""
    empty = identity_of(function, x.dtype)
    if is_float(x.dtype):
        empty = np.clip(empty, np.finfo(x.dtype).min, np.finfo(x.dtype).max)
    segments = full((count + 1, *x.shape[ids.rank :]), empty, x.dtype)
    return narrow(Scatter(0, function)(segments, x, maximum(ids, -1) + 1), 0, 1, count)


@builtin("SEGMENT_SUM")
def segment_sum(context: OperatorContext, x: Value, ids: Value) -> Value:
    return _by_segment("add", x, ids, sizes(maximum(reduce("max", ids), -1) + 1, 1)[0])


def _unsorted_segments(
    function: str, context: OperatorContext, x: Value, ids: Value, count: Value
) -> Value:
    return _by_segment(function, x, ids, sizes(count, 1)[0])


for _name, _function in {"SUM": "add", "PROD": "mul", "MAX": "max", "MIN": "min"}.items():
    builtin(f"UNSORTED_SEGMENT_{_name}")(partial(_unsorted_segments, _function))


@builtin("REVERSE_SEQUENCE")
def reverse_sequence(context: OperatorContext, x: Value, lengths: Value) -> Value:
    options = context.options(tables.ReverseSequenceOptions)
    return reverse_sequences(x, lengths, options.seq_dim, options.batch_dim)


@builtin("MATRIX_DIAG")
def matrix_diag(context: OperatorContext, diagonal: Value) -> Value:
    require(diagonal.rank, "the diagonal needs an axis")
    zeros = full((*diagonal.shape, diagonal.shape[-1]), 0, diagonal.dtype)
    return matrix_set_diag(context, zeros, diagonal)


@builtin("MATRIX_SET_DIAG")
def matrix_set_diag(context: OperatorContext, x: Value, diagonal: Value) -> Value:
    require(x.rank == diagonal.rank + 1 >= 2, "it needs matrices, and a vector for each")
    rows, columns = x.shape[-2:]
    spare = (0, columns - diagonal.shape[-1])
    along_row = pad(stored(diagonal), replaced([(0, 0)] * diagonal.rank, diagonal.rank - 1, spare))
    return where(
        equal(iota(rows, INT32, 1), iota(columns, INT32)), along_row[..., None, :], stored(x)
    )


@builtin("WHERE")
def where_(context: OperatorContext, condition: Value) -> Value:
    return selection.nonzero(stored(condition), 1)


@builtin("UNIQUE")
def unique(context: OperatorContext, x: Value) -> Sequence[Value]:
    found = selection.unique(stored(x))
    return found.values, cast(found.inverse, context.output(1).dtype)
