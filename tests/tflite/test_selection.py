import dataclasses

import numpy as np
import pytest

import ulna
from tests.support.backends import BACKENDS
from ulna.ir.graph import Graph
from ulna.ir.types import TensorType
from ulna.ops.host import collect_definitions
from ulna.ops.selection import compress, nonzero, unique


@pytest.fixture(params=BACKENDS)
def computed(request):
    def compute(function, *arrays):
        with collect_definitions() as definitions:
            graph = Graph.trace(function, [TensorType(x.shape, x.dtype) for x in arrays])
        graph = dataclasses.replace(graph, definitions=tuple(definitions))
        return ulna.compile(graph, backends=[request.param]).run(*arrays).values()

    return compute


@pytest.mark.parametrize("shape", [(0,), (7,), (3, 1, 4)])
def test_nonzero(computed, shape):
    x = np.random.default_rng(0).integers(0, 2, shape).astype("float32")
    by_axis, by_element = computed(lambda x: (nonzero(x), nonzero(x, 1)), x)
    np.testing.assert_array_equal(by_axis, np.nonzero(x))
    np.testing.assert_array_equal(by_element, np.argwhere(x), strict=True)


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_compress(computed, axis):
    x, keep = np.arange(12).reshape(3, 4), np.array([True, False, True])
    (result,) = computed(lambda x, keep: [compress(x, keep, axis)], x, keep)
    np.testing.assert_array_equal(result, np.compress(keep, x, axis), strict=True)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_unique(computed, axis):
    x = np.random.default_rng(1).integers(0, 2, (9, 8, 1)) * np.array([1, -2])
    x[:, 4:] = x[:, :4]
    results = computed(lambda x: unique(x, axis, ascending=True), x)
    for result, expected in zip(results, np.unique(x, True, True, True, axis), strict=True):
        np.testing.assert_array_equal(result.ravel(), expected.ravel(), strict=True)
