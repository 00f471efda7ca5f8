"""Object detection: non-maximum suppression (NMS), and the post-processing of an SSD."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ulna.ir.conditions import require, require_at_most, require_equal
from ulna.ir.dims import Dim
from ulna.ir.graph import Graph
from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import FLOAT32, FLOAT64, INT32
from ulna.ops.control import Scan, While
from ulna.ops.elementwise import Bitcast, cast, equal, maximum, minimum, unary, where
from ulna.ops.indexing import ArgSort, Gather, take, take_along_axis
from ulna.ops.movement import broadcast_to, concat, full, iota, pad, reshape, transpose
from ulna.ops.reduction import ArgExtreme, reduce

# The score of a box that is no longer a candidate.
_DROPPED = -math.inf


class NonMaxSuppression(Op):
    """Greedy NMS: for each class, select the best box, drop those that overlap it, and repeat.

    The operands are the boxes `[batch, n, 4]`, each as two opposite corners; the scores
    `[batch, classes, n]`; and the scalars `iou_threshold`, `score_threshold` and, for Soft-NMS,
    `sigma`. A positive sigma multiplies the score of each remaining box by
    `exp(-iou^2 / (2 * sigma))`.

    At most `count` boxes are selected for a class. The results are their int32 indices and float32
    scores, both `[batch, classes, count]` and padded with zeros, and the int32 number selected,
    `[batch, classes]`. If scores are equal, the earlier box wins.
    """

    count: Dim
    keeps_score_at_threshold: bool = False
    drops_overlap_at_threshold: bool = False

    def decompose(self, boxes: Value, scores: Value, *settings: Value) -> Sequence[Value]:
        require(boxes.rank == scores.rank == 3, "the boxes and the scores need three axes")
        for size, expected in zip(boxes.shape, (scores.shape[0], scores.shape[2], 4), strict=True):
            require_equal(size, expected, "the boxes must be [batch, n, 4]")
        require(len(settings) in (2, 3), "it needs two thresholds, and may have a sigma")
        require_at_most(0, self.count, "the count is negative")
        scalars = [reshape(cast(setting, FLOAT32), ()) for setting in settings]

        def image(boxes: Value, scores: Value, *scalars: Value) -> Sequence[Value]:
            return for_each(self._select, [scores], [_edges_and_areas(boxes), *scalars])

        return for_each(image, [cast(boxes, FLOAT32), cast(scores, FLOAT32)], scalars)

    def _select(self, scores: Value, *fixed: Value) -> Sequence[Value]:
        """Each box that it selects costs a pass over all the boxes."""
        lowest = float(np.finfo(np.float32).min)
        live = where(self._qualifies(scores, fixed[2]), maximum(scores, lowest), _DROPPED)
        lists = full([2, self.count], 0, INT32)
        operands = [lists, constant(0, INT32), live, _best(live), *fixed]
        types = [operand.type for operand in operands]
        loop = While(Graph.trace(self._continues, types), Graph.trace(self._take_best, types))
        lists, taken, *_ = loop.apply(operands).outputs
        return lists[0], Bitcast(FLOAT32)(lists[1]), taken

    def _qualifies(self, scores: Value, threshold: Value) -> Value:
        return scores >= threshold if self.keeps_score_at_threshold else scores > threshold

    def _suppresses(self, iou: Value, threshold: Value) -> Value:
        return iou >= threshold if self.drops_overlap_at_threshold else iou > threshold

    def _continues(self, *state: Value) -> Value:
        taken, _, best = state[1:4]
        return (taken < self.count) & (best > _DROPPED)

    def _take_best(
        self,
        lists: Value,
        taken: Value,
        live: Value,
        best: Value,
        boxes: Value,
        iou_threshold: Value,
        score_threshold: Value,
        sigma: Value | None = None,
    ) -> Sequence[Value]:
        """One step. `lists` has two rows: the selected indices, and their scores' bits."""
        (size,) = live.shape
        positions = iota(size, INT32)
        index = reduce("min", where(equal(live, best), positions, size), keep=False)
        iou = _iou(boxes, take(boxes, index, 1))
        dropped = self._suppresses(iou, iou_threshold)
        if sigma is not None:
            live *= unary("exp", where(sigma > 0, -0.5 / sigma, 0) * iou * iou)
            dropped |= ~self._qualifies(live, score_threshold)
        live = where(dropped | equal(positions, index), _DROPPED, live)
        entry = where(constant([[True], [False]]), index, Bitcast(INT32)(best))
        lists = where(equal(iota(self.count, INT32), taken), entry, lists)
        return lists, taken + 1, live, _best(live)


