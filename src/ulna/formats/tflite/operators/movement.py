"""Operators that move elements, or make a tensor from a shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ulna.formats.tflite import options as tables
from ulna.formats.tflite.call import Call, builtin
from ulna.formats.tflite.operators.common import (
    activated,
    as_size,
    axis_in,
    entries,
    integers,
    pairs,
    position,
    rearranged,
    sizes,
    stored,
)
from ulna.formats.tflite.operators.lists import with_element_set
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


def _resolved(entry: Value | Dim, rest: Value | Dim) -> Dim:
    """A size for which -1 stands for `rest`."""
    if isinstance(entry, Value):
        return as_size(where(equal(entry, -1), cast(as_value(rest, INT64), entry.dtype), entry))
    return as_size(rest) if entry == -1 else entry


@builtin("RESHAPE")
def reshape(call: Call, x: Value, shape: Value | None = None) -> Value:
    in_options = call.options(tables.ReshapeOptions).new_shape
    if shape is None or (shape.rank != 1 and in_options) or not is_integer(shape.dtype):
        # Early converters wrote a scalar's shape as [0].
        return movement.reshape(x, () if in_options == (0,) and x.type.size == 1 else in_options)
    target = entries(shape)
    if any(isinstance(entry, Value) for entry in target):
        others = unary("abs", reduce("mul", cast(shape, INT64), keep=False))
        rest = as_value(x.type.size, INT64) // maximum(others, 1)
        target = [_resolved(e, rest) if isinstance(e, Value) else e for e in target]
    return movement.reshape(x, target)


@builtin("SQUEEZE")
def squeeze(call: Call, x: Value) -> Value:
    axes = call.options(tables.SqueezeOptions).squeeze_dims
    return movement.squeeze(
        x, *(axes or [n for n, size in enumerate(static(x.shape)) if size == 1])
    )


@builtin("EXPAND_DIMS")
def expand_dims(call: Call, x: Value, axis: Value) -> Value:
    return movement.expand_dims(x, axis_in(axis, x.rank + 1))


@builtin("TRANSPOSE")
def transpose(call: Call, x: Value, order: Value) -> Value:
    return movement.transpose(x, integers(order, "the permutation"))


@builtin("BROADCAST_TO")
def broadcast_to(call: Call, x: Value, shape: Value) -> Value:
    return movement.broadcast_to(x, sizes(shape))


@builtin("TILE")
def tile(call: Call, x: Value, multiples: Value) -> Value:
    return rearranged(rearrange.Tile(sizes(multiples)), x)[0]


@builtin("REVERSE_V2")
def reverse_v2(call: Call, x: Value, axes: Value) -> Value:
    chosen = tuple(check_axis(axis, x.rank) for axis in integers(axes, "the axes"))
    return rearranged(rearrange.Reverse(chosen), x)[0]


@builtin("CONCATENATION")
def concatenation(call: Call, first: Value, *others: Value) -> Value:
    options = call.options(tables.ConcatenationOptions)
    parts = [first, *others] if first.rank else [part[None] for part in (first, *others)]
    if options.axis == 0 and (updated := with_element_set(parts, call.scope.spans)):
        return activated(updated, options.fused_activation_function)
    quantization = call.quantization if first.quantization else None
    result = Concat(check_axis(options.axis, parts[0].rank))(*parts, quantization=quantization)
    return activated(result, options.fused_activation_function)


@builtin("PACK")
def pack(call: Call, first: Value, *others: Value) -> Value:
    options = call.options(tables.PackOptions)
    require(options.values_count == 1 + len(others), f"expected {options.values_count} operands")
    return rearranged(rearrange.Stack(check_axis(options.axis, first.rank + 1)), first, *others)[0]


@builtin("UNPACK")
def unpack(call: Call, x: Value) -> list[Value]:
    options = call.options(tables.UnpackOptions)
    require(options.num == len(call.outputs), f"expected {options.num} outputs")
    axis = check_axis(options.axis, x.rank)
    parts = rearranged(rearrange.Split(axis, (1,) * options.num), x)
    return [movement.squeeze(part, axis) for part in parts]


@builtin("SPLIT")
def split(call: Call, axis: Value, x: Value) -> Sequence[Value]:
    count, along = call.options(tables.SplitOptions).num_splits, axis_in(axis, x.rank)
    require(0 < count == len(call.outputs), f"expected {count} outputs")
    return rearranged(rearrange.Split(along, (x.shape[along] // count,) * count), x)


@builtin("SPLIT_V")
def split_v(call: Call, x: Value, lengths: Value, axis: Value) -> Sequence[Value]:
    count, along = call.options(tables.SplitVOptions).num_splits, axis_in(axis, x.rank)
    given = entries(lengths)
    require(count == len(given), f"expected {count} sizes, got {len(given)}")
    rest = x.shape[along] - 1 - sum(given)
    return rearranged(rearrange.Split(along, tuple(_resolved(n, rest) for n in given)), x)


def _run_of(x: Value, axis: int, start: Value | Dim, size: Dim) -> Value:
    """A slice whose start may come from data. That makes it a gather, and decides no size."""
    if isinstance(start, Value):
        return take(x, iota(size, start.dtype) + start, axis)
    return narrow(x, axis, start, size)


@builtin("SLICE")
def slice_(call: Call, x: Value, begin: Value, size: Value) -> Value:
    starts, lengths = entries(begin), entries(size)
    require(len(starts) == len(lengths) == x.rank, "it needs a start and a size for each axis")
    spans = zip(starts, lengths, x.shape, strict=True)
    shape = tuple(_resolved(length, extent - start) for start, length, extent in spans)
    result = x
    if any(isinstance(start, Value) for start in starts):
        for axis, start in enumerate(starts):
            result = _run_of(result, axis, start, shape[axis])
    else:
        result = movement.Slice(tuple(starts), shape, (1,) * x.rank)(x)
    if x.rank and shape[1:] == x.shape[1:]:
        call.scope.spans[result] = x, starts[0], lengths[0]
    return result


@builtin("STRIDED_SLICE")
def strided_slice(call: Call, x: Value, begin: Value, end: Value, strides: Value) -> Value:
    options = call.options(tables.StridedSliceOptions)
    masks = options.ellipsis_mask, options.new_axis_mask, options.shrink_axis_mask
    open_masks, relative = (options.begin_mask, options.end_mask), options.offset
    starts, stops, steps = entries(begin), entries(end), integers(strides, "the strides")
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
            first = None if from_first else position(start)
            last = None if to_last else position(stop) + ((first or 0) if relative else 0)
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
def pad(call: Call, x: Value, paddings: Value, value: Value | None = None) -> Value:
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
def mirror_pad(call: Call, x: Value, paddings: Value) -> Value:
    reflects = call.options(tables.MirrorPadOptions).mode == "REFLECT"
    return rearrange.Extend(tuple(pairs(paddings, x.rank)), "reflect" if reflects else "symmetric")(
        x
    )


@builtin("DILATE")
def dilate(call: Call, x: Value, dilations: Value, value: Value) -> Value:
    return dilated(x, sizes(dilations, x.rank), value)


def dilated(x: Value, dilations: Sequence[Dim], value: Value) -> Value:
    """Put `value` between each two elements."""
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
def space_to_depth(call: Call, x: Value) -> Value:
    return rearrange.SpaceToDepth(call.options(tables.SpaceToDepthOptions).block_size)(x)


@builtin("DEPTH_TO_SPACE")
def depth_to_space(call: Call, x: Value) -> Value:
    return rearrange.DepthToSpace(call.options(tables.DepthToSpaceOptions).block_size)(x)


@builtin("SPACE_TO_BATCH_ND")
def space_to_batch_nd(call: Call, x: Value, block: Value, paddings: Value) -> Value:
    blocks = integers(block, "the block's shape")
    return rearrange.space_to_batch(x, blocks, pairs(paddings, len(blocks)))


@builtin("BATCH_TO_SPACE_ND")
def batch_to_space_nd(call: Call, x: Value, block: Value, crops: Value) -> Value:
    blocks = integers(block, "the block's shape")
    return rearrange.batch_to_space(x, blocks, pairs(crops, len(blocks)))


@builtin("SHAPE")
def shape_(call: Call, x: Value) -> Value:
    return movement.vector_of(x.shape, call.dtype)


@builtin("RANK")
def rank(call: Call, x: Value) -> Value:
    return constant(x.rank, INT32)


@builtin("BROADCAST_ARGS")
def broadcast_args(call: Call, a: Value, b: Value) -> Value:
    a, b = (
        movement.pad(x, [(max(int(y.type.size - x.type.size), 0), 0)], 1)
        for x, y in ((a, b), (b, a))
    )
    return where(equal(a, 1), b, a)


@builtin("FILL")
def fill(call: Call, shape: Value, value: Value) -> Value:
    return movement.broadcast_to(movement.reshape(value, ()), sizes(shape))


@builtin("ZEROS_LIKE")
def zeros_like(call: Call, x: Value) -> Value:
    return full(x.shape, 0, x.dtype)


@builtin("RANGE")
def range_(call: Call, start: Value, limit: Value, delta: Value) -> Value:
    start, limit, delta = (movement.reshape(stored(x), ()) for x in (start, limit, delta))
    if is_integer(start.dtype):
        count = -((start - limit) // delta)
    else:
        count = cast(unary("ceil", (limit - start) / delta), INT64)
    (size,) = sizes(maximum(count, 0))
    return iota(size, start.dtype) * delta + start
