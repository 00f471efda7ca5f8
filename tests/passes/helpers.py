"""Small graphs for the rewrites' tests, and the check that rewriting them changes no result."""

import numpy as np

from tests.support.backends import Case, check
from tests.support.graphs import random_array
from ulna.ir.dims import symbol, symbols_of
from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.ir.types import FLOAT32, Quantization, TensorType, as_dtype
from ulna.ops.contraction import Conv
from ulna.ops.movement import move_axis
from ulna.options import Options
from ulna.passes.pipeline import optimize

N = symbol("n", 1)
Q = Quantization("int8", 0.05, -3)


def floats(*shape):
    return TensorType(shape, FLOAT32)


def of(dtype, *shape):
    if isinstance(dtype, Quantization):
        return TensorType(shape, dtype.dtype, dtype)
    return TensorType(shape, as_dtype(dtype))


def noise(*shape):
    return constant(np.random.default_rng(shape).normal(0, 0.5, shape), FLOAT32)


def conv(x, outputs=4, size=1, pad=0):
    """On an int8 `x`, with int8 weights and result."""
    op, weights = Conv((1, 1), ((pad, pad),) * 2, (1, 1)), noise(outputs, size, size, x.shape[-1])
    if x.quantization is None:
        return op(x, weights)
    stored = constant(weights.data * 40, quantization=Quantization("int8", 1 / 256))
    return op(x, stored, quantization=Q)


def channels_first(layer, x, *arguments):
    """`layer` as a channels-first file has it."""
    return move_axis(layer(move_axis(x, 1, -1), *arguments), -1, 1)


def optimized(graph, **options):
    return optimize(graph, Options(**{"verify_passes": True, **options}), lambda node: True)


def names(graph):
    return " ".join(node.op.name for node in graph.nodes)


def rewritten(function, *types):
    """The operators left of `function`'s graph, once its results are shown to be the same.

    The second run has NaN and both infinities in each float input.
    """
    graph, rng = Graph.trace(function, types), np.random.default_rng(0)
    sizes = dict.fromkeys(symbols_of([N]), 6)
    runs = [[random_array(rng, type, sizes) for type in types] for _ in range(2)]
    for array in runs[1]:
        if array.dtype == FLOAT32 and array.size > 3:
            array.flat[[0, array.size // 2, -1]] = np.nan, np.inf, -np.inf
    for rounding in ("nearest", "reference"):
        check(Case("the graph", graph, runs, 16, True), "reference", rounding=rounding)
    return names(optimized(graph))
