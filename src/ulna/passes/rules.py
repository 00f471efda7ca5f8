"""How to declare a rewrite, and the pattern-matching helpers that rewrites share.

A rewrite is a function of a node. It returns replacements for the node's results, which must have
the same types, or None if it does not apply.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ulna.ir.nodes import Node, Op, Value
from ulna.ir.rewrite import Replacement, Uses
from ulna.ir.types import Array
from ulna.ops.contraction import Conv, FullyConnected, MatMul
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.elementwise import Binary, Unary

OpT = TypeVar("OpT", bound=Op)
Operands = tuple[Value, ...]
Function = Callable[[Any, Node, Uses], Replacement]
CONTRACTIONS = (Conv, ConvTranspose, FullyConnected, MatMul)


class Rewrite(NamedTuple):
    kinds: tuple[type[Op], ...]
    function: Function


def on(*kinds: type[Op]) -> Callable[[Function], Rewrite]:
    """Declare `function(op, node, uses)` as a rewrite of the nodes whose operator is a `kind`."""
    return partial(Rewrite, kinds)


def preserves_quantization(node: Node) -> bool:
    """Whether operands and results are all unquantized, or share a per-tensor quantization."""
    first = node.inputs[0].type.quantization
    for value in node.inputs[1:] + node.outputs:
        if value.type.quantization is not first and value.type.quantization != first:
            return False
    return first is None or first.axis is None


def match_producer(value: Value, kind: type[OpT]) -> tuple[OpT, Value] | None:
    """The operator and first operand of the node behind `value`, if that operator is a `kind`.

    Unlike `Value.made_by`, it does not match a node that also requantizes.
    """
    node = value.node
    if node and isinstance(node.op, kind) and preserves_quantization(node):
        return node.op, node.inputs[0]
    return None


def applied(value: Value, function: str) -> Operands | None:
    """The operands, if `value` is the result of the unquantized unary or binary `function`."""
    node = value.node
    if node and isinstance(node.op, Unary | Binary) and node.op.function == function:
        return None if node.is_quantized else node.inputs
    return None


def constant_data(value: Value) -> Array | None:
    """The elements of an unquantized constant."""
    return None if value.type.quantization else value.data


def splat_value(value: Value) -> Any:
    """The number in an unquantized constant whose elements are all the same, or else None."""
    data = constant_data(value)
    if data is None or not data.size or data.dtype.kind == "c":
        return None
    first = data.flat[0]
    if data.size == 1 or (data.flat[-1] == first and np.all(_bits(data) == _bits(first))):
        return first.item()
    return None


def _bits(data: Any) -> Any:
    return data.view(f"u{data.itemsize}")


def are_powers_of_two(data: Array) -> bool:
    """Whether all elements are powers of two, so that multiplying or dividing by them is exact."""
    return bool(np.all(np.abs(np.frexp(data)[0]) == 0.5))


def both_orders(operands: Operands | None) -> list[tuple[Value, Value]]:
    """A pair of operands in both orders, to match a commutative operator. None gives no pairs."""
    return [(operands[0], operands[1]), (operands[1], operands[0])] if operands else []


def match_scaling(value: Value) -> tuple[Value, float] | None:
    """`x` and `c`, if `value` is `x * c` or `x / (1 / c)` for a finite, non-zero scalar `c`."""
    for function, orders in (("mul", 2), ("div", 1)):
        for x, other in both_orders(applied(value, function))[:orders]:
            number = splat_value(other)
            if number and math.isfinite(number) and x.type == value.type:
                return x, number if function == "mul" else 1 / number
    return None
