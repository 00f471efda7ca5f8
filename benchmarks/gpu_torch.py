"""Translating a model to eager PyTorch calls: the GPU baseline where no WebGPU peer runs it.

Each layer becomes the call that a PyTorch user would write, after batch norms and pads have been
folded. Images are channels-last in memory. PyTorch has no eager integer kernels for GPUs, so a
quantized model computes in floats, and only its inputs and outputs are integers.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import ulna
from ulna.ir.dims import as_atom, static
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value
from ulna.ir.rewrite import specialize
from ulna.ir.types import Array, Quantization, dequantize_array, limits
from ulna.ops.elementwise import Clamp
from ulna.ops.movement import Pads
from ulna.ops.normalization import LayerNorm
from ulna.options import Options
from ulna.passes.optimizer import Optimizer
from ulna.passes.pipeline import EXACT, INEXACT, Purpose, canonicalize

# A torch.fx proxy, or a constant tensor.
Traced = Any
TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)
ELEMENTWISE: dict[str, Callable[..., Traced]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Sigmoid": torch.sigmoid,
    "HardSwish": functional.hardswish,
    "Convert": lambda x: x,
}


def bind_torch(
    path: Path, arrays: Sequence[Array], in_float32: bool, device: str | None = None
) -> Callable[[], list[Array]]:
    """By default on the first GPU. Unless `in_float32`, convolutions may use TensorFloat-32."""
    chosen = device or torch.accelerator.current_accelerator(check_available=True)
    if chosen is None:
        raise RuntimeError("PyTorch finds no GPU")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, not in_float32
    forward = _Translation(_layers(path, arrays), chosen).module().forward

    @torch.inference_mode()
    def call() -> list[Array]:
        given = (torch.from_numpy(array).to(chosen) for array in arrays)
        return [result.cpu().numpy() for result in forward(*given)]

    return call


def _layers(path: Path, arrays: Sequence[Array]) -> Graph:
    graph = ulna.read(path)
    sizes = {
        symbol: size
        for value, array in zip(graph.inputs.values(), arrays, strict=True)
        for dim, size in zip(value.shape, array.shape, strict=True)
        if (symbol := as_atom(dim))
    }
    optimizer = Optimizer(Options(rounding="reference"))
    graph = canonicalize(specialize(graph, sizes), optimizer, Purpose.KEEP_LAYERS)
    return optimizer.simplify(graph, EXACT + INEXACT)


def _torch_pads(pads: Pads) -> tuple[int, ...]:
    return static(side for pair in reversed(pads) for side in pair)


def _real_range(value: Value) -> tuple[float, float]:
    if (quantization := value.quantization) is None:
        return -math.inf, math.inf
    low, high = (
        (bound - quantization.zero_point) * quantization.scale
        for bound in limits(quantization.dtype)
    )
    return low, high


def _quantized(x: Traced, quantization: Quantization | None) -> Traced:
    if quantization is None:
        return x
    steps = torch.round(x / quantization.scale) + quantization.zero_point
    return steps.clamp(*limits(quantization.dtype)).to(getattr(torch, quantization.dtype.name))


class _Translation:
    """Traces a graph with torch.fx. The method for an operator is `on_` and its lower-case name.

    Ulna's images are NHWC. The values in `_images` are traced as NCHW, which PyTorch expects.
    """

    def __init__(self, graph: Graph, device: Any) -> None:
        self._graph, self._device = graph, device
        self._traced: dict[Value, Traced] = {}
        self._images: set[Value] = set()

    def module(self) -> torch.fx.GraphModule:
        """A module of straight-line Python, in which each tensor is freed after its last use."""
        graph, tracer = self._graph, torch.fx.Tracer()
        tracer.root, tracer.graph, tracer.tensor_attrs = torch.nn.Module(), torch.fx.Graph(), {}
        for number, value in enumerate(graph.arguments):
            x = tracer.proxy(tracer.graph.placeholder(f"x{number}"))
            if quantization := value.quantization:
                x = (x.float() - quantization.zero_point) * quantization.scale
            self._traced[value] = x
        for node in graph.nodes:
            self._traced[node.output] = self._with_fused_activation(node, self._compute(node))
        results = [_quantized(self._get(value), value.quantization) for value in graph.results]
        tracer.graph.output(tracer.create_arg(results))
        tracer.graph.eliminate_dead_code()
        return torch.fx.GraphModule(tracer.root, tracer.graph)

    def _get(self, value: Value, as_image: bool = False) -> Traced:
        if (data := value.data) is not None:
            data = dequantize_array(data, value.quantization) if value.quantization else data
            if as_image and data.ndim:
                data = data.reshape((1,) * (4 - data.ndim) + data.shape).transpose(TO_NCHW)
            return torch.from_numpy(np.array(data)).to(self._device)
        x = self._traced[value]
        if as_image == (value in self._images):
            return x
        return x.permute(TO_NCHW if as_image else TO_NHWC)

    def _compute(self, node: Node) -> Traced:
        name = node.op.name
        if name == "Add" and (norm := self._layer_norm(*node.inputs)) is not None:
            return norm
        if name in ELEMENTWISE:
            return ELEMENTWISE[name](*self._in_one_layout(node))
        if (method := getattr(self, f"on_{name.lower()}", None)) is None:
            raise NotImplementedError(f"the PyTorch baseline has no {name}")
        return method(node, node.op, *node.inputs)

    def _layer_norm(self, scaled: Value, offset: Value) -> Traced | None:
        """`LayerNorm(x) * scale + offset` as one call."""
        product = scaled.node
        if not product or product.op.name != "Mul" or offset.data is None:
            return None
        standard, scale = product.inputs
        if (found := standard.made_by(LayerNorm)) is None:
            return None
        op, (x,) = found
        shape = x.shape[op.axes[0] :]
        vectors = (self._get(vector).reshape(shape) for vector in (scale, offset))
        return functional.layer_norm(self._get(x), shape, *vectors, op.epsilon)

    def _with_fused_activation(self, node: Node, x: Traced) -> Traced:
        """Clamp to a quantized layer's output range, which may be all that is left of its ReLU."""
        readers = self._graph.readers.get(node.output, ())
        is_clamped = any(isinstance(reader.op, Clamp) for reader in readers)
        low, high = _real_range(node.output)
        has_activation = node.op.name in ("Conv", "FullyConnected", "Add") and low == 0
        return torch.clamp(x, low, high) if has_activation and not is_clamped else x

    def _in_one_layout(self, node: Node) -> list[Traced]:
        """The operands, all as NCHW if any of them is. The result then has that layout too."""
        as_images = any(value in self._images for value in node.inputs)
        return self._as_images(node, *node.inputs) if as_images else [*map(self._get, node.inputs)]

    def _as_images(self, node: Node, *values: Value) -> list[Traced]:
        self._images.add(node.output)
        return [self._get(value, as_image=True) for value in values]

    def on_conv(self, node: Node, op: Any, x: Value, weights: Value, *bias: Value) -> Traced:
        image, filters = self._as_images(node, x, weights)
        padding = static(before for before, _ in op.pads)
        if any(before != after for before, after in op.pads):
            image, padding = functional.pad(image, _torch_pads(op.pads)), (0, 0)
        geometry = {"stride": op.strides, "padding": padding, "dilation": op.dilations}
        return torch.conv2d(image, filters, *map(self._get, bias), groups=op.groups, **geometry)

    def on_convtranspose(
        self, node: Node, op: Any, x: Value, weights: Value, *bias: Value
    ) -> Traced:
        image, filters = self._as_images(node, x, weights)
        filters = filters.transpose(0, 1).contiguous(memory_format=torch.channels_last)
        whole = torch.conv_transpose2d(image, filters, *map(self._get, bias), stride=op.strides)
        crops = [-n for n in _torch_pads(op.pads)]
        return functional.pad(whole, crops) if any(crops) else whole

    def on_pool(self, node: Node, op: Any, x: Value) -> Traced:
        (image,), pads = self._as_images(node, x), op.full_pads(x.shape)
        padding = static(before for before, _ in pads)
        if op.function != "max":
            geometry = op.window, op.strides, padding
            return functional.avg_pool2d(image, *geometry, count_include_pad=op.counts_padding)
        if any(before != after for before, after in pads):
            image, padding = functional.pad(image, _torch_pads(pads), value=-math.inf), (0, 0)
        return functional.max_pool2d(image, op.window, op.strides, padding)

    def on_resize(self, node: Node, op: Any, x: Value) -> Traced:
        (image,), corners = self._as_images(node, x), op.convention == "align_corners"
        return functional.interpolate(image, op.sizes, mode="bilinear", align_corners=corners)

    def on_prelu(self, node: Node, op: Any, x: Value, slopes: Value) -> Traced:
        return torch.prelu(*self._as_images(node, x), self._get(slopes).reshape(-1))

    def on_clamp(self, node: Node, op: Any, x: Value) -> Traced:
        low, high = _real_range(node.output)
        return torch.clamp(
            *self._in_one_layout(node), float(max(op.low, low)), float(min(op.high, high))
        )

    def on_gelu(self, node: Node, op: Any, x: Value) -> Traced:
        return functional.gelu(
            *self._in_one_layout(node), approximate="tanh" if op.approximate else "none"
        )

    def on_cast(self, node: Node, op: Any, x: Value) -> Traced:
        return self._get(x).to(getattr(torch, op.dtype.name))

    def on_pad(self, node: Node, op: Any, x: Value) -> Traced:
        pads = tuple(op.pads[axis] for axis in TO_NCHW) if x in self._images else op.pads
        return functional.pad(*self._in_one_layout(node), _torch_pads(pads), value=op.value)

    def on_mean(self, node: Node, op: Any, x: Value) -> Traced:
        axes = [*map(TO_NCHW.index, op.axes)] if x in self._images else op.axes
        return torch.mean(*self._in_one_layout(node), axes, keepdim=True)

    def on_fullyconnected(self, node: Node, op: Any, *operands: Value) -> Traced:
        return functional.linear(*map(self._get, operands))

    def on_matmul(self, node: Node, op: Any, x: Value, weights: Value, *bias: Value) -> Traced:
        matrix = self._get(weights).T.contiguous()
        return functional.linear(self._get(x), matrix, *map(self._get, bias))

    def on_attention(self, node: Node, op: Any, *operands: Value) -> Traced:
        return functional.scaled_dot_product_attention(*map(self._get, operands), scale=op.scale)

    def on_softmax(self, node: Node, op: Any, x: Value) -> Traced:
        return torch.softmax(self._get(x) if op.beta == 1 else self._get(x) * op.beta, op.axis)

    def on_layernorm(self, node: Node, op: Any, x: Value) -> Traced:
        return functional.layer_norm(self._get(x), x.shape[op.axes[0] :], eps=op.epsilon)

    def on_gather(self, node: Node, op: Any, x: Value, indices: Value) -> Traced:
        return functional.embedding(self._get(indices), self._get(x))

    def on_reshape(self, node: Node, op: Any, x: Value) -> Traced:
        return self._get(x).reshape(op.shape)

    def on_transpose(self, node: Node, op: Any, x: Value) -> Traced:
        if op.order != TO_NHWC or x in self._images:
            return self._get(x).permute(op.order)
        self._images.add(node.output)
        return self._get(x).contiguous(memory_format=torch.channels_last)

    def on_concat(self, node: Node, op: Any, *parts: Value) -> Traced:
        return torch.cat([*map(self._get, parts)], op.axis)
