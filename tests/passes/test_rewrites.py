"""What each rewrite leaves of a small graph, and where it must hold back."""

import math

import numpy as np
import pytest

from tests.passes.helpers import N, Q, conv, floats, noise, of, optimized, rewritten
from tests.support.backends import run
from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.ir.types import BOOL, FLOAT16, FLOAT32, INT32, Quantization
from ulna.ops.contraction import FullyConnected, MatMul
from ulna.ops.control import If, Scan, While
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.elementwise import Cast, Clamp, Size, binary, cast, maximum, minimum, unary, where
from ulna.ops.evaluation import evaluate
from ulna.ops.indexing import take
from ulna.ops.movement import (
    Pad,
    Reshape,
    Transpose,
    broadcast_to,
    concat,
    full,
    pad,
    reshape,
    transpose,
)
from ulna.ops.normalization import BatchNormalize
from ulna.ops.pooling import Pool
from ulna.ops.rearrange import batch_to_space, space_to_batch
from ulna.options import Options
from ulna.passes.pipeline import optimize

X, IMAGE = floats(4, 6), floats(1, 7, 7, 3)
BORDER = ((0, 0), (1, 1), (0, 1), (0, 0))
COARSE = Quantization("int8", 0.3, 5)


def pool(function, x, pads=0):
    op = Pool(function, (3, 3), (2, 2), ((pads, pads),) * 2, (1, 1))
    return op(x, quantization=x.quantization)


def dilated(x, size=3):
    cut = space_to_batch(x, (2, 2), [(2, 3), (2, 3)])
    return batch_to_space(conv(cut, 4, size), (2, 2), [(0, 1), (0, 1)])


def twice(function):
    return lambda x: (lambda y: (y, function(y)))(conv(x))


def batch_norm(x):
    return BatchNormalize(3, 1e-3)(conv(x), noise(4), noise(4), noise(4), unary("abs", noise(4)))


def upsampled(x):
    return ConvTranspose((2, 2), ((0, 0),) * 2, (1, 1))(x, noise(4, 2, 2, 3)) * noise(4) + 1


def sized(x):
    shape = concat([Size(N)()[None], constant([6], "int64")], 0)
    return x * cast(shape[1], FLOAT32) + cast(shape[0] - shape[0] + 1, FLOAT32)


def on_constant_flag(x):
    branches = (Graph.trace(f, [x.type]) for f in (lambda x: -x, lambda x: x * x))
    return If(*branches)(constant(2) < 1, x)


