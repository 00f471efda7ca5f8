"""Kinds of fault that other engines' users met, each with its right value worked out by hand."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import ulna
from tests.operators.oracles import as_array, naive
from tests.support import onnx_operator, tflite_files
from tests.support.backends import WITH_GPU, assert_same, run
from tests.support.gpu import require_gpu
from tests.support.tflite_files import Operator, Subgraph, Tensor, one_operator, options
from ulna.backends.cpu.isa.registry import available as instruction_sets
from ulna.ir.dims import symbol
from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.ir.types import FLOAT32, INT8, TensorType
from ulna.ops.contraction import Conv, MatMul
from ulna.ops.elementwise import unary
from ulna.ops.movement import iota, pad


class Engine:
    """One backend, with no other to fall back on."""

    def __init__(self, backend, **options):
        if backend == "gpu":
            require_gpu()
        self.backend, self.options = backend, options

    def model(self, source, **options):
        make = ulna.compile if isinstance(source, Graph) else ulna.load
        return make(source, backends=[self.backend], cache_dir=False, **self.options, **options)

    def __call__(self, source, *arrays, **options):
        (result,) = self.model(source, **options).run(*arrays).values()
        return result


@pytest.fixture(params=WITH_GPU)
def engine(request):
    return Engine(request.param)


@pytest.fixture(params=[*(name for name in WITH_GPU if name != "cpu"), *instruction_sets()])
def every_isa(request):
    """Each backend, and the cpu backend on each instruction set that this machine can run."""
    name = request.param
    return Engine(name) if name in WITH_GPU else Engine("cpu", isa=name)


def ramp(*shape, dtype=np.float32):
    return np.arange(1, math.prod(shape) + 1).reshape(shape).astype(dtype)


def convolution(name, x, weights, bias, result=None, **fields):
    kind = "Conv2D" if name == "CONV_2D" else "DepthwiseConv2D"
    settings = options(kind, stride_h=1, stride_w=1, **fields)
    return one_operator(name, [x, weights, bias], [result or Tensor()], settings)


@pytest.mark.parametrize("name", ["CONV_2D", "DEPTHWISE_CONV_2D"])
@pytest.mark.parametrize(("down", "across"), [(2, 2), (1, 3), (4, 2)])
def test_dilation_is_not_ignored(engine, name, down, across):
    image, wanted = np.zeros((2, 1, 9, 9, 1), np.float32)
    image[0, 4, 4] = 1
    for row, column in np.ndindex(3, 3):
        wanted[0, 4 + (1 - row) * down, 4 + (1 - column) * across] = 3 * row + column + 1
    steps = {"dilation_h_factor": down, "dilation_w_factor": across}
    file = convolution(name, Tensor(image.shape), ramp(1, 3, 3, 1), None, padding="SAME", **steps)
    assert_same(engine(file, image), wanted)


# Where each of seven outputs is read in an input of three.
PLACES = {
    "asymmetric": [Fraction(3 * n, 7) for n in range(7)],
    "half_pixel": [Fraction(3 * n - 2, 7) for n in range(7)],
    "pytorch_half_pixel": [Fraction(3 * n - 2, 7) for n in range(7)],
    "half_pixel_symmetric": [Fraction(3 * n - 2, 7) for n in range(7)],
    "align_corners": [Fraction(n, 3) for n in range(7)],
}
ROUNDINGS = {"floor": math.floor, "ceil": math.ceil, "round_prefer_floor": round, None: float}


def resized_ramp(convention, rounding):
    """A ramp is linear, so reading it at a place gives the ramp's formula there."""
    places = np.clip([rounding(place) for place in PLACES[convention]], 0, 2)
    return (1 + 3 * places[:, None] + places).astype(np.float32)


@pytest.mark.parametrize("convention", PLACES)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_onnx_resize_conventions(engine, convention, rounding):
    mode = {"mode": "nearest", "nearest_mode": rounding} if rounding else {"mode": "linear"}
    x, size = ramp(1, 1, 3, 3), onnx_operator.stored([1, 1, 7, 7])
    operator = onnx_operator.Operator(
        "Resize", 19, x, None, None, size, coordinate_transformation_mode=convention, **mode
    )
    wanted = resized_ramp(convention, ROUNDINGS[rounding])
    assert_same(engine(operator.model(), x)[0, 0], wanted, ulps=4)


@pytest.mark.parametrize("convention", ["asymmetric", "half_pixel", "align_corners"])
@pytest.mark.parametrize("method", ["Bilinear", "NearestNeighbor"])
def test_tflite_resize_conventions(engine, convention, method):
    name = "RESIZE_BILINEAR" if method == "Bilinear" else "RESIZE_NEAREST_NEIGHBOR"
    corners, centres = convention == "align_corners", convention == "half_pixel"
    settings = options(f"Resize{method}", align_corners=corners, half_pixel_centers=centres)
    file = one_operator(name, [Tensor((1, 3, 3, 1)), [7, 7]], [Tensor()], settings)
    rounding = float if method == "Bilinear" else round if corners or centres else math.floor
    assert_same(engine(file, ramp(1, 3, 3, 1))[0, ..., 0], resized_ramp(convention, rounding), 4)


