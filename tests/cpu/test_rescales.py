"""A rescale that is computed in floats keeps every bit of the integer one."""

import numpy as np
import pytest

from tests.support.backends import run
from ulna.backends.cpu.lowering.rescales import lower_rescale
from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.ir.types import INT8, INT32, TensorType
from ulna.ops.quantized import Rescale


@pytest.mark.parametrize(("zero", "bounds"), [(-120, (-120, 127)), (3, None)])
def test_every_sum_gives_the_same_result(zero, bounds):
    rng = np.random.default_rng(0)
    multipliers = [2**30, 2**31 - 1, *rng.integers(2**30, 2**31, 22)]
    op = Rescale("double", INT8, zero, bounds)
    scales = [(np.int32(m), np.int32(-1 - n % 12)) for n, m in enumerate(multipliers)]
    a = np.append(np.arange(-1100 << 10, 1 << 21, dtype=INT32), [-(2**31), 2**31 - 1]).astype(INT32)
    graph = Graph.trace(
        lambda a: [op(a, *map(constant, scale)) for scale in scales], [TensorType(a.shape, INT32)]
    )
    assert sum(lower_rescale(node) is not None for node in graph.nodes) >= 12
    for result, scale in zip(run(graph, [a], "cpu"), scales, strict=True):
        assert (result == op.evaluate(a, *scale)).all()
