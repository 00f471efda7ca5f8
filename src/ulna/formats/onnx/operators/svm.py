"""Support vector machines, with the parameters and the class probabilities of libsvm."""

from __future__ import annotations

import numpy as np

from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.operators.classical import (
    TRANSFORMS,
    best_label,
    examples,
    float_array,
    labels_of,
    post_transformed,
)
from ulna.formats.onnx.registry import CLASSICAL, operator
from ulna.ir.conditions import require
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, INT32, Array
from ulna.limits import check_array
from ulna.ops.activations import SquaredDifference
from ulna.ops.contraction import FullyConnected
from ulna.ops.control import While
from ulna.ops.elementwise import binary, cast, equal, maximum, minimum, unary, where
from ulna.ops.indexing import take
from ulna.ops.movement import concat, full, iota, move_axis, pad
from ulna.ops.recurrent import scan
from ulna.ops.reduction import reduce

# libsvm's limits. Its iteration stops early, so other values would give other probabilities.
_LEAST_PROBABILITY, _TOLERANCE, _MOST_SWEEPS = 1e-7, 0.005, 100


def _kernel_values(node: OnnxNode, count: int) -> Value:
    """`[examples, count]`: the kernel of each example with each of `count` support vectors.

    A linear model has no support vectors, and gets the features themselves.
    """
    x = cast(examples(node), FLOAT32)
    kind = node.choice("kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID"), "LINEAR")
    gamma, offset, degree = node.reals("kernel_params", ()) or (0, 0, 0)
    listed = float_array(node, "support_vectors")
    if not count:
        return x
    vectors = constant(listed.reshape(count, -1))
    if kind == "RBF":
        distances = reduce("add", SquaredDifference()(x[:, None], vectors), [2], keep=False)
        return unary("exp", distances * -gamma)
    dots = FullyConnected()(x, vectors)
    if kind == "LINEAR":
        return dots
    scaled = dots * gamma + offset
    return binary("pow", scaled, degree) if kind == "POLY" else unary("tanh", scaled)


@operator("SVMRegressor", domain=CLASSICAL)
def _regressor(node: OnnxNode) -> Value:
    node.choice("post_transform", ["NONE"], "NONE")
    kernels = _kernel_values(node, node.integer("n_supports", 0))
    y = kernels @ constant(float_array(node, "coefficients")[:, None]) + float_array(node, "rho")
    return cast(where(y > 0, 1, -1), FLOAT32) if node.flag("one_class") else y


@operator("SVMClassifier", domain=CLASSICAL)
def _classifier(node: OnnxNode) -> list[Value]:
    """Each pair of classes has a decision function, and the class that wins most is the label."""
    labels, counts = labels_of(node, "classlabels_ints"), node.integers("vectors_per_class", ())
    classes, transform = int(labels.shape[0]), node.choice("post_transform", TRANSFORMS, "NONE")
    kernels = _kernel_values(node, sum(counts))
    coefficients, rho = float_array(node, "coefficients"), float_array(node, "rho")
    slopes, intercepts = float_array(node, "prob_a"), float_array(node, "prob_b")
    if not sum(counts):
        # A linear model has a score for each class instead.
        scores = FullyConnected()(kernels, constant(coefficients.reshape(classes, -1))) + rho[0]
        return [best_label(labels, scores), post_transformed(scores, transform)]
    require(len(counts) == classes > 1, "vectors_per_class needs a count for each of the classes")
    weights = _pair_weights(coefficients.reshape(classes - 1, sum(counts)), counts)
    scores = FullyConnected()(kernels, constant(weights), constant(rho))
    label = best_label(labels, _votes(scores, classes))
    if slopes.size:
        scores = _probabilities(unary("sigmoid", -(scores * slopes + intercepts)), classes)
    elif classes == 2:
        node.choice("post_transform", ("NONE", "LOGISTIC"), "NONE")
        scores = concat([-scores, scores], 1)
    return [label, post_transformed(scores, transform)]


