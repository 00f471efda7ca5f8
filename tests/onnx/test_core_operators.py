"""Movement, contractions, integers and recurrence, in forms that the node cases leave out."""

import itertools

import numpy as np
import pytest

import ulna
from tests.support.onnx_operator import Operator, integers, normal, stored
from tests.support.onnx_text import load, parsed
from ulna.ir.contents import all_nodes
from ulna.ops.contraction import MatMul
from ulna.ops.indexing import Scatter
from ulna.ops.reduction import Reduce

IMAGE = normal(2, 4, 7, 9)
LAST = 2**63 - 1


def shapes():
    yield Operator("Reshape", 7, IMAGE, stored([0, -1, 3]))
    yield Operator("Reshape", 14, IMAGE, np.int64([0, -1, 3]))
    yield Operator("Reshape", 14, normal(0, 3), stored([3, 0]), allowzero=1)
    yield Operator("Shape", 15, IMAGE, start=-3, end=-1)
    yield Operator("Size", 7, IMAGE)
    yield Operator("Flatten", 11, IMAGE, axis=-1)
    yield Operator("Squeeze", 7, normal(1, 3, 1, 2), axes=[2])
    yield Operator("Squeeze", 13, normal(1, 3, 1, 2))
    yield Operator("Unsqueeze", 11, IMAGE, axes=[-1, 0])
    yield Operator("Unsqueeze", 13, IMAGE, np.int64([5, 1]))
    yield Operator("Expand", 8, normal(3, 1), stored([2, 1, 4]))
    yield Operator("Expand", 8, normal(3, 1), np.int64([2, 1, 4]))
    yield Operator("Range", 11, np.array(9), stored(-3), stored(-4))
    yield Operator("Range", 11, *(np.array(n, np.float32) for n in (0.5, 2, 0.25)))


def movement():
    yield Operator("Slice", 7, IMAGE, starts=[1, -5], ends=[1000, -1], axes=[1, 3])
    for start, end, step in ((-1, -LAST, -1), (-100, -LAST, -2), (5, 2, 1), (1, LAST, LAST)):
        yield Operator("Slice", 13, IMAGE, *(stored([n]) for n in (start, end, -1, step)))
    yield Operator("Slice", 13, IMAGE, np.int64([-4]), np.int64([LAST]), stored([2]))
    yield Operator("Split", 7, IMAGE, axis=3, split=[2, 0, 7], outputs=3)
    yield Operator("Split", 13, IMAGE, axis=1, outputs=2)
    yield Operator("Split", 18, IMAGE, axis=2, num_outputs=3, outputs=3)
    yield Operator("Concat", 11, IMAGE, normal(2, 0, 7, 9), IMAGE, axis=-3)
    yield Operator("Tile", 7, IMAGE, stored([2, 1, 1, 3]))
    yield Operator("Pad", 7, IMAGE, pads=[0, 0, 1, 2, 0, 0, 3, 0], value=1.5)
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield Operator("Pad", 19, IMAGE, stored([2, 3, 1, -2]), None, stored([-1, 2]), mode=mode)
    yield Operator("Pad", 13, IMAGE, stored([0, 0, 1, 2, 0, 1, 3, 0]), normal())
    yield Operator("DepthToSpace", 11, IMAGE, blocksize=2, mode="CRD")
    yield Operator("ReverseSequence", 10, IMAGE, np.int64([3, 1]), batch_axis=0, time_axis=1)


def indexing():
    yield Operator("Gather", 7, IMAGE, stored(-2), axis=2)
    yield Operator("Gather", 13, IMAGE, integers(-9, 9, 3, 5), axis=-1)
    yield Operator("GatherElements", 11, IMAGE, integers(-7, 7, 1, 3, 5, 9), axis=2)
    yield Operator("GatherND", 12, IMAGE, stored(integers(-4, 4, 2, 5, 2)), batch_dims=1)
    yield Operator(
        "ScatterND", 18, IMAGE, stored([[1, 2], [1, 2]]), normal(2, 7, 9), reduction="add"
    )
    yield Operator("NonZero", 9, integers(0, 2, 3, 5))
    yield Operator("Compress", 11, IMAGE, integers(0, 2, 6, dtype=bool), axis=-2)
    yield Operator("Unique", 11, integers(0, 5, 20), sorted=0, outputs=4)


