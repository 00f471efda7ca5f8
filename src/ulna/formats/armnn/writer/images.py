"""Pooling, resizing and the other operators over images as Arm NN's layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulna.builder.images import tensorflow_resize
from ulna.formats.armnn.descriptors import AXES
from ulna.formats.armnn.tensors import tensor_of
from ulna.formats.armnn.writer.context import NodeContext, Translation
from ulna.ir.dims import Shape, static
from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import INT8, UINT8, Array, is_float
from ulna.ops import rearrange
from ulna.ops.detection import DetectionPostProcess
from ulna.ops.indexing import take
from ulna.ops.known import known_numbers
from ulna.ops.movement import Pads, expand_dims, squeeze
from ulna.ops.pooling import Pool
from ulna.ops.resize import Resize


def geometry(
    strides: Sequence[int], pads: Pads, dilations: Sequence[int] = (), window: Shape = ()
) -> dict[str, Any]:
    """A descriptor's fields for each spatial axis."""
    fields: dict[str, Any] = {}
    for n, (size, letter, before, after) in enumerate(AXES[-len(strides) :]):
        fields[f"stride_{letter}"] = strides[n]
        fields[f"pad_{before}"], fields[f"pad_{after}"] = static(pads[n])
        fields |= {f"dilation_{letter}": dilations[n]} if dilations else {}
        fields |= {f"pool_{size}": int(window[n])} if window else {}
    return fields


def fits_pooling(context: NodeContext) -> bool:
    """Whether a Pooling2d or Pooling3d layer can express the node."""
    op, x = context.op, context.x
    real = is_float(x.type.real.dtype) or (op.function == "max" and x.dtype in (INT8, UINT8))
    if op.function == "add" or set(op.dilations) != {1} or x.rank > 5 or not real:
        return False
    return not any(max(pair) >= taps for pair, taps in zip(op.pads, op.window, strict=True))


def _pool(context: NodeContext) -> Value | None:
    if not fits_pooling(context):
        return None
    op, x = context.op, context.x
    if x.rank == 3:
        geometry_2d = {"window": (1, *op.window), "strides": (1, *op.strides), "dilations": (1, 1)}
        flat = dataclasses.replace(op, pads=((0, 0), *op.pads), **geometry_2d)
        return squeeze(flat(expand_dims(x, 1), quantization=context.result.quantization), 1)
    return context.layer(
        f"Pooling{x.rank - 2}d",
        pool_type=op.function.title(),
        output_shape_rounding="Ceiling" if op.rounds_up else "Floor",
        padding_method="IgnoreValue" if op.counts_padding else "Exclude",
        data_layout="NHWC" if x.rank == 4 else "NDHWC",
        **geometry(op.strides, op.pads, window=op.window),
    )


def _samples(op: Resize, shape: Shape) -> Array:
    """The input coordinate of each row and each column of the result."""
    locate = op.nearest if op.method == "nearest" else op.coordinates
    positions = (locate(n, shape[axis]) for n, axis in enumerate(op.axes))
    return np.concatenate([known_numbers(each, "a position") for each in positions])


def _resize(context: NodeContext) -> Value | None:
    """Use whichever of Arm NN's three coordinate conventions samples the same positions."""
    op, x = context.op, context.x
    layout = {(1, 2): "NHWC", (2, 3): "NCHW"}.get(op.axes)
    plain = op.method != "cubic" and not op.antialias and op.convention != "tf_crop_and_resize"
    if not (layout and plain and x.rank == 4 and is_float(x.type.real.dtype)):
        return None
    for corners, centres in ((False, False), (False, True), (True, False)):
        theirs = tensorflow_resize(op.axes, op.sizes, op.method, corners, centres)
        if np.allclose(_samples(theirs, x.shape), _samples(op, x.shape), rtol=1e-6, atol=1e-6):
            return context.layer(
                "Resize",
                target_height=int(op.sizes[0]),
                target_width=int(op.sizes[1]),
                method="NearestNeighbor" if op.method == "nearest" else "Bilinear",
                data_layout=layout,
                align_corners=corners,
                half_pixel_centers=centres,
            )
    return None


def _channel_order(x: Value, groups: int) -> Value:
    """Shuffle the channels from the order `[groups, size]` to `[size, groups]`."""
    return take(x, constant(np.arange(int(x.shape[3])).reshape(groups, -1).T.ravel()), 3)


def _depth_to_space(context: NodeContext) -> Value:
    x, depth = context.x, int(context.result.shape[3])
    x = _channel_order(x, depth) if context.op.channel_major else x
    return context.layer("DepthToSpace", [x], block_size=context.op.block)


def _space_to_depth(context: NodeContext) -> Value:
    result = context.layer("SpaceToDepth", block_size=context.op.block)
    return _channel_order(result, context.op.block**2) if context.op.channel_major else result


def _batch(context: NodeContext, margins: str) -> Value | None:
    if (context.x.rank, len(context.op.blocks)) != (4, 2):
        return None
    fields = {"block_shape": context.op.blocks, margins: (0,) * 4}
    return context.layer(f"{context.op.name}Nd", **fields)


def _detection(context: NodeContext) -> Sequence[Value] | None:
    op, (encodings, scores, anchors) = context.op, context.inputs
    if (encodings.shape[0], encodings.shape[2], scores.shape[2]) != (1, 4, op.classes + 1):
        return None
    return context.layer_results(
        "DetectionPostProcess",
        [encodings, scores],
        [value.type for value in context.node.outputs],
        {"anchors": tensor_of(anchors)},
        max_detections=op.max_detections,
        max_classes_per_detection=op.classes_per_detection,
        detections_per_class=op.detections_per_class,
        nms_score_threshold=op.score_threshold,
        nms_iou_threshold=op.iou_threshold,
        num_classes=op.classes,
        use_regular_nms=op.regular,
        **{f"scale_{letter}": scale for letter, scale in zip("yxhw", op.scales, strict=True)},
    )


TRANSLATIONS: dict[type[Op], Translation] = {
    Pool: _pool,
    Resize: _resize,
    DetectionPostProcess: _detection,
    rearrange.DepthToSpace: _depth_to_space,
    rearrange.SpaceToDepth: _space_to_depth,
    rearrange.BatchToSpace: lambda context: _batch(context, "crops"),
    rearrange.SpaceToBatch: lambda context: _batch(context, "pad_list"),
}
