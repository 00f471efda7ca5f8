import pickle

import numpy as np
import onnx
import pytest

import ulna
from tests.support.gpu import require_gpu
from tests.support.resources import model_path
from ulna.ops.multiply_adds import multiply_adds
from ulna.options import Options
from ulna.runtime import settings
from ulna.tools.graphs import with_shapes
from ulna.tools.performance.profiling import kernel_share


def load(text, weights=None, **options):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')
    random = np.random.default_rng(0)
    for name, shape in (weights or {}).items():
        array = random.normal(0, 0.1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return ulna.load(model.SerializeToString(), **options)


@pytest.fixture(params=["cpu", "reference", "gpu"])
def backend(request):
    if request.param == "gpu":
        require_gpu()
    return request.param


@pytest.mark.parametrize("name", ["words", "kinds", "places"])
def test_a_bad_index_names_its_layer_and_its_input(backend, name):
    """The first two lookups are fused, and the last has the same code as another would."""
    text = """(int64[4] words, int64[4] kinds, int64[4] places) => (float[4, 8] y, float[4, 8] z) {
        [by_words] a = Gather(u, words)
        [by_kinds] b = Gather(v, kinds)
        y = Add(a, b)
        [by_places] z = Gather(w, places)
    }"""
    model = load(text, dict.fromkeys("uvw", (5, 8)), backends=[backend])
    good = {info.name: np.arange(4) for info in model.inputs}
    # The second time is on the path for inputs like earlier ones.
    for _ in range(2):
        with pytest.raises(ulna.InputError) as caught:
            model.run(good | {name: np.int64([0, 7, 1, 2])})
        assert str(pickle.loads(pickle.dumps(caught.value))) == (
            f"index 7 is out of range for an axis of 5 in the layer 'by_{name}' (Gather); "
            f"check the values and shape of the input '{name}'"
        )
        model.run(good)


def test_a_short_attention_mask_is_named(backend):
    text = """(int64[1, n] ids, int64[1, m] attention_mask) => (int64[1, n] y)
        <int64 zero = {0}, int64 one = {1}> {
        shape = Shape(ids)
        length = Gather(shape, one)
        positions = Range(zero, length, one)
        [masking] seen = Gather<axis = 1>(attention_mask, positions)
        y = Mul(ids, seen)
    }"""
    model = load(text, backends=[backend])
    with pytest.raises(ulna.InputError, match=r"axis of 3 .*'masking'.* input 'attention_mask'"):
        model.run(np.ones((1, 4), np.int64), np.ones((1, 3), np.int64))


def test_a_scatter_names_its_layer(backend):
    text = "(float[6] x, int64[2, 1] at) => (float[6] y) { [put] y = ScatterND(x, at, w) }"
    with pytest.raises(ulna.InputError, match=r"index 6 .*'put' \(ScatterND\).*'x', 'at'"):
        load(text, {"w": [2]}, backends=[backend]).run(np.zeros(6, "f"), np.int64([[1], [6]]))


# By the algorithm that each may get: the input's shape, the layer, its weights, its multiply-adds.
LAYERS = {
    "Winograd": ([1, 64, 34, 34], "Conv(x, w)", [64, 64, 3, 3], 32 * 32 * 64 * 64 * 9),
    "a reduction": ([7, 256], "MatMul(x, w)", [256, 1], 7 * 256),
    "phases": ([1, 8, 5, 5], "ConvTranspose<strides=[2, 2]>(x, w)", [8, 4, 3, 3], 25 * 8 * 4 * 9),
    "a loop": ([9, 1, 16], "RNN<hidden_size=16>(x, w, w)", [1, 16, 16], 9 * 2 * 16 * 16),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_profile_counts_the_multiply_adds_that_a_layer_defines(backend, name):
    shape, layer, weights, expected = LAYERS[name]
    dynamic = ", ".join(["n", *map(str, shape[1:])])
    text = f"(float[{dynamic}] x) => (y) {{ y = {layer} }}"
    model = load(text, {"w": weights}, backends=[backend, "reference"])
    kernels = model.profile(np.ones(shape, np.float32), repeats=1)
    assert sum(kernel.multiply_adds for kernel in kernels) == expected


@pytest.mark.parametrize("file", ["mlperf_resnet8_fp32.tflite", "tflm_mnist_lstm_int8.tflite"])
def test_a_profile_adds_up_to_the_models_count(file):
    shapes = {name: (1, *x.shape[1:]) for name, x in ulna.read(model_path(file)).inputs.items()}
    model = ulna.load(model_path(file), input_shapes=shapes)
    kernels = model.profile(*(np.zeros(info.shape, info.dtype) for info in model.inputs), repeats=1)
    graph = with_shapes(ulna.read(model_path(file)), shapes)
    assert sum(kernel.multiply_adds for kernel in kernels) == multiply_adds(graph)


def test_each_kernel_reports_the_threads_that_it_ran_on(monkeypatch):
    monkeypatch.setattr(settings, "usable_cores", lambda: 2)
    text = """(float[512, 512] x, float[4, 16] s) => (y, z) {
        [large] y = MatMul(x, w)
        [small] z = MatMul(s, v)
    }"""
    model = load(text, {"w": [512, 512], "v": [16, 16]}, threads=2)
    kernels = model.profile(np.ones((512, 512), "f"), np.ones((4, 16), "f"), repeats=1)
    gemms = {kernel.layers[0].name: kernel for kernel in kernels if kernel.multiply_adds}
    assert (gemms["large"].threads, gemms["small"].threads) == (2, 1)
    one, two = (kernel_share(gemms["small"], Options(threads=n)) for n in (1, 2))
    assert one == two
