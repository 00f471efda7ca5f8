"""The pipeline as a whole: random graphs, bisection, dumps, messages and large graphs."""

import logging
import sys

import numpy as np
import pytest

import ulna
from tests.passes.helpers import channels_first, conv, floats, names, noise, optimized
from tests.support.backends import BACKENDS, Case, check
from tests.support.graphs import random_array, random_case, smallest_failure
from tests.support.resources import model_path
from ulna.ir.dims import symbols_of
from ulna.ir.graph import Graph
from ulna.ir.nodes import Layer, origin
from ulna.ops.elementwise import Clamp, Unary, unary
from ulna.ops.movement import Transpose, concat, reshape, transpose
from ulna.options import Options
from ulna.passes import pipeline
from ulna.passes.pipeline import list_rewrites, optimize
from ulna.passes.rules import on


def network(x):
    return Clamp(0)(channels_first(conv, channels_first(conv, x * 1) * noise(4, 1, 1)))


GRAPH = Graph.trace(network, [floats(1, 3, 5, 5)])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("batch", range(10))
def test_random_graphs_agree_with_the_unoptimized_reference(backend, batch):
    count = 20 if backend == "reference" else 4
    for seed in range(batch * count, (batch + 1) * count):
        check(random_case(seed), backend)


@pytest.mark.parametrize("seed", range(12))
def test_large_random_graphs_agree_on_two_threads(seed):
    check(random_case(seed, large=True), "cpu", threads=2)


def test_random_graphs_find_a_wrong_rewrite_and_are_cut_down_to_it(monkeypatch):
    @on(Transpose)
    def only_reshape(op, node, uses):
        return reshape(node.inputs[0], node.output.shape)

    def fails(case):
        try:
            check(case, "reference")
        except AssertionError:
            return True
        return False

    monkeypatch.setattr(pipeline, "EXACT", (*pipeline.EXACT, only_reshape))
    case = next(filter(fails, map(random_case, range(20))))
    assert names(smallest_failure(case, fails).graph) == "Transpose"


@pytest.mark.parametrize("seed", range(12))
def test_the_graph_is_right_wherever_the_rewrites_stop(seed):
    case = random_case(seed)
    applied = list_rewrites(case.graph, Options(**case.options), lambda node: True)
    for limit in range(len(applied)):
        options = Options(**case.options, rewrite_limit=limit)
        assert list_rewrites(case.graph, options, lambda node: True) == applied[:limit]
        check(case, "reference", rewrite_limit=limit)


def test_a_limit_of_zero_is_the_unoptimized_graph():
    assert names(optimized(GRAPH, rewrite_limit=0)) == names(GRAPH)
    assert names(optimized(GRAPH)) == "Transpose Conv Conv Clamp Transpose"


def test_the_graph_is_dumped_after_each_pass(tmp_path):
    new = optimized(GRAPH, dump_dir=tmp_path / "dump")
    files = sorted((tmp_path / "dump").iterdir())
    assert [file.stem[3:] for file in files[:4]] == ["read", "widen", "clean", "layout"]
    assert (files[0].read_text(), files[-1].read_text()) == (f"{GRAPH}\n", f"{new}\n")


def test_each_rewrite_is_logged_with_its_number(caplog):
    with caplog.at_level(logging.DEBUG, "ulna.passes"):
        optimized(GRAPH)
    assert "rewrite 1: drop_neutral_operand on Binary" in caplog.text


LONG_CHAINS = {
    "clamps": lambda x, n: Clamp(-n)(x),
    "reshapes": lambda x, n: reshape(x, x.shape[::-1]),
    "transposes": lambda x, n: transpose(x, (1, 0)) if n % 3 == 0 else Unary("tanh")(x),
    "concats": lambda x, n: concat([x, noise(1, 3)], 0),
    "products": lambda x, n: reshape(unary("tanh", reshape(x @ noise(3, 3), [6])) + n, (2, 3)),
    "diamonds": lambda x, n: x * unary("sigmoid", x) + x,
}


def chain(step, length):
    def build(x):
        for n in range(length):
            with origin(Layer(n, f"layer {n}", "Test")):
                x = step(x, n)
        return x

    return Graph.trace(build, [floats(2, 3)])


def calls_to_optimize(graph):
    calls = 0

    def count(*event):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        optimize(graph, Options(), lambda node: True)
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("name", LONG_CHAINS)
def test_work_grows_in_step_with_the_graph(name):
    short, long = (calls_to_optimize(chain(LONG_CHAINS[name], length)) for length in (70, 210))
    assert long < 3.3 * short


def test_ten_thousand_layers_can_become_one_node():
    (node,) = optimize(chain(lambda x, n: Clamp(n)(x), 10_000), Options(), lambda node: True).nodes
    assert [layer.index for layer in node.origin] == list(range(10_000))


@pytest.mark.parametrize("rounding", ["nearest", "reference"])
@pytest.mark.parametrize(
    "file",
    ["mlperf_resnet8_int8.tflite", "mlperf_vww_int8.tflite", "arm_kws_ds_cnn_s_int16.tflite"],
)
def test_integer_models_keep_their_bits(file, rounding):
    graph, rng = ulna.read(model_path(file)), np.random.default_rng(0)
    batch = dict.fromkeys(symbols_of(graph.arguments[0].shape), 2)
    arrays = [random_array(rng, value.type, batch) for value in graph.arguments]
    check(Case(file, graph, [arrays]), "reference", rounding=rounding)
