"""Elementwise arithmetic, logic and comparisons."""

from __future__ import annotations

import math
from functools import reduce

from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.registry import operator
from ulna.ir.conditions import require
from ulna.ir.nodes import Value
from ulna.ir.types import BOOL, FLOAT64, is_integer
from ulna.ops.elementwise import binary, cast, equal, unary, where, widen
from ulna.ops.movement import full
from ulna.ops.small_types import decode

_UNARY = {"BitwiseNot": "not"} | {
    name: name.lower()
    for name in (
        *("Abs", "Neg", "Sign", "Not", "Round", "Floor", "Ceil", "Sqrt", "Sigmoid"),
        *("Exp", "Expm1", "Log", "Log1p", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
        *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    )
}
_BINARY = {"LessOrEqual": "less_equal"}
_BINARY |= {name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Equal", "Less")}
_BINARY |= {kind + name: name.lower() for kind in ("", "Bitwise") for name in ("And", "Or", "Xor")}


@operator(*_UNARY)
def _unary(node: OnnxNode) -> Value:
    return unary(_UNARY[node.operator], node.input(0))


@operator(*_BINARY)
def _binary(node: OnnxNode) -> Value:
    return binary(_BINARY[node.operator], node.input(0), node.input(1))


@operator("Greater")
def _greater(node: OnnxNode) -> Value:
    return node.input(0) > node.input(1)


@operator("GreaterOrEqual")
def _greater_or_equal(node: OnnxNode) -> Value:
    return node.input(0) >= node.input(1)


@operator("Erf")
def _erf(node: OnnxNode) -> Value:
    x = node.input(0)
    return cast(unary("erf", cast(x, FLOAT64)), x.dtype) if is_integer(x.dtype) else unary("erf", x)


@operator("Reciprocal")
def _reciprocal(node: OnnxNode) -> Value:
    return 1 / node.input(0)


@operator("Mod")
def _mod(node: OnnxNode) -> Value:
    return binary("rem" if node.flag("fmod") else "mod", node.input(0), node.input(1))


@operator("BitShift")
def _bit_shift(node: OnnxNode) -> Value:
    function = node.mapped("direction", {"LEFT": "shift_left", "RIGHT": "shift_right"})
    return binary(function, node.input(0), node.input(1))


@operator("Pow")
def _pow(node: OnnxNode) -> Value:
    base, exponent = node.input(0), node.input(1)
    if base.dtype == exponent.dtype:
        return binary("pow", base, exponent)
    real = is_integer(base.dtype) and not is_integer(exponent.dtype)
    wide = cast(base, FLOAT64) if real else widen(base)
    return cast(binary("pow", wide, cast(exponent, wide.dtype)), base.dtype)


@operator("Max", "Min", "Sum", "Mean")
def _variadic(node: OnnxNode) -> Value:
    operands = node.inputs
    require(operands, "it needs an input")
    function = {"Max": "max", "Min": "min"}.get(node.operator, "add")
    total = reduce(lambda a, b: binary(function, a, b), map(widen, operands))
    return cast(total / len(operands) if node.operator == "Mean" else total, operands[0].dtype)


@operator("Where")
def _where(node: OnnxNode) -> Value:
    return where(node.input(0), node.input(1), node.input(2))


@operator("IsNaN")
def _is_nan(node: OnnxNode) -> Value:
    x = decode(node.input(0))
    return binary("not_equal", x, x)


@operator("IsInf")
def _is_inf(node: OnnxNode) -> Value:
    x = decode(node.input(0))
    require(not is_integer(x.dtype), f"it is not defined on {x.dtype}")
    positive, negative = node.flag("detect_positive", True), node.flag("detect_negative", True)
    if positive and negative:
        return equal(unary("abs", x), math.inf)
    if positive or negative:
        return equal(x, math.inf if positive else -math.inf)
    return full(x.shape, False, BOOL)
