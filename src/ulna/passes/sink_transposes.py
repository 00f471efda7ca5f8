"""Layout propagation: move transposes toward the outputs, until they cancel with their inverses.

Convolutions and pools are channels-last, so a channels-first model has a transpose on each side of
every one. A node that reads a transposed tensor is rewritten to read the tensor before the
transpose, and its result is transposed instead. This is done in a single sweep, since a node with
two operands in different layouts could otherwise switch between them for ever.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from ulna.ir.dims import Shape
from ulna.ir.nodes import Node, Op, Value
from ulna.ir.rewrite import Replacement, Uses
from ulna.ops.indexing import Gather
from ulna.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose, reshape, transpose
from ulna.ops.normalization import (
    BatchNormalize,
    L2Normalize,
    LayerNorm,
    LocalResponseNormalize,
    LogSoftmax,
    RmsNormalize,
    Softmax,
)
from ulna.ops.rearrange import ChannelShuffle, Extend, Reverse, Split, Tile
from ulna.ops.reduction import ArgExtreme, Cumulative, Mean, Reduce, TopK
from ulna.ops.reshape_groups import reshape_groups
from ulna.ops.resize import Resize
from ulna.passes.layouts import (
    Order,
    inverse,
    is_per_tensor,
    moves_elements,
    pointwise_operands,
    untransposed,
    with_layout,
    with_origin_of,
    with_unit_axes,
)
from ulna.passes.rules import match_producer, on, preserves_quantization

# Operators that depend on the layout only through a parameter called `axis` or `axes`.
_ON_ONE_AXIS = (
    *(Concat, Split, ChannelShuffle, Cumulative, ArgExtreme, TopK),
    *(Softmax, LogSoftmax, BatchNormalize),
)
_ON_SOME_AXES = (
    *(Reduce, Mean, Reverse, Resize),
    *(LayerNorm, RmsNormalize, L2Normalize, LocalResponseNormalize),
)
# Operators whose parameters have an entry for every axis.
_ON_EVERY_AXIS: dict[type[Op], tuple[str, ...]] = {
    Slice: ("starts", "sizes", "steps"),
    Pad: ("pads",),
    Extend: ("pads",),
    Tile: ("multiples",),
    Broadcast: ("shape",),
}


@on(Op)
def sink_transpose(op: Op, node: Node, uses: Uses) -> Replacement:
    laid_out = pointwise_operands(node) or node.inputs[: None if isinstance(op, Concat) else 1]
    leader = _leading_transpose(node, laid_out)
    if leader is None or not isinstance(leader.op, Transpose) or not is_per_tensor(node):
        return None
    order = leader.op.order
    moved = op if pointwise_operands(node) else _before_transpose(op, order)
    if moved is None:
        return None
    operands = [untransposed(value, order) for value in laid_out]
    if order != (0, len(order) - 1, *range(1, len(order) - 1)):
        # Transposing another operand only pays if that makes it channels-last, since the next
        # convolution's transpose will then cancel this one.
        pairs = zip(laid_out, operands, strict=True)
        if any(old.data is None and _is_new_transpose(new, node) for old, new in pairs):
            return None
    shapes = [_untransposed_entries(value.shape, order) for value in node.outputs]
    made = with_layout(node, moved, [*operands, *node.inputs[len(operands) :]], shapes)
    return [with_origin_of(leader, transpose(value, order), value) for value in made.outputs]


def _leading_transpose(node: Node, operands: Sequence[Value]) -> Node | None:
    """The transpose to sink: the first among the operands that are not broadcast.

    One that really moves elements is preferred to one that only moves axes of size 1.
    """
    found = None
    for value in operands:
        made = match_producer(value, Transpose)
        if not made or value.rank != node.outputs[0].rank:
            continue
        # Different symbolic sizes may be equal, so only an axis of size 1 is known to be broadcast.
        sizes = zip(value.shape, node.outputs[0].shape, strict=True)
        if not node.op.elementwise or all(own != 1 or size == 1 for own, size in sizes):
            if moves_elements(made[0].order, made[1].shape):
                return value.node
            found = found or value.node
    return found


def _is_new_transpose(value: Value, reader: Node) -> bool:
    made = value.made_by(Transpose)
    is_new = value.node is not None and value.node.serial > reader.serial
    return bool(is_new and made and moves_elements(made[0].order, made[1][0].shape))


def _untransposed_entries(per_axis: Sequence[Any], order: Order) -> Shape:
    return tuple(per_axis[axis] for axis in inverse(order))


def _before_transpose(op: Any, order: Order) -> Op | None:
    """`op` with its axes renumbered, so that it can run before the transpose by `order`."""
    changes: dict[str, Any]
    if isinstance(op, _ON_ONE_AXIS):
        changes = {"axis": order[op.axis]}
    elif isinstance(op, _ON_SOME_AXES):
        axes = [order[axis] for axis in op.axes]
        # A resize's other parameters are listed in the order of its axes, so those are not sorted.
        changes = {"axes": tuple(axes if isinstance(op, Resize) else sorted(axes))}
    elif type(op) in _ON_EVERY_AXIS:
        changes = {
            name: _untransposed_entries(getattr(op, name), order)
            for name in _ON_EVERY_AXIS[type(op)]
        }
    else:
        return None
    moved: Op = dataclasses.replace(op, **changes)
    return moved


@on(Gather)
def sink_through_gather(op: Gather, node: Node, uses: Uses) -> Replacement:
    x, indices, *others = node.inputs
    made = match_producer(x, Transpose)
    if not made or not x.node or others or not is_per_tensor(node):
        return None
    order, source = made[0].order, made[0].order[op.axis]
    y = Gather(source, op.wraps)(made[1], indices, quantization=node.output.quantization)
    axes = [axis if axis < source else axis + indices.rank - 1 for axis in order]
    axes[op.axis : op.axis + 1] = range(source, source + indices.rank)
    return with_origin_of(x.node, transpose(y, axes), y)


@on(Reshape)
def sink_through_reshape(op: Reshape, node: Node, uses: Uses) -> Replacement:
    """Applies if the axes that the reshape merges were adjacent before the transpose too.

    A channel shuffle is an example.
    """
    (y,) = node.inputs
    made = match_producer(y, Transpose)
    groups = reshape_groups(y.shape, op.shape) if made and preserves_quantization(node) else None
    if not made or not y.node or groups is None:
        return None
    order, x = made[0].order, made[1]
    in_source_order = sorted(groups, key=lambda group: order[group.before[0]])
    sources = [[order[axis] for axis in group.before] for group in in_source_order]
    ascending = [axis for axes in sources for axis in sorted(axes)]
    within = [axis for axes in sources for axis in axes]
    if ascending != sorted(ascending) or (in_source_order == groups and within != ascending):
        return None
    if within != ascending:
        x = with_origin_of(y.node, transpose(x, with_unit_axes(within, x.rank)), x)
    layout = with_unit_axes(
        (axis for group in in_source_order for axis in group.after), len(op.shape)
    )
    x = reshape(x, [op.shape[axis] for axis in layout])
    return with_origin_of(y.node, transpose(x, inverse(layout)), x)


@on(Transpose)
def merge_across_reshape(op: Transpose, node: Node, uses: Uses) -> Replacement:
    """Merge two transposes around a reshape that only merges axes, as in a pixel shuffle."""
    (y,) = node.inputs
    merge = match_producer(y, Reshape)
    first = match_producer(merge[1], Transpose) if merge else None
    if (
        not merge
        or not first
        or not (uses.once(y) and uses.once(merge[1]) and preserves_quantization(node))
    ):
        return None
    groups = reshape_groups(merge[1].shape, y.shape)
    if groups is None or any(len(group.after) > 1 for group in groups):
        return None
    groups.sort(key=lambda group: op.order.index(group.after[0]))
    axes = [first[0].order[axis] for group in groups for axis in group.before]
    return reshape(transpose(first[1], with_unit_axes(axes, first[1].rank)), node.output.shape)
