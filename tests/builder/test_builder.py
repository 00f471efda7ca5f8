"""What a builder records, what it refuses, and its types, sizes and state."""

import re

import ml_dtypes
import numpy as np
import pytest

import ulna
from tests.builder import oracles
from tests.builder.cases import noise
from tests.support.backends import BACKENDS
from tests.support.resources import ROOT
from ulna import Quantization
from ulna.backends.reference import ReferenceBackend
from ulna.formats.armnn.schema import KINDS
from ulna.ops.contraction import Conv
from ulna.ops.normalization import RmsNormalize
from ulna.ops.placeholders import StandIn

on_every_backend = pytest.mark.parametrize("backend", BACKENDS)


def run(graph, backend, *arrays):
    return list(ulna.compile(graph, backends=[backend]).run(*arrays).values())


def small_network():
    b = ulna.Builder()
    image = b.input("image", ["batch", 6, 6, 3])
    features = b.conv(image * 2, noise(4, 3, 3, 3), noise(4), strides=2, name="stem")
    left, right = b.split(b.relu(features), 2, -1, name="halves")
    return b.build(scores=b.mean(left - right, [1, 2]))


def test_layers_are_recorded_in_order_with_those_made_by_syntax():
    graph = small_network()
    operators = [layer.operator for layer in graph.layers]
    assert operators == ["Mul", "Conv", "Relu", "Split", "Sub", "Mean"]
    assert [layer.index for layer in graph.layers] == list(range(6))
    assert graph.layers[3].outputs == ("halves:0", "halves:1")
    assert all(len(node.origin) == 1 for node in graph.nodes)
    assert [place.name for place in ulna.compile(graph).placement] == [
        layer.name for layer in graph.layers
    ]


def test_a_walk_has_each_layers_parameters_and_constants():
    graph = small_network()
    scaling, stem, *_ = ulna.walk(graph)
    assert stem.layer.name == "stem"
    assert stem.operators == (Conv((2, 2), ((0, 0), (0, 0)), (1, 1)),)
    assert (stem.inputs, stem.outputs) == (scaling.outputs, (graph.tensors["stem"],))
    np.testing.assert_array_equal(stem.constants[0].data, noise(4, 3, 3, 3))


@on_every_backend
def test_named_sizes_take_any_value_and_any_layer_can_be_an_output(backend):
    model = ulna.compile(small_network(), backends=[backend], outputs=["stem"])
    for batch in (1, 3):
        x = noise(batch, 6, 6, 3)
        wanted = oracles.conv(x * 2, noise(4, 3, 3, 3), noise(4), strides=[2, 2], pads=[(0, 0)] * 2)
        np.testing.assert_allclose(model.run(x)["stem"], wanted, atol=1e-4)


@on_every_backend
def test_rearranging_allows_symbolic_sizes(backend):
    b = ulna.Builder()
    x = b.input("x", ["batch", "height", "width", 4])
    graph = b.build(
        b.pad(x, [(0, 0), (5, 1), (2, 2), (0, 0)], "reflect"),
        b.depth_to_space(b.space_to_depth(x, 2), 2),
        b.batch_to_space(b.space_to_batch(x, [2, 2], 1), [2, 2], 1),
        b.tile(b.reverse(x, 1), [1, 2, 1, 1]),
        b.join_views([x, x], [[0, 0, 0, 0], [0, x.shape[1], 0, 0]]),
        b.shape(x),
    )
    model = ulna.compile(graph, backends=[backend])
    for a in (noise(1, 2, 4, 4), noise(2, 6, 2, 4)):
        padded = np.pad(a, [(0, 0), (5, 1), (2, 2), (0, 0)], "reflect")
        wanted = padded, a, a, np.hstack([a[:, ::-1]] * 2), np.hstack([a, a]), a.shape
        for actual, expected in zip(model.run(a).values(), wanted, strict=True):
            np.testing.assert_array_equal(actual, expected)


@on_every_backend
def test_sizes_may_come_from_an_input(backend):
    b = ulna.Builder()
    graph = b.build(b.full(b.input("shape", [2], "int32"), 7, "int64"))
    np.testing.assert_array_equal(run(graph, backend, np.int32([2, 3]))[0], np.full((2, 3), 7))


@on_every_backend
def test_state_is_kept_between_runs(backend):
    b = ulna.Builder()
    total = b.state("total", [1.0, 2.0])
    b.update(total, total + b.input("x", [2]))
    model = ulna.compile(b.build(before=total * 1.5), backends=[backend])
    seen = [model.run(np.float32([1, 10]))["before"].tolist() for _ in range(2)]
    assert seen == [[1.5, 3], [3, 18]]


