"""Every backend is held to the reference, and the reference to the naive oracles."""

import numpy as np
import pytest

from tests.operators.cases import FAMILIES, all_cases
from tests.operators.oracles import as_array, naive
from tests.support.backends import WITH_GPU, assert_same, check, run, sizes_of
from ulna.errors import InputError
from ulna.ir.graph import Graph
from ulna.ir.nodes import Op
from ulna.ir.rewrite import specialize
from ulna.ir.types import FLOAT32, TensorType, as_dtype
from ulna.ops.evaluation import evaluate_node
from ulna.ops.indexing import Gather, Scatter
from ulna.ops.quantized import Reinterpret

CASES = all_cases()


@pytest.mark.parametrize("backend", WITH_GPU)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.partition(":")[0])
def test_backend_agrees_with_the_reference(case, backend):
    check(case, backend)


@pytest.mark.parametrize("family", FAMILIES)
def test_reference_agrees_with_the_oracles(family):
    for case in FAMILIES[family](0):
        for arrays in case.runs[:3]:
            hold_to_oracles(case, arrays)


def hold_to_oracles(case, arrays):
    graph = specialize(case.graph, sizes_of(case.graph, arrays))
    known = dict(zip(graph.arguments, arrays, strict=True))
    for node in graph.nodes:
        operands = [known.get(value, value.data) for value in node.inputs]
        known.update(zip(node.outputs, evaluate_node(node, operands), strict=True))
        with np.errstate(all="ignore"):
            numbers = naive(node.op, *operands)
        if numbers is not None:
            wanted = as_array(numbers, node.output.dtype)
            assert_same(known[node.output], wanted, case.ulps, case.summed, f"{case}: {node}")


def test_every_primitive_has_a_case():
    def kinds(parent):
        return {parent}.union(*map(kinds, parent.__subclasses__()))

    ours = [kind for kind in kinds(Op) if kind.__module__.startswith("ulna.ops")]
    primitives = {kind for kind in ours if kind.evaluate is not Op.evaluate}
    leaves = {kind for kind in primitives if not kind.__name__.startswith("_")}
    tested = {type(node.op) for case in CASES for node in case.graph.nodes}
    assert leaves - tested == {Reinterpret}  # Lowering removes it before any backend sees it.


@pytest.mark.parametrize("backend", WITH_GPU)
@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize("scatters", [False, True])
def test_an_index_out_of_range_is_an_error(backend, wraps, scatters):
    def index(x, indices):
        return Scatter(0, "set", wraps)(x, x, indices) if scatters else Gather(0, wraps)(x, indices)

    x = np.zeros(19, np.float32)
    graph = Graph.trace(index, [TensorType((19,), FLOAT32), TensorType((19,), as_dtype("int64"))])
    # The last would be in range if it were cut to 32 bits.
    for place, wrong in ((0, 19), (18, -20 if wraps else -1), (7, 2**32)):
        indices = np.zeros(19, np.int64)
        indices[place] = wrong
        with pytest.raises(InputError, match="out of range"):
            run(graph, [x, indices], backend)
