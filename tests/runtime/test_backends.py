import logging
import subprocess
import sys

import numpy as np
import pytest

import ulna
from tests.runtime.helpers import (
    RESNET,
    backend_named,
    chain,
    floats,
    graph_of,
    only,
    python,
    taking,
)
from tests.support.resources import ROOT, model_path
from ulna.backends.interface import Capabilities
from ulna.ir.dims import symbol
from ulna.ir.graph import Graph
from ulna.ops.control import If
from ulna.ops.elementwise import unary
from ulna.ops.normalization import Softmax
from ulna.ops.reduction import reduce

ADDS = backend_named("adds", declines=taking("add"))


def fail(self, graph):
    raise RuntimeError("out of registers")


FAILS = backend_named("fails", declines=lambda self, node: None, compile=fail)


def mixed(shape=(2, 3)):
    return chain(
        shape,
        first=lambda v, x: v + x,
        tanh=lambda v, x: unary("tanh", v),
        folded=lambda v, x: v * 1,
        second=lambda v, x: v + x,
    )


def test_each_layer_goes_to_the_first_backend_that_takes_it():
    model, x = ulna.compile(mixed(), backends=[ADDS, "reference"]), floats(2, 3)
    np.testing.assert_allclose(only(model.run(x)), np.tanh(x + x) + x, 1e-6)
    assert [tuple(place) for place in model.placement] == [
        ("first", "FIRST", "adds", None),
        ("tanh", "TANH", "reference", "adds: only ('add',)"),
        ("folded", "FOLDED", "reference", None),
        ("second", "SECOND", "adds", None),
    ]
    graph, backends = model.optimized_graph()
    assert [backends[node] for node in graph.nodes] == ["adds", "reference", "adds"]
    assert (list(graph.inputs), list(graph.outputs)) == (["x"], ["y"])


def test_without_a_fallback_one_error_lists_every_layer():
    graph = chain((2,), one=lambda v, x: v * x, two=lambda v, x: v + x, three=lambda v, x: v / x)
    with pytest.raises(ulna.UnsupportedError, match=r"'one' \(ONE\): adds: only.*\n  'three'"):
        ulna.compile(graph, backends=[ADDS])


def test_parallel_branches_make_as_few_workloads_as_can_be(spy):
    def branches(x):
        total = x * x
        for n in range(2, 6):
            total = total + x * n
        return {"y": total, "x": x, "twice": total}

    model, x = ulna.compile(graph_of(branches, x=(4,)), backends=[ADDS, "spy"]), floats(4)
    assert len(spy.graphs) == 2
    y = x * x + x * 2 + x * 3 + x * 4 + x * 5
    np.testing.assert_allclose(list(model.run(x).values()), [y, x, y], 1e-6)


@pytest.mark.parametrize("seed", range(25))
def test_any_cut_between_three_backends_gives_the_same_result(seed):
    from tests.support.graphs import random_case

    case = random_case(seed)
    picky = [
        backend_named(f"picky{n}", declines=lambda self, node, n=n: picks(node, n)) for n in (0, 1)
    ]

    def picks(node, n):
        return None if node.op.is_primitive and (len(repr(node)) + n) % 3 == 0 else "no"

    whole = ulna.compile(case.graph, backends=["reference"], **case.options)
    cut = ulna.compile(case.graph, backends=[*picky, "reference"], **case.options)
    for arrays in case.runs:
        for a, b in zip(whole.run(*arrays).values(), cut.run(*arrays).values(), strict=True):
            np.testing.assert_allclose(a, b, 1e-4, 1e-4)


def test_a_failure_to_compile_falls_to_the_next_backend_visibly(caplog):
    graph, x = chain((2, 5), softmax=lambda v, x: Softmax(1)(v)), floats(2, 5)
    with caplog.at_level(logging.WARNING, "ulna"):
        model = ulna.compile(graph, backends=[FAILS, "reference"])
    assert "out of registers" in caplog.text
    (place,) = model.placement
    assert place.backend == "reference"
    assert place.reason == "fails: it failed to compile: RuntimeError: out of registers"
    np.testing.assert_allclose(only(model.run(x)), np.exp(x) / np.exp(x).sum(1)[:, None], 1e-5)
    with pytest.raises(ulna.UnsupportedError, match="out of registers"):
        ulna.compile(graph, backends=[FAILS])


def test_an_operator_stays_whole_for_a_later_backend_unless_an_earlier_takes_its_parts(spy):
    whole = backend_named("whole", declines=lambda self, node: None)
    graph = chain((2, 5), softmax=lambda v, x: Softmax(1)(v))
    ulna.compile(graph, backends=[ADDS, whole])
    ulna.compile(graph, backends=["spy", whole])
    assert ["Softmax" in text for text in spy.graphs] == [True, False]


def test_control_flow_goes_to_a_backend_that_takes_its_whole_body():
    no_mul = backend_named(
        "no_mul", declines=lambda self, n: "no" if getattr(n.op, "function", 0) == "mul" else None
    )

    def branch(v, x):
        bodies = [Graph.trace(f, [x.type]) for f in (lambda a: a * a, lambda a: Softmax(0)(a))]
        return If(*bodies)(reduce("add", x) > 0, x)

    model = ulna.compile(chain((2,), branch=branch), backends=[no_mul, "reference"])
    assert model.placement[0][2:] == ("reference", "no_mul: Mul in its body: no")
    assert only(model.run([2, 3])).tolist() == [4, 9]
    assert only(model.run([-1, -1])).tolist() == [0.5, 0.5]


def test_a_backend_without_dynamic_shapes_is_given_each_size(spy):
    name = backend_named("fixed", capabilities=Capabilities(dynamic_shapes=False))
    assert ulna.available_backends()[name].dynamic_shapes is False
    model = ulna.compile(mixed((symbol("length"),)), backends=[name])
    assert [only(model.run(floats(n))).size for n in (2, 3, 4, 3)] == [2, 3, 4, 3]
    assert len(spy.graphs) == 3
    assert "length" not in "".join(spy.graphs)


def test_built_in_names_cannot_be_taken():
    with pytest.raises(ulna.InputError, match="'cpu'"):
        backend_named("cpu")


_WITH_PLUGIN = """
import sys, numpy as np, ulna
x = np.random.default_rng(0).random((1, 32, 32, 3), np.float32)
mixed, plain = (ulna.load(sys.argv[1], backends=names) for names in (["adder", "cpu"], ["cpu"]))
np.testing.assert_allclose(*(m.run(x)["Identity"] for m in (mixed, plain)), atol=1e-5)
limited = ulna.load(
    sys.argv[1], backends=["adder", "cpu"], backend_options={"adder": {"max_rank": 2}}
)
print("adder" in ulna.available_backends(), mixed.copies)
print(sorted({(p.operator, p.backend) for p in mixed.placement if p.operator[0] in "AC"}))
print({p.reason for p in limited.placement if p.operator == "ADD" and "rank" in p.reason})
"""


def test_the_example_package_installs_and_shares_a_network_with_cpu(tmp_path):
    model = model_path(RESNET)
    install = ["install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "--target"]
    package = ROOT / "examples" / "plugin"
    subprocess.run([sys.executable, "-m", "pip", *install, tmp_path, package], check=True)
    found, placed, reasons = python(_WITH_PLUGIN, model, PYTHONPATH=[tmp_path]).splitlines()
    assert found == "True 0"
    assert "('CONV_2D', 'cpu')" in placed
    assert "rank 4 is more than 2" in reasons
