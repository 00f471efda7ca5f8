"""The layers that release 20.08 cannot vouch for, the format's quirks, and damaged files."""

import numpy as np
import pytest

import ulna
from tests.armnn.debian import Jobs
from tests.armnn.networks import info, layer, network, one_layer, run, tensor
from tests.builder import oracles
from tests.builder.cases import FLAGS, POSITIVE, RICH, STEPS, lstm_gates, noise
from ulna import Quantization
from ulna.formats.armnn import descriptors, schema
from ulna.formats.armnn.layers import LAYERS
from ulna.formats.armnn.layers.recurrent import GATES, gate_fields

X, VOLUME, KERNEL = noise(2, 4, 6), noise(1, 3, 4, 5, 2), noise(2, 2, 3, 2, 4)
AT, UPDATES, IMAGE = np.int32([[1, 2], [0, 3]]), noise(2, 6), noise(1, 3, 4, 2)
BOX = {"pad_front": 1, "pad_bottom": 1, "pad_left": 1, "stride_x": 2, "stride_y": 1, "stride_z": 2}
STEPPING = {"strides": [2, 1, 2], "pads": [(1, 0), (0, 1), (1, 0)]}
CONVOLVED = oracles.conv(VOLUME, np.moveaxis(KERNEL, 4, 0), noise(4), **STEPPING)
POOLED = oracles.pool(VOLUME, function="l2", window=[2, 2, 3], **STEPPING)
WINDOW = {"pool_depth": 2, "pool_height": 2, "pool_width": 3, "padding_method": "Exclude"}
ORIGINS = [descriptors.Coordinates(data=origin) for origin in ((0, 0, 0), (0, 4, 0))]


def first(x):
    return np.moveaxis(x, -1, 1)


CASES = [
    ("Abs", [X], abs(X), {}),
    ("Rsqrt", [POSITIVE], POSITIVE**-0.5, {}),
    ("Equal", STEPS, STEPS[0] == STEPS[1], {}),
    ("Greater", STEPS, STEPS[0] > STEPS[1], {}),
    ("Comparison", STEPS, STEPS[0] >= STEPS[1], {"operation": "GreaterOrEqual"}),
    ("Merger", [X, X], np.hstack([X, X]), {"view_origins": ORIGINS}),
    (
        "ResizeBilinear",
        [IMAGE],
        oracles.resize(IMAGE, size=[5, 7], method="linear"),
        {"target_height": 5, "target_width": 7},
    ),
    ("Activation", [X], np.log1p(np.exp(X)), {"function": "SoftReLu"}),
    ("LogicalBinary", FLAGS, FLAGS[0] | FLAGS[1], {"operation": "LogicalOr"}),
    ("ElementwiseBinary", [X, X[0]], (X - X[0]) ** 2, {"operation": "SqDiff"}),
    ("Reduce", [X], X.prod(1), {"v_axis": [1], "reduce_operation": "Prod"}),
    ("Cast", [X * 9], (X * 9).astype(np.int32), {}),
    ("Shape", [X], np.int32(X.shape), {}),
    ("Rank", [X], np.int32(3), {}),
    ("ArgMinMax", [X], X.argmin(-1), {"axis": -1}),
    ("ChannelShuffle", [X], X[..., [0, 2, 4, 1, 3, 5]], {"axis": 2, "num_groups": 3}),
    ("Tile", [X], np.tile(X, (2, 1, 3)), {"multiples": [2, 1, 3]}),
    ("ReverseV2", [X, np.int32([0, -1])], X[::-1, :, ::-1], {}),
    ("GatherNd", [X, AT], X[[1, 0], [2, 3]], {}),
    ("Gather", [X, AT], X[:, AT], {"axis": 1}),
    (
        "ScatterNd",
        [X, AT, UPDATES],
        oracles.scatter(X, AT, UPDATES, np.maximum),
        {"function": "Max"},
    ),
    (
        "ScatterNd",
        [np.int32(X.shape), AT, UPDATES],
        oracles.scatter(0 * X, AT, UPDATES, np.add),
        {"input_enabled": False},
    ),
    (
        "Pad",
        [X[0]],
        np.pad(X[0], [(1, 2), (3, 0)], "symmetric"),
        {"pad_list": [1, 2, 3, 0], "padding_mode": "Symmetric"},
    ),
    (
        "StridedSlice",
        [X],
        X[..., None, 1:5:2],
        {
            "begin": [0, 0, 1],
            "end": [0, 0, 5],
            "stride": [1, 1, 2],
            "ellipsis_mask": 1,
            "new_axis_mask": 2,
        },
    ),
    ("Reshape", [X], X.reshape(8, 6), {"target_shape": [-1, 6]}),
    ("Transpose", [X], X.transpose(1, 2, 0), {"dim_mappings": [1, 2, 0]}),
    ("BatchMatMul", [X, X], X @ X.mT, {"transpose_y": True}),
    ("BatchMatMul", [X[..., :4], X], oracles.adjugate(X[..., :4]) @ X, {"adjoint_x": True}),
    (
        "BatchMatMul",
        [IMAGE, IMAGE],
        np.einsum("nhic,nhjc->nijc", IMAGE, IMAGE),
        {"transpose_x": True, "data_layout_x": "NHWC", "data_layout_y": "NHWC"},
    ),
    ("FullyConnected", [X[0], X[1].T], X[0] @ X[1].T, {"constant_weights": False}),
    ("Convolution3d", [VOLUME, KERNEL, noise(4)], CONVOLVED, {**BOX, "bias_enabled": True}),
    (
        "Convolution3d",
        [first(VOLUME), KERNEL, noise(4)],
        first(CONVOLVED),
        {**BOX, "bias_enabled": True, "data_layout": "NCDHW"},
    ),
    (
        "Pooling3d",
        [first(VOLUME)],
        first(POOLED),
        {**BOX, **WINDOW, "pool_type": "L2", "data_layout": "NCDHW"},
    ),
]


