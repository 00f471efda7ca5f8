"""Chains of random layers, large enough for every GEMM algorithm, against the reference."""

import numpy as np
import pytest

from tests.cpu.targets import AnyCpu
from tests.support.backends import Compiled, expected
from ulna.ir.dims import symbol
from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.ir.types import FLOAT32, INT8, UINT8, TensorType, limits
from ulna.ops.contraction import Conv, MatMul
from ulna.ops.elementwise import Clamp
from ulna.ops.quantized import Rescale


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_layer(rng, x):
    inputs, is_image = x.shape[-1], x.rank == 4
    groups = pick(rng, 1, 1, 2) if is_image and inputs % 2 == 0 else 1
    outputs = groups * int(pick(rng, rng.integers(1, 50), 4 * rng.integers(40, 70) // groups))
    window = pick(rng, (1, 1), (1, 1), (3, 3), (1, 3), (2, 2))
    shape = (outputs, *window, inputs // groups) if is_image else (inputs, outputs)
    weights, zeros = rng.standard_t(4, shape), (0, 0)
    if x.dtype == FLOAT32:
        weights, bias = (weights / np.sqrt(weights.size / outputs)).astype(FLOAT32), FLOAT32
    else:
        dtype, zero = pick(rng, (INT8, 0), (INT8, -9), (UINT8, int(rng.integers(60, 200))))
        weights = np.clip(weights * pick(rng, 5, 15, 30, 90) + zero, *limits(dtype)).astype(dtype)
        zeros, bias = (int(rng.integers(*limits(x.dtype))), zero), "int32"
    pads = tuple((n - 1, n - 1) for n in window)
    geometry = (pick(rng, 1, 1, 2),) * 2, pads, (1, pick(rng, 1, 1, 2)), groups
    op = Conv(*geometry, *zeros) if is_image else MatMul(*zeros)
    y = op(x, constant(weights), constant(rng.integers(-3, 3, outputs), bias))
    if x.dtype == FLOAT32:
        return Clamp(0, 6)(y)
    return Rescale("float", pick(rng, INT8, UINT8), 20)(
        y, constant(rng.random(outputs) / 500, FLOAT32)
    )


@pytest.mark.parametrize("seed", range(24))
def test_a_chain_of_layers(seed):
    rng = np.random.default_rng(seed)
    dtype, isa = (INT8, UINT8, FLOAT32)[seed % 3], ("avx2", "avx2", "avx512", "neon-i8mm")[seed % 4]
    pixels = pick(rng, (1, *rng.integers(3, 14, 2).tolist()), (int(rng.integers(1, 90)),))
    shape = (*pixels, int(pick(rng, rng.integers(1, 70), 4 * rng.integers(30, 60))))
    declared = [symbol(f"n{a}") if rng.random() < 0.25 else n for a, n in enumerate(pixels)]
    graph = Graph.trace(
        lambda x: random_layer(rng, random_layer(rng, x)),
        [TensorType((*declared, shape[-1]), dtype)],
    )
    x = (
        rng.standard_normal(shape)
        if dtype == FLOAT32
        else rng.choice([0, 255, 127, 128, 40], shape)
    )
    x = x.astype(dtype)
    (y,), (wanted,) = (
        Compiled(graph, AnyCpu, isa=isa, threads=pick(rng, 1, 3))(x),
        expected(graph, [x]),
    )
    np.testing.assert_allclose(y, wanted, rtol=0, atol=1e-4 if dtype == FLOAT32 else 0)
