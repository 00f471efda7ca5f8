"""Whole models beside ONNX Runtime: at other sizes, and as its quantizers rewrite them."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from tests.support.onnx_operator import integers, normal, session
from tests.support.onnx_text import load, parsed
from tests.support.resources import model_path, sample_path
from ulna.ir.types import is_integer
from ulna.ops.contraction import Conv, MatMul
from ulna.tools.comparison.agreement import TOLERANCES, distance
from ulna.tools.inputs.audio import read_audio


def assert_agrees(path, runs, tolerance, exact=True):
    model, peer = load(path), session(path, exact)
    for arrays in runs:
        feed = {info.name: array for info, array in zip(model.inputs, arrays, strict=True)}
        for actual, wanted in zip(model.run(feed).values(), peer.run(None, feed), strict=True):
            assert distance(actual, wanted) <= tolerance
    return model


def sentences(batch, length):
    mask = (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)
    return integers(1000, 20000, batch, length), mask, np.zeros_like(mask)


SENTENCES = [sentences(*size) for size in ((1, 9), (3, 17), (2, 5), (1, 1))]
SIZES = {
    "minilm_l6_fp32.onnx": ("float", SENTENCES),
    "minilm_l6_dynquant.onnx": ("dynamic", SENTENCES),
    "ppocr_v4_rec.onnx": (
        "float",
        [[normal(n, 3, 48, w)] for n, w in ((1, 96), (2, 57), (1, 130))],
    ),
    "st_mobilenet_v2_0.35_128.onnx": ("float", [[normal(n, 3, 128, 128)] for n in (1, 3, 2)]),
}


@pytest.mark.parametrize("file", SIZES)
def test_one_generic_compilation_serves_other_sizes(file):
    numbers, runs = SIZES[file]
    assert assert_agrees(model_path(file), runs, TOLERANCES[numbers]).compilations <= 2


def test_silero_follows_its_sample_rate_and_batch():
    runs = [
        [normal(batch, samples) * 0.3, np.zeros((2, batch, 128), np.float32), np.array(rate)]
        for batch in (1, 1, 3, 2)
        for rate, samples in ((16000, 576), (8000, 288))
    ]
    model = assert_agrees(model_path("silero_vad.onnx"), runs, TOLERANCES["float"])
    assert model.compilations <= 4
    assert "host" not in model.optimized_graph().backends.values()


def test_silero_carries_its_state_through_a_spoken_word():
    path, rate = model_path("silero_vad.onnx"), np.array(16000)
    model, peer = load(path), session(path)
    samples = read_audio(sample_path("yes_1000ms.wav")).samples.T.astype(np.float32)
    ours = theirs = blank = np.zeros((2, 1, 128), np.float32)
    effects = []
    for start in range(0, 15000, 512):
        chunk = samples[:, start : start + 576]
        score, ours = model.run(chunk, ours, rate).values()
        wanted, theirs = peer.run(None, {"input": chunk, "state": theirs, "sr": rate})
        assert max(distance(score, wanted), distance(ours, theirs)) <= TOLERANCES["float"]
        effects.append(abs(model.run(chunk, blank, rate)["output"] - score).item())
    assert max(effects) > 0.1


def test_a_chosen_graph_is_kept_in_the_cache(tmp_path):
    arrays = normal(1, 576), normal(2, 1, 128), np.array(16000)
    cold, warm = (load(model_path("silero_vad.onnx"), cache_dir=tmp_path) for _ in range(2))
    assert np.array_equal(cold.run(*arrays)["output"], warm.run(*arrays)["output"])
    assert warm.compilations == 0


NETWORK = """
main (float[n, 3, 12, 12] x) => (float[n, 5] y) <float low = {0}, float high = {6}> {
    first = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
    active = Relu(first)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
    second = Conv <group = 8, pads = [1, 1, 1, 1]> (pooled, w2)
    clipped = Clip(second, low, high)
    gate = Sigmoid(clipped)
    gated = Mul(clipped, gate)
    sum = Add(gated, pooled)
    joined = Concat <axis = 1> (sum, pooled)
    mean = GlobalAveragePool(joined)
    flat = Flatten(mean)
    hidden = MatMul(flat, w3)
    y = Gemm <transB = 1> (hidden, w4, b4)
}"""
WEIGHTS = {
    "w1": (8, 3, 3, 3),
    "b1": (8,),
    "w2": (8, 1, 3, 3),
    "w3": (16, 7),
    "w4": (5, 7),
    "b4": (5,),
}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": normal(16, 3, 12, 12)}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("activations", ["QUInt8", "QInt8"])
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_quantized_models_multiply_integers(form, activations, per_channel, tmp_path):
    model, path = parsed(NETWORK), tmp_path / "quantized.onnx"
    del model.opset_import[1:]
    for name, shape in WEIGHTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(normal(*shape) * 0.3, name))
    kind = quantization.QuantType[activations]
    if form == "dynamic":
        quantization.quantize_dynamic(model, path, per_channel=per_channel, weight_type=kind)
    else:
        options = {"quant_format": quantization.QuantFormat[form], "activation_type": kind}
        quantization.quantize_static(model, path, Calibration(), per_channel=per_channel, **options)
    # Products of two int8 operands never saturate, and ONNX Runtime has them only by default.
    both_signed = form == "QOperator" and activations == "QInt8"
    loaded = assert_agrees(path, [[normal(n, 3, 12, 12)] for n in (4, 2)], 0.02, not both_signed)
    nodes = loaded.optimized_graph().graph.nodes
    products = [node for node in nodes if isinstance(node.op, Conv | MatMul)]
    assert [is_integer(node.inputs[0].dtype) for node in products] == [True] * 4