def contractions():
    weights, bias = stored(normal(6, 2, 3, 2)), stored(normal(6))
    for padding in ("SAME_UPPER", "SAME_LOWER", "VALID"):
        yield Operator("Conv", 11, IMAGE, weights, bias, group=2, strides=[2, 3], auto_pad=padding)
    yield Operator("Conv", 7, IMAGE, weights, group=2, dilations=[2, 3], pads=[0, 1, 2, 3])
    yield Operator("Conv", 11, normal(2, 3, 17), stored(normal(5, 3, 4)), strides=[3], pads=[2, 1])
    yield Operator("Conv", 11, normal(1, 2, 4, 5, 6), stored(normal(3, 2, 2, 3, 2)))
    for form in (
        {"pads": [1, 0, 2, 1], "output_padding": [1, 2]},
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"output_shape": [14, 25]},
        {"dilations": [2, 1]},
    ):
        weights = stored(normal(4, 3, 3, 4))
        yield Operator("ConvTranspose", 11, IMAGE, weights, bias, group=2, strides=[2, 3], **form)
    for c in (None, normal(), normal(5), normal(1, 5), normal(3, 1), normal(3, 5)):
        yield Operator("Gemm", 11, normal(3, 4), stored(normal(5, 4)), c, transB=1)
    yield Operator("Gemm", 7, normal(4, 3), normal(4, 5), normal(5), transA=1, alpha=0.5, beta=2.0)
    yield Operator("MatMul", 9, integers(-9, 9, 2, 1, 3, 4), integers(-9, 9, 5, 4, 6))


def recurrent():
    def operands(gates, directions, states):
        sizes = ((gates * 6, 5), (gates * 6, 6), (gates * 12,))
        weights = [stored(normal(directions, *size) / 2) for size in sizes]
        lengths = np.int32([7, 2, 4])
        return normal(7, 3, 5), *weights, lengths, *[normal(directions, 3, 6)] * states

    for direction, count in (("forward", 1), ("reverse", 1), ("bidirectional", 2)):
        common = {"direction": direction, "hidden_size": 6}
        yield Operator("RNN", 7, *operands(1, count, 1), outputs=2, **common)
        yield Operator("LSTM", 7, *operands(4, count, 2), outputs=3, **common)
        for late in (0, 1):
            yield Operator(
                "GRU", 7, *operands(3, count, 1), outputs=2, linear_before_reset=late, **common
            )
    peepholes = stored(normal(1, 18))
    for form in (
        {"clip": 0.5},
        {"input_forget": 1},
        {
            "activations": ["HardSigmoid", "Softsign", "Relu"],
            "activation_alpha": [0.3],
            "activation_beta": [0.4],
        },
        {
            "activations": ["Sigmoid", "LeakyRelu", "ScaledTanh"],
            "activation_alpha": [0.1, 2.0],
            "activation_beta": [0.7],
        },
    ):
        yield Operator("LSTM", 14, *operands(4, 1, 2), peepholes, outputs=3, hidden_size=6, **form)


def codes(*shape, dtype=np.uint8):
    return integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, *shape, dtype=dtype)


def weights_of(*shape):
    """Of seven bits, since ONNX Runtime's own sums saturate on CPUs without a dot product."""
    return stored(integers(-63, 64, *shape, dtype=np.int8))


def scale(*sizes, around=0.02):
    return stored(around * (1 + normal(*sizes) ** 2), np.float32)


def encoding(around=0.02, zero=120):
    return scale(around=around), stored(zero, np.uint8)


