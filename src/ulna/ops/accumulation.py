"""Reductions and cumulative operations that are built from several primitives."""

from __future__ import annotations

import math

from ulna.ir.conditions import require
from ulna.ir.nodes import Op, Value
from ulna.ir.types import Quantization
from ulna.ops.activations import LogAddExp
from ulna.ops.elementwise import binary, cast, unary, where, widen
from ulna.ops.movement import check_axis, full, move_axis, narrow, pad
from ulna.ops.rearrange import Reverse
from ulna.ops.recurrent import scan
from ulna.ops.reduction import Cumulative, Reduce, identity_of


def norm_term(x: Value, order: float) -> Value:
    """`|x| ^ order`: the term that each element adds to the sum in an Lp norm."""
    require(order > 0, f"a norm cannot have the order {order}")
    if order == 2:
        return x * x
    return unary("abs", x) if order == 1 else binary("pow", unary("abs", x), order)


def norm_root(total: Value, order: float) -> Value:
    if order == 2:
        return unary("sqrt", total)
    return total if order == 1 else binary("pow", total, 1 / order)


def norm(x: Value, order: float, axes: tuple[int, ...]) -> Value:
    """`sum(|x| ^ order) ^ (1 / order)` over `axes`, which are kept with size 1."""
    return cast(norm_root(Reduce("add", axes)(norm_term(widen(x), order)), order), x.dtype)


def log_sum_exp(x: Value, axes: tuple[int, ...]) -> Value:
    """`log(sum(exp(x)))` over `axes`, which are kept with size 1."""
    peak = Reduce("max", axes)(x)
    shift = where(unary("abs", peak) < math.inf, peak, 0)
    return unary("log", Reduce("add", axes)(unary("exp", x - shift))) + shift


class LogCumSumExp(Op):
    """`log(cumsum(exp(x)))` along `axis`."""

    axis: int

    def decompose(self, x: Value) -> Value:
        # No single shift keeps `exp` in range for every prefix, so this is a loop and not a
        # `Cumulative`.
        steps = move_axis(widen(x), self.axis, 0)
        start = full(steps.shape[1:], -math.inf, steps.dtype)
        _, totals = scan(lambda total, step: [LogAddExp()(total, step)] * 2, [start], [steps])
        return cast(move_axis(totals, 0, self.axis), x.dtype)


def accumulate(
    function: str,
    x: Value,
    axis: int,
    exclusive: bool,
    reverse: bool,
    quantization: Quantization | None = None,
) -> Value:
    """`Cumulative`, with the two options that ONNX and TFLite give it.

    With `exclusive`, each result leaves out its own element. With `reverse`, it runs from the end.
    """
    axis = check_axis(axis, x.rank)
    x = Reverse((axis,))(x) if reverse else x
    if exclusive:
        pads = [(int(n == axis), 0) for n in range(x.rank)]
        x = narrow(pad(x, pads, identity_of(function, x.type.real.dtype)), axis, 0, x.shape[axis])
    totals = Cumulative(function, axis)(x, quantization=quantization)
    return Reverse((axis,))(totals) if reverse else totals
