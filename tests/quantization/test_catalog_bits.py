"""The catalog's integer-only TFLite models, bit for bit."""

import numpy as np
import pytest

import ulna
from tests.support.backends import BACKENDS, assert_same
from tests.support.resources import catalog, model_path
from ulna.tools.peers import LiteRT

MODELS = [
    "arm_kws_ds_cnn_s_int16",
    "arm_ssd_mobilenet_v3_int8",
    "coral_deeplabv3_mnv2_dm05_uint8",
    "coral_mobilenet_v1_0.25_128_uint8",
    "coral_mobilenet_v2_1.0_224_int8",
    "coral_mobilenet_v2_1.0_224_uint8",
    "coral_movenet_lightning_int8",
    "microwakeword_okay_nabu_int8",
    "mlperf_ad01_int8",
    "mlperf_kws_int8",
    "mlperf_resnet8_int8",
    "mlperf_vww_int8",
    "tflm_micro_speech_int8",
    "tflm_mnist_lstm_int8",
]


def inputs(name):
    rng, arrays = np.random.default_rng(0), []
    for entry in catalog()[f"{name}.tflite"]["inputs"]:
        info = np.iinfo(entry["dtype"])
        arrays.append(rng.integers(info.min, info.max, entry["shape"], info.dtype))
    return arrays


def results(name, backend, rounding):
    """The outputs, and a tensor from before the last layers, which may saturate on noise."""
    graph = ulna.read(model_path(f"{name}.tflite"))
    inner = [n for n, value in graph.tensors.items() if value.node and value.quantization]
    wanted = list(dict.fromkeys([*graph.outputs, inner[len(inner) * 3 // 4]]))
    model = ulna.compile(graph, backends=[backend], rounding=rounding, outputs=wanted)
    return model.run(*inputs(name))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_reference_rounding_gives_litert_bits(name, backend):
    found = results(name, backend, "reference")
    wanted = LiteRT(model_path(f"{name}.tflite"), plain=True).tensors(inputs(name), found)
    for tensor, array in found.items():
        assert_same(array, wanted[tensor], what=tensor)


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "reference"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_nearest_rounding_gives_the_same_bits_on_every_backend(name, backend):
    wanted = results(name, "reference", "nearest")
    for tensor, array in results(name, backend, "nearest").items():
        assert_same(array, wanted[tensor], what=tensor)