def integer_operators():
    image, rows, no_zeros = codes(2, 4, 7, 9), codes(2, 3, 8), stored(np.zeros(6), np.int8)
    bias = stored(integers(-999, 999, 6), np.int32)
    for dtype in (np.int8, np.uint8, np.int16):
        zeros = stored(codes(4, dtype=dtype))
        yield Operator("QuantizeLinear", 21, IMAGE, scale(4), zeros)
        yield Operator(
            "DequantizeLinear", 21, codes(2, 4, 3, dtype=dtype), scale(4), zeros, axis=-2
        )
    yield Operator("QuantizeLinear", 10, IMAGE, scale())
    yield Operator("DynamicQuantizeLinear", 11, IMAGE, outputs=3)
    yield Operator("DynamicQuantizeLinear", 11, IMAGE * 0, outputs=3)
    filters = weights_of(6, 2, 3, 3)
    yield Operator(
        *("QLinearConv", 10, image, *encoding(), filters, scale(6), no_zeros, *encoding(0.2), bias),
        group=2,
        pads=[1, 0, 1, 2],
    )
    for zero in (stored(7, np.uint8), codes()):
        yield Operator(
            "ConvInteger", 10, image, stored(codes(6, 4, 3, 3)), zero, codes(), pads=[1] * 4
        )
        yield Operator("MatMulInteger", 10, rows, stored(codes(8, 6)), zero, stored(codes(6)))
        yield Operator("MatMulInteger", 10, codes(8), weights_of(8, 6), zero)
    yield Operator(
        "QLinearMatMul", 10, rows, *encoding(), weights_of(8, 6), scale(6), no_zeros, *encoding(0.1)
    )


def quantizer_operators():
    def microsoft(name, *inputs, **attributes):
        return Operator(f"com.microsoft.{name}", 17, *inputs, **attributes)

    image, rows, no_zeros = codes(2, 4, 7, 9), codes(3, 8), stored(np.zeros(6), np.int8)
    first, second = (image, *encoding()), (codes(4, 1, 9), *encoding(0.03, 7))
    matrix, bias = weights_of(8, 6), stored(integers(-999, 999, 6), np.int32)
    yield microsoft("MatMulInteger16", codes(3, 8, dtype=np.int16), codes(8, 2, dtype=np.int16))
    filters = weights_of(6, 9, 2, 2), scale(6), no_zeros
    yield microsoft("QLinearConv", *first, *filters, *encoding(0.2), bias, channels_last=1)
    yield microsoft("QLinearAdd", *first, *second, *encoding(0.05))
    yield microsoft("QLinearMul", *first, *second, *encoding(0.1))
    yield microsoft("QLinearLeakyRelu", *first, *encoding(), alpha=0.1)
    yield microsoft("QLinearSigmoid", *first, *encoding(0.004, 0))
    yield microsoft(
        "QLinearSoftmax", *first, stored(1 / 256, np.float32), stored(0, np.uint8), axis=1, opset=13
    )
    yield microsoft("QLinearConcat", *encoding(), *first, image, *encoding(0.01), axis=1)
    yield microsoft("QLinearWhere", normal(9) > 0, *first, *second, *encoding())
    for last in (0, 1):
        yield microsoft("QLinearGlobalAveragePool", *first, *encoding(0.005), channels_last=last)
        yield microsoft(
            "QLinearAveragePool", *first, *encoding(), kernel_shape=[2, 3], channels_last=last
        )
    for target, c in itertools.product(
        ((), encoding(0.1)), (bias, integers(-999, 999, 3, 1, dtype=np.int32))
    ):
        yield microsoft(
            "QGemm", rows, *encoding(), matrix, scale(6), no_zeros, c, *target, alpha=0.5
        )
    yield microsoft("DynamicQuantizeMatMul", normal(2, 3, 8), matrix, scale(6), no_zeros, normal(6))
    yield microsoft(
        "MatMulIntegerToFloat", rows, matrix, np.array(0.1, np.float32), scale(6), codes(), no_zeros
    )
    yield microsoft(
        *("QAttention", codes(2, 5, 8), weights_of(8, 24), stored(normal(24)), scale(), scale(24)),
        *(np.int32([5, 3]), codes()),
        num_heads=2,
    )
    for zeros in (None, stored(codes(6, 2)), stored(normal(6, 3) + 8)):
        packed = stored(codes(6, 3, 8))
        yield microsoft(
            "MatMulNBits", normal(2, 40), packed, scale(6, 3), zeros, K=40, N=6, block_size=16
        )
    for kind in (0, 1):
        sizes = {"K": 41, "N": 5, "block_size": 16, "quant_type": kind}
        yield microsoft("MatMulBnb4", normal(2, 41), stored(codes(103)), scale(13), **sizes)
    for zeros in (None, stored(codes(5, 1))):
        table = stored(codes(5, 16))
        yield microsoft(
            "GatherBlockQuantized", table, integers(0, 5, 2, 3), scale(5, 2), zeros, block_size=16
        )
    tables = [stored(codes(*shape)) for shape in ((9, 8), (6, 8), (2, 8), (8,), (8,))]
    yield microsoft(
        *("QEmbedLayerNormalization", *(integers(0, n, 2, 5, dtype=np.int32) for n in (9, 2))),
        *(
            *tables,
            np.ones((2, 5), np.int32),
            *(scale() for _ in tables),
            *(stored(codes()) for _ in tables),
        ),
        outputs=2,
        epsilon=1e-5,
    )


