"""Under reference rounding no fusion or rewrite moves a bit away from LiteRT's result."""

import itertools

import numpy as np
import pytest

import ulna
from tests.quantization.inspection import primitives
from tests.support.backends import assert_same
from tests.support.tflite_checks import load, on_each_backend
from tests.support.tflite_files import Operator, Subgraph, Tensor, options, run_litert, write

BYTES = np.arange(-128, 128, dtype=np.int8)
IMAGE = np.random.default_rng(0).integers(-128, 128, (2, 24, 24, 12), np.int8)
WINDOW = {"padding": "SAME", "stride_h": 1, "stride_w": 2}
POOL = options("Pool2D", filter_height=2, filter_width=3, **WINDOW)
# Stands for the result of the layer before.
X = object()


def tenths(*shape):
    """Round numbers make ties common, so that a sum in another order shows."""
    return np.float32(np.random.default_rng(shape).integers(-3, 4, shape) / 10)


def between_conversions(layers, arrays, scale, source=0.05):
    """DEQUANTIZE of each array, `layers` of (name, operands, options) in a row, and QUANTIZE."""
    stored = [
        Tensor(x.shape, x.dtype, scale=source, zero_point=3 * (x.itemsize == 1)) for x in arrays
    ]
    reals = [Tensor() for _ in arrays]
    operators = [Operator("DEQUANTIZE", [x], [y]) for x, y in zip(stored, reals, strict=True)]
    for name, operands, table in layers:
        given = [t for item in operands for t in (reals if item is X else [item])]
        operators.append(Operator(name, given, reals := [Tensor()], table))
    result = Tensor((), arrays[0].dtype, scale=scale)
    return write(Subgraph([*operators, Operator("QUANTIZE", reals, [result])]))


def assert_litert_bits(data, arrays, backend):
    (found,) = load(data, backend).run(*arrays).values()
    assert_same(found, run_litert(data, arrays, reference=True)[0])


