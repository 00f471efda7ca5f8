"""Activation functions. Those made of several operations compute 16-bit floats in float32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.registry import operator
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT64, is_integer
from ulna.ops.activations import (
    Elu,
    Gelu,
    HardSigmoid,
    HardSwish,
    LeakyRelu,
    Mish,
    Prelu,
    Softplus,
    Softsign,
    Swish,
    ThresholdedRelu,
)
from ulna.ops.elementwise import Clamp, cast, maximum, minimum, unary, where, widen
from ulna.ops.movement import broadcast_to, reshape

Function: TypeAlias = Callable[[OnnxNode, Value], Value]


def activation(*names: str, domain: str = "") -> Callable[[Function], Function]:
    """Register `function(node, x)`, where `x` is input 0 with 16-bit floats widened to float32.

    The result is cast back to the input's type.
    """

    def register(function: Function) -> Function:
        @operator(*names, domain=domain)
        def translation(node: OnnxNode) -> Value:
            x = node.input(0)
            return cast(function(node, widen(x)), x.type.real.dtype)

        return function

    return register


@operator("Relu")
def _relu(node: OnnxNode) -> Value:
    return Clamp(0)(node.input(0))


@operator("Clip")
def _clip(node: OnnxNode) -> Value:
    x = node.input(0)
    if node.opset < 11:
        return Clamp(node.real("min", -math.inf), node.real("max", math.inf))(x)
    low, high = _bound(node, 1, -math.inf), _bound(node, 2, math.inf)
    if not (isinstance(low, Value) or isinstance(high, Value)):
        return Clamp(low, high)(x)
    x = maximum(x, low) if isinstance(low, Value) else Clamp(low=low)(x)
    return minimum(x, high) if isinstance(high, Value) else Clamp(high=high)(x)


def _bound(node: OnnxNode, position: int, default: float) -> Value | float:
    """A bound of Clip: a number if it is a constant other than NaN, or else a scalar tensor."""
    bound = node.optional(position)
    if bound is None:
        return default
    scalar, array = reshape(bound, ()), node.known(position)
    return scalar if array is None or math.isnan(array.item()) else array.item()


@operator("PRelu")
def _prelu(node: OnnxNode) -> Value:
    x = node.input(0)
    return broadcast_to(Prelu()(x, node.input(1)), x.shape)


@activation("LeakyRelu")
def _leaky_relu(node: OnnxNode, x: Value) -> Value:
    return LeakyRelu(node.real("alpha", 0.01))(x)


@activation("ThresholdedRelu")
def _thresholded_relu(node: OnnxNode, x: Value) -> Value:
    return ThresholdedRelu(node.real("alpha", 1))(x)


@activation("Elu")
def _elu(node: OnnxNode, x: Value) -> Value:
    return Elu(node.real("alpha", 1))(x)


@activation("Selu")
def _selu(node: OnnxNode, x: Value) -> Value:
    return Elu(node.real("alpha", 1.6732631921768188))(x) * node.real("gamma", 1.0507010221481323)


@activation("Celu")
def _celu(node: OnnxNode, x: Value) -> Value:
    return celu(x, node.real("alpha", 1))


def celu(x: Value, alpha: float) -> Value:
    return where(x < 0, unary("expm1", x / alpha) * alpha, x)


@activation("HardSigmoid")
def _hard_sigmoid(node: OnnxNode, x: Value) -> Value:
    return HardSigmoid(node.real("alpha", 0.2), node.real("beta", 0.5))(x)


@activation("HardSwish", "Softplus", "Mish")
def _without_attributes(node: OnnxNode, x: Value) -> Value:
    return {"HardSwish": HardSwish, "Softplus": Softplus, "Mish": Mish}[node.operator]()(x)


@activation("Softsign")
def _softsign(node: OnnxNode, x: Value) -> Value:
    return Softsign()(x)


@activation("Shrink")
def _shrink(node: OnnxNode, x: Value) -> Value:
    x = cast(x, FLOAT64) if is_integer(x.dtype) else x
    bias, threshold = node.real("bias", 0), node.real("lambd", 0.5)
    return where(x < -threshold, x + bias, where(x > threshold, x - bias, 0))


@activation("Gelu")
def _gelu(node: OnnxNode, x: Value) -> Value:
    return Gelu(node.mapped("approximate", {"none": False, "tanh": True}, "none"))(x)


@activation("Swish")
def _swish(node: OnnxNode, x: Value) -> Value:
    return Swish(node.real("alpha", 1))(x)


@activation("GeGLU", "SwiGLU")
def _gated(node: OnnxNode, x: Value) -> Value:
    return (_gelu if node.operator == "GeGLU" else _swish)(node, x) * widen(node.input(1))
