"""Files that Ulna writes, read back by Ulna and run by Arm NN 20.08; and those that it writes."""

import numpy as np
import pytest

import ulna
from benchmarks.catalog import fill_inputs, tolerance_for
from tests.armnn.debian import Jobs
from tests.armnn.networks import run
from tests.builder.cases import CASES, noise
from tests.support.resources import SHARED, catalog, model_path
from ulna import Quantization
from ulna.ops.quantized import Reinterpret
from ulna.tools.comparison.agreement import worst_agreement

NEVER = ("where", "reverse by input", "scatter mul", "adjugate 2", "adjugate 4", "switch")
ONLY_RECENT = (
    *("softplus", "arg min", "cast", "gather nd", "fake quantize levels", "scatter"),
    *("pow", "floor_div", "reduce mul", "reduce max", "reduce min", "matmul", "conv 3d"),
    *("fully connected by input", "pool max 3d", "pool average 3d", "pool l2 3d"),
)
# Arm NN drops an input that nothing reads, and then refuses to be given it.
CONSTANT = ("shape", "rank", "full", "adjugate 1")
WRITABLE = [case for case in CASES if not case.name.startswith(NEVER)]
OLD = [
    case
    for case in WRITABLE
    if not case.name.startswith(ONLY_RECENT)
    and case.name.removesuffix(" in bytes")
    not in (*CONSTANT, "log", "sin", "ceil", "and", "or", "not")
]
# Arm NN's own parser reads the first three. The third's bias scales are an ulp from the products
# that Ulna writes, which Arm NN's float arithmetic turns into whole steps.
MODELS = (
    "mlperf_resnet8_fp32.tflite",
    "mlperf_vww_int8.tflite",
    "coral_mobilenet_v1_0.25_128_uint8.tflite",
    "mlperf_kws_dynrange.tflite",
    "arm_kws_ds_cnn_s_int16.tflite",
    "mediapipe_face_detection_short_range.tflite",
    "dtln_1_dynrange.tflite",
    "mnist.onnx",
)


@pytest.mark.parametrize("case", WRITABLE, ids=str)
def test_a_layer_is_read_back(case, tmp_path):
    ulna.write(case.graph(), tmp_path / "layer.armnn")
    case.check(run(tmp_path / "layer.armnn", *case.arrays))


@pytest.fixture(scope="module")
def layers_on_arm_nn(tmp_path_factory):
    jobs = Jobs(tmp_path_factory.mktemp("layers"))
    for n, case in enumerate(OLD):
        graph, path = case.graph(), jobs.folder / f"{n}.armnn"
        ulna.write(graph, path, release="20.08")
        jobs.add(n, path, case.arrays, len(graph.outputs))
    return jobs.run()


@pytest.mark.parametrize("number", range(len(OLD)), ids=list(map(str, OLD)))
def test_a_layer_runs_in_arm_nn(number, layers_on_arm_nn):
    case, results = OLD[number], layers_on_arm_nn.results(number)
    shapes = [value.shape for value in case.graph().outputs.values()]
    case.check([result.reshape(shape) for result, shape in zip(results, shapes, strict=True)])


@pytest.mark.parametrize("file", MODELS)
def test_a_catalog_model_goes_to_arm_nn_and_back(file, tmp_path):
    source, entry = model_path(file), catalog()[file]
    graph, arrays = ulna.read(source), fill_inputs(entry["inputs"], SHARED / "samples")
    shapes = {name: x.shape for name, x in zip(graph.inputs, arrays, strict=True)}
    ulna.write(graph, tmp_path / "new.armnn", input_shapes=shapes)
    ulna.write(graph, tmp_path / "old.armnn", input_shapes=shapes, release="20.08")
    again = ulna.read(tmp_path / "new.armnn")
    assert (list(again.inputs), list(again.outputs)) == (list(graph.inputs), list(graph.outputs))
    jobs = Jobs(tmp_path)
    jobs.add("ours", tmp_path / "old.armnn", arrays, len(graph.outputs))
    if file in MODELS[:3]:
        jobs.add("theirs", source, arrays, save=tmp_path / "theirs.armnn")
    wanted, tolerance = run(source, *arrays), tolerance_for(entry["numbers"])
    in_arm_nn = jobs.run().results("ours")
    by_its_parser = jobs.results("theirs") if file in MODELS[:3] else None
    assert worst_agreement(wanted, in_arm_nn, tolerance, by_its_parser).holds
    if file in MODELS[:2]:
        np.testing.assert_array_equal(in_arm_nn, by_its_parser)
    for path in tmp_path.glob("*.armnn"):
        assert worst_agreement(run(path, *arrays), wanted, tolerance).holds, path.name


