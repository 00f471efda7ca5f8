"""Recognize GELU and hard-swish that are written out in simpler operators.

Each is `x` times a gate function of `x`, such as erf, tanh or a clamp. Exporters order and group
the factors in many ways. So the arithmetic before and after the gate is expanded into polynomials,
and their coefficients are compared.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

from ulna.ir.nodes import Node, Op, Value
from ulna.ir.rewrite import Replacement, Uses
from ulna.ir.types import FLOAT32
from ulna.ops.activations import Gelu, HardSigmoid, HardSwish
from ulna.ops.elementwise import Binary, Clamp, Unary
from ulna.passes.rules import applied, both_orders, match_scaling, on, splat_value

# Maps (power of `x`, power of the gate's result) to a coefficient.
Polynomial = dict[tuple[int, int], float]


class Pattern(NamedTuple):
    """`activation(x)` equals `outside(x, gate(inside(x)))`, for two polynomials."""

    activation: Op
    inside: Polynomial
    outside: Polynomial


_GELU_OUTSIDE = {(1, 0): 0.5, (1, 1): 0.5}
_SLOPE = math.sqrt(2 / math.pi)
_PATTERNS: dict[Op, Pattern] = {
    Unary("erf"): Pattern(Gelu(), {(1, 0): math.sqrt(0.5)}, _GELU_OUTSIDE),
    Unary("tanh"): Pattern(Gelu(True), {(1, 0): _SLOPE, (3, 0): _SLOPE * 0.044715}, _GELU_OUTSIDE),
    Clamp(0, 6): Pattern(HardSwish(), {(1, 0): 1, (0, 0): 3}, {(1, 1): 1 / 6}),
    Clamp(0, 1): Pattern(HardSwish(), {(1, 0): 1 / 6, (0, 0): 0.5}, {(1, 1): 1}),
}
_HARD_SIGMOID = Pattern(HardSwish(), {(1, 0): 1}, {(1, 1): 1})
_DEPTH = 5


@on(Binary)
def recognise_gated_activation(op: Binary, node: Node, uses: Uses) -> Replacement:
    if op.function not in ("mul", "div") or node.is_quantized or node.output.dtype != FLOAT32:
        return None
    terms = _terms(node.output, 3)
    for gate in (value.node for value in terms):
        pattern = gate and not gate.is_quantized and _pattern_for(gate.op)
        if not gate or not pattern:
            continue
        for x in terms:
            inside = _expanded(gate.inputs[0], x, gate.output, _DEPTH)
            if not _matches(inside, pattern.inside):
                continue
            if _matches(_expanded(node.output, x, gate.output, _DEPTH), pattern.outside):
                return pattern.activation(x)
    return None


def match_swish(value: Value) -> Value | None:
    """`x`, if `value` is `x * sigmoid(x)` in floats."""
    factors = applied(value, "mul")
    for x, gate in both_orders(factors) if factors else ():
        if applied(gate, "sigmoid") == (x,):
            return x
    return None


def _pattern_for(op: Op) -> Pattern | None:
    if isinstance(op, HardSigmoid):
        return _HARD_SIGMOID if _close(op.alpha, 1 / 6) and op.beta == 0.5 else None
    return _PATTERNS.get(op) if isinstance(op, Unary | Clamp) else None


def _terms(value: Value, depth: int) -> list[Value]:
    """The non-constant values in the expression for `value`, down to `depth` binary operators."""
    made = value.made_by(Binary) if depth else None
    operands = [operand for operand in made[1] if operand.data is None] if made else []
    return [term for operand in operands for term in (operand, *_terms(operand, depth - 1))]


def _expanded(value: Value, x: Value, gate: Value, depth: int) -> Polynomial | None:
    if value is x or value is gate:
        return {(1, 0) if value is x else (0, 1): 1}
    if value.data is not None or not depth:
        number = splat_value(value)
        return None if number is None else {(0, 0): number}
    if found := match_scaling(value):
        inner = _expanded(found[0], x, gate, depth - 1)
        return inner and {powers: factor * found[1] for powers, factor in inner.items()}
    sum_of, product_of = applied(value, "add"), applied(value, "mul")
    parts = [_expanded(part, x, gate, depth - 1) for part in sum_of or product_of or ()]
    if not parts or not parts[0] or not parts[1]:
        return None
    total: Polynomial = defaultdict(float)
    if sum_of:
        for powers, factor in (*parts[0].items(), *parts[1].items()):
            total[powers] += factor
    else:
        for ((a, b), left), ((c, d), right) in itertools.product(
            parts[0].items(), parts[1].items()
        ):
            total[a + c, b + d] += left * right
    return total


def _matches(found: Polynomial | None, wanted: Polynomial) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(_close(found[powers], factor) for powers, factor in wanted.items())


def _close(a: float, b: float) -> bool:
    """Files round their constants to six or seven digits."""
    return math.isclose(a, b, rel_tol=2e-6)
