"""Real models, through Arm's validator, reference model, compiler and converter.

Those that take the reference model seconds run only if ULNA_TOSA_ALL_MODELS is set.
"""

import os
import re

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import ulna
from benchmarks.catalog import fill_inputs, tolerance_for
from tests.support import tflite_files
from tests.support.resources import catalog, model_path, sample_path
from tests.tosa import arm
from ulna.flatbuffers import decode
from ulna.tosa.schema import OPERATORS, File

CATALOG = catalog()
TINY = [f"mlperf_{name}_int8.tflite" for name in ("ad01", "kws", "resnet8", "vww")]
MOBILENETS = [f"coral_mobilenet_v2_1.0_224_{numbers}.tflite" for numbers in ("int8", "uint8")]
QUICK = [
    *TINY,
    *MOBILENETS,
    *("arm_kws_ds_cnn_s_int16.tflite", "mlperf_kws_dynrange.tflite", "mnist.onnx"),
    *("microwakeword_okay_nabu_int8.tflite", "tflm_mnist_lstm_int8.tflite"),
    *("mediapipe_face_detection_short_range.tflite", "timm_mobilenetv2_qdq.onnx"),
]
REFUSED = {
    "ssd_mobilenet_v1_coco_uint8.tflite": r"layers:\n  'TFLite_Detection_Post.* suppression.*$",
    # Its sample rate is an input, and chooses between branches that need different lengths.
    "silero_vad.onnx": r"'If_0' \(If\): .* only at run time",
}
EVERY = bool(os.environ.get("ULNA_TOSA_ALL_MODELS"))
FILES = [file for file in CATALOG if file not in REFUSED] if EVERY else QUICK
# LiteRT refuses it.
NO_INTEGER_ORACLE = ("tflm_person_detect_int8.tflite",)


def inputs_for(file):
    return fill_inputs(CATALOG[file]["inputs"], sample_path("chelsea.png").parent, 0)


def export(file, folder):
    graph, path = ulna.read(model_path(file)), folder / "model.tosa"
    shapes = {name: x.shape for name, x in zip(graph.inputs, inputs_for(file), strict=True)}
    ulna.write(graph, path, input_shapes=shapes)
    return graph, path


def run(path, arrays, **options):
    model = ulna.load(path, backends=["cpu"], cache_dir=False, **options)
    given = [x.astype(info.dtype) for x, info in zip(arrays, model.inputs, strict=True)]
    return given, list(model.run(*given).values())


def assert_agree(actual, expected, tolerance=1e-3):
    for ours, theirs in zip(actual, expected, strict=True):
        if ours.dtype.kind == "f":
            assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)
        else:
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("file", FILES)
@pytest.mark.slow
def test_an_exported_model_is_valid_and_runs_alike_everywhere(file, tmp_path):
    original, path = export(file, tmp_path)
    exported = ulna.read(path)
    assert (list(exported.inputs), list(exported.outputs)) == (
        list(original.inputs),
        list(original.outputs),
    )
    arm.validate(path, exported.metadata)
    arrays, outputs = run(path, inputs_for(file))
    numbers = CATALOG[file]["numbers"]
    # Where the file quantizes at run time, the last bit of a float can move a whole step.
    is_dynamic = "dynamic" in numbers and "pro_int" in exported.metadata["profiles"]
    tolerance = tolerance_for(numbers if is_dynamic else "fp32")
    assert_agree(outputs, arm.run_reference_model(path, arrays, outputs), tolerance)
    if all(x.dtype.kind in "iu" for x in arrays + outputs) and file not in NO_INTEGER_ORACLE:
        assert exported.metadata["profiles"] == ["pro_int"]
        oracle = tflite_files.LiteRT(model_path(file).read_bytes(), reference=True)
        assert_agree(outputs, oracle.run(*arrays))
    else:
        own = run(model_path(file), inputs_for(file), rounding="reference")[1]
        assert_agree(outputs, own, tolerance_for(numbers))


@pytest.mark.parametrize("file", REFUSED)
def test_a_model_is_refused_by_the_layer_that_tosa_cannot_express(file, tmp_path):
    with pytest.raises(ulna.UnsupportedError, match=REFUSED[file]):
        export(file, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("file", TINY + MOBILENETS[: 2 if EVERY else 1])
def test_vela_puts_every_operator_on_the_npu(file, tmp_path):
    report = arm.vela(export(file, tmp_path)[1])
    assert "CPU operators = 0 " in report
    assert re.search(r"NPU operators = [1-9]\d* \(100.0%\)", report)


@pytest.mark.parametrize(
    "file",
    [file for file in CATALOG if file.endswith(".tflite")]
    if EVERY
    else ["mlperf_resnet8_int8.tflite", "mlperf_resnet8_fp32.tflite"],
)
def test_a_file_from_arms_converter_gives_the_reference_models_results(file, tmp_path):
    """The reference model takes no open batch, so it gets a file in which that is fixed."""
    path, fixed, arrays = tmp_path / "model.tosa", tmp_path / "fixed.tosa", inputs_for(file)
    table = schema.ModelT.InitFromPackedBuf(model_path(file).read_bytes())
    for tensor in (tensor for subgraph in table.subgraphs for tensor in subgraph.tensors):
        tensor.shapeSignature = None
    (tmp_path / "fixed.tflite").write_bytes(tflite_files.pack(table))
    try:
        arm.convert(model_path(file), path)
        arm.convert(tmp_path / "fixed.tflite", fixed)
    except RuntimeError:
        if not EVERY:
            raise
        pytest.skip("Arm's converter cannot write it")
    (main,) = decode(File, path.read_bytes()).regions[0].blocks
    if "CUSTOM" in (OPERATORS[layer.op - 1] for layer in main.operators):
        pytest.skip("Arm's converter leaves an operator as CUSTOM, which nothing runs")
    arrays, outputs = run(path, arrays)
    assert_agree(outputs, arm.run_reference_model(fixed, arrays, outputs))
