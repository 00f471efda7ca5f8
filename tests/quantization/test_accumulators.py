"""No integer sum wraps, however large its bias or however many its terms."""

import numpy as np
import pytest

import ulna
from tests.quantization.inspection import primitives
from tests.support.backends import BACKENDS, WITH_GPU, expected, run
from tests.support.tflite_files import Tensor, one_operator, options
from ulna.ir.dims import symbol
from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.ir.types import INT32, INT64, Quantization, TensorType
from ulna.ops.contraction import Conv, FullyConnected, MatMul
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.elementwise import Binary
from ulna.ops.normalization import L2Normalize, LogSoftmax, Softmax
from ulna.ops.pooling import Pool
from ulna.ops.recurrent import Svdf
from ulna.ops.reduction import Mean, Reduce

pytestmark = pytest.mark.parametrize("rounding", ["nearest", "reference"])
POINTWISE = (1, 1), ((0, 0), (0, 0)), (1, 1)
LAYERS = {
    "conv": (Conv(*POINTWISE), (4, 1, 1, 8)),
    "depthwise": (Conv(*POINTWISE, 8), (8, 1, 1, 1)),
    "transposed": (ConvTranspose(*POINTWISE), (4, 1, 1, 8)),
    "dense": (FullyConnected(), (4, 8)),
}


def traced(function, *operands):
    """Each operand is a shape and a quantization."""
    return Graph.trace(function, [TensorType(shape, q.dtype, q) for shape, q in operands])


def saturated_bias_file():
    x = Tensor([1, 1, 1, 8], "int8", scale=0.5)
    weights = Tensor(data=np.full((1, 1, 1, 8), 100, np.int8), scale=1e-9)
    bias = Tensor(data=np.int32([2**31 - 1]), scale=0.5e-9)
    table = options("Conv2D", stride_h=1, stride_w=1)
    return one_operator("CONV_2D", [x, weights, bias], [Tensor((), "int8", scale=0.05)], table)


@pytest.mark.parametrize("backend", WITH_GPU)
def test_a_bias_at_the_end_of_int32(backend, rounding):
    graph, x = ulna.read(saturated_bias_file()), np.full((1, 1, 1, 8), 10, np.int8)
    assert run(graph, [x], backend, rounding=rounding)[0].item() == 21
    assert all(node.output.dtype != INT64 for node in primitives(graph, rounding))


@pytest.mark.parametrize("suffix", [".tosa", ".armnn"])
def test_a_written_file_keeps_such_a_bias(suffix, rounding, tmp_path):
    ulna.write(ulna.read(saturated_bias_file()), path := tmp_path / f"model{suffix}")
    (y,) = ulna.load(path, rounding=rounding).run(np.full((1, 1, 1, 8), 10, np.int8)).values()
    assert y.item() == 21


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_result_that_changes_where_int32_ends(layer, backend, rounding):
    """The step is such that a total of 2^31 lies on the tie between 20 and 21."""
    (op, shape), step = LAYERS[layer], 20.5 / 2**31
    signs = np.resize([1, -1], shape[0])
    weights = constant(np.full(shape, 100), quantization=Quantization("int8", step))
    bias = constant(signs * (2**31 - 1), quantization=Quantization("int32", step))
    unit = Quantization("int8", 1)
    graph = traced(lambda x: op(x, weights, bias, quantization=unit), ((2, 1, 1, 8), unit))
    x = np.repeat(np.int8([100, -100]), 8).reshape(2, 1, 1, 8)
    (y,) = run(graph, [x], backend, rounding=rounding)
    assert y[:, 0, 0, :2].tolist() == [[21, -20], [20, -21]]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("op", [FullyConnected(), Conv(*POINTWISE)], ids=lambda op: op.name)
