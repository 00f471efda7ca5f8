"""The ai.onnx.ml domain, beside ONNX Runtime."""

import numpy as np
import pytest

import ulna
from tests.support.onnx_operator import Operator, integers, normal, stored

ROWS, CODES = normal(40, 3).round(), integers(0, 5, 6, 2)
GAPS = np.where(normal(40, 3) > 1, np.float32(np.nan), ROWS)


def classical(name, *inputs, **settings):
    return Operator(f"ai.onnx.ml.{name}", 17, *inputs, **settings)


def reals(count):
    return normal(count).tolist()


def features():
    yield classical("Scaler", ROWS, offset=reals(3), scale=reals(3))
    for norm in ("MAX", "L1", "L2"):
        yield classical("Normalizer", ROWS, norm=norm)
    yield classical("Binarizer", ROWS, threshold=1.0)
    yield classical("Imputer", GAPS, imputed_value_floats=reals(3), replaced_value_float=np.nan)
    yield classical("Imputer", CODES, imputed_value_int64s=[9], replaced_value_int64=2)
    yield classical("ArrayFeatureExtractor", ROWS, stored([2, 0]))
    yield classical("FeatureVectorizer", ROWS, GAPS, inputdimensions=[4, 2])
    yield classical("OneHotEncoder", CODES, cats_int64s=[3, 1, 0])
    yield classical("OneHotEncoder", CODES, cats_int64s=[4, 3, 1, 0, 2], zeros=0)
    yield classical("LabelEncoder", CODES, keys_int64s=[3, 1], values_floats=reals(2))
    yield classical("LabelEncoder", GAPS, keys_floats=[np.nan, 1.0], values_int64s=[7, 8])


def linear_models():
    line = {"coefficients": reals(9), "intercepts": reals(3)}
    yield classical("LinearRegressor", ROWS, targets=3, **line)
    for transform in ("LOGISTIC", "SOFTMAX"):
        how = {"classlabels_ints": [4, 2, 9], "post_transform": transform}
        yield classical("LinearClassifier", ROWS, outputs=2, **line, **how)
    machine = {"support_vectors": reals(12), "coefficients": reals(4), "n_supports": 4}
    machine |= {"rho": [0.1], "kernel_params": [0.3, 0.5, 2.0]}
    for kernel in ("POLY", "RBF", "SIGMOID"):
        yield classical("SVMRegressor", ROWS, kernel_type=kernel, **machine)


def forest(kind, weights, targets, modes=("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")):
    """Three trees, each a test with a leaf on one side and a test with two on the other."""
    tests = iter(modes)
    return {
        "nodes_treeids": [tree for tree in range(3) for _ in range(5)],
        "nodes_nodeids": [0, 1, 2, 3, 4] * 3,
        "nodes_modes": [
            f"BRANCH_{next(tests)}" if n in (0, 2) else "LEAF" for n in [*range(5)] * 3
        ],
        "nodes_featureids": integers(0, 3, 15).tolist(),
        "nodes_values": [0.0, 0.0, 1.0, 0.0, 0.0] * 3,
        "nodes_truenodeids": [1, 0, 3, 0, 0] * 3,
        "nodes_falsenodeids": [2, 0, 4, 0, 0] * 3,
        "nodes_missing_value_tracks_true": [1, 0] * 7 + [0],
        f"{kind}_treeids": [tree for tree in range(3) for _ in range(3)],
        f"{kind}_nodeids": [1, 3, 4] * 3,
        f"{kind}_ids": [n // 3 % targets for n in range(9)],
        f"{kind}_weights": weights,
    }


def forests():
    for function in ("SUM", "AVERAGE", "MIN", "MAX"):
        trees = forest("target", reals(9), 2) | {"base_values": reals(2), "n_targets": 2}
        yield classical("TreeEnsembleRegressor", GAPS, aggregate_function=function, **trees)
    for labels, transform, weights in [
        ([4, 2, 9], "SOFTMAX", reals(9)),
        ([3, 5], "LOGISTIC", reals(9)),
        ([3, 5], "NONE", [0.3, 0.1, 0.02] * 3),
    ]:
        trees = forest("class", weights, 3 if len(labels) == 3 else 1)
        how = {"classlabels_int64s": labels, "post_transform": transform}
        yield classical("TreeEnsembleClassifier", GAPS, outputs=2, **trees, **how)


@pytest.mark.parametrize(
    "operator", [*features(), *linear_models(), *forests()], ids=lambda operator: operator.name
)
def test_agrees_with_onnx_runtime(operator):
    operator.check(symbolic=False)


def test_a_tree_with_a_cycle_is_refused():
    trees = forest("target", reals(9), 1) | {"nodes_truenodeids": [1, 0, 0, 0, 0] * 3}
    with pytest.raises(ulna.UnsupportedError, match="a tree's depth"):
        classical("TreeEnsembleRegressor", ROWS, n_targets=1, **trees).load()


def test_a_map_of_probabilities_is_refused_with_the_remedy():
    with pytest.raises(ulna.UnsupportedError, match="zipmap=False"):
        classical("ZipMap", ROWS, classlabels_int64s=[0, 1, 2]).load()