def narrowed(x):
    return x.astype(np.float32) if x.dtype == np.float64 else x


@pytest.mark.parametrize(
    ("kind", "arrays", "wanted", "descriptor"), CASES, ids=[c[0] for c in CASES]
)
def test_layer(kind, arrays, wanted, descriptor):
    (result,) = run(one_layer(kind, arrays, [narrowed(wanted)], **descriptor), *arrays)
    np.testing.assert_allclose(result, narrowed(wanted), rtol=1e-4, atol=1e-5, strict=True)


def test_every_table_has_a_meaning():
    assert len(schema.KINDS) == 73
    assert LAYERS.keys() == schema.KINDS.keys() - {"Input", "Output", "Constant"}


def by_field(gates):
    present = ((gate_fields(name), gate) for name, gate in zip(GATES, gates, strict=True) if gate)
    return {
        n: x for names, gate in present for n, x in zip(names, gate, strict=True) if x is not None
    }


@pytest.mark.parametrize("slots", [1, 3])
def test_sequence_lstm(slots):
    arrays, projection = [noise(2, 4, 3), noise(2, 2), noise(2, 5)], noise(2, 5)
    output, *states = map(narrowed, oracles.lstm(*arrays, RICH, projection=(projection, 0)))
    wanted = [*states, output][-slots:]
    tensors = {**by_field(RICH), "projection_weights": projection}
    held = {"parameters": schema.LstmParameters(**{n: tensor(x) for n, x in tensors.items()})}
    flags = dict.fromkeys(("peephole_enabled", "projection_enabled", "layer_norm_enabled"), True)
    file = one_layer("UnidirectionalSequenceLstm", arrays, wanted, held, activation_func=4, **flags)
    for actual, expected in zip(run(file, *arrays), wanted, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def quantized_gates(gates, **held):
    """The gates' tensors by field, with each part held as given, and the gates that they mean."""
    tensors, reals = {}, []
    for name, gate in zip(GATES, gates, strict=True):
        parts = {part: x for part, x in gate._asdict().items() if part in held and x is not None}
        stored = {part: ulna.quantize(x / 3, held[part]) for part, x in parts.items()}
        reals.append(
            ulna.Gate(**{part: ulna.dequantize(x, held[part]) for part, x in stored.items()})
        )
        tensors |= {getattr(gate_fields(name), p): tensor(x, held[p]) for p, x in stored.items()}
    return tensors, reals


def test_quantized_lstm():
    byte, wide = Quantization("uint8", 1 / 128, 128), Quantization("int16", 2**-11)
    weights = Quantization("uint8", 0.01, 120)
    bias = Quantization("int32", weights.scale / 128)
    tensors, gates = quantized_gates(
        lstm_gates(3, 5, 5), weights=weights, recurrence=weights, bias=bias
    )
    held = byte, wide, byte
    arrays = [
        ulna.quantize(noise(2, n, seed=s) / 2, q)
        for s, (n, q) in enumerate(zip((3, 5, 5), held, strict=True))
    ]
    x, cell, hidden = map(ulna.dequantize, arrays, held)
    _, hidden, cell = oracles.lstm(x[:, None], hidden, cell, gates)
    infos = list(map(info, arrays, held))
    parameters = {"parameters": schema.QuantizedLstmParameters(**tensors)}
    results = run(one_layer("QuantizedLstm", infos, infos[1:], parameters), *arrays)
    np.testing.assert_allclose(ulna.dequantize(results[0], wide), cell, atol=2e-3)
    np.testing.assert_allclose(ulna.dequantize(results[1], byte), hidden, atol=1 / 128)


def test_qlstm_agrees_with_arm_nn(tmp_path):
    byte, wide = Quantization("int8", 1 / 64, 3), Quantization("int16", 2**-12)
    weights, norm = Quantization("int8", 0.01), Quantization("int16", 2**-14)
    parts = {"weights": weights, "recurrence": weights, "peephole": norm, "norm": norm}
    gates = lstm_gates(3, 5, 5, peephole=True, norm=True)
    tensors, _ = quantized_gates(gates, **parts, bias=Quantization("int32", norm.scale / 1024))
    tensors["projection_weights"] = tensor(ulna.quantize(noise(5, 5) / 2, weights), weights)
    tensors["projection_bias"] = tensor(np.zeros(5, np.int32))
    for each in tensors.values():
        each.info.data_type = each.info.data_type.replace("QAsymmS8", "QSymmS8")
    held = byte, byte, wide
    arrays = [
        ulna.quantize(noise(2, n, seed=s), q)
        for s, (n, q) in enumerate(zip((3, 5, 5), held, strict=True))
    ]
    infos = list(map(info, arrays, held))
    (tmp_path / "q.armnn").write_bytes(
        one_layer(
            "QLstm",
            infos,
            [*infos[1:], infos[1]],
            {"parameters": schema.QLstmParameters(**tensors)},
            cifg_enabled=False,
            hidden_state_scale=1 / 128,
            **dict.fromkeys(("peephole_enabled", "projection_enabled", "layer_norm_enabled"), True),
            **{f"{gate}_intermediate_scale": 2**-12 for gate in GATES},
        )
    )
    jobs = Jobs(tmp_path)
    jobs.add("q", tmp_path / "q.armnn", arrays, 3)
    ours, theirs = run(tmp_path / "q.armnn", *arrays), jobs.run().results("q")
    for a, b, q in zip(ours, theirs, (byte, wide, byte), strict=True):
        np.testing.assert_allclose(ulna.dequantize(a, q), ulna.dequantize(b, q), atol=2 / 64)


def test_switch_and_merge():
    layers = [
        layer("Input", 0, (), [info(X)]),
        layer("Input", 1, (), [info([True])], binding_id=1),
        layer("Switch", 2, [(0, 0), (1, 0)], [info(X)] * 2),
        layer("Abs", 3, [(2, 1)], [info(X)]),
        layer("Merge", 4, [(2, 0), (3, 0)], [info(X)]),
        layer("Output", 5, [(4, 0)]),
    ]
    for flag, wanted in ((False, X), (True, abs(X))):
        np.testing.assert_array_equal(run(network(layers, (0, 1)), X, np.array([flag]))[0], wanted)


@pytest.mark.parametrize(("features", "ids"), [(None, (20, 30)), ((1, 0, 0), (5, 6))])
def test_ids_order_the_inputs_and_layers_may_come_in_any_order(features, ids):
    layers = [
        layer("Output", 7, [(40, 0)], name=""),
        layer("Subtraction", 40, [(20, 0), (30, 0)], [info(X)]),
        layer("Input", 30, (), [info(X)], name="x", binding_id=6),
        layer("Input", 20, (), [info(X)], name="x", binding_id=5),
    ]
    graph = ulna.read(file := network(layers, ids, features=features))
    assert graph.metadata["bindings"] == {"inputs": {"x": 5, "x_30": 6}, "outputs": {"Output_7": 0}}
    np.testing.assert_array_equal(run(file, 3 * X, X)[0], 3 * X - X)


def test_held_weights_are_used_whatever_the_file_says_of_them():
    held = {"weights": tensor(noise(6, 3))}
    (result,) = run(one_layer("FullyConnected", [X[0]], [X[0, :, :3]], held), X[0])
    np.testing.assert_allclose(result, X[0] @ noise(6, 3), atol=1e-5)


def test_retired_types_unspecified_sizes_and_overridden_slots():
    given = schema.TensorInfo(
        dimensions=[0, 6], dimension_specificity=[False, True], data_type="QuantisedAsymm8"
    )
    unknown = schema.TensorInfo(data_type="Float32", dimensionality=schema.UNSPECIFIED)
    x = np.arange(12, dtype=np.uint8).reshape(2, 6)
    np.testing.assert_array_equal(run(one_layer("Dequantize", [given], [unknown]), x)[0], x)

    layers = [layer("Input", 0, (), [info(X)]), layer("Output", 1, [(0, 0)])]
    (slot,) = layers[1].layer.binding.base.input_slots
    slot.is_overridden, slot.overridden_tensor_info = True, info(X.ravel())
    np.testing.assert_array_equal(run(network(layers), X)[0], X.ravel(), strict=True)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([layer("Abs", 1, [(0, 0)], [info(noise(9, 9))])], r"Abs1.*declared as \[9, 9\], but is"),
        ([layer("Abs", 1, [(1, 0)], [info(X)])], "cycle"),
        ([layer("Abs", 1, [(8, 0)], [info(X)])], "layer 8"),
        ([layer("Abs", 1, [(0, 3)], [info(X)])], "output slot 3"),
        ([layer("Addition", 1, [(0, 0)], [info(X)])], "takes 2 inputs"),
        ([layer("Abs", 0, [(0, 0)], [info(X)])], "two layers have the index 0"),
        (
            [layer("Constant", 1, input=schema.ConstTensor(info=info(X), data=tensor(X[0]).data))],
            "96 bytes",
        ),
    ],
)
def test_a_network_that_breaks_a_rule(layers, message):
    ends = layer("Input", 0, (), [info(X)]), layer("Output", 2, [(1, 0)])
    with pytest.raises(ulna.ModelError, match=message):
        ulna.read(network([ends[0], *layers, ends[1]]))


def test_all_unsupported_layers_are_listed_at_once():
    contrast = descriptors.Normalization(norm_method_type="LocalContrast")
    layers = [
        layer("Input", 0, (), [info(IMAGE)]),
        layer("Normalization", 1, [(0, 0)], [info(IMAGE)], "first", descriptor=contrast),
        layer("Normalization", 2, [(1, 0)], [info(IMAGE)], "second", descriptor=contrast),
        layer("Output", 3, [(2, 0)]),
    ]
    with pytest.raises(ulna.UnsupportedError, match=r"(?s)first.*LocalContrast.*second"):
        ulna.read(network(layers))


def test_a_file_that_is_cut_short_or_altered_gives_only_ulnas_errors():
    random, refused = np.random.default_rng(0), 0
    for kind, arrays, wanted, descriptor in CASES:
        file = one_layer(kind, arrays, [narrowed(wanted)], **descriptor)
        with pytest.raises(ulna.ModelError):
            ulna.read(file[: len(file) // 2])
        for place in random.integers(0, len(file), 25):
            try:
                ulna.read(file[:place] + bytes([random.integers(0, 9)]) + file[place + 1 :])
            except ulna.UlnaError:
                refused += 1
    assert refused > 100