@on_every_backend
@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "bfloat16", "int32", "int64", "bool", "uint8", "int8", "int16"]
)
def test_inputs_and_constants_of_every_type(dtype, backend):
    x = np.arange(6).reshape(2, 3).astype(getattr(ml_dtypes, dtype, dtype))
    b = ulna.Builder()
    (result,) = run(
        b.build(b.stack([b.input("x", [2, 3], dtype), b.constant(x[::-1])])), backend, x
    )
    assert result.dtype == x.dtype
    np.testing.assert_array_equal(result, np.stack([x, x[::-1]]))


@on_every_backend
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("bfloat16", 2e-2)])
def test_weights_take_a_narrow_inputs_type(dtype, tolerance, backend):
    b = ulna.Builder()
    x = b.input("x", [2, 5], dtype)
    given = noise(2, 5).astype(x.dtype)
    (result,) = run(b.build(b.softmax(b.fully_connected(x, noise(3, 5)))), backend, given)
    assert result.dtype == x.dtype
    wanted = oracles.softmax(given.astype(float) @ noise(3, 5).T, -1)
    np.testing.assert_allclose(result.astype(float), wanted, atol=tolerance)


@on_every_backend
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_a_quantized_convolution_with_a_scale_for_each_channel(layout, dtype, backend):
    given, result = (Quantization(dtype, scale, 100 * (dtype == "uint8")) for scale in (0.03, 0.2))
    held = Quantization("int8", [0.02, 0.03, 0.04], axis=0)
    x, weights = ulna.quantize(noise(1, 4, 4, 4), given), ulna.quantize(noise(3, 4, 4, 4), held)
    bias, b = np.int32([500, -900, 70]), ulna.Builder()
    kernel = b.constant(noise(3, 4, 4, 4), quantization=held)
    image = b.input("x", x.shape, quantization=given)
    graph = b.build(b.conv(image, kernel, bias, padding=1, layout=layout, quantization=result))
    (conv,) = (node for node in graph.nodes if isinstance(node.op, Conv))
    assert conv.output.quantization == result
    oracle = oracles.conv if layout == "NHWC" else oracles.channels_first(oracles.conv)
    reals = ulna.dequantize(x, given), ulna.dequantize(weights, held), bias * 0.03 * held.scale
    wanted = ulna.quantize(oracle(*reals, strides=[1, 1], pads=[(1, 1)] * 2), result)
    np.testing.assert_allclose(run(graph, backend, x)[0].astype(int), wanted, atol=1)


@on_every_backend
def test_joining_requantizes_and_padding_is_real(backend):
    b, fine, coarse = ulna.Builder(), Quantization("int8", 0.5, 10), Quantization("int8", 1.0, -3)
    x = b.quantize(b.input("x", [1, 2]), fine)
    joined = b.join_views([x, b.constant([[7.0, 8.0]], quantization=coarse)], [[0, 0], [1, 0]])
    graph = b.build(b.dequantize(b.pad(joined, [(0, 0), (1, 0)], value=2)))
    assert run(graph, backend, np.float32([[1.5, -4]]))[0].tolist() == [[2, 1.5, -4], [2, 7, 8]]


@on_every_backend
def test_any_operator_or_group_can_be_a_layer(backend):
    b, x = ulna.Builder(), noise(2, 5)
    normal = b.apply(RmsNormalize((1,), 0.1), b.input("x", [2, 5]))
    graph = b.build(b.layer("Swish", lambda: normal * b.sigmoid(normal), name="gate"))
    assert [layer.operator for layer in graph.layers] == ["RmsNormalize", "Swish"]
    assert list(graph.outputs) == ["gate"]
    wanted = x / np.sqrt((x * x).mean(1, keepdims=True) + 0.1)
    np.testing.assert_allclose(run(graph, backend, x)[0], wanted * oracles.sigmoid(wanted), 1e-5)


def test_a_stand_in_runs_only_where_a_backend_claims_it(monkeypatch):
    class Doubling(ReferenceBackend):
        name = "doubling"

        def declines(self, node):
            return None if isinstance(node.op, StandIn) and node.op.label == "twice" else "no"

        def compile(self, graph):
            return super().compile(ulna.Graph.trace(lambda x: x + x, [graph.arguments[0].type]))

    b = ulna.Builder()
    x = b.input("x", [2])
    graph = b.build(y=b.stand_in([x], [x.type], "twice", name="special")[0])
    with pytest.raises(ulna.UnsupportedError, match="special"):
        ulna.compile(graph)
    monkeypatch.setattr("ulna.backends.registry._registered", {"doubling": Doubling})
    assert run(graph, "doubling", np.float32([1, 2]))[0].tolist() == [2, 4]


