"""Non-maximum suppression."""

from __future__ import annotations

import math

from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.registry import operator
from ulna.ir import dims
from ulna.ir.conditions import require
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, INT32, INT64
from ulna.ops.detection import NonMaxSuppression
from ulna.ops.elementwise import cast
from ulna.ops.indexing import take
from ulna.ops.movement import broadcast_to, concat, iota, reshape
from ulna.ops.rearrange import stack
from ulna.ops.selection import flat_nonzero


@operator("NonMaxSuppression")
def _non_max_suppression(node: OnnxNode) -> Value:
    boxes, scores = node.input(0), node.input(1)
    require(boxes.rank == scores.rank == 3, "the boxes and the scores need three axes")
    if node.flag("center_point_box"):
        centres, halves = boxes[..., :2], boxes[..., 2:] * 0.5
        boxes = concat([centres - halves, centres + halves], 2)
    limit = 0 if node.optional(2) is None else node.size(2, low=-math.inf)
    count = dims.minimum(dims.maximum(limit, 0), boxes.shape[1])
    overlap = node.optional(3) or constant(0, FLOAT32)
    score = node.optional(4) or constant(-math.inf, FLOAT32)
    indices, _, taken = NonMaxSuppression(count).apply([boxes, scores, overlap, score]).outputs
    images = broadcast_to(iota(indices.shape[0], INT64, 2), indices.shape)
    kinds = broadcast_to(iota(indices.shape[1], INT64, 1), indices.shape)
    table = reshape(stack([images, kinds, cast(indices, INT64)], 3), (indices.type.size, 3))
    return take(table, flat_nonzero(iota(count, INT32) < taken[..., None]), 0)
