"""The pass as a whole, its clean-up rewrites, and the lowerings that no TFLite file reaches."""

import numpy as np
import pytest

import ulna
from tests.quantization.inspection import primitives
from tests.support.backends import BACKENDS, Case, assert_same, check, expected, run
from ulna.ir.dims import symbol
from ulna.ir.graph import Graph, State
from ulna.ir.nodes import Value, constant
from ulna.ir.types import BOOL, FLOAT32, INT32, INT64, Quantization, TensorType
from ulna.ir.verify import verify
from ulna.ops.activations import HardSwish, LeakyRelu
from ulna.ops.contraction import Conv, FullyConnected, MatMul
from ulna.ops.control import If
from ulna.ops.elementwise import Binary, Clamp, Unary
from ulna.ops.indexing import Gather
from ulna.ops.normalization import LogSoftmax, Softmax
from ulna.ops.pooling import Pool
from ulna.ops.quantized import Convert, Reinterpret, dequantize, quantize
from ulna.ops.reduction import Mean
from ulna.ops.resize import Resize
from ulna.passes.quantization import lower_quantization

HELD, OTHER = Quantization("int8", 0.0513, -3), Quantization("int8", 0.0371, 11)
FRACTION = Quantization("int8", 1 / 256, -128)
ROUNDINGS = ["nearest", "reference"]


def traced(function, shape=(2, 16), held=HELD):
    return Graph.trace(function, [TensorType(shape, held.dtype if held else FLOAT32, held)])


def names(graph, rounding="nearest"):
    return [node.op.name for node in primitives(graph, rounding)]


def random_bytes(*shape):
    return np.random.default_rng(len(shape)).integers(-127, 128, shape, np.int8)


def test_no_quantized_type_is_left_in_states_bodies_or_named_tensors():
    x, state = (Value(TensorType((4,), HELD.dtype, HELD)) for _ in range(2))
    flag = Value(TensorType((), BOOL))
    branches = [traced(lambda v, f=f: Unary(f)(v, quantization=HELD), (4,)) for f in ("neg", "abs")]
    total = Binary("add")(If(*branches)(flag, x), state, quantization=HELD)
    outputs = {"raw": Reinterpret(None)(total), "real": Convert()(dequantize(total))}
    states = (State("sum", state, total, np.full(4, -3, np.int8)),)
    graph = Graph({"flag": flag, "x": x}, outputs, states, tensors={"total": total, "x": x})
    lowered = verify(lower_quantization(graph, "nearest"))
    bodies = [b for n in lowered.nodes if isinstance(n.op, If) for b in (n.op.then, n.op.otherwise)]
    assert len(bodies) == 2 and lowered.tensors.keys() == {"total", "x"}
    for part in (lowered, *bodies):
        assert not any(v.quantization for v in (*part.arguments, *part.tensors.values()))
        assert not any(
            n.is_quantized or n.op.name in ("Convert", "Reinterpret") for n in part.nodes
        )
    model, given = ulna.compile(graph), np.array([-3, -1, -8, 120], np.int8)
    assert model.run(np.array(True), given)["raw"].tolist() == [-3, -5, 2, -126]
    assert model.run(np.array(True), given)["raw"].tolist() == [-3, -7, 7, -128]


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_an_activation_becomes_the_bounds_of_the_rescale(rounding):
    weights = constant(random_bytes(3, 16), quantization=Quantization("int8", 0.01))
    graph = traced(lambda x: Clamp(0, 1)(FullyConnected()(x, weights, quantization=OTHER)))
    product, rescale = primitives(graph, rounding)
    assert (product.op.name, rescale.op.bounds) == ("MatMul", (11, 38))


def test_a_tensor_that_is_also_read_unclamped_keeps_its_range():
    def both(x):
        y = quantize(x, OTHER)
        return y, Clamp(0)(y)

    free, clamped = expected(traced(both), [random_bytes(2, 16)])
    assert free.min() < 11 and (clamped == np.maximum(free, 11)).all()


def test_tables_in_a_row_become_one():
    def chain(x):
        return Unary("tanh")(Clamp(0.25)(Unary("sin")(x, quantization=OTHER)), quantization=HELD)

    assert names(traced(chain)) == ["Table"]
    x = random_bytes(2, 16)
    inner = np.maximum(ulna.quantize(np.sin(ulna.dequantize(x, HELD)), OTHER), 18)
    wanted = ulna.quantize(np.tanh(ulna.dequantize(inner, OTHER)), HELD)
    assert_same(expected(traced(chain), [x])[0], wanted)


def test_what_changes_nothing_is_dropped():
    whole, unsigned = Quantization("int8", 1), Quantization("uint8", HELD.scale, 125)
    assert names(traced(lambda x: Unary("floor")(x, quantization=whole), held=whole)) == []
    assert names(traced(lambda x: quantize(x, unsigned))) == ["Recenter"]


@pytest.mark.parametrize("op", [HardSwish(), LeakyRelu(0.2), Unary("abs")])
def test_a_simple_function_needs_no_table(op):
    assert "Table" not in names(traced(lambda x: op(x, quantization=OTHER)))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(("depth", "accumulator"), [(500, INT32), (520, INT64)])
def test_a_16_bit_product_is_as_narrow_as_its_weights_allow(depth, accumulator, rounding):
    held, result = Quantization("int16", 2**-15), Quantization("int16", 2**-5)
    weights = constant(np.full((2, depth), 127), quantization=Quantization("int8", 1 / 127))
    graph = traced(lambda x: FullyConnected()(x, weights, quantization=result), (1, depth), held)
    assert primitives(graph, rounding)[0].output.dtype == accumulator
    (found,) = expected(graph, [np.full((1, depth), -32768, np.int16)], rounding)
    assert found.tolist() == [[-32 * depth] * 2]


