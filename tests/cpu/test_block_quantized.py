"""Block-quantized weights stay packed, and give what their decoded floats give."""

import numpy as np
import pytest

from tests.cpu.targets import INSTRUCTION_SETS, AnyCpu
from tests.support.backends import Compiled
from ulna.backends.cpu import CpuBackend
from ulna.ir.dims import symbol
from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.ir.types import FLOAT32, TensorType
from ulna.ops.blocks import DecodeBlocks
from ulna.ops.contraction import FullyConnected, MatMul
from ulna.options import Options
from ulna.passes.pipeline import optimize

COLUMNS, DEPTH = 43, 96
CODES = {"uint4": (0, 16, "uint8"), "int4": (-8, 8, "int8"), "int8": (-128, 128, "int8")}


def case(kind, block=32, rows=None, has_zeros=True, transposed=False, columns=COLUMNS):
    """A graph, and its weights and bias in float64."""
    rng, (low, high, dtype) = np.random.default_rng(0), CODES[kind]
    blocks = -(-DEPTH // block)
    codes = rng.integers(low, high, (columns, DEPTH)).astype(dtype)
    scales = rng.normal(0, 1, (columns, blocks)).astype(np.float32)
    zeros = rng.integers(low, high, scales.shape if has_zeros else ()).astype(dtype)
    bias = rng.normal(0, 1, columns).astype(np.float32)

    def layer(x):
        stored = [constant(each.T if transposed else each) for each in (codes, scales, zeros)]
        weights = DecodeBlocks(int(not transposed), block)(*stored)
        return (MatMul() if transposed else FullyConnected())(x, weights, constant(bias))

    def spread(x):
        return np.broadcast_to(x, scales.shape).repeat(block, 1)[:, :DEPTH].astype(np.float64)

    graph = Graph.trace(layer, [TensorType((rows or symbol("rows"), DEPTH), FLOAT32)])
    return graph, ((codes - spread(zeros)) * spread(scales)).T, bias


def assert_right(compiled, rows, weights, bias):
    x = np.random.default_rng(rows).standard_normal((rows, DEPTH), np.float32)
    error = np.abs(compiled(x)[0] - (x @ weights + bias))
    assert (error <= 1e-6 * np.abs(x) @ np.abs(weights)).all()


@pytest.mark.parametrize(("number", "isa"), list(enumerate(INSTRUCTION_SETS)))
def test_any_number_of_rows(number, isa):
    graph, *wanted = case(list(CODES)[number % 3])
    compiled = Compiled(graph, AnyCpu, isa=isa)
    for rows in (1, 2, 13):
        assert_right(compiled, rows, *wanted)


@pytest.mark.parametrize("kind", CODES)
@pytest.mark.parametrize(("block", "rows"), [(16, 1), (96, 3), (20, 7)])
def test_other_blocks_and_layouts(kind, block, rows):
    graph, *wanted = case(kind, block, rows, has_zeros=rows == 3, transposed=rows > 1)
    assert_right(Compiled(graph, AnyCpu), rows, *wanted)


def test_a_row_that_is_not_finite_has_the_plain_result():
    graph, weights, _ = case("uint4", rows=4)
    x = np.ones((4, DEPTH), np.float32)
    x[0, 7], x[1, 50], x[2, 3] = np.inf, -np.inf, np.nan
    (y,) = Compiled(graph, AnyCpu)(x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(y[:3], (x[:3, :, None] * weights).sum(axis=1))
    assert np.isfinite(y[3]).all()


def test_four_bit_weights_take_under_a_byte_each():
    graph, weights, _ = case("uint4", rows=1, has_zeros=False, columns=30_000)
    backend = CpuBackend(Options())
    lowered = optimize(graph, backend.options, lambda node: not backend.declines(node))
    assert sum(block.nbytes for block in backend.compile(lowered).weights) < weights.size


def test_codes_that_are_inputs_may_have_any_size():
    types = [
        TensorType((symbol(f"rows{n}"), symbol(f"length{n}")), np.dtype(dtype))
        for n, dtype in enumerate(("int8", "float32", "int8"))
    ]
    compiled = Compiled(Graph.trace(DecodeBlocks(1, 2), types), AnyCpu)
    arrays = [[[1, 2, 3]], [[0.5, 2]], [[1, -1]]]
    (y,) = compiled(*(np.array(x, type.dtype) for x, type in zip(arrays, types, strict=True)))
    assert y.tolist() == [[0, 0.5, 8]]
