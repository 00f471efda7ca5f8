"""Gathers and scatters: operators whose indices come from a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.registry import operator
from ulna.ir.conditions import require
from ulna.ir.nodes import Value
from ulna.ir.types import BOOL, INT32, INT64, is_integer
from ulna.ops.elementwise import cast, widen
from ulna.ops.indexing import Gather, Scatter, coordinates, rows_along_axis, take, take_along_axis
from ulna.ops.movement import check_axis, full, iota, replaced, reshape
from ulna.ops.rearrange import reverse_sequences

_REDUCTIONS = ("none", "add", "mul", "min", "max", "mean")


@operator("Gather")
def _gather(node: OnnxNode) -> Value:
    x, indices = node.input(0), node.input(1)
    axis = check_axis(node.integer("axis", 0), x.rank)
    index = node.known(1) if indices.type.size == 1 and is_integer(indices.dtype) else None
    if index is None:
        return take(x, indices, axis, wraps=True)
    return reshape(x[*[slice(None)] * axis, index.item()], replaced(x.shape, axis, *indices.shape))


@operator("GatherElements")
def _gather_elements(node: OnnxNode) -> Value:
    x, indices = node.input(0), node.input(1)
    require(x.rank == indices.rank, "the data and the indices must have one rank")
    return take_along_axis(x, indices, node.integer("axis", 0), wraps=True)


@operator("GatherND")
def _gather_nd(node: OnnxNode) -> Value:
    x, indices, batched = node.input(0), node.input(1), node.integer("batch_dims", 0)
    require(0 <= batched < min(x.rank, indices.rank), f"{batched} batch axes do not fit")
    batches = [iota(indices.shape[n], INT64, indices.rank - 2 - n) for n in range(batched)]
    return Gather(0, wraps=True)(x, *batches, *coordinates(indices, x.rank))


def _scattered(node: OnnxNode, x: Value, updates: Value, places: Sequence[Value]) -> Value:
    reduction = node.choice("reduction", _REDUCTIONS, "none")
    if reduction == "mean":
        whole = is_integer(x.dtype)
        x_wide, added = (cast(v, INT64) if whole else widen(v) for v in (x, updates))
        add = Scatter(0, "add", wraps=True)
        counts = add(full(x.shape, 1, INT32), full(updates.shape, 1, INT32), *places)
        totals, counts = add(x_wide, added, *places), cast(counts, x_wide.dtype)
        return cast(totals // counts if whole else totals / counts, x.dtype)
    logical = {"add": "max", "mul": "min"} if x.dtype == BOOL else {}
    combine = ({"none": "set"} | logical).get(reduction, reduction)
    return Scatter(0, combine, wraps=True)(x, updates, *places)


@operator("Scatter", "ScatterElements")
def _scatter_elements(node: OnnxNode) -> Value:
    x, indices, updates = (node.input(n) for n in range(3))
    require(x.rank == indices.rank, "the data and the indices must have one rank")
    return _scattered(node, x, updates, rows_along_axis(x, indices, node.integer("axis", 0)))


@operator("ScatterND")
def _scatter_nd(node: OnnxNode) -> Value:
    x, indices, updates = (node.input(n) for n in range(3))
    if places := coordinates(indices, x.rank):
        return _scattered(node, x, updates, places)
    # An index tuple of length zero addresses the whole tensor.
    return _scattered(node, x[None], updates, [full(indices.shape[:-1], 0, INT64)])[0]


@operator("ReverseSequence")
def _reverse_sequence(node: OnnxNode) -> Value:
    axes = node.integer("time_axis", 0), node.integer("batch_axis", 1)
    return reverse_sequences(node.input(0), node.input(1), *axes)