def _best(scores: Value) -> Value:
    return reduce("max", scores, keep=False)


def _edges_and_areas(boxes: Value) -> Value:
    """The boxes as five rows, so that passes vectorize: top, left, bottom, right and area."""
    corners = transpose(boxes, (1, 0))
    low, high = minimum(corners[:2], corners[2:]), maximum(corners[:2], corners[2:])
    sides = high - low
    return concat([low, high, sides[:1] * sides[1:]], 0)


def _iou(boxes: Value, box: Value) -> Value:
    """The intersection over the union of `box` with each of `boxes`; zero if either is empty."""
    height, width = (
        maximum(minimum(boxes[n + 2], box[n + 2]) - maximum(boxes[n], box[n]), 0) for n in (0, 1)
    )
    shared = height * width
    return where(shared > 0, shared / (boxes[4] + box[4] - shared), 0)


def for_each(
    function: Callable[..., Sequence[Value]], scanned: Sequence[Value], fixed: Sequence[Value]
) -> Sequence[Value]:
    """The results of `function` for each element of the first axis of `scanned`, stacked."""
    length = scanned[0].shape[0]
    if length == 1:
        return [result[None] for result in function(*(x[0] for x in scanned), *fixed)]
    types = [x.type.with_shape(x.shape[1:]) for x in scanned] + [x.type for x in fixed]
    scan = Scan(Graph.trace(function, types), length, 0, len(scanned))
    return scan.apply([*scanned, *fixed]).outputs


