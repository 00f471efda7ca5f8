"""Real models, on the cpu backend, beside the engine that each was made for."""

from itertools import starmap

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import ulna
from benchmarks.catalog import fill_inputs, tolerance_for
from tests.support import tflite_files
from tests.support.resources import catalog, model_path, sample_path
from ulna.ir.dims import symbols_of
from ulna.memory.plan import validate
from ulna.tools.comparison.agreement import worst_agreement
from ulna.tools.images import photo_as_input, read_photo
from ulna.tools.peers import OWN_ENGINES

RUNS = 3
PERSON_DETECT = "tflm_person_detect_int8.tflite"  # LiteRT refuses it.
CATALOG = catalog()
# These models' answers to noise hardly change, so the result of an earlier layer is compared too.
INNER = {
    "microwakeword_okay_nabu_int8.tflite": "DEPTHWISE_CONV_2D",
    "mlperf_kws_dynrange.tflite": "CONV_2D",
    "tflm_mnist_lstm_int8.tflite": "UNIDIRECTIONAL_SEQUENCE_LSTM",
}


def load(file, **options):
    return ulna.load(model_path(file), backends=["cpu"], **options)


def feeds_for(file, count=RUNS):
    samples = sample_path("chelsea.png").parent
    return [fill_inputs(CATALOG[file]["inputs"], samples, seed) for seed in range(count)]


def in_a_row(engine, feeds):
    """The outputs of one instance of another engine, which keeps its state from run to run."""
    buffers = [array.copy() for array in feeds[0]]
    call, results = engine.bind(buffers), []
    for arrays in feeds:
        for buffer, array in zip(buffers, arrays, strict=True):
            buffer[...] = array
        results.append([np.array(output) for output in call()])
    return results


def run(model, arrays):
    return list(model.run(*arrays).values())


def scores_for(model, photo):
    (info,) = model.inputs
    image, _ = photo_as_input(
        read_photo(sample_path(photo)), ulna.TensorType(info.shape, info.dtype)
    )
    return run(model, [image])[0].ravel()


def cut_at(path, operator):
    """A TFLite file's bytes, with the result of its last `operator` as the only output."""
    graph = ulna.read(path)
    *_, name = (layer.name for layer in graph.layers if layer.operator == operator)
    table = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    table.subgraphs[0].outputs = [graph.metadata["tensor_names"].index(name)]
    table.signatureDefs = None
    return tflite_files.pack(table)


def assert_agrees(path, file):
    """Returns the model, and whether repeating one answer would have passed as well."""
    engine, feeds = OWN_ENGINES[path.suffix], feeds_for(file)
    model = ulna.load(path, backends=["cpu"], cache_dir=False)
    actual = [run(model, arrays) for arrays in feeds]
    expected, plain = in_a_row(engine(path, oracle=True), feeds), [None] * RUNS
    tolerance = tolerance_for(CATALOG[file]["numbers"])

    def failures(answers):
        runs = zip(answers, expected, [tolerance] * RUNS, plain, strict=True)
        return [found for found in starmap(worst_agreement, runs) if not found.holds]

    # LiteRT's two sets of kernels round differently. ONNX Runtime's exact ones get no allowance.
    if failures(actual) and path.suffix == ".tflite":
        plain = in_a_row(engine(path, plain=True), feeds)
    assert not failures(actual)
    flat = [np.full_like(output, np.median(output)) for output in expected[0]]
    return model, not all(failures([answer] * RUNS) for answer in (flat, *expected))


@pytest.mark.parametrize("file", [file for file in CATALOG if file != PERSON_DETECT])
@pytest.mark.slow
def test_a_model_agrees_with_its_own_engine(file, cpu_plans, tmp_path):
    model, constant_passes = assert_agrees(model_path(file), file)
    assert cpu_plans
    for plan in cpu_plans:
        validate(plan, dict.fromkeys(symbols_of([plan.size]), 512))
    if CATALOG[file]["group"] != "sequence":
        assert model.memory.arena <= 1.15 * model.memory.live
    if constant_passes:
        (path := tmp_path / file).write_bytes(cut_at(model_path(file), INNER[file]))
        assert not assert_agrees(path, file)[1]


@pytest.mark.parametrize(
    ("file", "last_layer"),
    [
        ("microwakeword_okay_nabu_int8.tflite", "FULLY_CONNECTED"),
        ("tflm_mnist_lstm_int8.tflite", "UNIDIRECTIONAL_SEQUENCE_LSTM"),
        ("tflm_mnist_lstm_fp32.tflite", "UNIDIRECTIONAL_SEQUENCE_LSTM"),
    ],
)
def test_state_is_kept_until_reset(file, last_layer):
    """On an inner tensor, since the scores that noise gets hardly depend on the state."""
    data, feeds = cut_at(model_path(file), last_layer), feeds_for(file, 12)
    model = ulna.load(data, backends=["cpu"], rounding="reference")
    oracle = tflite_files.LiteRT(data, reference=True)
    expected = [oracle.run(*arrays)[0] for arrays in feeds]
    for arrays, wanted in zip(feeds, expected, strict=True):
        np.testing.assert_allclose(run(model, arrays)[0], wanted, atol=1e-4)
    assert not np.allclose(run(model, feeds[0])[0], expected[0], atol=1e-2)
    model.reset()
    np.testing.assert_allclose(run(model, feeds[0])[0], expected[0], atol=1e-4)


@pytest.mark.parametrize("numbers", ["int8", "uint8"])
def test_mobilenet_v2_calls_the_cat_a_cat(numbers):
    model = load(f"coral_mobilenet_v2_1.0_224_{numbers}.tflite")
    label = model.metadata["labels"][scores_for(model, "chelsea.png").argmax()]
    assert label in ("Egyptian cat", "tabby", "tiger cat")
    assert model.metadata["normalization"] == {"input": ((127.5,), (127.5,))}


def test_person_detection_tells_the_astronaut_from_the_coffee_cup():
    model = load(PERSON_DETECT)
    assert [scores_for(model, photo).argmax() for photo in ("astronaut.png", "coffee.png")] == [
        1,
        0,
    ]
