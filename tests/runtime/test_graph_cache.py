"""`ulna.compile` finds a graph in the cache by its structure and its constants."""

import dataclasses

import numpy as np
import pytest

import ulna
from tests.runtime.helpers import TINY, floats, graph_of, only
from tests.support.resources import model_path
from ulna.ir.dims import symbol
from ulna.ir.nodes import Op, constant
from ulna.ops.elementwise import Unary
from ulna.runtime.caching.graph_digest import graph_digest

pytestmark = pytest.mark.usefixtures("caches_graphs")


def scaled(weights, function="abs", rows=2, name="y"):
    return graph_of(lambda x: {name: Unary(function)(x * constant(weights))}, x=(rows, 2048))


def test_an_equal_graph_is_found_and_other_weights_are_not(tmp_path):
    x = floats(2, 2048)
    for seed, compilations in ((1, 1), (1, 0), (2, 1)):
        weights = floats(2048, seed=seed)
        model = ulna.compile(scaled(weights), cache_dir=tmp_path)
        np.testing.assert_array_equal(only(model.run(x)), abs(x * weights))
        assert model.compilations == compilations


def test_every_difference_changes_the_digest():
    weights = floats(2048)
    graph = scaled(weights)
    graphs = [
        graph,
        scaled(np.where(np.arange(2048) == 2047, 0, weights)),
        scaled(weights[::-1]),
        scaled(np.broadcast_to(weights[0], 2048)),
        scaled(np.broadcast_to(weights[1], 2048)),
        scaled(weights, function="neg"),
        scaled(weights, rows=3),
        scaled(weights, rows=symbol("n")),
        scaled(weights, rows=symbol("n", low=1)),
        scaled(weights, name="z"),
        dataclasses.replace(graph, tensors={"dead": -graph.inputs["x"]}),
        dataclasses.replace(graph, metadata={"author": "someone"}),
        graph_of(lambda a, b: {"y": a - b}, a=(2,), b=(2,)),
        graph_of(lambda a, b: {"y": b - a}, a=(2,), b=(2,)),
    ]
    assert len({*map(graph_digest, graphs)} - {None}) == len(graphs)


def test_a_graph_that_was_read_twice_has_one_digest():
    first, second = (graph_digest(ulna.read(model_path(TINY))) for _ in range(2))
    assert first is not None
    assert first == second


class Doubled(Op):
    def decompose(self, x):
        return x + x


def test_the_programs_own_operator_is_not_cached():
    assert graph_digest(graph_of(lambda x: {"y": Doubled()(x)}, x=(2,))) is None


@pytest.mark.parametrize("is_warm", [False, True])
def test_constants_that_change_later_do_not_spoil_the_cache(tmp_path, is_warm):
    weights = floats(2048)
    graph = scaled(weights, rows=symbol("n"))
    for _ in range(1 + is_warm):
        model = ulna.compile(graph, cache_dir=tmp_path)
    weights[:] = 0
    with pytest.raises(ulna.InputError, match="constants have changed"):
        model.prepare({"x": (3, 2048)})
    x = floats(3, 2048)
    np.testing.assert_array_equal(only(model.run(x)), abs(x * floats(2048)))
