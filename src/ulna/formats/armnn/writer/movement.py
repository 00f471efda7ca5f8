"""Operators that move elements, as Arm NN's layers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ulna.formats.armnn.descriptors import Coordinates, Origins, Views
from ulna.formats.armnn.layers import in_a_row
from ulna.formats.armnn.writer.source import Source, Translation, Written
from ulna.ir.dims import Shape, product, static
from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import INT32
from ulna.ops import rearrange
from ulna.ops.elementwise import broadcast_shapes, cast
from ulna.ops.indexing import Gather, Scatter, take
from ulna.ops.movement import (
    Broadcast,
    Concat,
    Pad,
    Reshape,
    Slice,
    Transpose,
    Windows,
    broadcast_to,
    iota,
    move_axis,
    reshape,
)
from ulna.ops.placeholders import StandIn
from ulna.passes.quantization.conversion import quantize_number


def _slice(source: Source) -> Value:
    starts, sizes, steps = static(source.op.starts), static(source.op.sizes), source.op.steps
    if set(steps) == {1}:
        return source.layer("Slice", begin=starts, size=sizes)
    ends = [
        a + (n - 1) * s + (1 if s > 0 else -1) for a, n, s in zip(starts, sizes, steps, strict=True)
    ]
    to_the_front = sum(1 << axis for axis, end in enumerate(ends) if end < 0)
    return source.layer("StridedSlice", begin=starts, end=ends, stride=steps, end_mask=to_the_front)


def _origins(origins: Sequence[Shape], axis: int = 0) -> dict[str, Any]:
    return {
        "concat_axis": axis,
        "num_views": len(origins),
        "num_dimensions": len(origins[0]),
        "view_origins": [Coordinates(data=static(origin)) for origin in origins],
    }


def _concat(source: Source) -> Value:
    parts, axis = [part for part in source.inputs if part.type.size != 0], source.op.axis
    return source.layer("Concat", parts, **_origins(in_a_row(parts, axis), axis))


def _split(source: Source) -> Sequence[Value]:
    types = [value.type for value in source.node.outputs]
    sizes = [Coordinates(data=static(type.shape)) for type in types]
    table = Origins(**_origins(in_a_row(source.node.outputs, source.op.axis)))
    return source.layer_results("Splitter", source.inputs, types, origins=table, view_sizes=sizes)


def with_slots(x: Value, count: int) -> Value:
    """`x` from a layer that has `count` outputs of its type."""
    sizes = [Coordinates(data=static(x.shape))] * count
    table = Views(origins=Origins(**_origins([(0,) * x.rank] * count)), view_sizes=sizes)
    return Written("Splitter", {"descriptor": table}, (x.type,) * count).apply([x]).outputs[0]


def _pad(source: Source) -> Value:
    held, pads = source.result.quantization, static(itertools.chain(*source.op.pads))
    value = quantize_number(source.op.value, held, "reference") if held else source.op.value
    return source.layer("Pad", pad_list=pads, pad_value=value)


def _extend(source: Source) -> Value | None:
    op = source.op
    reach = (max(pair) + (op.mode == "reflect") for pair in op.pads)
    fits = all(far <= size for far, size in zip(reach, source.x.shape, strict=True))
    if source.old or op.mode not in ("reflect", "symmetric") or not fits:
        return None
    pads = static(itertools.chain(*op.pads))
    return source.layer("Pad", pad_list=pads, padding_mode=op.mode.title())


def _tile(source: Source, x: Value, multiples: Sequence[int]) -> Value:
    if not source.old:
        return source.layer("Tile", [x], multiples=multiples)
    for axis, (count, size) in enumerate(zip(multiples, static(x.shape), strict=True)):
        x = take(x, iota(count * size, INT32) % size, axis) if count > 1 else x
    return x


def _broadcast(source: Source) -> Value:
    shape = source.result.shape
    x = reshape(source.x, (1,) * (len(shape) - source.x.rank) + source.x.shape)
    return _tile(
        source, x, static(size // given for size, given in zip(shape, x.shape, strict=True))
    )


def _windows(source: Source) -> Value:
    op = source.op
    starts = iota(source.result.shape[op.axis], INT32, 1) * op.stride
    return take(source.x, starts + iota(op.size, INT32) * op.dilation, op.axis)


def _indices(source: Source, indices: Sequence[Value]) -> list[Value]:
    """As int32, and counted from the front where they are constants."""
    return [
        cast(index, INT32) if index.data is None else constant(index.data % int(size), INT32)
        for index, size in zip(indices, source.x.shape[source.op.axis :], strict=False)
    ]


def _coordinates(source: Source, indices: Sequence[Value]) -> Value:
    """A matrix with a row for each place."""
    shape = broadcast_shapes(*(index.shape for index in indices))
    columns = [reshape(broadcast_to(index, shape), [-1]) for index in _indices(source, indices)]
    return rearrange.stack(columns, 1)


def _gather(source: Source) -> Value | None:
    """Whole rows of a matrix, which every release can gather."""
    (x, *indices), axis, result = source.inputs, source.op.axis, source.result
    if len(indices) > 1:
        return _gather_nd(source) if axis == 0 else None
    outer, inner = product(x.shape[:axis]), product(x.shape[axis + 1 :])
    cube = move_axis(reshape(x, (outer, x.shape[axis], inner)), 1, 0)
    operands = [reshape(cube, (x.shape[axis], -1)), reshape(_indices(source, indices)[0], [-1])]
    count = operands[1].shape[0]
    rows = source.layer("Gather", operands, result.with_shape((count, outer * inner)))
    return reshape(move_axis(reshape(rows, (count, outer, inner)), 0, 1), result.shape)


def _gather_nd(source: Source) -> Value:
    x, *indices = source.inputs
    places = _coordinates(source, indices)
    rows = source.result.with_shape((places.shape[0], *x.shape[len(indices) :]))
    return reshape(source.layer("GatherNd", [x, places], rows), source.result.shape)


def _scatter(source: Source) -> Value | None:
    op, (x, updates, *indices) = source.op, source.inputs
    if op.axis or op.combine == "mul":
        return None
    places = _coordinates(source, indices)
    rows = reshape(updates, (places.shape[0], *x.shape[len(indices) :]))
    function = "Update" if op.combine == "set" else op.combine.title()
    return source.layer("ScatterNd", [x, places, rows], function=function)


def _stack(source: Source) -> Value | None:
    shape, count = static(source.x.shape), len(source.inputs)
    if not shape:
        return None
    return source.layer("Stack", axis=source.op.axis, num_inputs=count, input_shape=shape)


def _stand_in(source: Source) -> Sequence[Value]:
    counts = {"num_inputs": len(source.inputs), "num_outputs": len(source.op.results)}
    return source.layer_results("StandIn", source.inputs, source.op.results, None, **counts)


TRANSLATIONS: dict[type[Op], Translation] = {
    Reshape: lambda s: s.layer("Reshape", target_shape=static(s.result.shape) or (1,)),
    Transpose: lambda s: s.layer("Transpose", dim_mappings=s.op.order),
    Slice: _slice,
    Concat: _concat,
    Pad: _pad,
    Broadcast: _broadcast,
    Windows: _windows,
    Gather: _gather,
    Scatter: _scatter,
    StandIn: _stand_in,
    rearrange.ChannelShuffle: lambda s: s.layer(
        "ChannelShuffle", axis=s.op.axis, num_groups=s.op.groups
    ),
    rearrange.Extend: _extend,
    rearrange.Split: _split,
    rearrange.Stack: _stack,
    rearrange.Tile: lambda s: _tile(s, s.x, static(s.op.multiples)),
}