FAMILIES = (shapes, movement, indexing, contractions, recurrent, integer_operators)


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("operator", [one for family in FAMILIES for one in family()], ids=str)
def test_agrees_with_onnx_runtime(operator, symbolic):
    operator.check(symbolic)


@pytest.mark.parametrize("operator", list(quantizer_operators()), ids=str)
def test_a_quantizer_operator_is_within_a_step_of_onnx_runtime(operator):
    for actual, expected in zip(operator.run(), operator.expected(), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        step = 1 if expected.dtype == np.uint8 else 1e-5 * np.abs(expected).max()
        np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=step)


def dtypes_of(kind, operator):
    """Of the results of the `kind` of node that the operator becomes."""
    nodes = all_nodes(operator.load().optimized_graph().graph)
    return {node.output.dtype.name for node in nodes if isinstance(node.op, kind)}


@pytest.mark.parametrize("keeps", [0, 1])
def test_a_quantized_mean_sums_integers(keeps):
    """ONNX Runtime declares this operator, and has no kernel for it."""
    x = codes(2, 6, 5, 9)
    numbers = np.float32(0.02), np.uint8(120), np.float32(0.005), np.uint8(100)
    operands = x, *map(stored, numbers)
    operator = Operator(
        "com.microsoft.QLinearReduceMean", 17, *operands, axes=[1, 3], keepdims=keeps
    )
    steps = (x - 120.0).mean((1, 3), keepdims=bool(keeps)) * 4 + 100
    (actual,) = operator.run()
    assert actual.shape == steps.shape
    np.testing.assert_allclose(actual, steps.clip(0, 255), rtol=0, atol=0.501)
    assert dtypes_of(Reduce, operator) == {"int32"}


@pytest.mark.parametrize(("depth", "size", "product"), [(5, 6, "float32"), (64, 64, "int32")])
def test_a_dynamically_quantized_lstm_is_near_onnx_runtime(depth, size, product):
    """Only weights that are many repay quantizing the activations."""
    step = 0.012 / size**0.5
    operator = Operator(
        *("com.microsoft.DynamicQuantizeLSTM", 17, normal(7, 3, depth)),
        *(weights_of(2, depth, 4 * size), weights_of(2, size, 4 * size)),
        *(stored(normal(2, 8 * size)), *[None] * 4),
        *(scale(2, 4 * size, around=step), stored(np.zeros((2, 4 * size)), np.int8)),
        *(scale(2, around=step), stored([0, 0], np.int8)),
        outputs=3,
        hidden_size=size,
        direction="bidirectional",
    )
    for actual, expected in zip(operator.run(), operator.expected(), strict=True):
        assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)
    assert dtypes_of(MatMul, operator) == {product}


