"""Canonicalizing as a step of its own, at which writers stop."""

import numpy as np

from tests.passes.helpers import Q, channels_first, conv, floats, names, noise, of, optimized
from ulna.ir.graph import Graph
from ulna.ir.types import FLOAT16, FLOAT32
from ulna.ops.elementwise import unary
from ulna.ops.quantized import dequantize, quantize
from ulna.options import Options
from ulna.passes.optimizer import Optimizer
from ulna.passes.pipeline import Purpose, canonicalize, lower


def canonical(function, type, purpose=Purpose.RUN):
    return canonicalize(Graph.trace(function, [type]), Optimizer(Options()), purpose)


def scaled_between_convolutions(x):
    return channels_first(conv, channels_first(conv, x) * noise(4, 1, 1))


def test_the_canonical_graph_is_folded_and_channels_last():
    graph = canonical(scaled_between_convolutions, floats(1, 3, 5, 5))
    assert names(graph) == "Transpose Conv Conv Transpose"


def test_quantized_types_stay_until_the_graph_is_lowered():
    def function(x):
        return quantize(unary("tanh", dequantize(x)), Q)

    graph = canonical(function, of(Q, 8))
    assert (names(graph), graph.results[0].quantization) == ("Tanh", Q)
    lowered = lower(graph, Optimizer(Options()), lambda node: True)
    assert (names(lowered), lowered.results[0].quantization) == ("Table", None)
    at_once = optimized(Graph.trace(function, [of(Q, 8)]))
    np.testing.assert_array_equal(*(each.nodes[0].inputs[1].data for each in (lowered, at_once)))


def test_keeping_layers_sinks_transposes_and_neither_fuses_nor_widens():
    graph = canonical(scaled_between_convolutions, floats(1, 3, 5, 5), Purpose.KEEP_LAYERS)
    assert names(graph) == "Transpose Conv Mul Conv Transpose"
    for purpose, dtype in ((Purpose.KEEP_LAYERS, FLOAT16), (Purpose.RUN, FLOAT32)):
        nodes = canonical(lambda x: unary("exp", x), of("float16", 8), purpose).nodes
        assert [node.output.dtype for node in nodes if node.op.name == "Exp"] == [dtype]
