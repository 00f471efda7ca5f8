"""8-bit GEMMs are exact on CPUs whose byte dot product (maddubs) saturates."""

import numpy as np
import pytest

from tests.cpu.targets import AnyCpu, algorithms_for
from tests.support.backends import Compiled, assert_same, expected
from ulna.backends.cpu.gemm.algorithms.permuted_maddubs import PermutedMaddubs
from ulna.backends.cpu.gemm.permutation_search import arrange
from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.ir.types import TensorType
from ulna.ops.contraction import Conv, MatMul


def weights(rng, shape, deviation, low=-128, high=127):
    return np.clip(np.rint(rng.normal(0, deviation, shape)), low, high).astype(np.int16)


@pytest.mark.parametrize("depth", [4, 8])
@pytest.mark.parametrize("used", [1, 5, 8, 12, 16])
@pytest.mark.parametrize("deviation", [0, 30, 60, 1000])
def test_steps_add_up_to_the_weights_and_no_sum_can_overflow(depth, used, deviation):
    wanted = weights(
        np.random.default_rng(0), (300 if used == 16 else 9, 8, 16, 2), deviation, -255, 255
    )
    wanted[:, :, : 16 - used] = 0
    wanted[0, 0, -1, 0] = 128
    steps = arrange(wanted, depth, used)
    total = np.zeros(wanted.shape, int)
    lanes = np.arange(8)[:, None]
    np.add.at(total, (steps.windows[:, None, None], lanes, steps.permutations), steps.weights)
    assert (total == wanted).all()
    sums = steps.weights.reshape(-1, depth // 2, 2).astype(int) * 255
    assert np.maximum(sums, 0).sum(axis=1).max() < 2**15
    assert np.minimum(sums, 0).sum(axis=1).min() >= -(2**15)


def test_typical_weights_seldom_need_an_extra_step():
    wanted = weights(np.random.default_rng(0), (200, 8, 16, 2), 45)
    assert len(arrange(wanted, 4).windows) <= 1.01 * 4 * len(wanted)


CASES = {
    "matrix": (MatMul(3, 0), (21, 64), (64, 48), 45),
    "small weights": (MatMul(-128, 0), (2, 9, 48), (48, 48), 15),
    "outliers past int8": (MatMul(0, -40), (12, 400), (400, 32), 20),
    "a short last window": (MatMul(0, 0), (10, 116), (116, 58), 30),
    "rows of a window": (
        Conv((2, 2), ((1, 1), (1, 0)), (1, 1), 1, 5),
        (1, 9, 9, 24),
        (32, 3, 3, 24),
        25,
    ),
    "groups": (Conv((1, 1), ((0, 0), (2, 2)), (1, 2), 2, -7), (1, 4, 7, 64), (64, 1, 3, 32), 35),
}


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
@pytest.mark.parametrize("name", CASES)
def test_the_worst_inputs_do_not_saturate(isa, name):
    op, shape, weight_shape, deviation = CASES[name]
    rng = np.random.default_rng(1)
    w = weights(rng, weight_shape, deviation) + op.weight_zero
    w.flat[:: w.size // 7] = 127
    w = constant(np.clip(w, -128, 127).astype(np.int8))
    graph = Graph.trace(lambda x: op(x, w), [TensorType(shape, np.dtype(np.int8))])
    assert algorithms_for(graph, isa) == [PermutedMaddubs]
    compiled = Compiled(graph, AnyCpu, isa=isa)
    for values in ([127], [-128, 127, 127], range(-128, 128)):
        x = rng.choice(np.array(values, np.int8), shape)
        assert_same(compiled(x)[0], expected(graph, [x])[0])
