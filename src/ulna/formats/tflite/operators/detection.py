"""Non-maximum suppression, and SSD's detection post-processing."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.formats.tflite.context import OperatorContext
from ulna.formats.tflite.operators.common import sizes
from ulna.formats.tflite.registry import builtin, custom
from ulna.ir.nodes import Value
from ulna.ops.detection import DetectionPostProcess, NonMaxSuppression


def _suppressed(boxes: Value, scores: Value, count: Value, *settings: Value) -> list[Value]:
    op = NonMaxSuppression(sizes(count, 1)[0], drops_overlap_at_threshold=True)
    return [x[0, 0] for x in op.apply([boxes[None], scores[None, None], *settings]).outputs]


@builtin("NON_MAX_SUPPRESSION_V4")
def non_max_suppression_v4(
    context: OperatorContext, boxes: Value, scores: Value, count: Value, iou: Value, least: Value
) -> Sequence[Value]:
    indices, _, number = _suppressed(boxes, scores, count, iou, least)
    return indices, number


@builtin("NON_MAX_SUPPRESSION_V5")
def non_max_suppression_v5(
    context: OperatorContext,
    boxes: Value,
    scores: Value,
    count: Value,
    iou: Value,
    least: Value,
    sigma: Value,
) -> Sequence[Value]:
    return _suppressed(boxes, scores, count, iou, least, sigma)


@custom("TFLite_Detection_PostProcess")
def detection_post_process(
    context: OperatorContext, encodings: Value, scores: Value, anchors: Value
) -> Sequence[Value]:
    options = context.named_options
    y, x, height, width = (options.number(f"{axis}_scale") for axis in "yxhw")
    op = DetectionPostProcess(
        options.integer("max_detections"),
        options.integer("num_classes"),
        options.number("nms_score_threshold"),
        options.number("nms_iou_threshold"),
        (y, x, height, width),
        options.integer("max_classes_per_detection"),
        options.integer("detections_per_class", 100),
        bool(options.integer("use_regular_nms", 0)),
    )
    return op.apply([encodings, scores, anchors]).outputs
