"""ImageNet classifiers as ONNX models, built around timm's checkpoints with no need of PyTorch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from PIL import Image

from benchmarks.networks import Network
from ulna.ir.types import Array

SIDE = 224
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
Checkpoint = Mapping[str, Array]


class _Classifier(Network):
    """Its methods take the names of PyTorch modules, whose parameters are in the checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__((1, 3, SIDE, SIDE))
        self._checkpoint = checkpoint

    def has(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self._checkpoint)

    def children(self, sequential: str) -> Iterator[str]:
        return itertools.takewhile(self.has, (f"{sequential}.{n}" for n in itertools.count()))

    def conv_norm(self, x: str, conv: str, norm: str, stride: int = 1) -> str:
        """A convolution with the batch normalization after it folded in, as exporters leave it."""
        scale, offset, mean, variance = (
            self._checkpoint[f"{norm}.{name}"]
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        factor, filters = scale / np.sqrt(variance + 1e-5), self._checkpoint[f"{conv}.weight"]
        outputs, inputs, *window = filters.shape
        return self.layer(
            "Conv",
            x,
            filters * factor.reshape(-1, 1, 1, 1),
            offset - mean * factor,
            group=outputs if inputs == 1 else 1,
            kernel_shape=window,
            pads=[size // 2 for size in window] * 2,
            strides=[stride, stride],
        )

    def classify(self, features: str, linear: str) -> onnx.ModelProto:
        pooled = self.layer("Flatten", self.layer("GlobalAveragePool", features))
        matrix, bias = self._checkpoint[f"{linear}.weight"], self._checkpoint[f"{linear}.bias"]
        return self.model(self.layer("Gemm", pooled, matrix, bias, transB=1))


def resnet(checkpoint: Checkpoint) -> onnx.ModelProto:
    """A ResNet of any depth, with basic or bottleneck blocks."""
    net = _Classifier(checkpoint)

    def relu(x: str) -> str:
        return net.layer("Relu", x)

    def residual(x: str, block: str, stride: int) -> str:
        def conv(y: str, n: int, stride: int = 1) -> str:
            return net.conv_norm(y, f"{block}.conv{n}", f"{block}.bn{n}", stride)

        if net.has(f"{block}.conv3"):
            branch = conv(relu(conv(relu(conv(x, 1)), 2, stride)), 3)
        else:
            branch = conv(relu(conv(x, 1, stride)), 2)
        if projection := list(net.children(f"{block}.downsample")):
            x = net.conv_norm(x, *projection, stride)
        return relu(net.layer("Add", branch, x))

    stem = relu(net.conv_norm(net.input, "conv1", "bn1", stride=2))
    x = net.layer("MaxPool", stem, kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2])
    for stage, stride in {"layer1": 1, "layer2": 2, "layer3": 2, "layer4": 2}.items():
        for n, block in enumerate(net.children(stage)):
            x = residual(x, block, 1 if n else stride)
    return net.classify(x, "fc")


def mobilenet_v2(checkpoint: Checkpoint) -> onnx.ModelProto:
    net = _Classifier(checkpoint)

    def relu6(x: str) -> str:
        return net.layer("Clip", x, np.float32(0), np.float32(6))

    def bottleneck(x: str, block: str, stride: int) -> str:
        """Expand, filter depthwise and project. The first block does not expand."""
        order = ("pw", "dw", "pwl") if net.has(f"{block}.conv_pwl") else ("dw", "pw")
        for n, kind in enumerate(order, start=1):
            step = stride if kind == "dw" else 1
            x = net.conv_norm(x, f"{block}.conv_{kind}", f"{block}.bn{n}", step)
            x = x if n == len(order) else relu6(x)
        return x

    x = relu6(net.conv_norm(net.input, "conv_stem", "bn1", stride=2))
    for stage, stride in zip(net.children("blocks"), (1, 2, 2, 2, 1, 2, 1), strict=True):
        first, *rest = net.children(stage)
        x = bottleneck(x, first, stride)
        for block in rest:
            x = net.layer("Add", bottleneck(x, block, 1), x)
    return net.classify(relu6(net.conv_norm(x, "conv_head", "bn2")), "classifier")


def quantize(source: Path, target: Path, photos: Sequence[Path]) -> None:
    """Write ONNX Runtime's per-channel int8 QDQ version of a classifier, calibrated on photos.

    A few photos give realistic scales, which is all that timing needs. They do not give accuracy.
    """
    from onnxruntime.quantization import QuantFormat, quantize_static

    feeds = iter([{Network.input: _normalized(photo)} for photo in photos])
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantize_static(source, target, reader, QuantFormat.QDQ, per_channel=True)


def _normalized(photo: Path) -> Array:
    pixels = np.float32(Image.open(photo).convert("RGB").resize((SIDE, SIDE))) / 255
    return np.moveaxis((pixels - MEAN) / DEVIATION, -1, 0)[None]
