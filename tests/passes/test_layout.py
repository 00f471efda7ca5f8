"""Channels-first graphs run channels-last, and elementwise work sits next to its contraction."""

import pytest

import ulna
from tests.passes.helpers import N, Q, channels_first, conv, floats, noise, of, optimized, rewritten
from tests.support.onnx_text import parsed
from tests.support.resources import catalog, model_path
from ulna.ir.nodes import constant
from ulna.ir.verify import verify
from ulna.ops.activations import Prelu
from ulna.ops.contraction import Conv, FullyConnected
from ulna.ops.elementwise import Clamp, unary
from ulna.ops.indexing import take
from ulna.ops.movement import (
    Concat,
    Transpose,
    broadcast_to,
    concat,
    move_axis,
    pad,
    reshape,
    transpose,
)
from ulna.ops.normalization import LayerNorm, Softmax
from ulna.ops.rearrange import Extend, split
from ulna.ops.reduction import Mean, reduce
from ulna.ops.resize import Resize

PADS = ((0, 0), (1, 0), (2, 1), (0, 1))


def shuffled(x):
    batch, _, *size = x.shape
    return reshape(transpose(reshape(x, (batch, 2, 4, *size)), (0, 2, 1, 3, 4)), x.shape)


def pixels_shuffled(x):
    batch, _, rows, columns = x.shape
    woven = transpose(reshape(x, (batch, 2, 2, 2, rows, columns)), (0, 1, 4, 2, 5, 3))
    return reshape(woven, (batch, 2, 2 * rows, 2 * columns))


def excited(x):
    gate = unary("sigmoid", reduce("mean", x, (2, 3), keep=False) @ noise(8, 8))
    return x * gate[:, :, None, None]


def group_norm(x):
    groups = reshape(x, (x.shape[0], 2, 4, *x.shape[2:]))
    return reshape(LayerNorm((2, 3, 4), 1e-3)(groups), x.shape)


BETWEEN = {
    "constants": (lambda x: Prelu()(x, noise(8, 1, 1)) + noise(5, 6), "Prelu Add"),
    "residual": (lambda x: x + channels_first(conv, x, 8), "Conv Add"),
    "broadcast": (lambda x: x * channels_first(conv, Mean((2, 3))(x), 8), "Mean Conv Mul"),
    "spread": (
        lambda x: concat([x, broadcast_to(Mean((2, 3))(x), x.shape)], 1),
        "Mean Broadcast Concat",
    ),
    "excitation": (excited, "Mean Reshape MatMul Sigmoid Reshape Mul"),
    "split": (lambda x: concat(split(x, [3, 5], 1)[::-1], 1), "Split Concat"),
    "slice": (lambda x: x[:, 1::2, ::-1], "Slice"),
    "pads": (lambda x: Extend(PADS, "reflect")(pad(x, PADS, 1)), "Pad Extend"),
    "softmax": (Softmax(1), "Softmax"),
    "resize": (Resize((2, 3), (7, 9), "nearest"), "Resize"),
    "gather": (lambda x: take(x, constant([3, 0, 3]), 1), "Gather"),
    "group norm": (group_norm, "Reshape LayerNorm Reshape"),
    # These two are themselves transposes.
    "channel shuffle": (shuffled, "Reshape Transpose Reshape"),
    "pixel shuffle": (pixels_shuffled, "Reshape Transpose Reshape"),
}


@pytest.mark.parametrize("batch", [1, N])
@pytest.mark.parametrize("name", BETWEEN)
def test_no_transpose_is_left_between_convolutions(name, batch):
    layer, left = BETWEEN[name]

    def network(x):
        return channels_first(conv, layer(channels_first(conv, x, 8)))

    assert rewritten(network, floats(batch, 3, 5, 6)) == f"Transpose Conv {left} Conv Transpose"


def test_a_pad_before_the_first_transpose_is_folded():
    def network(x):
        return conv(move_axis(pad(x, ((0, 0), (0, 0), (1, 2), (0, 1))), 1, -1), 4, 3)

    assert rewritten(network, floats(1, 3, 5, 6)) == "Transpose Conv"


