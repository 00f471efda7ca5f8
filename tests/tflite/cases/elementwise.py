import numpy as np

from tests.support.tflite_checks import case, fed, weights, x, y
from tests.support.tflite_files import Tensor, options

ACTIVATIONS = ["NONE", "RELU", "RELU6", "RELU_N1_TO_1"]
FLOAT_ONLY = "CEIL COS FLOOR SIN ROUND SQUARE NEG SIGN"
ALSO_QUANTIZED = "ABS ELU EXP HARD_SWISH RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1"


def unary():
    for name in f"{FLOAT_ONLY} {ALSO_QUANTIZED} LOGISTIC TANH".split():
        yield case(name, [x(3, 11, low=-7, high=7)])
    for name in ALSO_QUANTIZED.split():
        yield case(name, [x(3, 11, dtype="qint8")], y("qint8", 2), steps=1)
    for name in ("LOG", "SQRT", "RSQRT"):
        yield case(name, [x(3, 11, low=0.1, high=9)])
        yield case(name, [x(3, 11, dtype="qint8", low=0, high=127)], y("qint8", 3), steps=1)
    yield case("LOGISTIC", [x(30, dtype="quint8")], Tensor((), "uint8", scale=1 / 256), steps=1)
    yield case("TANH", [x(30, dtype="qint8")], Tensor((), "int8", scale=1 / 128), steps=1)
    yield case("ROUND", [fed([-1.5, -0.5, 0.5, 1.5, 2.5], "float32")])
    for name in ("ABS", "NEG", "SIGN"):
        yield case(name, [x(9, dtype="int32")])
    yield case("LOGICAL_NOT", [x(9, dtype="bool")])
    for dtype in ("float32", "qint8", "qint16"):
        yield case(
            "LEAKY_RELU", [x(9, dtype=dtype)], None, options("LeakyRelu", alpha=0.3), steps=1
        )
    for approximate in (False, True):
        yield case("GELU", [x(40)], None, options("Gelu", approximate=approximate))
    yield case("FAKE_QUANT", [x(40)], None, options("FakeQuant", min=-0.7, max=1.5, num_bits=4))


def binary():
    def pair(dtype="float32", **second):
        return [x(2, 1, 5, dtype=dtype), x(3, 1, dtype=dtype, **second)]

    for name, activation in zip(("Add", "Sub", "Mul", "Div"), ACTIVATIONS[::-1], strict=True):
        table = options(name, fused_activation_function=activation)
        yield case(name.upper(), pair(low=1, high=3), None, table)
        yield case(name.upper(), pair("int32", low=1, high=5), None, table)
    for name in ("Add", "Sub", "Mul"):
        table = options(name, fused_activation_function="RELU")
        for dtype in ("qint8", "quint8", "qint16"):
            yield case(name.upper(), pair(dtype), y(dtype, 1.7), table)
        yield case(name.upper(), pair("int64"), None, table)
    yield case("MUL", pair("complex64"), None, options("Mul"))
    for name in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"):
        for dtype in ("float32", "int32", "qint8"):
            yield case(name, pair(dtype))
    for name in ("FLOOR_DIV", "FLOOR_MOD"):
        for dtype in ("float32", "int32", "int8"):
            yield case(name, [x(4, 5, dtype=dtype), fed([-3, 2, 7, -2, 5], dtype)])
    yield case("POW", [x(2, 5, low=0.1, high=3), x(5)])
    yield case("POW", pair("int32", low=0, high=4))
    yield case("ATAN2", [x(2, 5), x(2, 5)])
    for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        for dtype in ("float32", "int64"):
            yield case(name, [fed([[1], [2]], dtype), fed([1, 2, 3], dtype)], y("bool"))
    yield case("LESS", pair("qint8"), y("bool"))
    for name in ("LOGICAL_AND", "LOGICAL_OR"):
        yield case(name, pair("bool"))
    yield case("BITWISE_XOR", pair("uint16"))
    yield case("RIGHT_SHIFT", [x(2, 5, dtype="int8"), fed([-1, 0, 3, 8, 100], "int8")])
    yield case("PRELU", [x(1, 2, 3, 4), weights(1, 1, 4)])
    yield case("PRELU", [x(1, 2, 3, 4, dtype="qint8"), x(4, dtype="qint8")], steps=1)
    yield case("ADD_N", [x(2, 3), x(2, 3), x(2, 3)])
    yield case("SELECT", [x(3, dtype="bool"), x(3, 3), x(3, 3)], y())
    yield case(
        "SELECT_V2", [x(3, dtype="bool"), x(3, 3, dtype="qint8"), x(1, dtype="qint8")], y("qint8")
    )


def conversions():
    for old, new in [
        ("float32", "int32"),
        ("float32", "bool"),
        ("float32", "float16"),
        ("float32", "complex64"),
        ("complex64", "float32"),
        ("quint8", "float32"),
        ("int64", "int16"),
        ("bool", "int32"),
    ]:
        yield case("CAST", [x(2, 5, dtype=old)], y(new))
    for old, new, shape in [
        ("float32", "int32", [3]),
        ("uint32", "int8", [3]),
        ("int16", "int64", [3, 4]),
    ]:
        yield case("BITCAST", [x(*shape, dtype=old)], y(new))
    for dtype in ("qint8", "quint8", "qint16"):
        yield case("QUANTIZE", [x(40)], y(dtype, 0.8))
        yield case("QUANTIZE", [x(40, dtype="qint8")], y(dtype, 0.8))
        yield case("DEQUANTIZE", [x(40, dtype=dtype)], y())
    yield case("QUANTIZE", [x(40, dtype="qint16")], Tensor((), "int32", scale=1e-5))
    yield case("QUANTIZE", [x(9, dtype="float16")], y("qint8"))
    yield case("DEQUANTIZE", [x(9, dtype="float16")], y())
    per_row = {"scale": [0.1, 0.02], "zero_point": [1, -4]}
    yield case("QUANTIZE", [x(2, 9)], Tensor((2, 9), "int8", **per_row))
    yield case("DEQUANTIZE", [Tensor(data=np.int8([[1, -9, 4], [7, 0, 90]]), **per_row)], y())


CASES = [*unary(), *binary(), *conversions()]
