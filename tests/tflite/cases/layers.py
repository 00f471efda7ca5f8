import itertools

import numpy as np

from tests.support.tflite_checks import case, numbers, typed, weights, x, y
from tests.support.tflite_files import Tensor, options

KINDS = ["float32", "qint8", "quint8", "qint16"]
PADDINGS = ["SAME", "VALID"]


def parameters(kind, shape, axis=0):
    """Weights and a bias for an input of `kind`; "hybrid" is int8 weights for floats."""
    channels = shape[axis]
    if kind == "float32":
        return weights(*shape), weights(channels)
    if kind == "quint8":
        scale = 0.004
        filters = Tensor(data=numbers(shape, "uint8"), scale=scale, zero_point=131)
    else:
        scale = np.linspace(0.002, 0.005, channels)
        filters = Tensor(data=numbers(shape, "int8", -127, 127), scale=scale, axis=axis)
    if kind == "hybrid":
        return filters, weights(channels)
    bias = numbers([channels], "int64" if kind == "qint16" else "int32", -3000, 3000)
    return filters, Tensor(data=bias, scale=scale * typed(kind)["scale"])


def window(kind, padding, **fields):
    return options(kind, **{"padding": padding, "stride_h": 2, "stride_w": 1, **fields})


def convolutions():
    dilated = {"dilation_h_factor": 1, "dilation_w_factor": 2, "fused_activation_function": "RELU6"}
    for kind, padding in itertools.product(KINDS, PADDINGS):
        image, result = x(2, 6, 7, 3, dtype=kind), y(kind, 2)
        table = window("Conv2D", padding, **dilated)
        yield case("CONV_2D", [image, *parameters(kind, (5, 3, 2, 3))], result, table)
        table = window("DepthwiseConv2D", padding, depth_multiplier=2, **dilated)
        yield case("DEPTHWISE_CONV_2D", [image, *parameters(kind, (1, 3, 2, 6), 3)], result, table)
        shape = [2, 12, 7, 5] if padding == "SAME" else [2, 14, 8, 5]
        filters, bias = parameters(kind, (5, 3, 2, 3))
        table = window("TransposeConv", padding, fused_activation_function="RELU")
        yield case("TRANSPOSE_CONV", [shape, filters, image, bias], result, table)
    image, same = x(1, 5, 5, 4), window("Conv2D", "SAME")
    yield case("CONV_2D", [image, *parameters("float32", (6, 3, 3, 2))], y(), same)
    yield case("CONV_2D", [image, x(6, 3, 3, 4), x(6)], y(), same)
    table = window("Conv2D", "SAME")
    yield case("CONV_2D", [image, *parameters("hybrid", (6, 3, 3, 4))], y(), table, error=0.02)
    table = window("DepthwiseConv2D", "SAME", depth_multiplier=1)
    hybrid = parameters("hybrid", (1, 3, 3, 4), 3)
    yield case("DEPTHWISE_CONV_2D", [image, *hybrid], y(), table, error=0.02)
    table = window("TransposeConv", "SAME", stride_w=2)
    yield case("TRANSPOSE_CONV", [[1, 9, 10, 2], weights(2, 4, 1, 4), image], y(), table)
    for padding in PADDINGS:
        volume, table = x(1, 4, 5, 6, 2), window("Conv3D", padding, stride_d=1, dilation_d_factor=2)
        yield case("CONV_3D", [volume, weights(2, 3, 2, 2, 3), weights(3)], y(), table)
        shape = [1, 4, 10, 6, 3] if padding == "SAME" else [1, 6, 11, 7, 3]
        yield case("CONV_3D_TRANSPOSE", [shape, weights(2, 3, 2, 3, 2), volume], y(), table)


def products():
    for kind, keeps in itertools.product(KINDS, (False, True)):
        table = options("FullyConnected", keep_num_dims=keeps, fused_activation_function="RELU")
        inputs = [x(2, 3, 8, dtype=kind), *parameters(kind, (5, 8))]
        yield case("FULLY_CONNECTED", inputs, y(kind, 2), table)
    plain = options("FullyConnected")
    yield case("FULLY_CONNECTED", [x(2, 2, 4), weights(5, 8), None], y(), plain)
    yield case("FULLY_CONNECTED", [x(2, 8), *parameters("hybrid", (5, 8))], y(), plain, error=0.02)
    for left, right in itertools.product((False, True), repeat=2):
        table = options("BatchMatMul", adj_x=left, adj_y=right)
        yield case("BATCH_MATMUL", [x(2, 1, 4, 4), x(3, 4, 4)], y(), table)
    table = options("BatchMatMul", adj_y=True)
    for kind in ("qint8", "qint16"):
        inputs = [x(2, 3, 4, dtype=kind), x(5, 4, dtype=kind)]
        yield case("BATCH_MATMUL", inputs, y(kind, 3), table)


def pools_and_resizes():
    for name, padding in itertools.product(("AVERAGE", "MAX", "L2"), PADDINGS):
        shape = {"filter_height": 3, "filter_width": 2, "fused_activation_function": "RELU_N1_TO_1"}
        for kind in KINDS[: 1 if name == "L2" else None]:
            table = window("Pool2D", padding, **shape)
            yield case(f"{name}_POOL_2D", [x(2, 6, 5, 3, dtype=kind)], None, table)
    unscaled = [x(1, 6, 5, 3, dtype="uint8")]
    yield case(
        "AVERAGE_POOL_2D", unscaled, None, window("Pool2D", "SAME", filter_height=3, filter_width=2)
    )
    yield case("RESIZE_BILINEAR", [*unscaled, [12, 4]], None, options("ResizeBilinear"))
    conventions = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
    for kind, convention in itertools.product(KINDS[:3], conventions):
        inputs = [x(1, 3, 7, 2, dtype=kind), [7, 4]]
        yield case("RESIZE_BILINEAR", inputs, None, options("ResizeBilinear", **convention))
        table = options("ResizeNearestNeighbor", **convention)
        yield case("RESIZE_NEAREST_NEIGHBOR", inputs, None, table)


def normalizations():
    softmax = options("Softmax", beta=0.7)
    yield case("SOFTMAX", [x(2, 3, 9)], None, softmax)
    probabilities = Tensor((), "int8", scale=1 / 256, zero_point=-128)
    yield case("SOFTMAX", [x(2, 9, dtype="qint8")], probabilities, softmax)
    yield case("LOG_SOFTMAX", [x(2, 9)])
    logarithms = Tensor((), "int8", scale=1 / 16, zero_point=127)
    yield case("LOG_SOFTMAX", [x(2, 9, dtype="qint8")], logarithms, steps=1)
    yield case("L2_NORMALIZATION", [x(2, 9)], None, options("L2Norm"))
    units = Tensor((), "int8", scale=1 / 128)
    yield case("L2_NORMALIZATION", [x(2, 9, dtype="qint8")], units, options("L2Norm"), steps=1)
    table = options("LocalResponseNormalization", radius=2, bias=1.5, alpha=0.3, beta=0.6)
    # LiteRT's reference kernel leaves out the window's last element; its default kernel does not.
    yield case("LOCAL_RESPONSE_NORMALIZATION", [x(1, 2, 2, 7)], None, table, reference=False)


CASES = [*convolutions(), *products(), *pools_and_resizes(), *normalizations()]
