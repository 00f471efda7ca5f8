"""Convolutions with a few wide groups, by Winograd's algorithm on each."""

from unittest import mock

import numpy as np
import pytest

from tests.cpu.targets import AnyCpu
from tests.support.backends import Case, check
from ulna.backends.cpu.gemm.algorithms.grouped_winograd import GroupedWinograd
from ulna.ir.dims import symbol
from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.ir.types import FLOAT32, TensorType
from ulna.ops.contraction import Conv


@pytest.mark.parametrize(("height", "has_bias"), [(15, True), (symbol("height"), False)], ids=str)
def test_each_group_has_its_own_inputs_weights_and_bias(height, has_bias):
    rng, op = np.random.default_rng(0), Conv((1, 1), ((1, 0), (2, 1)), (1, 1), 3)
    x, weights, bias = (
        rng.normal(size=shape).astype(np.float32)
        for shape in ((2, 15, 14, 3 * 35), (3 * 43, 3, 3, 35), 3 * 43)
    )
    x[1, 2, 3, 40] = np.nan
    operands = [constant(weights / 16), constant(bias)][: 1 + has_bias]
    types = [TensorType((2, height, *x.shape[2:]), FLOAT32)]
    graph = Graph.trace(lambda x: op(x, *operands), types)
    results, lower = [], GroupedWinograd.lower

    def recorded(*arguments):
        results.append(lower(*arguments))
        return results[-1]

    with mock.patch.object(GroupedWinograd, "lower", recorded):
        check(Case("convolution", graph, [[x]], ulps=64, summed=True), AnyCpu)
    assert results and all(results)
