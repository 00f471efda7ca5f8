"""Operators that move elements, as Arm NN's layers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ulna.formats.armnn.descriptors import Coordinates, Origins
from ulna.formats.armnn.layers import consecutive_origins
from ulna.formats.armnn.writer.context import NodeContext, Translation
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


def _slice(context: NodeContext) -> Value:
    starts, sizes, steps = static(context.op.starts), static(context.op.sizes), context.op.steps
    if set(steps) == {1}:
        return context.layer("Slice", begin=starts, size=sizes)
    ends = [
        a + (n - 1) * s + (1 if s > 0 else -1) for a, n, s in zip(starts, sizes, steps, strict=True)
    ]
    to_the_front = sum(1 << axis for axis, end in enumerate(ends) if end < 0)
    return context.layer(
        "StridedSlice", begin=starts, end=ends, stride=steps, end_mask=to_the_front
    )


def origins_fields(origins: Sequence[Shape], axis: int = 0) -> dict[str, Any]:
    return {
        "concat_axis": axis,
        "num_views": len(origins),
        "num_dimensions": len(origins[0]),
        "view_origins": [Coordinates(data=static(origin)) for origin in origins],
    }


def _concat(context: NodeContext) -> Value:
    parts, axis = [part for part in context.inputs if part.type.size != 0], context.op.axis
    return context.layer("Concat", parts, **origins_fields(consecutive_origins(parts, axis), axis))


def _split(context: NodeContext) -> Sequence[Value]:
    types = [value.type for value in context.node.outputs]
    sizes = [Coordinates(data=static(type.shape)) for type in types]
    table = Origins(**origins_fields(consecutive_origins(context.node.outputs, context.op.axis)))
    return context.layer_results("Splitter", context.inputs, types, origins=table, view_sizes=sizes)


def _pad(context: NodeContext) -> Value:
    quantization, pads = context.result.quantization, static(itertools.chain(*context.op.pads))
    value = (
        quantize_number(context.op.value, quantization, "reference")
        if quantization
        else context.op.value
    )
    return context.layer("Pad", pad_list=pads, pad_value=value)


def _extend(context: NodeContext) -> Value | None:
    op = context.op
    reach = (max(pair) + (op.mode == "reflect") for pair in op.pads)
    fits = all(far <= size for far, size in zip(reach, context.x.shape, strict=True))
    if op.mode not in ("reflect", "symmetric") or not fits:
        return None
    pads = static(itertools.chain(*op.pads))
    return context.layer("Pad", pad_list=pads, padding_mode=op.mode.title())


def _broadcast(context: NodeContext) -> Value:
    shape = context.result.shape
    x = reshape(context.x, (1,) * (len(shape) - context.x.rank) + context.x.shape)
    multiples = static(size // given for size, given in zip(shape, x.shape, strict=True))
    return context.layer("Tile", [x], multiples=multiples)


def _windows(context: NodeContext) -> Value:
    op = context.op
    starts = iota(context.result.shape[op.axis], INT32, 1) * op.stride
    return take(context.x, starts + iota(op.size, INT32) * op.dilation, op.axis)


def _indices(context: NodeContext, indices: Sequence[Value]) -> list[Value]:
    """The indices as int32. Negative ones are made non-negative, if they are constants."""
    return [
        cast(index, INT32) if index.data is None else constant(index.data % int(size), INT32)
        for index, size in zip(indices, context.x.shape[context.op.axis :], strict=False)
    ]


def _coordinates(context: NodeContext, indices: Sequence[Value]) -> Value:
    """The indices as a matrix with one row of coordinates for each position."""
    shape = broadcast_shapes(*(index.shape for index in indices))
    columns = [reshape(broadcast_to(index, shape), [-1]) for index in _indices(context, indices)]
    return rearrange.stack(columns, 1)


def _gather(context: NodeContext) -> Value | None:
    """Express it as a gather of whole rows of a matrix, which every release supports."""
    (x, *indices), axis, result = context.inputs, context.op.axis, context.result
    if len(indices) > 1:
        return _gather_nd(context) if axis == 0 else None
    outer, inner = product(x.shape[:axis]), product(x.shape[axis + 1 :])
    cube = move_axis(reshape(x, (outer, x.shape[axis], inner)), 1, 0)
    operands = [reshape(cube, (x.shape[axis], -1)), reshape(_indices(context, indices)[0], [-1])]
    count = operands[1].shape[0]
    rows = context.layer("Gather", operands, result.with_shape((count, outer * inner)))
    return reshape(move_axis(reshape(rows, (count, outer, inner)), 0, 1), result.shape)


def _gather_nd(context: NodeContext) -> Value:
    x, *indices = context.inputs
    coordinates = _coordinates(context, indices)
    rows = context.result.with_shape((coordinates.shape[0], *x.shape[len(indices) :]))
    return reshape(context.layer("GatherNd", [x, coordinates], rows), context.result.shape)


def _scatter(context: NodeContext) -> Value | None:
    op, (x, updates, *indices) = context.op, context.inputs
    if op.axis or op.combine == "mul":
        return None
    coordinates = _coordinates(context, indices)
    rows = reshape(updates, (coordinates.shape[0], *x.shape[len(indices) :]))
    function = "Update" if op.combine == "set" else op.combine.title()
    return context.layer("ScatterNd", [x, coordinates, rows], function=function)


def _stack(context: NodeContext) -> Value | None:
    shape, count = static(context.x.shape), len(context.inputs)
    if not shape:
        return None
    return context.layer("Stack", axis=context.op.axis, num_inputs=count, input_shape=shape)


def _stand_in(context: NodeContext) -> Sequence[Value]:
    counts = {"num_inputs": len(context.inputs), "num_outputs": len(context.op.results)}
    return context.layer_results("StandIn", context.inputs, context.op.results, None, **counts)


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
    rearrange.Tile: lambda s: s.layer("Tile", multiples=static(s.op.multiples)),
}