def test_a_deep_layer(op, backend, rounding):
    depth, held = 200_001, Quantization("int8", 1 / 255, -128)
    shape = (2, depth) if op == FullyConnected() else (2, 1, 1, depth)
    stored = np.repeat([127, -127], depth).reshape(shape)
    weights = constant(stored, quantization=Quantization("int8", 1 / 127))
    result = Quantization("int8", depth / 100)
    graph = traced(lambda x: op(x, weights, quantization=result), ((1, 1, 1, depth), held))
    (y,) = run(graph, [np.full((1, 1, 1, depth), 127, np.int8)], backend, rounding=rounding)
    assert y.ravel().tolist() == [100, -100]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_product_of_two_inputs_whose_depth_is_dynamic(backend, rounding):
    depth, held = symbol("depth"), Quantization("int8", 1 / 255, -128)
    graph = traced(
        lambda a, b: MatMul()(a, b, quantization=Quantization("int16", 10)),
        *(((2, 3, depth), held), ((2, depth, 5), held)),
    )
    products = [node for node in primitives(graph, rounding) if isinstance(node.op, MatMul)]
    assert [node.output.dtype for node in products] == [INT32]
    model = ulna.compile(graph, backends=[backend], rounding=rounding, cache_dir=False)
    for size in (70, 0, 100_001):
        a, b = np.full((2, 3, size), 127, np.int8), np.full((2, size, 5), 127, np.int8)
        assert (next(iter(model.run(a, b).values())) == size // 10).all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("width", [600, symbol("width")], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    ("op", "terms"),
    [
        (Mean((1, 2)), 1),
        (Reduce("add", (1, 2)), 360_000),
        (Pool("average", (600, 600), *POINTWISE), 1),
    ],
    ids=["mean", "sum", "pool"],
)
def test_a_reduction_of_a_large_int16_image(op, terms, width, backend, rounding):
    held, result = Quantization("int16", 1), Quantization("int16", terms)
    graph = traced(lambda x: op(x, quantization=result), ((1, 600, width, 2), held))
    x = np.broadcast_to(np.int16([30_000, -30_000]), (1, 600, 600, 2))
    assert run(graph, [x], backend, rounding=rounding)[0].ravel().tolist() == [30_000, -30_000]


@pytest.mark.parametrize(
    ("op", "dtype", "result", "length", "wanted"),
    [
        (Softmax(1), "int8", Quantization("int16", 2**-16, -32768), 16_384, 4 - 32768),
        (Softmax(1), "int16", Quantization("int16", 2**-15), 200_000, 0),
        (LogSoftmax(1), "int8", Quantization("int8", 1 / 16, 127), 50_000, 127 - 173),
        (L2Normalize((1,)), "uint8", Quantization("uint8", 1 / 128, 128), 200_000, 128),
    ],
)
def test_a_normalization_of_a_long_flat_row(op, dtype, result, length, wanted, rounding):
    graph = traced(lambda x: op(x, quantization=result), ((1, length), Quantization(dtype, 0.01)))
    x = np.full((1, length), np.iinfo(dtype).max, dtype)
    assert np.unique(expected(graph, [x], rounding)[0]).tolist() == [wanted]


@pytest.mark.parametrize("backend", BACKENDS)
def test_svdf_with_a_full_memory(backend, rounding):
    held, fraction = Quantization("int8", 1), Quantization("int16", 2**-15)
    features = constant([[127]], quantization=held)
    times = constant(np.full((1, 20), 32767), quantization=fraction)

    def layer(x, state):
        return Svdf(1).apply([x, state, features, times], [held, fraction]).outputs

    arrays = [np.int8([[127]]), np.full((1, 20), 32767, np.int16)]
    graph = traced(layer, ((1, 1), held), ((1, 20), fraction))
    assert run(graph, arrays, backend, rounding=rounding)[0].item() == 20


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("op", [Conv(*POINTWISE), Binary("mul"), Binary("add")], ids=str)
def test_a_tiny_output_scale_saturates(op, backend, rounding):
    held, result = Quantization("int8", 1), Quantization("int8", 1e-8)
    other = constant(np.full((1, 1, 1, 1), 1 if op == Binary("add") else 99), quantization=held)
    graph = traced(lambda x: op(x, other, quantization=result), ((1, 1, 200, 1), held))
    x = np.int8([*range(-110, -10), *range(10, 110)]).reshape(1, 1, 200, 1)
    assert run(graph, [x], backend, rounding=rounding)[0].ravel().tolist() == (
        [-128] * 100 + [127] * 100
    )
