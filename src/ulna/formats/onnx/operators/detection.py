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
from ulna.ops.host import define_sizes
from ulna.ops.indexing import Gather, Scatter, take
from ulna.ops.movement import concat, full, iota, narrow, pad, reshape
from ulna.ops.rearrange import stack
from ulna.ops.reduction import Cumulative
from ulna.ops.selection import quotient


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
    return _as_rows(indices, taken)


def _as_rows(indices: Value, taken: Value) -> Value:
    """A row of image, class and box for each selected box.

    `indices` has a list of boxes for each image and class, of which the first `taken` are valid.
    Only those are read, so the time does not depend on the limit on their number.
    """
    (_, classes, count), lists = indices.shape, taken.type.size
    starts = Cumulative("add", 0)(pad(reshape(taken, [lists]), [(1, 0)]))
    (total,) = define_sizes(narrow(starts, 0, lists, 1))
    # Counting the lists that end at or before a row gives the number of that row's list.
    ends = Scatter(combine="add")(
        full([total + 1], 0, INT32), full([lists], 1, INT32), narrow(starts, 0, 1, lists)
    )
    numbers = Cumulative("add", 0)(narrow(ends, 0, 0, total))
    ranks = iota(total, INT32) - take(starts, numbers, 0)
    boxes = Gather()(reshape(indices, (lists, count)), numbers, ranks)
    image = quotient(numbers, classes)
    return stack([cast(x, INT64) for x in (image, numbers - image * classes, boxes)], 1)