@on_each_backend
@pytest.mark.parametrize(
    "name",
    [
        *("ADD", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE"),
        *("MAXIMUM", "MINIMUM", "PRELU", "FLOOR_DIV", "FLOOR_MOD", "ATAN2"),
    ],
)
def test_a_float_operator_on_every_pair_of_bytes(name, backend):
    table = options(name.title()) if len(name) == 3 else None
    arrays = [x.copy() for x in np.meshgrid(BYTES, BYTES[BYTES != 3])]
    assert_litert_bits(between_conversions([(name, [X], table)], arrays, 0.1), arrays, backend)


FUNCTIONS = {
    **{
        name: [(name, [X], None)]
        for name in (
            *("ABS", "NEG", "SQUARE", "EXP", "SIN", "COS", "TANH", "LOGISTIC", "ELU", "HARD_SWISH"),
            *("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "FLOOR", "CEIL", "ROUND", "SIGN"),
        )
    },
    **{
        name: [("ABS", [X], None), ("ADD", [X, np.float32(0.5)], options("Add")), (name, [X], None)]
        for name in ("LOG", "SQRT", "RSQRT")
    },
    "nothing": [],
    "GELU": [("GELU", [X], options("Gelu"))],
    "LEAKY_RELU": [("LEAKY_RELU", [X], options("LeakyRelu", alpha=0.2))],
    "cube": [("POW", [X, np.float32(3)], None)],
    "third": [("DIV", [X, np.float32(3)], options("Div", fused_activation_function="RELU6"))],
}


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_float_function_of_every_integer_is_a_table(name, dtype):
    x = np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, dtype=dtype)
    step = 0.05 if dtype == "int8" else 0.0002
    data = between_conversions(FUNCTIONS[name], [x], 2 * step, step)
    assert_litert_bits(data, [x], "reference")
    assert [node.op.name for node in primitives(ulna.read(data), "reference")] == ["Table"]


CONV = ("CONV_2D", [X, tenths(16, 3, 3, 12), tenths(16)], options("Conv2D", **WINDOW))
LAYERS = {
    "conv": ([CONV], 0.05),
    "conv and affine": (
        [
            ("MUL", [X, np.float32(0.3)], options("Mul")),
            ("PAD", [X, [[0, 0], [1, 1], [1, 1], [0, 0]]], None),
            CONV,
            ("DIV", [X, np.float32(0.3)], options("Div")),
            ("ADD", [X, tenths(16)], options("Add")),
        ],
        0.05,
    ),
    "depthwise": (
        [
            (
                "DEPTHWISE_CONV_2D",
                [X, tenths(1, 3, 3, 24), tenths(24)],
                options("DepthwiseConv2D", depth_multiplier=2, **WINDOW),
            )
        ],
        0.05,
    ),
    "transposed": (
        [
            (
                "TRANSPOSE_CONV",
                [[2, 24, 48, 5], tenths(5, 3, 3, 12), X, tenths(5)],
                options("TransposeConv", **WINDOW),
            )
        ],
        0.05,
    ),
    "dense": (
        [("FULLY_CONNECTED", [X, tenths(9, 12), tenths(9)], options("FullyConnected"))],
        0.05,
    ),
    "matmul": ([("BATCH_MATMUL", [X, tenths(12, 9)], options("BatchMatMul"))], 0.05),
    "average pool": ([("AVERAGE_POOL_2D", [X], POOL)], 0.05),
    "l2 pool": ([("L2_POOL_2D", [X], POOL)], 0.05),
    "max pool": ([("MAX_POOL_2D", [X], POOL)], 0.1),
    "mean": ([("MEAN", [X, [3]], options("Reducer"))], 0.025),
    "spatial mean": ([("MEAN", [X, [1, 2]], options("Reducer"))], 0.05 / 288),
    "sum": ([("SUM", [X, [2]], options("Reducer"))], 0.3),
    "cumsum": ([("CUMSUM", [X, np.int32(2)], options("Cumsum"))], 0.3),
    "softmax": ([("SOFTMAX", [X], options("Softmax", beta=0.7))], 1 / 256),
    "log softmax": ([("LOG_SOFTMAX", [X], None)], 0.1),
    "l2 norm": ([("L2_NORMALIZATION", [X], options("L2Norm"))], 1 / 128),
    "resize": (
        [("RESIZE_BILINEAR", [X, [40, 48]], options("ResizeBilinear", half_pixel_centers=True))],
        0.05,
    ),
    "hard swish": ([("ADD", [X, tenths(12)], options("Add")), ("HARD_SWISH", [X], None)], 0.01),
}


@on_each_backend
@pytest.mark.parametrize("name", LAYERS)
def test_a_float_layer_sums_in_litert_s_order(name, backend):
    layers, scale = LAYERS[name]
    assert_litert_bits(between_conversions(layers, [IMAGE], scale), [IMAGE], backend)


def test_an_armnn_file_keeps_the_float_operator(tmp_path):
    arrays = [x.copy() for x in np.meshgrid(BYTES, BYTES)]
    data = between_conversions([("MUL", [X], options("Mul"))], arrays, 0.1)
    ulna.write(ulna.read(data), path := tmp_path / "model.armnn")
    (found,) = load(path, "reference").run(*arrays).values()
    assert_same(found, run_litert(data, arrays, reference=True)[0])


@on_each_backend
@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
def test_a_pad_that_is_folded_into_a_pool(name, backend):
    x, padded, y = (Tensor(IMAGE.shape, "int8", scale=0.1, zero_point=5) for _ in range(3))
    table = options("Pool2D", filter_height=2, filter_width=2, **WINDOW | {"padding": "VALID"})
    pad = Operator("PAD", [x, [[0, 0], [1, 1], [1, 1], [0, 0]]], [padded])
    data = write(Subgraph([pad, Operator(name, [padded], [y], table)]))
    assert_litert_bits(data, [IMAGE], backend)


@on_each_backend
def test_a_chain_of_requantizations(backend):
    kinds = [("int8", 0.05), ("uint8", 0.1), ("int16", 0.03), ("int8", 0.06), ("int8", 0.05)]
    tensors = [Tensor([256], dtype, scale=scale) for dtype, scale in kinds]
    steps = [Operator("QUANTIZE", [x], [y]) for x, y in itertools.pairwise(tensors)]
    assert_litert_bits(write(Subgraph(steps)), [BYTES], backend)


def pair_file(name, dtype, scales, table=None):
    a, b, y = (Tensor([5000], dtype, scale=scale) for scale in scales)
    y = y if name in ("ADD", "SUB", "MAXIMUM", "MINIMUM") else Tensor((), "bool")
    info, random = np.iinfo(dtype), np.random.default_rng(0)
    arrays = list(random.integers(info.min, info.max, (2, 5000), dtype))
    return write(Subgraph([Operator(name, [a, b], [y], table)])), arrays


@on_each_backend
@pytest.mark.parametrize("name", ["ADD", "SUB"])
@pytest.mark.parametrize("exponents", [(11, 12, 11), (15, 11, 11), (11, 11, 11)])
@pytest.mark.parametrize("flag", [True, False, None])
def test_an_int16_sum_on_scales_that_are_powers_of_two(name, exponents, flag, backend):
    table = None if flag is None else options(name.title(), pot_scale_int16=flag)
    assert_litert_bits(*pair_file(name, "int16", [2.0**-n for n in exponents], table), backend)


@pytest.mark.parametrize(
    ("name", "dtype", "function"),
    [
        ("MAXIMUM", "int8", np.maximum),
        ("MINIMUM", "uint8", np.minimum),
        ("MAXIMUM", "int16", np.maximum),
        ("LESS", "int16", np.less),
        ("GREATER", "int16", np.greater),
        ("GREATER_EQUAL", "int16", np.greater_equal),
        ("LESS_EQUAL", "int16", np.less_equal),
    ],
)
def test_only_reference_rounding_ignores_the_scales_that_litert_ignores(name, dtype, function):
    data, (a, b) = pair_file(name, dtype, [0.25, 0.5, 0.5])
    assert_litert_bits(data, [a, b], "cpu")
    (found,) = ulna.load(data).run(a, b).values()
    assert np.array_equal(found, np.rint(function(a / 2, b)))
