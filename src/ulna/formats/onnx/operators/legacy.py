"""Legacy operators that ONNX Runtime still runs, and small ones of its own domain.

The standard has dropped the former, and has since gained equivalents of most of the latter.
"""

from __future__ import annotations

from typing import Any

from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.operators.activations import activation
from ulna.formats.onnx.registry import MICROSOFT, operator, translate_as
from ulna.ir.conditions import require
from ulna.ir.nodes import Value, constant
from ulna.ops.activations import Affine, ScaledTanh, Softplus
from ulna.ops.movement import (
    Windows,
    channels_first,
    channels_last,
    check_axis,
    expand_dims,
    move_axis,
    narrow,
    reshape,
)
from ulna.ops.selection import unique


@activation("Affine")
def _affine(node: OnnxNode, x: Value) -> Value:
    return Affine(node.real("alpha", 1), node.real("beta", 0))(x)


@activation("Scale")
def _scale(node: OnnxNode, x: Value) -> Value:
    return x * node.real("scale", 1)


@activation("ScaledTanh")
def _scaled_tanh(node: OnnxNode, x: Value) -> Value:
    return ScaledTanh(node.real("alpha"), node.real("beta"))(x)


@activation("ParametricSoftplus")
def _parametric_softplus(node: OnnxNode, x: Value) -> Value:
    return Softplus()(x * node.real("beta")) * node.real("alpha")


@activation("ImageScaler")
def _image_scaler(node: OnnxNode, x: Value) -> Value:
    bias = constant(node.reals("bias", ()) or (0,), x.dtype)
    return x * node.real("scale", 1) + bias[:, None, None]


@operator("Crop")
def _crop(node: OnnxNode) -> Value:
    x, (left, top, right, bottom) = node.input(0), node.integers("border")
    require(x.rank == 4, "the input needs four axes")
    within = x.shape[2] - top - bottom, x.shape[3] - left - right
    height, width = node.integers("scale", ()) or within
    return narrow(narrow(x, 2, top, height), 3, left, width)


@operator("DynamicSlice")
@operator("GatherND", "Trilu", domain=MICROSOFT)
def _renamed(node: OnnxNode) -> Any:
    return translate_as(node, node.operator.removeprefix("Dynamic"), node.items, 14)


@operator("Pad", domain=MICROSOFT)
def _pad(node: OnnxNode) -> Any:
    return translate_as(
        node, "Pad", [node.input(0), reshape(node.input(1), [-1]), node.optional(2)], 11
    )


@operator("Range", domain=MICROSOFT)
def _range(node: OnnxNode) -> Any:
    step = node.optional(2) or constant(1, node.input(0).dtype)
    return translate_as(node, "Range", [node.input(0), node.input(1), step], 11)


@operator("ExpandDims", domain=MICROSOFT)
def _expand_dims(node: OnnxNode) -> Value:
    return expand_dims(node.input(0), node.number(1))


@operator("Unique", domain=MICROSOFT)
def _unique(node: OnnxNode) -> list[Value]:
    found = unique(node.input(0))
    return [found.values, found.inverse, found.counts]


@operator("NhwcMaxPool", domain=MICROSOFT)
def _max_pool(node: OnnxNode) -> Value:
    return channels_last(translate_as(node, "MaxPool", [channels_first(node.input(0))], 12)[0])


@operator("UnfoldTensor", domain=MICROSOFT)
def _unfold(node: OnnxNode) -> Value:
    x = node.input(0)
    axis = check_axis(node.integer("dim", -1), x.rank)
    return move_axis(Windows(axis, node.integer("size"), node.integer("step", 1))(x), axis + 1, -1)