def _pair_weights(coefficients: Array, counts: tuple[int, ...]) -> Array:
    """`[pairs, support vectors]`: each pair's weights, which are zero for the other classes.

    In the file, each support vector has one coefficient for each class except its own.
    """
    first, second = np.triu_indices(len(counts), 1)
    check_array((len(first), sum(counts)), FLOAT32.itemsize)
    owner = np.repeat(np.arange(len(counts)), counts)
    of_second = np.where(owner == second[:, None], coefficients[first], 0)
    return np.where(owner == first[:, None], coefficients[second - 1], of_second)


def _votes(scores: Value, classes: int) -> Value:
    """`[examples, classes]`: how many pairs each class wins. A positive score picks the first."""
    first, second = np.triu_indices(classes, 1)
    check_array((classes, len(first)), FLOAT32.itemsize)
    one_hot = np.eye(classes, dtype=FLOAT32)
    # Start from every pair voting for its second class, and move the votes of the positive ones.
    moved, start = one_hot[:, first] - one_hot[:, second], np.arange(classes, dtype=FLOAT32)
    return FullyConnected()(cast(scores > 0, FLOAT32), constant(moved), constant(start))


def _probabilities(pairwise: Value, classes: int) -> Value:
    """`[examples, classes]`, from the probability that each pair gives to its first class.

    This is the second method of Wu, Lin and Weng, "Probability estimates for multi-class
    classification by pairwise coupling" (2004): minimize `p Q p` over the `p` that sum to 1.
    """
    first, second = np.triu_indices(classes, 1)
    pairwise = minimum(maximum(pairwise, _LEAST_PROBABILITY), 1 - _LEAST_PROBABILITY)
    # Column 0 is the zero that goes on the diagonal.
    columns = pad(concat([pairwise, 1 - pairwise], 1), [(0, 0), (1, 0)])
    table = np.zeros((classes, classes), INT32)
    table[first, second], table[second, first] = np.arange(1, 2 * len(first) + 1).reshape(2, -1)
    wins, losses = take(columns, constant(table), 1), take(columns, constant(table.T.copy()), 1)
    on_diagonal = equal(iota(classes, INT32, 1), iota(classes, INT32))
    q = where(on_diagonal, reduce("add", losses * losses, [2]), -wins * losses)
    operands = [constant(0, INT32), full((q.shape[0], classes), 1 / classes, FLOAT32), q]
    types = [operand.type for operand in operands]

    def goes_on(sweeps: Value, p: Value, q: Value) -> Value:
        unsettled = reduce("add", cast(_is_unsettled(p, _times(q, p)), INT32), keep=False)
        return (sweeps < _MOST_SWEEPS) & (unsettled > 0)

    body = Graph.trace(lambda sweeps, p, q: [sweeps + 1, _sweep(p, q)], types)
    return While(Graph.trace(goes_on, types), body).apply(operands).outputs[1]


def _times(q: Value, p: Value) -> Value:
    return reduce("add", q * p[:, None], [2], keep=False)


def _is_unsettled(p: Value, qp: Value) -> Value:
    """`[examples, 1]`. At the minimum, every element of `Q p` equals `p Q p`."""
    errors = unary("abs", qp - reduce("add", p * qp, [1]))
    return reduce("max", errors, [1]) >= _TOLERANCE / int(p.shape[1])


def _sweep(p: Value, q: Value) -> Value:
    """One step of coordinate descent for each class in turn, on the examples that need it."""
    qp, classes = _times(q, p), p.shape[1]

    def step(p: Value, qp: Value, q_row: Value, chosen: Value) -> list[Value]:
        gap = reduce("add", (p - chosen) * qp, [1])
        change = gap / reduce("add", q_row * chosen, [1])
        return [(p + change * chosen) / (1 + change), (qp + change * q_row) / (1 + change)]

    one_hot = constant(np.eye(int(classes), dtype=FLOAT32))
    improved, _ = scan(step, [p, qp], [move_axis(q, 1, 0), one_hot])
    return where(_is_unsettled(p, qp), improved, p)
