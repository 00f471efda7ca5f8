"""Merge consecutive reshapes, transposes, broadcasts, slices, pads and concatenations."""

import math

from ulna.ir.nodes import Node, Value
from ulna.ir.rewrite import Replacement, Uses
from ulna.ops.movement import (
    Broadcast,
    Concat,
    Pad,
    Reshape,
    Slice,
    Transpose,
    concat,
    replaced,
    reshape,
    transpose,
)
from ulna.passes.layouts import moves_elements
from ulna.passes.rules import match_producer, on, preserves_quantization

# Concatenations are merged only up to this many parts, so that a long chain takes linear time.
_MOST_PARTS = 64


@on(Reshape)
def merge_reshapes(op: Reshape, node: Node, uses: Uses) -> Replacement:
    first = match_producer(node.inputs[0], Reshape)
    return reshape(first[1], op.shape) if first and preserves_quantization(node) else None


@on(Transpose)
def merge_transposes(op: Transpose, node: Node, uses: Uses) -> Replacement:
    first = match_producer(node.inputs[0], Transpose)
    if not first or not preserves_quantization(node):
        return None
    return transpose(first[1], [first[0].order[axis] for axis in op.order])


@on(Transpose)
def transpose_as_reshape(op: Transpose, node: Node, uses: Uses) -> Replacement:
    (x,) = node.inputs
    if moves_elements(op.order, x.shape) or not preserves_quantization(node):
        return None
    return reshape(x, node.output.shape)


@on(Broadcast)
def merge_broadcasts(op: Broadcast, node: Node, uses: Uses) -> Replacement:
    (x,) = node.inputs
    if not preserves_quantization(node):
        return None
    if x.type.size == node.output.type.size != 0:
        return reshape(x, op.shape)
    first = match_producer(x, Broadcast)
    return op(first[1]) if first else None


@on(Slice)
def merge_slices(op: Slice, node: Node, uses: Uses) -> Replacement:
    made = match_producer(node.inputs[0], Slice)
    if not made or not preserves_quantization(node):
        return None
    first, x = made
    starts = [a + b * step for a, b, step in zip(first.starts, op.starts, first.steps, strict=True)]
    # The step is irrelevant for a single element. Resetting it keeps steps from multiplying up
    # along a chain of slices.
    steps = [
        a * b if n != 1 else 1 for a, b, n in zip(first.steps, op.steps, op.sizes, strict=True)
    ]
    return Slice(tuple(starts), op.sizes, tuple(steps))(x)


@on(Slice)
def forward_slice_of_concat(op: Slice, node: Node, uses: Uses) -> Replacement:
    """A slice that lies within one part of a concatenation reads that part."""
    joined = node.inputs[0].node
    if not joined or not isinstance(joined.op, Concat) or len(joined.inputs) > _MOST_PARTS:
        return None
    axis = joined.op.axis
    start, size, step = op.starts[axis], op.sizes[axis], op.steps[axis]
    if not (preserves_quantization(node) and preserves_quantization(joined)):
        return None
    for part in joined.inputs:
        extent = part.shape[axis]
        if not (isinstance(start, int) and isinstance(size, int) and isinstance(extent, int)):
            return None
        if 0 <= start < extent and 0 <= start + (size - 1) * step < extent:
            return Slice(replaced(op.starts, axis, start), op.sizes, op.steps)(part)
        start -= extent
    return None


@on(Pad)
def merge_pads(op: Pad, node: Node, uses: Uses) -> Replacement:
    made = match_producer(node.inputs[0], Pad)
    if not made or not preserves_quantization(node) or not _same_number(op.value, made[0].value):
        return None
    pairs = zip(made[0].pads, op.pads, strict=True)
    return Pad(tuple((a + c, b + d) for (a, b), (c, d) in pairs), op.value)(made[1])


def _same_number(a: float, b: float) -> bool:
    return a == b and (a != 0 or math.copysign(1, a.real) == math.copysign(1, b.real))


@on(Concat)
def merge_concats(op: Concat, node: Node, uses: Uses) -> Replacement:
    """Flatten nested concatenations on the same axis, and drop empty parts."""
    if not preserves_quantization(node):
        return None
    parts: list[Value] = []
    for part in node.inputs:
        inner = part.node
        is_nested = inner and inner.op == op and uses.once(part) and preserves_quantization(inner)
        if inner and is_nested and len(parts) + len(inner.inputs) < _MOST_PARTS:
            parts += inner.inputs
        elif part.shape[op.axis] != 0:
            parts.append(part)
    return concat(parts, op.axis) if parts and tuple(parts) != node.inputs else None
