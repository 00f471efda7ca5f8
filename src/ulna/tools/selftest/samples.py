"""Small graphs that between them need every kind of cpu kernel."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ulna.builder import Builder
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT32, Array, Quantization, TensorType
from ulna.ops.attention import Attention
from ulna.ops.blocks import DecodeBlocks
from ulna.ops.control import While
from ulna.ops.indexing import ArgSort
from ulna.ops.reduction import Cumulative


def _weights(*shape: int) -> Array:
    """Scaled so that a layer's outputs are about as large as its inputs."""
    normal = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return normal / np.float32(np.sqrt(np.prod(shape[1:])))


def convolutions() -> Graph:
    b = Builder()
    x = b.conv(b.input("x", [1, 56, 56, 3]), _weights(64, 3, 3, 3), strides=2, padding="same")
    x = b.conv(b.relu(x), _weights(64, 3, 3, 64), padding="same")
    x = b.hard_swish(b.conv(x, _weights(384, 1, 1, 64)))
    x = b.depthwise_conv(x, _weights(1, 3, 3, 384) * 20, padding="same")
    return b.build(y=b.conv(x, _weights(16, 1, 1, 384)))


def quantized_convolutions(size: int = 20) -> Graph:
    b, activations = Builder(), Quantization("int8", 0.03, -3)

    def weights(*shape: int) -> Value:
        real = _weights(*shape)
        return b.constant(real, quantization=Quantization("int8", float(abs(real).max()) / 127))

    x = b.input("x", [1, size, size, 32], quantization=activations)
    x = b.conv(x, weights(32, 3, 3, 32), padding="same", quantization=activations)
    y = b.depthwise_conv(x, weights(1, 3, 3, 32), padding="same", quantization=activations)
    y = b.conv(
        b.add(x, y, quantization=activations), weights(64, 1, 1, 32), quantization=activations
    )
    return b.build(y=b.sigmoid(y, quantization=Quantization("int8", 1 / 256, -128)))


def matrix_products() -> Graph:
    b = Builder()
    rows, row = b.input("rows", ["n", 96]), b.input("row", [1, 96])
    return b.build(
        constant=b.fully_connected(rows, _weights(50, 96)),
        vector=b.fully_connected(row, _weights(70, 96)),
        variable=b.matmul(rows, b.transpose(rows, [1, 0])),
    )


def block_quantized_product() -> Graph:
    b = Builder()
    codes = np.random.default_rng(0).integers(0, 16, (48, 128), np.uint8)
    stored = (b.constant(each) for each in (codes, _weights(48, 4), np.array(8, np.uint8)))
    weights = b.apply(DecodeBlocks(1, 32), *stored)
    return b.build(y=b.fully_connected(b.input("x", ["n", 128]), weights))


def attention() -> Graph:
    b = Builder()
    keys, values = (b.input(name, [1, 2, "n", 32]) for name in ("keys", "values"))
    many, one = b.input("many", [1, 4, 40, 32]), b.input("one", [1, 4, 1, 32])
    return b.build(*(b.apply(Attention(), queries, keys, values) for queries in (many, one)))


def elementwise() -> Graph:
    b = Builder()
    x = b.input("x", ["n", 19])
    return b.build(
        functions=b.tanh(x) + b.unary("exp", x) * b.unary("sin", x) + b.gelu(x),
        rounded=b.cast(b.unary("floor", x * 8), "int32"),
        # No instruction set has this one, so it calls the C library.
        remainder=b.binary("rem", x * 8, 3.0),
    )


def reductions() -> Graph:
    b = Builder()
    x = b.input("x", [1, 12, 12, 24])
    return b.build(
        softmax=b.softmax(x),
        mean=b.mean(x, [1, 2]),
        pool=b.pool("max", x, 3, padding="same"),
        arg_max=b.arg_max(x),
        cumulative=b.apply(Cumulative("add", 3), x),
    )


def movement() -> Graph:
    b = Builder()
    x = b.input("x", [1, 12, 12, 24])
    order = b.apply(ArgSort(24), x[0, 0, 0])
    return b.build(
        order=order,
        gathered=b.gather(b.transpose(x, [3, 0, 1, 2]), order),
        scattered=b.scatter_nd(x[0, 0, 1], b.reshape(order, [24, 1]), x[0, 0, 2]),
        resized=b.resize(x, [17, 23]),
    )


def detection() -> Graph:
    b = Builder()
    encodings, scores = b.input("encodings", [1, 40, 4]), b.sigmoid(b.input("scores", [1, 40, 3]))
    anchors = abs(_weights(40, 4))
    return b.build(
        *b.detection_post_process(encodings, scores, anchors, classes=3, max_detections=5)
    )


def loop() -> Graph:
    b, types = Builder(), [TensorType((8,), FLOAT32)]
    condition = Graph.trace(lambda x: x[0] < 100, types)
    body = Graph.trace(lambda x: x * 0.5 + x * x + 1, types)
    return b.build(y=b.apply(While(condition, body), b.tanh(b.input("x", [8])) * 0.1))


SAMPLES: dict[str, Callable[[], Graph]] = {
    "convolutions": convolutions,
    "int8 convolutions": quantized_convolutions,
    "matrix products": matrix_products,
    "4-bit weights": block_quantized_product,
    "attention": attention,
    "elementwise": elementwise,
    "reductions": reductions,
    "movement": movement,
    "detection": detection,
    "loop": loop,
}
