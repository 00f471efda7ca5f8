"""Operators that move elements, or make a tensor from a shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ulna.formats.tflite import options as tables
from ulna.formats.tflite.context import OperatorContext
from ulna.formats.tflite.operators.common import (
    apply_activation,
    apply_movement,
    as_index,
    as_size,
    axis_in,
    constant_integers,
    integer_entries,
    pairs,
    sizes,
    stored,
)
from ulna.formats.tflite.operators.lists import as_list_update
from ulna.formats.tflite.registry import builtin
from ulna.formats.tflite.scope import RowSlice
from ulna.ir import dims
from ulna.ir.conditions import require
from ulna.ir.dims import Dim, static
from ulna.ir.nodes import Value, constant
from ulna.ir.types import INT32, INT64, is_integer
from ulna.ops import movement, rearrange
from ulna.ops.elementwise import as_value, cast, equal, maximum, unary, where
from ulna.ops.indexing import take
from ulna.ops.known import known
from ulna.ops.movement import Concat, check_axis, full, iota, narrow, replaced
from ulna.ops.reduction import reduce


def _size_or_rest(entry: Value | Dim, rest: Value | Dim) -> Dim:
    """`entry` as a dimension, or `rest` if `entry` is -1."""
    if isinstance(entry, Value):
        return as_size(where(equal(entry, -1), cast(as_value(rest, INT64), entry.dtype), entry))
    return as_size(rest) if entry == -1 else entry


@builtin("RESHAPE")
def reshape(context: OperatorContext, x: Value, shape: Value | None = None) -> Value:
    in_options = context.options(tables.ReshapeOptions).new_shape
    if shape is None or (shape.rank != 1 and in_options) or not is_integer(shape.dtype):
        # Early converters wrote a scalar's shape as [0].
        return movement.reshape(x, () if in_options == (0,) and x.type.size == 1 else in_options)
    target = integer_entries(shape)
    if any(isinstance(entry, Value) for entry in target):
        others = unary("abs", reduce("mul", cast(shape, INT64), keep=False))
        rest = as_value(x.type.size, INT64) // maximum(others, 1)
        target = [_size_or_rest(e, rest) if isinstance(e, Value) else e for e in target]
    return movement.reshape(x, target)


@builtin("SQUEEZE")
def squeeze(context: OperatorContext, x: Value) -> Value:
    axes = context.options(tables.SqueezeOptions).squeeze_dims
    return movement.squeeze(
        x, *(axes or [n for n, size in enumerate(static(x.shape)) if size == 1])
    )


@builtin("EXPAND_DIMS")
def expand_dims(context: OperatorContext, x: Value, axis: Value) -> Value:
    return movement.expand_dims(x, axis_in(axis, x.rank + 1))


@builtin("TRANSPOSE")
def transpose(context: OperatorContext, x: Value, order: Value) -> Value:
    return movement.transpose(x, constant_integers(order, "the permutation"))


@builtin("BROADCAST_TO")
def broadcast_to(context: OperatorContext, x: Value, shape: Value) -> Value:
    return movement.broadcast_to(x, sizes(shape))


@builtin("TILE")
def tile(context: OperatorContext, x: Value, multiples: Value) -> Value:
    return apply_movement(rearrange.Tile(sizes(multiples)), x)[0]


@builtin("REVERSE_V2")
def reverse_v2(context: OperatorContext, x: Value, axes: Value) -> Value:
    chosen = tuple(check_axis(axis, x.rank) for axis in constant_integers(axes, "the axes"))
    return apply_movement(rearrange.Reverse(chosen), x)[0]


@builtin("CONCATENATION")
def concatenation(context: OperatorContext, first: Value, *others: Value) -> Value:
    options = context.options(tables.ConcatenationOptions)
    parts = [first, *others] if first.rank else [part[None] for part in (first, *others)]
    if options.axis == 0 and (updated := as_list_update(parts, context.scope.row_slices)):
        return apply_activation(updated, options.fused_activation_function)
    quantization = context.quantization if first.quantization else None
    result = Concat(check_axis(options.axis, parts[0].rank))(*parts, quantization=quantization)
    return apply_activation(result, options.fused_activation_function)


@builtin("PACK")
def pack(context: OperatorContext, first: Value, *others: Value) -> Value:
    options = context.options(tables.PackOptions)
    require(options.values_count == 1 + len(others), f"expected {options.values_count} operands")
    return apply_movement(
        rearrange.Stack(check_axis(options.axis, first.rank + 1)), first, *others
    )[0]


@builtin("UNPACK")
def unpack(context: OperatorContext, x: Value) -> list[Value]:
    options = context.options(tables.UnpackOptions)
    require(options.num == len(context.outputs), f"expected {options.num} outputs")
    axis = check_axis(options.axis, x.rank)
    parts = apply_movement(rearrange.Split(axis, (1,) * options.num), x)
    return [movement.squeeze(part, axis) for part in parts]


@builtin("SPLIT")
def split(context: OperatorContext, axis: Value, x: Value) -> Sequence[Value]:
    count, along = context.options(tables.SplitOptions).num_splits, axis_in(axis, x.rank)
    require(0 < count == len(context.outputs), f"expected {count} outputs")
    return apply_movement(rearrange.Split(along, (x.shape[along] // count,) * count), x)


@builtin("SPLIT_V")
def split_v(context: OperatorContext, x: Value, lengths: Value, axis: Value) -> Sequence[Value]:
    count, along = context.options(tables.SplitVOptions).num_splits, axis_in(axis, x.rank)
    given = integer_entries(lengths)
    require(count == len(given), f"expected {count} sizes, got {len(given)}")
    rest = x.shape[along] - 1 - sum(given)
    return apply_movement(rearrange.Split(along, tuple(_size_or_rest(n, rest) for n in given)), x)


def _slice_axis(x: Value, axis: int, start: Value | Dim, size: Dim) -> Value:
    """Slice one axis. A start computed at run time makes it a gather, whose shape is known."""
    if isinstance(start, Value):
        return take(x, iota(size, start.dtype) + start, axis)
    return narrow(x, axis, start, size)


@builtin("SLICE")
def slice_(context: OperatorContext, x: Value, begin: Value, size: Value) -> Value:
    starts, lengths = integer_entries(begin), integer_entries(size)
    require(len(starts) == len(lengths) == x.rank, "it needs a start and a size for each axis")
    row_slices = zip(starts, lengths, x.shape, strict=True)
    shape = tuple(_size_or_rest(length, extent - start) for start, length, extent in row_slices)
    result = x
    if any(isinstance(start, Value) for start in starts):
        for axis, start in enumerate(starts):
            result = _slice_axis(result, axis, start, shape[axis])
    else:
        result = movement.Slice(tuple(starts), shape, (1,) * x.rank)(x)
    if x.rank and shape[1:] == x.shape[1:]:
        context.scope.row_slices[result] = RowSlice(x, starts[0], lengths[0])
    return result


@builtin("STRIDED_SLICE")
def strided_slice(
    context: OperatorContext, x: Value, begin: Value, end: Value, strides: Value
) -> Value:
    options = context.options(tables.StridedSliceOptions)
    masks = options.ellipsis_mask, options.new_axis_mask, options.shrink_axis_mask
    open_masks, relative = (options.begin_mask, options.end_mask), options.offset
    starts, stops, steps = (
        integer_entries(begin),
        integer_entries(end),
        constant_integers(strides, "the strides"),
    )
    require(len(starts) == len(stops) == len(steps), "begin, end and strides differ in length")
    key: list[Any] = []
    picked: dict[int, Value] = {}
    for n, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        skips, adds, shrinks = (mask >> n & 1 for mask in masks)
        from_first, to_last = (mask >> n & 1 for mask in open_masks)
        if skips or adds:
            key.append(... if skips else None)
        elif shrinks and isinstance(start, Value) and not from_first:
            picked[n] = start
            key.append(slice(None))
        elif shrinks:
            key.append(0 if from_first else start)
        else:
            first = None if from_first else as_index(start)
            last = None if to_last else as_index(stop) + ((first or 0) if relative else 0)
            key.append(slice(first, last, step))
    require(key.count(...) <= 1, "there is more than one ellipsis")
    result = x[tuple(key)]
    for n, index in reversed(picked.items()):
        result = take(result, index, _axis_of(key, n, x.rank), wraps=True)
    return result


def _axis_of(key: Sequence[Any], n: int, rank: int) -> int:
    """The axis of `x[key]` that `key[n]` gives."""
    skipped = rank - sum(item is not None and item is not ... for item in key)
    return sum(skipped if k is ... else k is None or isinstance(k, slice) for k in key[:n])


@builtin("PAD")
@builtin("PADV2")
def pad(context: OperatorContext, x: Value, paddings: Value, value: Value | None = None) -> Value:
    pads = pairs(paddings, x.rank)
    return movement.pad(x, pads) if value is None else padded(x, pads, value)


def padded(x: Value, pads: Sequence[tuple[Dim, Dim]], value: Value) -> Value:
    require(value.type.size == 1 and value.dtype == x.dtype, f"the value must be one {x.dtype}")
    if (number := known(stored(value))) is None or number.dtype == object:
        return movement.pad_with(stored(x), tuple(pads), stored(value))
    if (quantization := x.quantization) and quantization.axis is None:
        return movement.pad(x, pads, quantization.scale * (number.item() - quantization.zero_point))
    return movement.pad(stored(x), pads, number.item())


@builtin("MIRROR_PAD")
def mirror_pad(context: OperatorContext, x: Value, paddings: Value) -> Value:
    reflects = context.options(tables.MirrorPadOptions).mode == "REFLECT"
    return rearrange.Extend(tuple(pairs(paddings, x.rank)), "reflect" if reflects else "symmetric")(
        x
    )


@builtin("DILATE")
def dilate(context: OperatorContext, x: Value, dilations: Value, value: Value) -> Value:
    return dilated(x, sizes(dilations, x.rank), value)


def dilated(x: Value, dilations: Sequence[Dim], value: Value) -> Value:
    """Insert `dilation - 1` copies of `value` between neighbouring elements, on each axis."""
    x, filler = stored(x), movement.reshape(stored(value), ())
    for axis, dilation in enumerate(dilations):
        if dilation == 1:
            continue
        size = x.shape[axis]
        first = equal(iota(dilation, INT32, x.rank - 1 - axis), 0)
        spread = where(first, movement.expand_dims(x, axis + 1), filler)
        x = movement.reshape(spread, replaced(x.shape, axis, size * dilation))
        x = narrow(x, axis, 0, dims.maximum((size - 1) * dilation + 1, 0))
    return x


@builtin("SPACE_TO_DEPTH")
def space_to_depth(context: OperatorContext, x: Value) -> Value:
    return rearrange.SpaceToDepth(context.options(tables.SpaceToDepthOptions).block_size)(x)


@builtin("DEPTH_TO_SPACE")
def depth_to_space(context: OperatorContext, x: Value) -> Value:
    return rearrange.DepthToSpace(context.options(tables.DepthToSpaceOptions).block_size)(x)


@builtin("SPACE_TO_BATCH_ND")
def space_to_batch_nd(context: OperatorContext, x: Value, block: Value, paddings: Value) -> Value:
    blocks = constant_integers(block, "the block's shape")
    return rearrange.space_to_batch(x, blocks, pairs(paddings, len(blocks)))


@builtin("BATCH_TO_SPACE_ND")
def batch_to_space_nd(context: OperatorContext, x: Value, block: Value, crops: Value) -> Value:
    blocks = constant_integers(block, "the block's shape")
    return rearrange.batch_to_space(x, blocks, pairs(crops, len(blocks)))


@builtin("SHAPE")
def shape_(context: OperatorContext, x: Value) -> Value:
    return movement.vector_of(x.shape, context.dtype)


@builtin("RANK")
def rank(context: OperatorContext, x: Value) -> Value:
    return constant(x.rank, INT32)


@builtin("BROADCAST_ARGS")
def broadcast_args(context: OperatorContext, a: Value, b: Value) -> Value:
    a, b = (
        movement.pad(x, [(max(int(y.type.size - x.type.size), 0), 0)], 1)
        for x, y in ((a, b), (b, a))
    )
    return where(equal(a, 1), b, a)


@builtin("FILL")
def fill(context: OperatorContext, shape: Value, value: Value) -> Value:
    return movement.broadcast_to(movement.reshape(value, ()), sizes(shape))


@builtin("ZEROS_LIKE")
def zeros_like(context: OperatorContext, x: Value) -> Value:
    return full(x.shape, 0, x.dtype)


@builtin("RANGE")
def range_(context: OperatorContext, start: Value, limit: Value, delta: Value) -> Value:
    start, limit, delta = (movement.reshape(stored(x), ()) for x in (start, limit, delta))
    if is_integer(start.dtype):
        count = -((start - limit) // delta)
    else:
        count = cast(unary("ceil", (limit - start) / delta), INT64)
    (size,) = sizes(maximum(count, 0))
    return iota(size, start.dtype) * delta + start
