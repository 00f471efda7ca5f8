"""Ensembles of decision trees. All the trees take each step down together, through tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.operators.classical import (
    TRANSFORMS,
    best_label,
    examples,
    labels_of,
    numbers,
    transformed,
)
from ulna.formats.onnx.registry import CLASSICAL, operator
from ulna.ir.conditions import require
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, FLOAT64, INT32, INT64, Array
from ulna.limits import UNROLLED, check_array, check_table
from ulna.ops.elementwise import cast, equal, where
from ulna.ops.indexing import Gather, take
from ulna.ops.movement import broadcast_to, concat, iota
from ulna.ops.recurrent import scan
from ulna.ops.reduction import identity_of, reduce

# Whether a test holds of a feature that is below its threshold, at it, above it, or NaN.
_TESTS = {
    "BRANCH_LEQ": (1, 1, 0, 0),
    "BRANCH_LT": (1, 0, 0, 0),
    "BRANCH_GTE": (0, 1, 1, 0),
    "BRANCH_GT": (0, 0, 1, 0),
    "BRANCH_EQ": (0, 1, 0, 0),
    "BRANCH_NEQ": (1, 0, 1, 1),
    "LEAF": (0, 0, 0, 0),
}
_AGGREGATES = {"AVERAGE": "mean", "SUM": "add", "MIN": "min", "MAX": "max"}


class _Forest(NamedTuple):
    """By node: the feature, the threshold, and a child for each outcome. A leaf is its own."""

    roots: Array
    features: Array
    thresholds: Array
    children: Array

    def depth(self) -> int:
        """A cycle is refused, as a tree that is too deep or too large."""
        level, steps, visited = self.roots, 0, 0
        while (level := level[(self.children[level] != level[:, None]).any(1)]).size:
            level, steps = np.unique(self.children[level]), steps + 1
            UNROLLED.check(steps, "a tree's depth takes")
            check_table(visited := visited + level.size)
        return steps

    def leaves(self, x: Value) -> Value:
        """`[examples, trees]`: where each example ends."""
        x, rows = cast(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32), iota(x.shape[0], INT32, 1)
        features, children = constant(self.features, INT32), constant(self.children, INT32)
        thresholds = constant(self.thresholds, x.dtype)

        def step(nodes: Value, number: Value) -> list[Value]:
            seen, limit = Gather()(x, rows, take(features, nodes, 0)), take(thresholds, nodes, 0)
            order = cast(seen >= limit, INT32) + cast(seen > limit, INT32)
            return [Gather()(children, nodes, where(equal(seen, seen), order, 3))]

        roots = broadcast_to(constant(self.roots, INT32), (x.shape[0], len(self.roots)))
        return scan(step, [roots], [iota(max(self.depth(), 1))])[0]


def _listed(node: OnnxNode, name: str) -> Array:
    return np.array(node.integers(name, ()), INT64)


def _positions(node: OnnxNode, trees: Array, ids: Array) -> Array:
    """Where the nodes that have these numbers within these trees are listed."""
    keys, wanted = (
        _listed(node, "nodes_treeids") << 32 | _listed(node, "nodes_nodeids"),
        trees << 32 | ids,
    )
    order = np.argsort(keys)
    found: Array = order[np.minimum(np.searchsorted(keys, wanted, sorter=order), len(keys) - 1)]
    require(np.array_equal(keys[found], wanted), "a node is named that no tree has")
    return found


def _forest(node: OnnxNode) -> _Forest:
    node.ignore("nodes_hitrates", "nodes_hitrates_as_tensor")
    modes, trees = node.texts("nodes_modes"), _listed(node, "nodes_treeids")
    if unknown := set(modes) - _TESTS.keys():
        raise UnsupportedError(f"a node's mode must be in {list(_TESTS)}, not {min(unknown)!r}")
    holds, is_leaf = np.array([_TESTS[mode] for mode in modes], bool), np.array(modes) == "LEAF"
    if (missing_holds := _listed(node, "nodes_missing_value_tracks_true")).size:
        holds[:, 3] |= missing_holds != 0
    own = _listed(node, "nodes_nodeids")
    yes, no = (
        _positions(node, trees, np.where(is_leaf, own, _listed(node, f"nodes_{way}nodeids")))
        for way in ("true", "false")
    )
    return _Forest(
        np.unique(trees, return_index=True)[1],
        np.where(is_leaf, 0, _listed(node, "nodes_featureids")),
        numbers(node, "nodes_values"),
        np.where(holds, yes[:, None], no[:, None]),
    )


def _scores(node: OnnxNode, kind: str, targets: Array, count: int, function: str) -> Value:
    """`[examples, count]`, from the leaves' weights, whose attributes start with `kind`."""
    forest, x = _forest(node), examples(node)
    dtype = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    places = _positions(node, *(_listed(node, f"{kind}_{part}ids") for part in ("tree", "node")))
    require(np.all((targets >= 0) & (targets < count)), f"there are only {count} targets")
    check_array(shape := (len(forest.children), count), dtype.itemsize)
    combine = "add" if function == "mean" else function
    table = np.full(shape, nothing := identity_of(combine, dtype), dtype)
    ufunc = {"add": np.add, "min": np.minimum, "max": np.maximum}[combine]
    ufunc.at(table, (places, targets), numbers(node, f"{kind}_weights"))
    scores = reduce(function, take(constant(table), forest.leaves(x), 0), [1], keep=False)
    scores = where(equal(scores, nothing), 0, scores)
    base = numbers(node, "base_values")
    return scores + base if base.size else scores


@operator("TreeEnsembleRegressor", domain=CLASSICAL)
def _regressor(node: OnnxNode) -> Value:
    node.choice("post_transform", ["NONE"], "NONE")
    function = node.mapped("aggregate_function", _AGGREGATES, "SUM")
    scores = _scores(
        node, "target", _listed(node, "target_ids"), node.integer("n_targets"), function
    )
    return cast(scores, FLOAT32)


@operator("TreeEnsembleClassifier", domain=CLASSICAL)
def _classifier(node: OnnxNode) -> Sequence[Value]:
    labels, classes = labels_of(node, "classlabels_int64s"), _listed(node, "class_ids")
    transform = node.choice("post_transform", TRANSFORMS, "NONE")
    if labels.shape[0] != 2 or len(np.unique(classes)) > 1:
        scores = _scores(node, "class", classes, int(labels.shape[0]), "add")
        return best_label(labels, scores), cast(transformed(scores, transform), FLOAT32)
    # One score tells two classes apart: the second's chance, or if it can be negative a margin.
    second = _scores(node, "class", classes * 0, 1, "add")[:, :1]
    is_chance = transform == "NONE" and np.all(numbers(node, "class_weights") >= 0)
    scores = concat([1 - second if is_chance else -second, second], 1)
    return best_label(labels, scores), cast(transformed(scores, transform), FLOAT32)