def test_a_quantized_model_keeps_its_bits_and_its_integer_layers(tmp_path):
    source = model_path("mlperf_kws_int8.tflite")
    ulna.write(ulna.read(source), tmp_path / "kws.armnn")
    assert "Dequantize" not in {
        layer.operator for layer in ulna.read(tmp_path / "kws.armnn").layers
    }
    x = np.random.default_rng(0).integers(-128, 128, (1, 49, 10, 1), np.int8)
    np.testing.assert_array_equal(run(tmp_path / "kws.armnn", x), run(source, x))


def test_bytes_that_change_their_scale_run_in_arm_nn(tmp_path):
    b, x = ulna.Builder(), np.arange(0, 240, 10, np.uint8).reshape(1, 2, 2, 6)
    stored = b.apply(
        Reinterpret(None), b.input("x", x.shape, quantization=Quantization("uint8", 0.1))
    )
    rescaled = b.apply(Reinterpret(Quantization("uint8", 2.0, 7)), b.pool("max", stored, 2))
    ulna.write(b.build(b.dequantize(rescaled)), tmp_path / "bytes.armnn", release="20.08")
    jobs = Jobs(tmp_path)
    jobs.add("bytes", tmp_path / "bytes.armnn", [x], 1)
    for (result,) in (jobs.run().results("bytes"), run(tmp_path / "bytes.armnn", x)):
        np.testing.assert_array_equal(result, (x[:, 1:, 1:] - 7.0) * 2)


def test_a_bias_that_the_old_release_cannot_embed_is_refused_by_name(tmp_path):
    b = ulna.Builder()
    y = b.fully_connected(b.input("x", [2, 3]), noise(4, 3), b.input("bias", [4]), name="dense")
    with pytest.raises(ulna.UnsupportedError, match=r"'dense' .*constants"):
        ulna.write(b.build(y), tmp_path / "model.armnn", release="20.08")


def test_one_error_lists_all_that_cannot_be_expressed_and_the_old_file_stays(tmp_path):
    b, path = ulna.Builder(), tmp_path / "model.armnn"
    x = b.input("x", [3])
    b.update(b.state("memory", noise(3)), x)
    graph = b.build(b.unary("cos", b.unary("atan", x, name="first"), name="second"))
    path.write_bytes(b"before")
    with pytest.raises(
        ulna.UnsupportedError, match=r"(?s)'memory'.*'first' \(Atan\).*'second' \(Cos\)"
    ):
        ulna.write(graph, path)
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [
        (path.name, b"before")
    ]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.bin", {}, r"ends in .*\.armnn"),
        ("model.armnn", {}, "give input_shapes"),
        ("model.armnn", {"input_shapes": {"x": [2]}, "release": "19.02"}, "20.08"),
        ("model.armnn", {"input_shapes": {"x": [2]}, "colour": "red"}, "release.*colour"),
        ("absent/model.armnn", {"input_shapes": {"x": [2]}}, "cannot write"),
    ],
)
def test_a_mistake_in_writing(name, options, message, tmp_path):
    b = ulna.Builder()
    with pytest.raises(ulna.UlnaError, match=message):
        ulna.write(b.build(b.relu(b.input("x", ["n"]))), tmp_path / name, **options)
