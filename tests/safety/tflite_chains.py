"""TFLite models of any number of layers: the twins of the chains in `extremes`."""

import numpy as np

from tests.safety.extremes import noise
from tests.support.tflite_files import Tensor, options, write
from tests.tflite.test_control_flow import subgraph

_WINDOW = {"padding": "SAME", "stride_w": 1, "stride_h": 1}


def _chain(count, block, first, *bodies):
    """`block(add, n, operand)` adds each link's layers, and gives its result."""

    def main(add, x):
        for n in range(count):
            x = block(add, n, x)
        return [x]

    return write(subgraph(main, first), *bodies)


def _convolution(add, n, x, *shape):
    weights, bias = noise(*shape) + n, np.zeros(shape[0], np.float32)
    return add("CONV_2D", x, weights, bias, table=options("Conv2D", **_WINDOW))


def elementwise_chain(count):
    first = Tensor((4, 33))
    return _chain(count // 2, lambda add, n, x: add("TANH", add("ADD", x, first)), first)


def dense_chain(count, width=16):
    def block(add, n, x):
        weights, table = noise(width, width) + n, options("FullyConnected")
        return add("RELU", add("FULLY_CONNECTED", x, weights, None, table=table))

    return _chain(count // 2, block, Tensor((1, width)))


def convolution_chain(count):
    def block(add, n, x):
        return add("RELU", _convolution(add, n, x, 8, 3, 3, 8))

    return _chain(count // 2, block, Tensor((1, 16, 16, 8)))


def quantized_chain(count):
    """Int8 convolutions, depthwise and pointwise by turns."""

    def image(n):
        return Tensor((1, 16, 16, 16), "int8", scale=0.05 + n / 1e6, zero_point=-3)

    def block(add, n, x):
        name, table, shape = (
            ("CONV_2D", options("Conv2D", **_WINDOW), (16, 1, 1, 16)),
            ("DEPTHWISE_CONV_2D", options("DepthwiseConv2D", **_WINDOW), (1, 3, 3, 16)),
        )[n % 2]
        weights = Tensor(data=np.roll(np.int8(200 * noise(*shape)), n), scale=0.01)
        bias = Tensor(data=np.full(16, n, np.int32), scale=x.scale * 0.01)
        return add(name, x, weights, bias, table=table, results=[image(n)])

    return _chain(count, block, image(0))


def forked_chain(count):
    def block(add, n, x):
        left = _convolution(add, n, x, 8, 1, 1, 8)
        pool = options("Pool2D", **_WINDOW, filter_width=3, filter_height=3)
        right = add("MAX_POOL_2D", x, table=pool)
        both = add("CONCATENATION", left, right, table=options("Concatenation", axis=3))
        return add("ADD", _convolution(add, n, both, 8, 1, 1, 16), x)

    return _chain(count // 5, block, Tensor((1, 16, 16, 8)))


def conditional_chain(count):
    def block(add, n, x):
        total = add("SUM", x, [0, 1], table=options("Reducer"))
        flag = add("LESS", total, np.float32(0), dtype="bool")
        return add("IF", flag, x, table=options("If", then_subgraph_index=1, else_subgraph_index=2))

    then = subgraph(lambda add, x: [add("NEG", x)], Tensor((4, 33)))
    otherwise = subgraph(lambda add, x: [add("TANH", x)], Tensor((4, 33)))
    return _chain(count // 5, block, Tensor((4, 33)), then, otherwise)
