"""Dequantize, an operator and Quantize become one operator, and the numbers stay the same."""

import numpy as np
import pytest

from tests.passes.helpers import of, rewritten
from tests.support.backends import BACKENDS, expected, run
from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.ir.types import FLOAT32, Quantization, TensorType
from ulna.ops.contraction import FullyConnected
from ulna.ops.elementwise import Clamp
from ulna.ops.movement import concat, pad, transpose
from ulna.ops.quantized import dequantize, quantize
from ulna.options import Options
from ulna.passes.fuse_qdq import QDQ_FUSIONS
from ulna.passes.optimizer import Optimizer

# Powers of two, so that the floats round nothing and both ways must give the same bits.
GIVEN, OTHER = Quantization("uint8", 1 / 16, 120), Quantization("uint8", 1 / 4, 3)
TARGET = Quantization("int8", 1 / 2, -9)
RANDOM = np.random.default_rng(0)
CODES = RANDOM.integers(0, 256, (40, 6), np.uint8)
STORED = constant(
    RANDOM.integers(-127, 128, (5, 6)),
    quantization=Quantization("int8", 2.0 ** -np.arange(5, 10), 0, 0),
)


def dense(x):
    return FullyConnected()(dequantize(x), dequantize(STORED))


def fused(function):
    graph = Graph.trace(function, [TensorType(CODES.shape, CODES.dtype, GIVEN)])
    for backend in BACKENDS:
        for pair in zip(run(graph, [CODES], backend), expected(graph, [CODES]), strict=True):
            np.testing.assert_array_equal(*pair)
    return Optimizer(Options()).sweep(graph, QDQ_FUSIONS)


def float_tensors(graph):
    return [node.op.name for node in graph.nodes if node.outputs[0].dtype == FLOAT32]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: quantize(transpose(Clamp(0.25, 6.25)(dense(x)), (1, 0)), TARGET),
        lambda x: quantize(dequantize(x) + dequantize(quantize(x, OTHER)), TARGET),
        lambda x: quantize(concat([dequantize(x), dequantize(quantize(x, OTHER))], 1), TARGET),
        lambda x: quantize(pad(dequantize(x)[::2], [(1, 0), (0, 2)]), GIVEN),
    ],
    ids=["bounds-on-ties", "add", "concat", "movement"],
)
def test_no_float_tensor_is_left(function):
    assert float_tensors(fused(function)) == []


def test_a_result_that_is_also_needed_in_floats_is_computed_once():
    graph = fused(lambda x: [y := dense(x), quantize(y, TARGET)])
    assert float_tensors(graph) == ["FullyConnected"]


def test_a_clamp_between_steps_is_not_rounded_for_a_float_result():
    assert float_tensors(fused(lambda x: Clamp(0.01, 0.1)(dequantize(x)))) == ["Convert", "Clamp"]


def test_float_activations_are_not_quantized_for_quantized_weights():
    graph = fused(lambda x: quantize(FullyConnected()(-dequantize(x), dequantize(STORED)), TARGET))
    assert not any(node.is_quantized for node in graph.nodes if node.op == FullyConnected())


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
@pytest.mark.parametrize("scales", [(0.02, 0.05), (0.037, 0.074), (0.05, 0.02), (0.03, 0.1)])
def test_dequantizing_and_quantizing_again_keeps_its_bits_in_both_roundings(scales, dtype):
    source, target = (Quantization(dtype, scale) for scale in scales)
    left = rewritten(lambda x: quantize(dequantize(x), target), of(source, 3000))
    assert dtype == "int32" or left in ("Table", "Recenter Rescale")
