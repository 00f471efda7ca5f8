"""Recognize TensorFlow's dilated convolution: `SpaceToBatch`, `Conv` and `BatchToSpace`."""

import dataclasses

from ulna.ir.nodes import Node
from ulna.ir.rewrite import Replacement, Uses, with_operands
from ulna.ops.contraction import Conv
from ulna.ops.movement import Slice
from ulna.ops.rearrange import BatchToSpace, SpaceToBatch
from ulna.passes.rules import match_producer, on, preserves_quantization


def _convolution_for(movement: Node, uses: Uses) -> tuple[Conv, Node] | None:
    """The convolution that feeds `movement` and nothing else, if `movement` does not requantize."""
    (y,) = movement.inputs
    if y.node and isinstance(y.node.op, Conv) and uses.once(y) and preserves_quantization(movement):
        return y.node.op, y.node
    return None


@on(BatchToSpace)
def dilate_convolution(op: BatchToSpace, node: Node, uses: Uses) -> Replacement:
    if not (found := _convolution_for(node, uses)):
        return None
    conv, inner = found
    made = match_producer(inner.inputs[0], SpaceToBatch)
    if not made or made[0].blocks != op.blocks or conv.strides != (1,) * len(op.blocks):
        return None
    dilated = dataclasses.replace(
        conv,
        dilations=tuple(d * block for d, block in zip(conv.dilations, op.blocks, strict=True)),
        pads=tuple((a * n, b * n) for (a, b), n in zip(conv.pads, op.blocks, strict=True)),
    )
    return with_operands(inner, [made[1], *inner.inputs[1:]], dilated).output


@on(Slice)
def crop_padding(op: Slice, node: Node, uses: Uses) -> Replacement:
    """If a slice removes outputs that exist only because of padding, pad less instead."""
    if not (found := _convolution_for(node, uses)):
        return None
    (conv, inner), (y,) = found, node.inputs
    if set(op.steps) != {1} or (op.sizes[0], op.sizes[-1]) != (y.shape[0], y.shape[-1]):
        return None
    pads = []
    for axis, (stride, (before, after)) in enumerate(zip(conv.strides, conv.pads, strict=True), 1):
        start, end = op.starts[axis], op.starts[axis] + op.sizes[axis]
        pads.append((before - start * stride, after - (y.shape[axis] - end) * stride))
    if not all(isinstance(pad, int) and pad >= 0 for pair in pads for pad in pair):
        return None
    return with_operands(inner, inner.inputs, dataclasses.replace(conv, pads=tuple(pads))).output