@pytest.mark.parametrize("scale", [0.002, 1e-12, 0])
@pytest.mark.parametrize("held", [None, Quantization("int16", 0.01, 5)])
def test_a_bias_on_another_scale_keeps_its_value(scale, held):
    x, real = random_bytes(2, 16), np.array([1.5, -2.25, 0.5], np.float32)
    weights = constant(
        random_bytes(3, 16), quantization=Quantization("int8", [scale, 1e-3, 1e-3], 0, 0)
    )
    bias = constant(ulna.quantize(real, held) if held else real, quantization=held)
    graph = traced(lambda x: FullyConnected()(x, weights, bias, quantization=OTHER))
    sums = ulna.dequantize(x, HELD) @ ulna.dequantize(weights.data, weights.quantization).T + real
    assert np.abs(expected(graph, [x])[0].astype(int) - ulna.quantize(sums, OTHER)).max() <= 1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_weights_with_a_zero_point_for_each_channel_stay_integers(rounding, backend):
    held, x = Quantization("uint8", [1e-3, 2e-3, 5e-4], [3, 128, 250], axis=1), random_bytes(2, 16)
    weights = constant(random_bytes(16, 3).view(np.uint8), quantization=held)
    graph = traced(lambda x: MatMul()(x, weights, quantization=OTHER))
    assert primitives(graph, rounding)[0].output.dtype == INT32
    sums = ulna.dequantize(x, HELD) @ ulna.dequantize(weights.data, held)
    assert_same(run(graph, [x], backend, rounding=rounding)[0], ulna.quantize(sums, OTHER))


def test_a_lookup_decodes_only_the_rows_that_it_takes():
    held = Quantization("int8", np.linspace(0.1, 1, 900), np.arange(900) % 7, axis=0)
    table = constant(random_bytes(900, 100), quantization=held)
    graph = Graph.trace(lambda rows: Gather()(table, rows), [TensorType((3,), INT32)])
    assert (
        max(
            v.type.nbytes
            for node in primitives(graph)
            for v in node.inputs
            if v.data is not None and v.dtype != "int8"
        )
        < 10000
    )
    rows = np.array([899, 0, 5], np.int32)
    assert_same(expected(graph, [rows])[0], ulna.dequantize(table.data, held)[rows])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_symbolic_sizes_give_the_bits_of_fixed_ones(rounding, backend):
    def layers(x):
        window = Pool("average", (3, 2), (1, 2), ((1, 1), (0, 1)), (1, 1))
        return (
            Mean((1, 2))(x, quantization=OTHER),
            window(x, quantization=HELD),
            Softmax(1)(x, quantization=FRACTION),
            Resize((1, 2), (2 * x.shape[1] + 1, 7))(x, quantization=HELD),
        )

    graph = traced(layers, (1, symbol("height", 1), symbol("width", 1), 5))
    runs = [[random_bytes(1, 6, 9, 5)], [random_bytes(1, 1, 2, 5)]]
    check(Case("symbolic", graph, runs), backend, rounding=rounding)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_softmax_over_a_long_flat_row_does_not_overflow(rounding):
    graph = traced(lambda x: Softmax(1)(x, quantization=FRACTION), (1, 9000))
    assert (expected(graph, [np.zeros((1, 9000), np.int8)], rounding)[0] == -128).all()


def test_log_softmax_over_a_long_flat_row_is_the_logarithm_of_its_length():
    result = Quantization("int8", 1 / 16, 127)
    graph = traced(lambda x: LogSoftmax(1)(x, quantization=result), (1, 50000))
    (found,) = expected(graph, [np.zeros((1, 50000), np.int8)])
    assert (found == ulna.quantize(-np.log(50000), result)).all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("op", "shape", "weights", "axis", "on_integers"),
    [
        (FullyConnected(), (2, 3, 256), (256, 256), 0, True),
        (FullyConnected(), (3, 16), (8, 16), 0, False),
        (MatMul(), (2, 3, 256), (2, 256, 128), 2, True),
        (Conv((1, 2), ((1, 1), (0, 1)), (1, 1)), (2, 5, 4, 64), (128, 3, 3, 64), 0, True),
        (Conv((1, 1), ((0, 0), (0, 0)), (1, 1)), (2, 5, 4, 64), (64, 1, 1, 64), 0, True),
        (Conv((1, 1), ((0, 0), (0, 0)), (1, 1)), (2, 5, 4, 16), (96, 1, 1, 16), 0, False),
    ],
)
def test_dynamic_range_weights(op, shape, weights, axis, on_integers, backend):
    rng, count = np.random.default_rng(0), weights[axis]
    held = Quantization("int8", rng.uniform(0.005, 0.02, count), 2, axis)
    stored, bias = random_bytes(*weights), constant(rng.normal(size=count), FLOAT32)
    graph = traced(lambda x: op(x, constant(stored, quantization=held), bias), shape, None)
    (product,) = (n for n in primitives(graph) if isinstance(n.op, Conv | MatMul))
    assert (product.output.dtype == INT32) == on_integers
    x = rng.normal(0.5, 1, shape).astype(np.float32)
    x[0], x[1] = 0, x[1] * 1000
    plain = traced(lambda x: op(x, constant(ulna.dequantize(stored, held)), bias), shape, None)
    for row, wanted in zip(run(graph, [x], backend)[0], expected(plain, [x])[0], strict=True):
        assert np.linalg.norm(row - wanted) <= 0.015 * np.linalg.norm(wanted)