def test_a_constant_is_a_copy_and_names_never_hide_a_tensor():
    b, data = ulna.Builder(), np.float32([1, 2])
    first = b.add(b.input("x", [2]), data, name="x")
    graph = b.build(b.relu(first, name="same"), b.sigmoid(first, name="other"), other_too=first)
    data[:] = 0
    assert graph.tensors["x"] is graph.inputs["x"]
    assert graph.tensors[graph.layers[0].outputs[0]] is first
    assert run(graph, "reference", np.float32([0, 0]))[0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: b.conv(x, noise(2, 1, 1, 5), name="stem"), "'stem'.*channels.*3 and 5"),
        (lambda b, x: b.conv(x, noise(2, 1, 1, 3), layout="CHWN"), "layout must be"),
        (lambda b, x: b.conv(x, noise(2, 1, 1, 3), strides=[1, 1, 1]), "strides must be one"),
        (lambda b, x: b.pool("max", x, 2, padding="full"), "'full' is no padding"),
        (lambda b, x: b.join_views([x, x], [[0, 0, 0, 0], [0, 5, 0, 0]]), "gap"),
        (lambda b, x: b.split_views(x, [[0, 3, 0, 0]], [[1, 2, 4, 3]]), "ends after"),
        (lambda b, x: b.merge(x, x), "two sides of a switch"),
        (lambda b, x: b.input("x", [1]), "already an input"),
        (lambda b, x: b.input("y", [None, 3]), "a number or a name"),
        (lambda b, x: b.input("y", [2.5]), "a number or a name"),
        (lambda b, x: b.input("y", [2], "float33"), "float33"),
        (lambda b, x: b.constant([300], "int8"), "whole numbers of int8"),
        (lambda b, x: b.constant([[1], [2, 3]]), "must hold numbers"),
        (lambda b, x: b.add(b.cast(x, "int32"), 0.5), "whole numbers of int32"),
        (lambda b, x: b.build(), "needs an output"),
        (lambda b, x: b.build(x + ulna.Builder().input("z", [3])), "neither an input"),
    ],
)
def test_a_mistake_is_a_model_error(mistake, message):
    b = ulna.Builder()
    with pytest.raises(ulna.ModelError, match=message):
        mistake(b, b.input("x", [1, 4, 4, 3]))


def test_any_operand_may_be_an_array_and_any_count_a_numpy_integer():
    b, given, x = ulna.Builder(), noise(2, 3), noise(2, 3)
    chosen = b.where(given > 0, b.input("x", x.shape), b.unary("abs", given))
    graph = b.build(y=b.mean(chosen + b.relu(x=given), np.int64(1)))
    wanted = (np.where(given > 0, x, -given) + np.maximum(given, 0)).mean(1)
    np.testing.assert_allclose(ulna.compile(graph).run(x)["y"], wanted, atol=1e-6)


def test_an_unknown_parameter_is_refused():
    b = ulna.Builder()
    with pytest.raises(TypeError, match="stride"):
        b.conv(b.input("x", [1, 4, 4, 3]), noise(2, 1, 1, 3), stride=2)


def test_the_guide_lists_all_of_arm_nns_layers():
    guide = (ROOT / "docs" / "builder.md").read_text()
    rows = re.findall(r"^\| (.+?) \| (.+) \|$", guide.partition("## Arm NN's layers")[2], re.M)
    theirs = [name for names, _ in rows[1:] for name in names.split(", ")]
    internal = "ConvertFp16ToFp32 ConvertFp32ToFp16 Debug Map MemCopy MemImport PreCompiled Unmap"
    without_table = {"BroadcastTo", "FakeQuantization", "Fused", *internal.split()}
    retired = {"Abs", "Equal", "Greater", "Merger", "ResizeBilinear", "Rsqrt"}
    assert len(theirs) == 78
    assert set(theirs) == KINDS.keys() - retired | without_table
    for names, ours in rows[1:]:
        methods = re.findall(r"`(\w+)\(", ours)
        assert methods or set(names.split(", ")) <= {*internal.split(), "Fused"}, names
        assert all(hasattr(ulna.Builder, method) for method in methods), ours