@pytest.mark.parametrize(("channels", "multiplier"), [(1, 32), (3, 2), (17, 3)])
def test_a_depth_multiplier_orders_its_channels(engine, channels, multiplier):
    x, weights = ramp(1, 3, 3, channels), ramp(1, 3, 3, channels * multiplier)
    settings = {"padding": "VALID", "depth_multiplier": multiplier}
    file = convolution("DEPTHWISE_CONV_2D", Tensor(x.shape), weights, None, **settings)
    wanted = [(x[..., n // multiplier] * weights[..., n]).sum() for n in range(weights.shape[-1])]
    assert engine(file, x).ravel().tolist() == wanted


@pytest.mark.parametrize("target", [[3, 4], [-1, 4]])
@pytest.mark.parametrize("encoding", ["options", "input", "both", "matrix"])
def test_every_encoding_of_a_reshape(engine, target, encoding):
    inputs = {"options": [], "matrix": [[target]]}.get(encoding, [target])
    settings = options("Reshape", new_shape=target) if encoding in ("options", "both") else None
    file = one_operator("RESHAPE", [Tensor((2, 6)), *inputs], [Tensor((3, 4))], settings)
    assert_same(engine(file, ramp(2, 6)), ramp(3, 4))


@pytest.mark.parametrize("source", ["float16", "input"])
def test_weights_that_are_not_stored_constants(engine, source):
    x, weights, bias = ramp(1, 2, 2, 3), ramp(5, 1, 1, 3) / 4, ramp(5)
    tensors = [Tensor(weights.shape), Tensor(bias.shape)]
    halves = [array.astype(np.float16) for array in (weights, bias) if source == "float16"]
    operators = [Operator("DEQUANTIZE", [a], [t]) for a, t in zip(halves, tensors, strict=False)]
    settings = options("Conv2D", stride_h=1, stride_w=1)
    operators.append(Operator("CONV_2D", [Tensor(x.shape), *tensors], [Tensor()], settings))
    given = [] if halves else [weights, bias]
    found = engine(tflite_files.write(Subgraph(operators)), x, *given)
    assert_same(found, x @ weights[:, 0, 0].T + bias)


def scaled_int8(engine, scale, output_scale, **options):
    """Each int8 number through a 1x1 convolution whose 19 weights are 1, and its rescale."""
    x = np.arange(-128, 128, dtype=np.int8).reshape(1, 16, 16, 1)
    weights = Tensor(data=np.ones((19, 1, 1, 1), np.int8), scale=scale)
    bias = Tensor(data=np.zeros(19, np.int32), scale=scale * scale)
    result = Tensor(dtype="int8", scale=output_scale)
    file = convolution("CONV_2D", Tensor(x.shape, "int8", scale=scale), weights, bias, result)
    return engine(file, x, **options).reshape(256, 19).T.tolist()


def test_ties_round_alike_on_every_backend(every_isa):
    numbers = range(-128, 128)
    assert scaled_int8(every_isa, 0.5, 2) == [[round(n / 8) for n in numbers]] * 19
    # LiteRT's reference kernels halve with ties up, and then quarter with ties away from zero.
    halves = [(n + 1) // 2 for n in numbers]
    twice_rounded = [int(n / 4 + math.copysign(0.5, n)) for n in halves]
    assert scaled_int8(every_isa, 0.5, 2, rounding="reference") == [twice_rounded] * 19


@pytest.mark.parametrize("rounding", ["nearest", "reference"])
def test_a_rescale_above_one_saturates(every_isa, rounding):
    # The float32 nearest 0.1 is a little more, so LiteRT's multiplier is just short of 2.5.
    factor = Fraction(5, 2) if rounding == "nearest" else Fraction(1, 4) / Fraction(0.10000000149)
    wanted = [min(max(round(n * factor), -128), 127) for n in range(-128, 128)]
    assert scaled_int8(every_isa, 0.5, 0.1, rounding=rounding) == [wanted] * 19


def test_the_memory_of_inputs_and_results_is_not_reused(engine):
    graph = Graph.trace(lambda x: unary("abs", -x) * 3 + 1, [TensorType((70,), FLOAT32)])
    model, x = engine.model(graph), ramp(70)
    (first,), (second,) = (model.run(x).values() for _ in range(2))
    model.run(-2 * x)
    assert_same(x, ramp(70))
    assert_same(np.stack([first, second]), np.stack([ramp(70) * 3 + 1] * 2))


def test_nothing_is_stale_after_a_resize(engine):
    def network(x):
        sums = Conv((1,), ((1, 0),), (1,))(
            pad(x, ((0, 0), (0, 1), (0, 0))), constant(ramp(1, 3, 1))
        )
        return sums + iota(x.shape[1], FLOAT32, 1)

    model = engine.model(Graph.trace(network, [TensorType((1, symbol("n"), 1), FLOAT32)]))
    for length in (9, 4, 9, 4, 4, 4, 30, 4, 1):
        x = ramp(length) + length
        wanted = np.correlate(np.pad(x, 1), [1, 2, 3]) + np.arange(length)
        (found,) = model.run(x.reshape(1, -1, 1)).values()
        assert found.ravel().tolist() == wanted.tolist()


def test_int8_weights_between_float_layers(engine):
    # Whole numbers up to 127 survive the layer's own quantizing of its input.
    x = np.array([[-127, 3, 50, 0, 127, -9]], np.float32)
    stored = (ramp(5, 6) * 8 - 125).astype(np.int8)
    before, after = Tensor(x.shape), Tensor((1, 5))
    dense = [before, Tensor(data=stored, scale=0.25), ramp(5)]
    operators = [
        Operator("NEG", [Tensor(x.shape)], [before]),
        Operator("FULLY_CONNECTED", dense, [after], options("FullyConnected")),
        Operator("ABS", [after], [Tensor()]),
    ]
    found = engine(tflite_files.write(Subgraph(operators)), x)
    assert_same(found, np.abs(-x @ stored.T * 0.25 + ramp(5)), ulps=4)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("kind", ["product", "dense", "depthwise"])
def test_integer_products_do_not_saturate(every_isa, kind, stored):
    weights = np.array([[127] * 64, [-128] * 64], np.int8)
    op, shape, weights = {
        "product": (MatMul(), (1, 64), weights.T),
        "dense": (Conv((1, 1), ((0, 0),) * 2, (1, 1)), (1, 2, 2, 16), weights.reshape(2, 2, 2, 16)),
        "depthwise": (
            Conv((1, 1), ((0, 0),) * 2, (1, 1), 2),
            (1, 8, 8, 2),
            weights.reshape(2, 8, 8, 1),
        ),
    }[kind]
    arrays = [np.full(shape, 255, np.uint8), *([] if stored else [weights])]
    types = [TensorType(array.shape, array.dtype) for array in arrays]
    graph = Graph.trace((lambda x: op(x, constant(weights))) if stored else op, types)
    assert every_isa(graph, *arrays).ravel().tolist() == [2_072_640, -2_088_960]


@pytest.mark.parametrize("opset", [7, 11, 19, 22])
@pytest.mark.parametrize("pads", [(0, 1, 2, 0), (2, 0, 1, 2)])
def test_an_average_counts_each_edges_own_padding(engine, opset, pads):
    x, (top, left, bottom, right) = ramp(1, 1, 4, 5), pads
    attributes = {"kernel_shape": [3, 3], "pads": pads, "count_include_pad": 1}
    file = onnx_operator.Operator("AveragePool", opset, x, **attributes).model()
    padded = np.pad(x[0, 0], ((top, bottom), (left, right)))
    wanted = np.lib.stride_tricks.sliding_window_view(padded, (3, 3)).sum((2, 3)) / 9
    assert_same(engine(file, x)[0, 0], wanted, ulps=2)


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_accumulator_is_wide(engine, precision, dtype):
    weights = np.tile(np.repeat([8, -8], 256), (19, 1, 1, 1)).astype(dtype)
    op, x = Conv((1, 1), ((0, 0),) * 2, (1, 1)), np.full((1, 3, 3, 512), 40, dtype)
    graph = Graph.trace(lambda x: op(x, constant(weights)), [TensorType(x.shape, x.dtype)])
    assert_same(engine(graph, x, precision=precision), np.zeros((1, 3, 3, 19), dtype))


@pytest.mark.parametrize("backend", WITH_GPU)
@pytest.mark.parametrize("dtype", [FLOAT32, INT8], ids=str)
@pytest.mark.parametrize("depthwise", [False, True])
def test_leftover_tiles(backend, dtype, depthwise):
    rng = np.random.default_rng(0)
    for width, channels in zip(range(3, 20), itertools.cycle([7, 9, 15, 17, 31, 33, 63, 65])):
        op = Conv((1, 1), ((0, 0),) * 2, (1, 1), channels if depthwise else 1)
        shapes = (
            (1, 4, width, channels),
            (channels, *((3, 3, 1) if depthwise else (1, 1, channels))),
        )
        x, weights = (rng.integers(-128, 128, shape).astype(dtype) for shape in shapes)
        given = [TensorType(x.shape, dtype)]
        graph = Graph.trace(lambda x, op=op, weights=weights: op(x, constant(weights)), given)
        (found,) = run(graph, [x], backend)
        assert_same(found, as_array(naive(op, x, weights), found.dtype), what=f"width {width}")
