"""What a CPU's own instructions would trap on, or leave undefined."""

import numpy as np
import pytest

import ulna
from tests.safety.confinement import in_a_child
from ulna.ir.graph import Graph
from ulna.ops.elementwise import binary, cast


def on_cpu(function, *arrays):
    graph = Graph.trace(function, [ulna.TensorType(x.shape, x.dtype) for x in arrays])
    results = ulna.compile(graph, backends=["cpu"], threads=1).run(*arrays)
    return [result.tolist() for result in results.values()]


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
@in_a_child
def test_division_and_casts_have_a_result_for_every_operand(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    quotients, floored, rests, mods = on_cpu(
        lambda a, b: [binary(name, a, b) for name in ("div", "floor_div", "rem", "mod")],
        np.array([7, 0, low, low], dtype),
        np.array([0, 0, 0, -1], dtype),
    )
    assert quotients == floored == [0, 0, 0, low]
    assert rests == mods == [0, 0, 0, 0]
    reals = np.float32([np.nan, np.inf, -np.inf])
    assert on_cpu(lambda x: cast(x, dtype), reals) == [[0, high, low]]