class DetectionPostProcess(Op):
    """Decode an SSD's boxes from their anchors, and apply non-maximum suppression.

    The operands are the box encodings `[batch, n, 4 or more]`; the scores `[batch, n, classes]`,
    which may have an extra background class first; and the anchors `[n, 4]`. Encodings, anchors and
    `scales` are in the order y, x, height, width.

    The results are all float32: the boxes `[batch, m, 4]`, as top, left, bottom and right; the
    classes and the scores, both `[batch, m]`; and the number of detections, `[batch]`. `m` is
    `max_detections * classes_per_detection`, and unused entries are zero.

    With `regular`, NMS runs for each class separately. Otherwise it runs once, on each box's best
    score, and each selected box reports its best `classes_per_detection` classes.
    """

    max_detections: int
    classes: int
    score_threshold: float
    iou_threshold: float
    scales: tuple[float, float, float, float]
    classes_per_detection: int = 1
    detections_per_class: int = 100
    regular: bool = False

    def decompose(self, encodings: Value, scores: Value, anchors: Value) -> Sequence[Value]:
        self._check(encodings, scores, anchors)
        boxes = self._decoded(encodings, anchors)
        scores = cast(scores, FLOAT32)[..., -self.classes :]
        choose = self._each_class if self.regular else self._best_class
        chosen, classes, scores, used, number = choose(boxes, scores)
        boxes = where(used[..., None], _rows(boxes, chosen), 0)
        lists = boxes, where(used, cast(classes, FLOAT32), 0), where(used, scores, 0)
        spare = self.max_detections * self.classes_per_detection - chosen.shape[1]
        padded = (pad(x, [(0, 0), (0, spare), (0, 0)][: x.rank]) for x in lists)
        return (*padded, cast(number, FLOAT32))

    def _check(self, encodings: Value, scores: Value, anchors: Value) -> None:
        ranks = (encodings.rank, scores.rank, anchors.rank)
        require(ranks == (3, 3, 2), "the encodings and scores need three axes, the anchors two")
        require_at_most(4, encodings.shape[2], "an encoding needs four numbers")
        require_equal(anchors.shape[1], 4, "an anchor needs four numbers")
        require_equal(anchors.shape[0], encodings.shape[1], "each box needs an anchor")
        require(
            self.classes > 0 and int(scores.shape[2]) - self.classes in (0, 1),
            f"there must be scores for {self.classes} classes, and at most one for background",
        )
        per_class = self.detections_per_class if self.regular else 1
        counts = (self.max_detections, self.classes_per_detection, per_class)
        require(min(counts) > 0, "the numbers of detections must be positive")
        require(0 < self.iou_threshold <= 1, "the IoU threshold must be above 0 and at most 1")

    def _decoded(self, encodings: Value, anchors: Value) -> Value:
        # In float64, as in LiteRT, so that an overlap right at the threshold is decided the same
        # way.
        scales = np.array(self.scales, np.float32)[:, None]
        offsets = cast(transpose(encodings[..., :4], (0, 2, 1)), FLOAT64) / scales
        anchors = cast(transpose(anchors, (1, 0)), FLOAT64)
        centres = cast(offsets[:, :2] * anchors[2:] + anchors[:2], FLOAT32)
        halves = cast(unary("exp", offsets[:, 2:]) * (anchors[2:] * 0.5), FLOAT32)
        return transpose(concat([centres - halves, centres + halves], 1), (0, 2, 1))

    def _suppressed(self, boxes: Value, scores: Value, count: int) -> Sequence[Value]:
        thresholds = (constant(x, FLOAT32) for x in (self.iou_threshold, self.score_threshold))
        op = NonMaxSuppression(count, keeps_score_at_threshold=True)
        return op.apply([boxes, scores, *thresholds]).outputs

    def _each_class(self, boxes: Value, scores: Value) -> Sequence[Value]:
        each = min(self.detections_per_class, self.max_detections)
        indices, scores, numbers = self._suppressed(boxes, transpose(scores, (0, 2, 1)), each)
        scores = where(iota(each, INT32) < numbers[..., None], scores, _DROPPED)
        indices, scores = (reshape(x, (x.shape[0], self.classes * each)) for x in (indices, scores))
        order = ArgSort(min(self.max_detections, self.classes * each), descending=True)(scores)
        indices, scores = (take_along_axis(x, order, 1) for x in (indices, scores))
        number = minimum(reduce("add", numbers, [1], keep=False), self.max_detections)
        return indices, order // each, scores, scores > _DROPPED, number

    def _best_class(self, boxes: Value, scores: Value) -> Sequence[Value]:
        best = reduce("max", scores, [2], keep=False)[:, None]
        indices, _, number = (x[:, 0] for x in self._suppressed(boxes, best, self.max_detections))
        scores, width = _rows(scores, indices), self.classes_per_detection
        count = min(width, self.classes)
        classes = (ArgExtreme("max", 2) if count == 1 else ArgSort(count, descending=True))(scores)
        scores = take_along_axis(scores, classes, 2)
        classes, scores = (pad(x, [(0, 0), (0, 0), (0, width - count)]) for x in (classes, scores))
        used = iota(self.max_detections, INT32, 1) < number[:, None, None]
        used &= iota(width, INT32) < count
        lists = broadcast_to(indices[..., None], used.shape), classes, scores, used
        return (*(reshape(x, (x.shape[0], self.max_detections * width)) for x in lists), number)


def _rows(x: Value, indices: Value) -> Value:
    """For each image of the batch, the rows of `x` at its `indices`."""
    return Gather()(x, iota(x.shape[0], INT32, 1), indices)
