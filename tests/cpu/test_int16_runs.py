"""Sums of byte products that are kept in 16 bits are exact for every input."""

import numpy as np
import pytest

from tests.cpu.targets import AnyCpu, algorithms_for
from tests.support.backends import Compiled, assert_same, expected
from ulna.backends.cpu.gemm.algorithms.int16_runs import Int16Runs
from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.ir.types import TensorType
from ulna.ops.contraction import Conv, MatMul

CASES = {
    "matrix": (MatMul(3, 0), (24, 256), (256, 48), 8),
    "crowded runs": (MatMul(-128, 0), (2, 9, 600), (600, 32), 14),
    "outliers past int8": (MatMul(0, -40), (12, 800), (800, 32), 6),
    "a partial step and panel": (MatMul(0, 0), (12, 518), (518, 58), 5),
    "rows of a window": (
        Conv((2, 2), ((1, 1), (1, 0)), (1, 1), 1, 5),
        (1, 11, 12, 192),
        (32, 3, 3, 192),
        5,
    ),
    "groups": (Conv((1, 1), ((0, 0), (2, 2)), (1, 2), 2, -7), (1, 4, 6, 512), (64, 1, 3, 256), 5),
}


@pytest.mark.parametrize("isa", ["avx2", pytest.param("avx512", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_inputs_that_push_each_sum_to_its_ends(isa, name):
    op, shape, weight_shape, deviation = CASES[name]
    rng = np.random.default_rng(1)
    centred = np.rint(rng.normal(0, deviation, weight_shape))
    by_column = centred.T if isinstance(op, MatMul) else centred
    # A saturating pair and an overflowing run, in columns that some inputs match.
    by_column[0, ..., :12], by_column[1, ..., -7:] = 127 - op.weight_zero, -128 - op.weight_zero
    w = constant((centred + op.weight_zero).astype(np.int8))
    graph = Graph.trace(lambda x: op(x, w), [TensorType(shape, np.dtype(np.int8))])
    assert algorithms_for(graph, isa) == [Int16Runs]
    compiled = Compiled(graph, AnyCpu, isa=isa)
    signs = [np.resize(sign * by_column[n], shape) for sign in (1, -1) for n in (0, 1, 2)]
    for x in (*(np.where(each > 0, 127, -128) for each in signs), rng.integers(-128, 128, shape)):
        x = x.astype(np.int8)
        assert_same(compiled(x)[0], expected(graph, [x])[0])
