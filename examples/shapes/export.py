"""Quantize the trained net to int8, and write it as a .tflite file."""

import numpy as np
from network import STRIDES, Layer, forward

from ulna import flatbuffers
from ulna.formats.tflite import options, schema
from ulna.formats.tflite.builtin_codes import BUILTIN_NAMES


class File:
    """A model of one chain of operators, each of which reads the result of the one before."""

    def __init__(self, shape: tuple[int, ...], scale: float) -> None:
        self.tensors, self.operators, self.codes, self.buffers = [], [], [], [schema.Buffer()]
        self.last, self.scale = self.tensor("image", shape, "INT8", scale), scale

    def tensor(self, name, shape, type, scale=None, zero_point=0, buffer=0) -> int:
        tensor = schema.Tensor(name=name, shape=shape, type=type, buffer=buffer)
        if scale is not None:
            zeros = np.full(np.shape(scale), zero_point)
            tensor.quantization = schema.QuantizationParameters(scale=scale, zero_point=zeros)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def constant(self, name: str, data: np.ndarray, scale=None) -> int:
        self.buffers.append(schema.Buffer(data=data.tobytes()))
        return self.tensor(
            name, data.shape, data.dtype.name.upper(), scale, 0, len(self.buffers) - 1
        )

    def parameters(self, name: str, layer: Layer) -> list[int]:
        """Symmetric weights with a scale for each output channel, and the bias in sums' units."""
        scales = np.abs(layer.weights).reshape(len(layer.weights), -1).max(1) / 127
        weights = np.rint(layer.weights.T / scales).T.astype(np.int8)
        bias = np.rint(layer.bias / (scales * self.scale)).astype(np.int32)
        return [
            self.constant(f"{name}/weights", weights, scales),
            self.constant(f"{name}/bias", bias, scales * self.scale),
        ]

    def add(self, operator: str, settings, constants, name: str, seen: np.ndarray) -> None:
        """`seen` are results in float, whose range the quantized result will cover."""
        low, high = min(seen.min(), 0), max(seen.max(), 0)
        self.scale = (high - low) / 255
        zero_point = round(-128 - low / self.scale)
        result = self.tensor(name, (1, *seen.shape[1:]), "INT8", self.scale, zero_point)
        code = BUILTIN_NAMES.index(operator)
        self.operators.append(
            schema.Operator(
                opcode_index=len(self.codes),
                inputs=[self.last, *constants],
                outputs=[result],
                builtin_options=settings,
            )
        )
        self.codes.append(schema.OperatorCode(deprecated_builtin_code=code, builtin_code=code))
        self.last = result

    def encode(self) -> bytes:
        graph = schema.SubGraph(
            tensors=self.tensors, inputs=[0], outputs=[self.last], operators=self.operators
        )
        model = schema.Model(
            version=3, operator_codes=self.codes, subgraphs=[graph], buffers=self.buffers
        )
        return flatbuffers.encode(model, b"TFL3")


def as_tflite(layers: list[Layer], calibration: np.ndarray) -> bytes:
    image, *maps, mean, logits = forward(layers, calibration)
    file = File((1, *image.shape[1:]), 1 / 128)
    for n, (stride, seen) in enumerate(zip(STRIDES, maps, strict=True)):
        settings = options.Conv2DOptions(
            padding="VALID", stride_w=stride, stride_h=stride, fused_activation_function="RELU"
        )
        file.add("CONV_2D", settings, file.parameters(f"conv{n}", layers[n]), f"conv{n}", seen)
    axes = file.constant("mean/axes", np.array([1, 2], np.int32))
    file.add("MEAN", options.ReducerOptions(), [axes], "mean", mean)
    dense = file.parameters("logits", layers[-1])
    file.add("FULLY_CONNECTED", options.FullyConnectedOptions(), dense, "logits", logits)
    # TFLite fixes a softmax's scale at 1/256.
    probabilities = np.full_like(logits, 255 / 256)
    file.add("SOFTMAX", options.SoftmaxOptions(beta=1), [], "scores", probabilities)
    return file.encode()