@pytest.mark.parametrize("dense", [False, True])
def test_flattening_permutes_the_weights(dense):
    def network(x):
        rows = reshape(move_axis(conv(x), -1, 1), (x.shape[0], 120))
        return FullyConnected()(rows, noise(7, 120)) if dense else rows @ noise(120, 7)

    assert rewritten(network, floats(N, 5, 6, 3)).split()[:-1] == ["Conv", "Reshape"]


def gated(y):
    return y * unary("sigmoid", y)


HOISTED = {
    "activation": (lambda x: gated(reshape(conv(x), (-1, 4))), "Conv Sigmoid Mul Reshape"),
    "bias": (lambda x: reshape(conv(x), (30, 2, 2)) + noise(2), "Conv Reshape"),
    "rows": (lambda x: reshape(conv(x), (30, 4)) * noise(30, 1), "Conv Mul Reshape"),
    "both moves": (
        lambda x: Clamp(0)(transpose(reshape(conv(x), (5, 12, 2)), (1, 0, 2))),
        "Conv Clamp Reshape Transpose",
    ),
    "the later of two": (
        lambda x: reshape(conv(x, 8), (30, 8)) + reshape(conv(x, 8, 3, 1), (30, 8)),
        "Conv Conv Add Reshape",
    ),
    "no contraction": (lambda x: Clamp(0)(reshape(x, (30, 3))), "Reshape Clamp"),
    "after a reduction": (
        lambda x: (lambda y: y - Mean((1,))(y))(reshape(conv(x), (30, 4))),
        "Conv Reshape Mean Sub",
    ),
}


@pytest.mark.parametrize("name", HOISTED)
def test_elementwise_nodes_join_their_contraction(name):
    function, left = HOISTED[name]
    assert rewritten(function, floats(1, 5, 6, 3)) == left


def test_quantized_work_is_hoisted_too():
    def network(x):
        return Clamp(0)(reshape(conv(x), (30, 4)))

    assert rewritten(network, of(Q, 1, 5, 6, 3)) == "Conv Rescale Reshape"


@pytest.mark.parametrize("file", [file for file in catalog() if file.endswith(".onnx")])
def test_catalog_images_stay_channels_last(file):
    """A transpose may stand at an edge, shuffle channels, or part attention's heads."""
    graph = verify(optimized(ulna.read(model_path(file)), verify_passes=False))
    after_a_conv, before_a_conv = set(), set()
    for node in graph.nodes:
        if isinstance(node.op, Conv) or after_a_conv.intersection(node.inputs):
            after_a_conv.update(node.outputs)
    for node in reversed(graph.nodes):
        if isinstance(node.op, Conv) or before_a_conv.intersection(node.outputs):
            before_a_conv.update(node.inputs)
    inside = after_a_conv & before_a_conv
    orders = {n.op.order for n in graph.nodes if isinstance(n.op, Transpose) and n.output in inside}
    assert orders <= {(0, 1, 2, 4, 3), (0, 2, 1, 3)}


def test_shufflenet_only_shuffles_channels_and_moves_them_as_bytes():
    """Its file dequantizes before each Concat, and quantizes after the shuffle."""
    graph = ulna.read(model_path("shufflenet_v2_qoperator.onnx"))
    shuffles = sum(layer.operator == "Transpose" for layer in graph.layers)
    moves = [n for n in optimized(graph).nodes if isinstance(n.op, Transpose | Concat)]
    orders = [node.op.order for node in moves if isinstance(node.op, Transpose)]
    assert orders == [(0, 2, 3, 1), *[(0, 1, 2, 4, 3)] * shuffles]
    assert {node.output.dtype.name for node in moves} == {"uint8"}


def test_a_sum_of_sizes_that_only_a_run_shows_equal_stays_channels_last():
    """As in a feature pyramid, where a halved image is doubled and added to the whole."""
    text = """
    main (float[1, 4, h, w] x, float[4, 4, 1, 1] k) => (float[1, 4, ?, ?] y)
    <float[4] scales = {1, 1, 2, 2}> {
        fine = Conv(x, k)
        coarse = Conv <strides = [2, 2]> (fine, k)
        doubled = Resize(coarse, , scales)
        merged = Add(fine, doubled)
        y = Conv(merged, k)
    }"""
    graph = optimized(ulna.read(parsed(text).SerializeToString()), verify_passes=False)
    (merged,) = (node for node in graph.nodes if node.op.name == "Add")
    assert merged.output.shape[-1] == 4