@pytest.mark.parametrize(
    ("operator", "complaint"),
    [
        (Operator("Reshape", 13, IMAGE, stored([5, -1])), "another size"),
        (Operator("Reshape", 13, IMAGE, np.int64([5, -1])), "another size"),
        (Operator("Reshape", 13, IMAGE, np.int64([-2, 9])), "0 or more, not -2"),
        (Operator("Gather", 13, IMAGE, np.int64([2])), "out of range"),
        (Operator("Gather", 13, IMAGE, stored(2)), "ends after"),
        (Operator("Expand", 13, IMAGE, stored([3, 9])), "do not broadcast"),
        (Operator("Slice", 13, IMAGE, *[stored([0, 0])] * 3), "different axes"),
        (Operator("Conv", 11, IMAGE, normal(6, 3, 3, 3)), "channels must match"),
        (Operator("Conv", 11, IMAGE, normal(6, 4, 3, 3), kernel_shape=[2, 2]), "kernel_shape"),
        (Operator("Conv", 11, IMAGE, normal(6, 4, 3, 3), strides=[0, 1]), "positive"),
        (Operator("Transpose", 13, IMAGE, order=[1, 0]), r"attributes \['order'\]"),
        (Operator("Tile", 13, IMAGE, stored([2**20] * 4)), "ULNA_MAX_TENSOR_BYTES"),
        (Operator("Flatten", 13, IMAGE, axis=1.0), "wrong type"),
    ],
    ids=str,
)
def test_a_broken_rule_is_named(operator, complaint):
    with pytest.raises(ulna.UlnaError, match=complaint):
        operator.run()


def test_a_deep_integer_product_with_a_float_result_does_not_wrap():
    a, b = np.full((1, 70_000), 255, np.uint8), stored(np.full((70_000, 2), 127, np.int8))
    (y,) = Operator("com.microsoft.MatMulIntegerToFloat", 17, a, b, *[stored(1, "f")] * 2).run()
    np.testing.assert_allclose(y, 255 * 127 * 70_000, rtol=1e-6)


@pytest.mark.parametrize(("name", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_an_empty_sequence_ends_in_a_zero_state(name, gates):
    weights = stored(normal(1, 3 * gates, 5)), stored(normal(1, 3 * gates, 3))
    inputs = normal(4, 2, 5), *weights, None, np.int32([4, 0]), normal(1, 2, 3)
    Operator(name, 14, *inputs, outputs=2, hidden_size=3).check(symbolic=False)


def test_attention_to_no_keys_gives_zeros():
    text = """attend (float[1, 2, 3, 4] query, float[1, 1, n, 4] keys) => (float[1, 2, 3, 4] y) {
        y = Attention(query, keys, keys)
    }"""
    (y,) = load(parsed(text, 23)).run(normal(1, 2, 3, 4), normal(1, 1, 0, 4)).values()
    np.testing.assert_array_equal(y, np.zeros((1, 2, 3, 4)))


@pytest.mark.parametrize(("width", "indexed_axes"), [(4, 1), (3, 2)])
def test_a_scatter_writes_whole_rows_if_its_index_repeats_along_them(width, indexed_axes):
    proto = parsed(
        f"""g (float[5, 4] x, int64[7, 1] rows, float[7, {width}] updates) => (float[5, 4] y) {{
            shape = Shape(updates)
            indices = Expand(rows, shape)
            y = ScatterElements<reduction = "add">(x, indices, updates)
        }}"""
    )
    model = load(proto)
    x, rows, updates = normal(5, 4), np.int64([[4], [0], [4], [2], [0], [1], [4]]), normal(7, width)
    expected = x.copy()
    np.add.at(expected[:, :width], rows[:, 0], updates)
    np.testing.assert_allclose(model.run(x, rows, updates)["y"], expected, rtol=1e-6, atol=1e-6)
    (scatter,) = (
        node for node in ulna.read(proto.SerializeToString()).nodes if isinstance(node.op, Scatter)
    )
    assert len(scatter.inputs) == 2 + indexed_axes


@pytest.mark.parametrize("dilation", [1, 2])
def test_a_transposed_convolution_with_an_empty_kernel_is_refused(dilation):
    text = f"""g (float[1, 2, 5] x, float[2, 3, 0] w) => (y) {{
        y = ConvTranspose<strides = [2], dilations = [{dilation}]>(x, w)
    }}"""
    with pytest.raises(ulna.ModelError, match="kernel is empty"):
        load(parsed(text))
