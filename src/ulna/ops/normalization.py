"""Softmax and the normalizations."""

from __future__ import annotations

from ulna.ir.nodes import Op, Value
from ulna.ir.types import FLOAT32, is_half
from ulna.ops.elementwise import cast, unary
from ulna.ops.reduction import Mean, Reduce


def _wide(x: Value) -> Value:
    return cast(x, FLOAT32) if is_half(x.dtype) else x


def _below_peak(x: Value, axis: int, beta: float) -> Value:
    scaled = _wide(x) if beta == 1 else _wide(x) * beta
    return scaled - Reduce("max", (axis,))(scaled)


class Softmax(Op):
    axis: int
    beta: float = 1.0

    def decompose(self, x: Value) -> Value:
        powers = unary("exp", _below_peak(x, self.axis, self.beta))
        return cast(powers * (1 / Reduce("add", (self.axis,))(powers)), x.dtype)


class LogSoftmax(Op):
    axis: int
    beta: float = 1.0

    def decompose(self, x: Value) -> Value:
        shifted = _below_peak(x, self.axis, self.beta)
        total = Reduce("add", (self.axis,))(unary("exp", shifted))
        return cast(shifted - unary("log", total), x.dtype)


class Standardize(Op):
    """`(x - mean) / sqrt(variance + epsilon)` over `axes`: layer, instance and group norm."""

    axes: tuple[int, ...]
    epsilon: float

    def decompose(self, x: Value) -> Value:
        wide = _wide(x)
        centred = wide - Mean(self.axes)(wide)
        variance = Mean(self.axes)(centred * centred)
        return cast(centred * (1 / unary("sqrt", variance + self.epsilon)), x.dtype)
