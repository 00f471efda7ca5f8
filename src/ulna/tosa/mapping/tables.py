"""Rules for lookup tables, and turning functions of one 8- or 16-bit tensor into tables."""

from __future__ import annotations

import numpy as np

from ulna.ir.graph import Graph
from ulna.ir.nodes import Value, constant
from ulna.ir.types import INT8, INT16, INT32, Array, is_integer, limits
from ulna.ops.elementwise import Select
from ulna.ops.evaluation import evaluate
from ulna.ops.indexing import Gather
from ulna.ops.quantized import Table
from ulna.passes.quantization.tables import every_value
from ulna.tosa.mapping.mapper import Mapper, maps

_MAX_TABULATED_VALUES = 64


def as_table(result: Value, itemsize: int) -> Value | None:
    """`result` as a table lookup, or None.

    It must be an elementwise function of one tensor, and both must be integers of at most
    `itemsize` bytes.
    """

    def is_narrow(value: Value) -> bool:
        return is_integer(value.dtype) and value.dtype.itemsize <= itemsize

    if not is_narrow(result):
        return None
    choice = result.made_by(Select)
    inner = {result, *(choice[1] if choice else ())}
    pending, seen, sources = [result], {result}, []
    while pending and len(seen) <= _MAX_TABULATED_VALUES:
        value = pending.pop()
        if value.node and value.node.op.elementwise and (value in inner or not is_narrow(value)):
            pending += set(value.node.inputs) - seen
            seen.update(value.node.inputs)
        elif value.data is None or value.data.size != 1:
            sources.append(value)
    if (
        pending
        or len(sources) != 1
        or not is_narrow(sources[0])
        or sources[0].shape != result.shape
    ):
        return None
    (table,) = evaluate(Graph.between(sources, [result]), [every_value(sources[0].dtype)])
    return Table()(*sources, constant(table.ravel()))


@maps(Table)
def _table(m: Mapper, op: Table, x: Value, table: Value) -> Value:
    entries = m[table].data
    if entries is not None and x.dtype.itemsize == 1 and entries.dtype == INT8:
        return m.emit("TABLE", m[x], m[table])
    if entries is not None and (samples := _interpolation_samples(entries)) is not None:
        interpolated = m.emit("TABLE", m[x], constant(samples), dtype=INT32)
        return interpolated if entries.dtype == INT32 else m.rescale(interpolated, INT16, shift=37)
    index = m.to_int32(x)
    return Gather()(table, index - least if (least := limits(x.dtype)[0]) else index)


def _interpolation_samples(entries: Array) -> Array | None:
    """The 513 samples that the int16 TABLE interpolates to give all 65,536 `entries`, or None.

    int32 entries must equal the interpolated values, and int16 entries must equal them once their 7
    bits of fraction are rounded off.
    """
    if entries.size == 256 or entries.dtype not in (INT16, INT32):
        return None
    shift = 7 if entries.dtype == INT16 else 0
    rows = entries.astype(np.int64).reshape(512, 128)
    starts = rows[:, 0] << shift >> 7
    guess = round(((rows[-1, -1] - rows[-1, 0]) << shift) / 127)
    for last in (guess, guess + 1, guess - 1):
        samples = np.append(starts, starts[-1] + last).astype(INT16).astype(np.int64)
        rises = np.diff(samples)
        interpolated = (samples[:-1, None] << 7) + rises[:, None] * np.arange(128)
        if (
            np.array_equal((interpolated + (1 << shift >> 1)) >> shift, rows)
            and abs(rises).max() < 2**15
        ):
            return np.asarray(samples, INT16)
    return None
