"""Ensembles of decision trees.

The nodes of all the trees are stored in flat tables. Trees of similar depth share a loop, each step
of which moves every example one level down every tree.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ulna.errors import UnsupportedError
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
from ulna.ir.types import FLOAT32, FLOAT64, INT32, INT64, Array
from ulna.limits import UNROLLED, check_array, check_table
from ulna.ops.control import While
from ulna.ops.elementwise import cast, equal, where
from ulna.ops.indexing import Gather, take
from ulna.ops.movement import broadcast_to, concat, iota
from ulna.ops.recurrent import scan
from ulna.ops.reduction import identity_of, reduce

# A feature is below a node's threshold, equal to it, above it, or NaN. For each of these four
# outcomes, whether the node's test is true. `TreeEnsemble` numbers its modes in this order.
_TESTS = {
    "BRANCH_LEQ": (1, 1, 0, 0),
    "BRANCH_LT": (1, 0, 0, 0),
    "BRANCH_GTE": (0, 1, 1, 0),
    "BRANCH_GT": (0, 0, 1, 0),
    "BRANCH_EQ": (0, 1, 0, 0),
    "BRANCH_NEQ": (1, 0, 1, 1),
    "LEAF": (0, 0, 0, 0),
}
_MEMBER_MODE = 6
# Trees up to this depth all share one loop.
_SHALLOW = 8
# Few paths reach the bottom of a deeper tree than this, so its loop stops once all are at leaves.
_DEEP = 32
_AGGREGATES = {"AVERAGE": "mean", "SUM": "add", "MIN": "min", "MAX": "max"}


class _Weights(NamedTuple):
    """Reaching the leaf `nodes[n]` contributes `values[n]` to the target `targets[n]`.

    They `are_votes` in a classifier, where the target with the largest sum wins.
    """

    nodes: Array
    targets: Array
    values: Array
    are_votes: bool = False


class _Forest(NamedTuple):
    """The root of each tree; and for each node its feature, its threshold and four children.

    There is a child for each outcome in `_TESTS`. All the children of a leaf are the leaf itself.
    """

    roots: Array
    features: Array
    thresholds: Array
    children: Array

    def depths(self) -> Array:
        """The levels of each tree. A cycle never ends, so it is refused as too deep."""
        depths, steps, visited = np.zeros(len(self.roots), INT64), 0, 0
        is_branch = (self.children != np.arange(len(self.children))[:, None]).any(1)
        trees, nodes = np.arange(len(self.roots)), self.roots
        while (goes_on := is_branch[nodes]).any():
            trees, steps = trees[goes_on], steps + 1
            depths[trees] = steps
            pairs = np.sort(trees[:, None] << 32 | self.children[nodes[goes_on]], axis=None)
            trees, nodes = np.divmod(pairs[np.diff(pairs, prepend=-1) != 0], 1 << 32)
            UNROLLED.check(steps, "a tree's depth takes")
            check_table(visited := visited + nodes.size)
        return depths

    def leaves(self, x: Value) -> Value:
        """`[examples, trees]`: the leaf that each example reaches in each tree, in any order."""
        x = cast(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32)
        tables = (constant(self.features, INT32), constant(self.children, INT32))
        fixed = (x, constant(self.thresholds, x.dtype), *tables)
        depths = self.depths()
        # Trees whose depths round up to the same power of two share a loop.
        buckets = np.ceil(np.log2(np.maximum(depths, _SHALLOW)))
        # A forest with no trees gets one empty group.
        groups = [buckets == each for each in np.unique(buckets)] or [buckets == 0]
        return concat(
            [_walk(self.roots[g], int(depths[g].max(initial=1)), fixed) for g in groups], 1
        )


def _walk(roots: Array, depth: int, fixed: Sequence[Value]) -> Value:
    """The leaves of trees of at most this `depth`. `fixed` has the other operands of `_descend`."""
    start = broadcast_to(constant(roots, INT32), (fixed[0].shape[0], len(roots)))
    if depth <= _DEEP:
        return scan(lambda nodes, _: [_descend(nodes, *fixed)], [start], [iota(depth)])[0]

    def step(nodes: Value, has_moved: Value, *fixed: Value) -> list[Value]:
        below = _descend(nodes, *fixed)
        return [below, reduce("max", cast(~equal(below, nodes), INT32), keep=False)]

    operands = [start, constant(1, INT32), *fixed]
    types = [operand.type for operand in operands]
    loop = While(Graph.trace(lambda *state: state[1] > 0, types), Graph.trace(step, types))
    return loop.apply(operands).outputs[0]


def _descend(nodes: Value, x: Value, thresholds: Value, features: Value, children: Value) -> Value:
    feature = Gather()(x, iota(x.shape[0], INT32, 1), take(features, nodes, 0))
    threshold = take(thresholds, nodes, 0)
    outcome = cast(feature >= threshold, INT32) + cast(feature > threshold, INT32)
    return Gather()(children, nodes, where(equal(feature, feature), outcome, 3))


def _int_array(node: OnnxNode, name: str) -> Array:
    return np.fromiter(node.integers(name, ()), INT64)


def _positions(node: OnnxNode, trees: Array, ids: Array) -> Array:
    """The positions in the node tables of the nodes that are given by tree id and node id."""
    keys, wanted = (
        _int_array(node, "nodes_treeids") << 32 | _int_array(node, "nodes_nodeids"),
        trees << 32 | ids,
    )
    order = np.argsort(keys)
    found: Array = order[np.minimum(np.searchsorted(keys, wanted, sorter=order), len(keys) - 1)]
    require(np.array_equal(keys[found], wanted), "a node is named that no tree has")
    return found


def _forest(node: OnnxNode) -> _Forest:
    node.ignore("nodes_hitrates", "nodes_hitrates_as_tensor")
    modes, trees = node.texts("nodes_modes"), _int_array(node, "nodes_treeids")
    if unknown := set(modes) - _TESTS.keys():
        raise UnsupportedError(f"a node's mode must be in {list(_TESTS)}, not {min(unknown)!r}")
    numbering = {mode: number for number, mode in enumerate(_TESTS)}
    numbers = np.fromiter(map(numbering.__getitem__, modes), INT64, len(modes))
    holds, is_leaf = np.array(list(_TESTS.values()), bool)[numbers], numbers == numbering["LEAF"]
    children = [_int_array(node, f"nodes_{way}nodeids") for way in ("true", "false")]
    yes, no = _positions(
        node, trees, np.where(is_leaf, _int_array(node, "nodes_nodeids"), children)
    )
    return _Forest(
        np.unique(trees, return_index=True)[1],
        np.where(is_leaf, 0, _int_array(node, "nodes_featureids")),
        float_array(node, "nodes_values"),
        _children(node, holds, yes, no),
    )


def _children(node: OnnxNode, holds: Array, yes: Array, no: Array) -> Array:
    """`[nodes, 4]`: the child `yes` for the outcomes in which the test `holds`, and else `no`."""
    if (missing_holds := _int_array(node, "nodes_missing_value_tracks_true")).size:
        holds[:, 3] |= missing_holds != 0
    return np.where(holds, yes[:, None], no[:, None])


def _aggregated(forest: _Forest, x: Value, weights: _Weights, count: int, function: str) -> Value:
    """`[examples, count]`: the weights of the leaves that are reached, combined over the trees."""
    dtype = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    targets = weights.targets
    require(np.all((targets >= 0) & (targets < count)), f"there are only {count} targets")
    check_array(shape := (len(forest.children), count), dtype.itemsize)
    combine = "add" if function == "mean" else function
    table = np.full(shape, identity := identity_of(combine, dtype), dtype)
    ufunc = {"add": np.add, "min": np.minimum, "max": np.maximum}[combine]
    ufunc.at(table, (weights.nodes, targets), weights.values)
    reached = take(constant(table), forest.leaves(x), 0)
    # Trees that vote often tie. In float64, a tie does not depend on the order of the additions.
    reached = cast(reached, FLOAT64) if weights.are_votes else reached
    scores = cast(reduce(function, reached, [1], keep=False), dtype)
    # A target that no leaf contributes to is 0, even under min and max.
    return where(equal(scores, identity), 0, scores)


def _scores(node: OnnxNode, prefix: str, targets: Array, count: int, function: str) -> Value:
    """`[examples, count]`. The names of the attributes that describe leaves start with `prefix`."""
    leaves = _positions(
        node, *(_int_array(node, f"{prefix}_{part}ids") for part in ("tree", "node"))
    )
    weights = _Weights(leaves, targets, float_array(node, f"{prefix}_weights"), prefix == "class")
    scores = _aggregated(_forest(node), examples(node), weights, count, function)
    base = float_array(node, "base_values")
    return scores + base if base.size else scores


@operator("TreeEnsembleRegressor", domain=CLASSICAL)
def _regressor(node: OnnxNode) -> Value:
    node.choice("post_transform", ["NONE"], "NONE")
    function = node.mapped("aggregate_function", _AGGREGATES, "SUM")
    scores = _scores(
        node, "target", _int_array(node, "target_ids"), node.integer("n_targets"), function
    )
    return cast(scores, FLOAT32)


@operator("TreeEnsembleClassifier", domain=CLASSICAL)
def _classifier(node: OnnxNode) -> Sequence[Value]:
    labels, classes = labels_of(node, "classlabels_int64s"), _int_array(node, "class_ids")
    transform = node.choice("post_transform", TRANSFORMS, "NONE")
    if labels.shape[0] != 2 or len(np.unique(classes)) > 1:
        scores = _scores(node, "class", classes, int(labels.shape[0]), "add")
        return best_label(labels, scores), cast(post_transformed(scores, transform), FLOAT32)
    # A binary classifier has one score. It is the second class's probability if no weight is
    # negative and nothing transforms it, and otherwise a margin in favour of that class.
    second = _scores(node, "class", classes * 0, 1, "add")[:, :1]
    is_probability = transform == "NONE" and np.all(float_array(node, "class_weights") >= 0)
    scores = concat([1 - second if is_probability else -second, second], 1)
    return best_label(labels, scores), cast(post_transformed(scores, transform), FLOAT32)


@operator("TreeEnsemble", domain=CLASSICAL)
def _ensemble(node: OnnxNode) -> Value:
    """Version 5 of the domain lists branches and leaves apart, and has tests of membership."""
    node.ignore("nodes_hitrates")
    function = _numbered(node, "aggregate_function", list(_AGGREGATES.values()), 1)
    transform = _numbered(node, "post_transform", TRANSFORMS, 0)
    if transform in ("SOFTMAX", "LOGISTIC"):
        raise UnsupportedError(
            "post_transform 1 and 2 are ambiguous: ONNX calls 1 the softmax, and ONNX Runtime 2; "
            "use a Softmax or Sigmoid layer instead"
        )
    x, values = examples(node), node.tensor("leaf_weights").ravel()
    forest = _with_leaves_first(node, len(values))
    weights = _Weights(np.arange(len(values)), _int_array(node, "leaf_targetids"), values)
    scores = _aggregated(forest, x, weights, node.integer("n_targets"), function)
    return cast(post_transformed(scores, transform), x.dtype)


def _numbered(node: OnnxNode, name: str, meanings: Sequence[str], default: int) -> str:
    number = node.integer(name, default)
    require(0 <= number < len(meanings), f"{name} cannot be {number}")
    return meanings[number]


def _with_leaves_first(node: OnnxNode, leaves: int) -> _Forest:
    """The forest of a `TreeEnsemble`, whose tables list the leaves and then the branches."""
    modes = node.tensor("nodes_modes").ravel()
    require(np.all((modes >= 0) & (modes <= _MEMBER_MODE)), "a node has an unknown mode")

    def positions(ids: Array, is_leaf: Array | bool) -> Array:
        fits = (ids >= 0) & (ids < np.where(is_leaf, leaves, len(modes)))
        require(np.all(fits), "a node is named that no tree has")
        return np.where(is_leaf, ids, ids + leaves)

    yes, no = (
        positions(
            _int_array(node, f"nodes_{way}nodeids"), _int_array(node, f"nodes_{way}leafs") != 0
        )
        for way in ("true", "false")
    )
    # A membership test takes the place of "LEAF" in `_TESTS`, so it starts out as always false.
    children = _children(node, np.array(list(_TESTS.values()), bool)[modes], yes, no)
    forest = _Forest(
        positions(_int_array(node, "tree_roots"), False),
        np.pad(_int_array(node, "nodes_featureids"), (leaves, 0)),
        np.pad(node.tensor("nodes_splits").ravel().astype(FLOAT64), (leaves, 0)),
        np.concatenate([np.arange(leaves)[:, None].repeat(4, 1), children]),
    )
    testing = np.flatnonzero(modes == _MEMBER_MODE)
    if not testing.size:
        node.ignore("membership_values")
        return forest
    # Each set ends with a NaN.
    members = node.tensor("membership_values").ravel().astype(FLOAT64)
    sets = [part[~np.isnan(part)] for part in np.split(members, np.flatnonzero(np.isnan(members)))]
    require(len(sets) >= len(testing), "each test of membership needs a set of values")
    return _with_searches(forest, zip(testing + leaves, sets, yes[testing], strict=False))


def _with_searches(forest: _Forest, tests: Iterable[tuple[int, Array, int]]) -> _Forest:
    """Add a binary search below each `(node, members, child if the feature is a member)`."""
    features, thresholds, children = (table.tolist() for table in forest[1:])

    def search(members: Array, feature: int, found: int, absent: int) -> int:
        if not members.size:
            return absent
        middle = len(members) // 2
        below = search(members[:middle], feature, found, absent)
        above = search(members[middle + 1 :], feature, found, absent)
        features.append(feature)
        thresholds.append(members[middle])
        children.append([below, found, above, absent])
        return len(children) - 1

    for position, members, found in tests:
        top = search(np.unique(members), features[position], found, children[position][0])
        children[position][:3] = [top] * 3
    return _Forest(forest.roots, *map(np.array, (features, thresholds, children)))