CASES = {
    "constants": (lambda x: x + unary("exp", noise(6)) * 2, X, "Add"),
    "half weights": (lambda x: x @ cast(constant(np.eye(6), FLOAT16), FLOAT32), X, "MatMul"),
    "a large constant": (lambda x: full((999, 999), 1, FLOAT32), X, "Broadcast"),
    "scales of blocks": (
        lambda x: (
            x @ (noise(6, 20000) * reshape(broadcast_to(noise(6, 200, 1), (6, 200, 100)), (6, -1)))
        ),
        X,
        "MatMul",
    ),
    "sizes": (sized, floats(N, 6), "Mul Add"),
    "nothing": (lambda x: unary("exp", x[:0]), X, ""),
    "duplicates": (lambda x: (x + 2) * (x + 2), X, "Add Mul"),
    "other constants": (lambda x: (x + 2) * (x + 3), X, "Add Add Mul"),
    "zeros of two signs": (
        lambda x: [1 / pad(x, [(1, 0), (0, 0)], zero) for zero in (0.0, -0.0)],
        X,
        "Pad Div Pad Div",
    ),
    "neutral operands": (lambda x: (1 * x / 1 - 0) + -0.0, X, ""),
    "plus zero": (lambda x: 1 / (x * 0 + 0), X, "Mul Add Div"),
    "integer plus zero": (lambda x: (x + 0) >> 0, of("int32", 5), ""),
    "one over": (lambda x: 1 / x, X, "Div"),
    "ones that broadcast": (lambda x: x * constant(np.ones((2, 1, 1)), FLOAT32), X, "Mul"),
    "no-ops": (lambda x: Clamp()(Cast(FLOAT32)(Reshape((4, 6))(x)))[::1], X, ""),
    "a full clamp": (Clamp(0, 255), of("uint8", 5), ""),
    "a reversal": (lambda x: x[::-1], X, "Slice"),
    "two reversals": (lambda x: x[::-1][::-1], X, ""),
    "a decided select": (lambda x: where(constant([True] * 6), x, -x), X, ""),
    "a constant flag": (on_constant_flag, X, "Mul"),
    "reshapes": (lambda x: reshape(reshape(x, [-1]), [3, 8]), X, "Reshape"),
    "reshapes that convert": (
        lambda x: Reshape((6,))(Reshape((3, 2))(x, quantization=COARSE), quantization=Q),
        of(Q, 6),
        "Reshape Recenter Rescale Reshape Recenter Rescale",
    ),
    "inverse transposes": (lambda x: transpose(transpose(x, (1, 0)), (1, 0)), X, ""),
    "transposes": (
        lambda x: transpose(transpose(x, (0, 2, 1, 3)), (0, 1, 3, 2)),
        IMAGE,
        "Transpose",
    ),
    "an idle transpose": (lambda x: transpose(x, (1, 2, 0, 3)), IMAGE, "Reshape"),
    "slices": (lambda x: x[1:, ::-1][::2, 1:5:2], floats(N, 6), "Slice"),
    "one part": (lambda x: concat([x, -x], 1)[:, 6:], X, "Neg"),
    "two parts": (lambda x: concat([x, -x], 1)[:, 5:], X, "Neg Concat Slice"),
    "pads": (lambda x: pad(pad(x, BORDER, 2), BORDER, 2), IMAGE, "Pad"),
    "unequal pads": (lambda x: pad(pad(x, BORDER, 2), BORDER), IMAGE, "Pad Pad"),
    "concats": (lambda x: concat([concat([x, x], 0), x[:0], x], 0), X, "Concat"),
    "crossed concats": (lambda x: concat([concat([x, x], 0)] * 2, 1), X, "Concat Concat"),
    "a wide cast": (lambda x: cast(cast(x, "float64"), FLOAT32), X, ""),
    "a narrow cast": (lambda x: cast(cast(x, FLOAT16), FLOAT32), X, "Cast Cast"),
    "a saturating cast": (lambda x: cast(cast(x, FLOAT32), "uint8"), of("int8", 40), "Cast Cast"),
    "max and min": (lambda x: minimum(maximum(0, x), 6), X, "Clamp"),
    "disjoint clamps": (lambda x: Clamp(2, 3)(Clamp(-1, 1)(x)), X, "Clamp"),
    "max with NaN": (lambda x: maximum(x, math.nan), X, "Max"),
    "a broadcast": (lambda x: x * broadcast_to(x[0:1], x.shape), X, "Slice Mul"),
    "work on a broadcast": (lambda x: -broadcast_to(x, (3, 4, 6)), X, "Neg Broadcast"),
    "pad and conv": (lambda x: conv(pad(x, BORDER), 4, 3, 1), IMAGE, "Conv"),
    "int8 pad and conv": (lambda x: conv(pad(x, BORDER), 4, 3), of(Q, 1, 7, 7, 3), "Conv Rescale"),
    "ones and conv": (lambda x: conv(pad(x, BORDER, 1), 4, 3), IMAGE, "Pad Conv"),
    "channels and conv": (lambda x: conv(pad(x, (*BORDER[:3], (0, 1)))), IMAGE, "Pad Conv"),
    "pad and average": (lambda x: pool("average", pad(x, BORDER)), IMAGE, "Pool"),
    "pad and padded average": (lambda x: pool("average", pad(x, BORDER), 1), IMAGE, "Pad Pool"),
    "zeros and max": (lambda x: pool("max", pad(x, BORDER)), IMAGE, "Pad Pool"),
    "least and max": (lambda x: pool("max", pad(x, BORDER, -math.inf)), IMAGE, "Pool"),
    "int8 least and max": (lambda x: pool("max", Pad(BORDER, -9)(x)), of(Q, 1, 7, 7, 3), "Pool"),
    "int8 zeros and max": (lambda x: pool("max", Pad(BORDER)(x)), of(Q, 1, 7, 7, 3), "Pad Pool"),
    "relu, zeros and max": (lambda x: pool("max", pad(Clamp(0)(x), BORDER)), IMAGE, "Clamp Pool"),
    "a window of zeros": (
        lambda x: pool("max", pad(Clamp(0)(x), BORDER), 2),
        IMAGE,
        "Clamp Pad Pool",
    ),
    "dilation": (dilated, IMAGE, "Conv"),
    "int8 dilation": (dilated, of(Q, 1, 7, 7, 3), "Conv Rescale"),
    "batch norm": (batch_norm, IMAGE, "Conv"),
    "affine": (lambda x: (conv(x) - noise(4)) / 3 * noise(1, 4) + 1, IMAGE, "Conv"),
    "affine matmul": (lambda x: noise(5) * (x @ noise(6, 5)) + noise(5), X, "MatMul"),
    "affine dense": (lambda x: FullyConnected()(x, noise(5, 6)) * noise(5), X, "FullyConnected"),
    "affine upsampling": (
        lambda x: upsampled(Clamp(-9, 9)(x))[:, 2:],
        IMAGE,
        "Clamp ConvTranspose Slice",
    ),
    "an input scale": (lambda x: conv(x / 255, size=3), IMAGE, "Conv"),
    "a factor for each row": (lambda x: conv(x) * noise(7, 1), IMAGE, "Conv Mul"),
    "an infinite factor": (lambda x: conv(x) * math.inf, IMAGE, "Conv Mul"),
    "subtracted from": (lambda x: 1 - conv(x), IMAGE, "Conv Sub"),
    "a shared result": (twice(lambda y: y * 3), IMAGE, "Conv Mul"),
    "given weights": (lambda x: MatMul()(x[:, :4], x) * 3, X, "Slice MatMul Mul"),
    "a square": (lambda x: binary("pow", x, 2), X, "Mul"),
    "a power of two": (lambda x: x / 8, X, "Mul"),
    "a quotient of sums": (lambda x: Clamp(0)(conv(x)) / 3, IMAGE, "Conv Clamp Div"),
    "an integer quotient": (lambda x: x / 8, of("int32", 9), "Div"),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_left(name):
    function, type, left = CASES[name]
    assert rewritten(function, type) == left


def test_a_quotient_that_is_an_index_stays_whole():
    graph = Graph.trace(lambda x: cast(x / 41, INT32), [floats(9)])
    (found,) = run(graph, [np.arange(9, dtype=np.float32) * 41], "reference")
    assert found.tolist() == list(range(9))


def test_a_bad_index_in_a_branch_not_taken_is_no_error():
    def choose(flag, x):
        wrong = Graph.trace(lambda x: take(noise(3), constant([7]), 0), [x.type])
        return If(wrong, Graph.trace(lambda x: x, [x.type]))(flag, x)

    graph = Graph.trace(choose, [of(BOOL), floats(1)])
    assert run(graph, [np.array(False), np.ones(1, np.float32)], "reference") == [1]


@pytest.mark.parametrize("kind", [If, While, Scan])
def test_bodies_are_rewritten_with_the_constants_that_they_are_given(kind):
    def step(count, x, weights):
        return count - 1, x @ transpose(weights, (1, 0)) * 0.5

    def flow(count, x):
        operands = [count % 3, x, noise(6, 6)]
        body, going = (
            Graph.trace(function, [value.type for value in operands])
            for function in (step, lambda count, x, weights: count > 0)
        )
        op = {If: If(body, body), While: While(going, body), Scan: Scan(body, 2, 2, 0)}[kind]
        return op.apply([count > 0] * (kind is If) + operands).outputs

    types = of("int32"), X
    assert rewritten(flow, *types).endswith(kind.__name__)
    op = optimized(Graph.trace(flow, types)).nodes[-1].op
    _, product = (op.then if kind is If else op.body).nodes
    assert product.op == MatMul()
    assert product.inputs[1].data is not None


@pytest.mark.parametrize("function", ["max", "average"])
def test_a_lone_pool_stays_channels_first(function):
    def lone(x):
        return transpose(pool(function, transpose(x, (0, 2, 3, 1)), 1), (0, 3, 1, 2))

    graph = Graph.trace(lone, [floats(2, 5, 9, 8)])
    lowered = optimize(graph, Options(), lambda node: node.op.is_primitive)
    assert not any(isinstance(node.op, Transpose) for node in lowered.nodes)
    x = np.random.default_rng(0).standard_normal((2, 5, 9, 8), np.float32)
    np.testing.assert_allclose(evaluate(lowered, [x])[0], evaluate(graph, [x])[0], atol=1e-6)
