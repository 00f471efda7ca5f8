"""Classification losses."""

from __future__ import annotations

from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.registry import operator
from ulna.ir.conditions import require, require_equal
from ulna.ir.nodes import Value
from ulna.ir.types import INT64
from ulna.ops.elementwise import cast, equal, where, widen
from ulna.ops.indexing import take, take_along_axis
from ulna.ops.movement import check_axis, full
from ulna.ops.normalization import LogSoftmax
from ulna.ops.reduction import reduce


@operator("NegativeLogLikelihoodLoss")
def _negative_log_likelihood(node: OnnxNode) -> Value:
    return _loss(node, widen(node.input(0)))


@operator("SoftmaxCrossEntropyLoss")
def _softmax_cross_entropy(node: OnnxNode) -> list[Value]:
    scores = node.input(0)
    logarithms = LogSoftmax(check_axis(1, scores.rank))(widen(scores))
    return [_loss(node, logarithms), cast(logarithms, scores.dtype)]


def _loss(node: OnnxNode, logarithms: Value) -> Value:
    labels, table = cast(node.input(1), INT64), node.optional(2)
    require(labels.rank == logarithms.rank - 1 > 0, "the labels lack only the axis of the classes")
    for size, expected in zip(labels.shape, logarithms[:, 0].shape, strict=True):
        require_equal(size, expected, "each example needs a label")
    ignored_label = node.integer("ignore_index", None)
    ignored = full((), False, bool) if ignored_label is None else equal(labels, ignored_label)
    labels = where(ignored, 0, labels)
    ones = full(labels.shape, 1, logarithms.dtype)
    weights = where(ignored, 0, ones if table is None else widen(take(table, labels, 0)))
    losses = where(ignored, 0, -take_along_axis(logarithms, labels[:, None], 1)[:, 0] * weights)
    reduction = node.choice("reduction", ("none", "sum", "mean"), "mean")
    if reduction != "none":
        losses = reduce("add", losses, keep=False)
    if reduction == "mean":
        losses /= reduce("add", weights, keep=False)
    return cast(losses, node.input(0).dtype)
