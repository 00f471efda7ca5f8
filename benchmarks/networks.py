"""Well-known architectures with seeded random weights, in the operators that PyTorch exports."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ulna.ir.types import Array


class Network:
    """An ONNX graph under construction. Its methods take and return tensors by name."""

    input = "image"

    def __init__(self, shape: Sequence[int | str]) -> None:
        declared = helper.make_tensor_value_info(self.input, onnx.TensorProto.FLOAT, shape)
        self.graph = helper.make_graph([], "network", [declared], [])
        self.random = np.random.default_rng(0)

    def layer(self, operator: str, *operands: str | Array, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._store(x) for x in operands]
        result = f"{operator}_{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(operator, names, [result], result, **attributes))
        return result

    def weights(self, *shape: int, fan_in: float = 100) -> Array:
        return self.random.standard_normal(shape, np.float32) / math.sqrt(fan_in)

    def model(self, *outputs: str) -> onnx.ModelProto:
        self.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        opsets = [helper.make_opsetid("", 17)]
        model = helper.make_model(self.graph, opset_imports=opsets, ir_version=8)
        return onnx.shape_inference.infer_shapes(model)

    def _store(self, array: Array) -> str:
        name = f"constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return name


def _image(side: int | None) -> tuple[int | str, ...]:
    """The shape of one square image; with None, of a batch of images of any size."""
    return (1, 3, side, side) if side else ("batch", 3, "height", "width")


def vision_transformer(side: int = 224, width: int = 768, depth: int = 12) -> onnx.ModelProto:
    """With the defaults, ViT-B/16."""
    net = Network((1, 3, side, side))
    layer, weights, patch, head = net.layer, net.weights, 16, 64

    def dense(x: str, inputs: int, outputs: int) -> str:
        product = layer("MatMul", x, weights(inputs, outputs, fan_in=inputs))
        return layer("Add", weights(outputs), product)

    def normalized(x: str) -> str:
        return layer("LayerNormalization", x, 1 + weights(width), weights(width))

    def heads(x: str, order: Sequence[int]) -> str:
        split = layer("Reshape", dense(x, width, width), np.array([1, -1, width // head, head]))
        return layer("Transpose", split, perm=order)

    def attention(x: str) -> str:
        scores = layer("MatMul", heads(x, (0, 2, 1, 3)), heads(x, (0, 2, 3, 1)))
        shares = layer("Softmax", layer("Mul", scores, np.float32(head**-0.5)))
        mixed = layer("MatMul", shares, heads(x, (0, 2, 1, 3)))
        joined = layer("Transpose", mixed, perm=(0, 2, 1, 3))
        return dense(layer("Reshape", joined, np.array([1, -1, width])), width, width)

    def gelu(x: str) -> str:
        gate = layer("Add", layer("Erf", layer("Div", x, np.float32(2**0.5))), np.float32(1))
        return layer("Mul", layer("Mul", x, gate), np.float32(0.5))

    filters = weights(width, 3, patch, patch, fan_in=3 * patch**2)
    x = layer("Conv", net.input, filters, weights(width), strides=[patch] * 2)
    x = layer("Transpose", layer("Reshape", x, np.array([1, width, -1])), perm=(0, 2, 1))
    x = layer("Concat", weights(1, 1, width), x, axis=1)
    x = layer("Add", x, weights(1, (side // patch) ** 2 + 1, width))
    for _ in range(depth):
        x = layer("Add", attention(normalized(x)), x)
        hidden = gelu(dense(normalized(x), width, 4 * width))
        x = layer("Add", dense(hidden, 4 * width, width), x)
    return net.model(dense(layer("Gather", normalized(x), np.array(0), axis=1), width, 1000))


def detector(side: int | None = 640, width: int = 32) -> onnx.ModelProto:
    """Residual 3x3 stages under a feature pyramid, with a prediction at each of three scales."""
    net = Network(_image(side))
    layer = net.layer

    def conv(x: str, inputs: int, outputs: int, size: int = 3, stride: int = 1) -> str:
        filters = net.weights(outputs, inputs, size, size, fan_in=inputs * size**2 / 2)
        window = {"pads": [size // 2] * 4, "strides": [stride] * 2}
        return layer("Conv", x, filters, net.weights(outputs), **window)

    def silu(x: str) -> str:
        return layer("Mul", x, layer("Sigmoid", x))

    x, stages = silu(conv(net.input, 3, width, stride=2)), []
    for blocks in (1, 2, 2, 1):
        x = silu(conv(x, width, 2 * width, stride=2))
        width *= 2
        for _ in range(blocks):
            x = layer("Add", x, silu(conv(silu(conv(x, width, width // 2)), width // 2, width)))
        stages.append(x)
    predictions = [conv(x, width, 255, size=1)]
    for finer in (stages[2], stages[1]):
        x = silu(conv(x, width, width // 2, size=1))
        x = layer("Resize", x, "", np.float32([1, 1, 2, 2]), mode="nearest")
        x = silu(conv(layer("Concat", x, finer, axis=1), width, width // 2))
        width //= 2
        predictions.append(conv(x, width, 255, size=1))
    return net.model(*predictions)


def unet(side: int | None = 256, width: int = 16, depth: int = 4) -> onnx.ModelProto:
    """Pairs of 3x3 convolutions, pooled on the way down, and joined to those on the way up."""
    net = Network(_image(side))
    layer = net.layer

    def pair(x: str, inputs: int, outputs: int) -> str:
        for channels in (inputs, outputs):
            filters = net.weights(outputs, channels, 3, 3, fan_in=channels * 4.5)
            x = layer("Relu", layer("Conv", x, filters, net.weights(outputs), pads=[1] * 4))
        return x

    x, skips, halving = pair(net.input, 3, width), [], {"kernel_shape": [2, 2], "strides": [2, 2]}
    for _ in range(depth):
        skips.append(x)
        x = pair(layer("MaxPool", x, **halving), width, 2 * width)
        width *= 2
    for skip in reversed(skips):
        x = layer("ConvTranspose", x, net.weights(width, width // 2, 2, 2, fan_in=width), **halving)
        x = pair(layer("Concat", skip, x, axis=1), width, width // 2)
        width //= 2
    return net.model(layer("Conv", x, net.weights(2, width, 1, 1, fan_in=width)))
