"""The machinery under the rewrites: use counts, origins, names, states and definitions."""

import dataclasses

import numpy as np
import pytest

from tests.passes.helpers import channels_first, conv, floats, names, noise, of, optimized
from tests.support.graphs import random_case
from ulna.ir.graph import Graph, State
from ulna.ir.nodes import Layer, Value, origin, sort_nodes
from ulna.ir.rewrite import rewrite
from ulna.ops.activations import Gelu
from ulna.ops.elementwise import Clamp, Unary
from ulna.ops.evaluation import evaluate
from ulna.ops.host import collect_definitions, define_sizes
from ulna.ops.movement import pad, reshape
from ulna.passes.decompose import decompose
from ulna.passes.pipeline import EXACT

X = floats(4, 6)


def layered(type, **layers):
    """A graph of `layers`, one after another, each with a named tensor."""
    x = y = Value(type)
    tensors = {}
    for index, (name, function) in enumerate(layers.items()):
        with origin(Layer(index, name, "Test")):
            y = tensors[name] = function(y)
    return Graph({"x": x}, {"y": y}, tensors=tensors)


def covered(graph):
    return [(node.op.name, *(layer.name for layer in node.origin)) for node in graph.nodes]


@pytest.mark.parametrize("seed", range(20))
def test_use_counts_end_as_those_of_the_new_graph(seed):
    graph, seen = random_case(seed).graph, []

    def rule(node, uses):
        seen.append(uses)
        tried = (r.function(node.op, node, uses) for r in EXACT if isinstance(node.op, r.kinds))
        found = next((each for each in tried if each is not None), None)
        return found or (None if node.is_quantized else node.op.decompose(*node.inputs))

    new = rewrite(graph, rule, revisit=True)
    for value in {*new.readers, *new.results}:
        count = len(new.readers.get(value, ())) + new.results.count(value)
        assert not seen or seen[0].once(value) == (count == 1)


def test_a_reader_that_is_dropped_stops_counting():
    def network(x):
        y = conv(x)
        return y[:, :0], y * 3

    assert names(optimized(Graph.trace(network, [floats(1, 2, 2, 3)]))) == "Conv"


def test_a_rule_may_wrap_the_node_that_it_is_shown():
    graph = Graph.trace(lambda x: Clamp(0)(Clamp(1)(x)), [X])
    assert names(rewrite(graph, lambda node, uses: -node.output)) == "Clamp Neg Clamp Neg"
    assert rewrite(graph, lambda node, uses: None) is graph


def test_nodes_remember_every_layer_that_they_cover():
    graph = layered(
        floats(1, 3, 5, 5),
        pad=lambda x: pad(x, ((0, 0), (0, 0), (1, 1), (1, 1))),
        first=lambda x: channels_first(conv, x, 4, 3),
        scale=lambda x: x * noise(4, 1, 1),
        offset=lambda x: x + noise(4, 1, 1),
        low=Clamp(0),
        high=Clamp(high=6),
        second=lambda x: channels_first(conv, x),
    )
    assert covered(optimized(graph)) == [
        ("Transpose", "first"),
        ("Conv", "pad", "first", "scale", "offset"),
        ("Clamp", "low", "high"),
        ("Conv", "second"),
        ("Transpose", "second"),
    ]


def test_merging_duplicates_leaves_the_given_graph_alone():
    x = Value(X)
    twins = []
    for index, name in enumerate("ab"):
        with origin(Layer(index, name, "Test")):
            twins.append(-x)
    graph = Graph.between([x], twins)
    assert covered(optimized(graph)) == [("Neg", "a", "b")]
    assert covered(graph) == [("Neg", "a"), ("Neg", "b")]


def test_the_parts_of_a_decomposition_keep_its_layer():
    graph = decompose(layered(X, gelu=Gelu(), minus=Unary("neg")), lambda node: False)
    assert [layers for _, *layers in covered(graph)] == [["gelu"]] * 5 + [["minus"]]


def test_names_follow_their_tensors_until_these_are_gone():
    graph = layered(floats(1, 2, 2, 3), conv=conv, scaled=lambda x: x * 3, relu=Clamp(0))
    new, image = optimized(graph), np.ones((1, 2, 2, 3), np.float32)
    assert list(new.tensors) == ["scaled", "relu"]
    before, after = (Graph.between(g.arguments, [g.tensors["scaled"]]) for g in (graph, new))
    np.testing.assert_allclose(evaluate(after, [image]), evaluate(before, [image]), rtol=1e-5)


def test_no_rewrite_looks_past_the_inputs_of_a_cut_graph():
    middle = conv(Value(floats(1, 2, 2, 3)))
    assert names(optimized(Graph.between([middle], [middle * 3]))) == "Mul"


def test_a_state_is_a_result_that_no_rewrite_may_absorb():
    x, memory = Value(floats(1, 2, 2, 4)), Value(floats(1, 2, 2, 4))
    y = conv(x + memory)
    state = State("memory", memory, y * 1, np.zeros((1, 2, 2, 4), np.float32))
    new = optimized(Graph({"x": x}, {"y": y * 3}, (state,)))
    assert names(new) == "Add Conv Mul"
    assert new.states[0].next is new.nodes[1].output


def test_a_definition_outlives_its_readers_and_is_never_merged():
    x, sizes = Value(X), Value(of("int64", 2))
    with collect_definitions() as found:
        results = [reshape(x, define_sizes(sizes * 1)) for _ in range(2)]
    graph = dataclasses.replace(Graph.between([x, sizes], results), definitions=tuple(found))
    new = optimized(graph)
    assert names(new) == "DefineSizes Reshape DefineSizes Reshape"
    assert len(sort_nodes(new.definitions)) == 2
