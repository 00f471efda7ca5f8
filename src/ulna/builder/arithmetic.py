"""Arithmetic layers: elementwise functions, conversions, reductions and matrix products."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Unpack

import numpy as np
from numpy.typing import DTypeLike

from ulna.builder.core import BuilderBase, LayerOptions, layer, operator_name
from ulna.builder.operands import TensorLike, bias_operand, operand, operands
from ulna.ir.conditions import require, require_equal
from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import FLOAT32, FLOAT64, INT32, Quantization, as_dtype
from ulna.ops import activations, elementwise, quantized
from ulna.ops.contraction import FullyConnected, MatMul, matmul
from ulna.ops.elementwise import Clamp, binary, unary
from ulna.ops.movement import broadcast_to, check_axis, squeeze, transposed
from ulna.ops.reduction import ArgExtreme, reduce

_COMPOSITE: dict[str, Op] = {
    "rsqrt": activations.Rsqrt(),
    "squared_difference": activations.SquaredDifference(),
}
_SWAPPED_COMPARISONS = {"greater": "less", "greater_equal": "less_equal"}

Axes = int | Iterable[int] | None


class Arithmetic(BuilderBase):
    def unary(self, function: str, x: Value, **options: Unpack[LayerOptions]) -> Value:
        """An elementwise function, such as "abs", "neg", "exp", "log", "sqrt", "rsqrt", "sin",
        "floor" or "not".
        """
        op = _COMPOSITE.get(function, elementwise.Unary(function))
        return self.layer(operator_name(function), lambda: op(operand(x)), **options)

    def binary(
        self, function: str, a: TensorLike, b: TensorLike, **options: Unpack[LayerOptions]
    ) -> Value:
        """An elementwise function with broadcasting, such as "add", "sub", "mul", "div",
        "floor_div", "pow", "min", "max", "and", "or", "squared_difference", "equal", "not_equal",
        "less", "less_equal", "greater" or "greater_equal".
        """

        def compute() -> Value:
            left, right = operands(a, b)
            if function in _SWAPPED_COMPARISONS:
                return binary(_SWAPPED_COMPARISONS[function], right, left)
            if function in _COMPOSITE:
                return _COMPOSITE[function](left, right)
            return binary(function, left, right)

        return self.layer(operator_name(function), compute, **options)

    def add(self, a: TensorLike, b: TensorLike, **options: Unpack[LayerOptions]) -> Value:
        return self.binary("add", a, b, **options)

    def subtract(self, a: TensorLike, b: TensorLike, **options: Unpack[LayerOptions]) -> Value:
        return self.binary("sub", a, b, **options)

    def multiply(self, a: TensorLike, b: TensorLike, **options: Unpack[LayerOptions]) -> Value:
        return self.binary("mul", a, b, **options)

    def divide(self, a: TensorLike, b: TensorLike, **options: Unpack[LayerOptions]) -> Value:
        return self.binary("div", a, b, **options)

    @layer
    def where(
        self, condition: Value, a: TensorLike, b: TensorLike, **_: Unpack[LayerOptions]
    ) -> Value:
        return elementwise.where(condition, *operands(a, b))

    @layer
    def relu(self, x: Value, **_: Unpack[LayerOptions]) -> Value:
        return Clamp(0)(x)

    @layer
    def clamp(self, x: Value, low: float, high: float, **_: Unpack[LayerOptions]) -> Value:
        return Clamp(low, high)(x)

    @layer
    def leaky_relu(self, x: Value, alpha: float = 0.01, **_: Unpack[LayerOptions]) -> Value:
        return activations.LeakyRelu(alpha)(x)

    @layer
    def prelu(self, x: Value, alpha: TensorLike, **_: Unpack[LayerOptions]) -> Value:
        return activations.Prelu()(x, operand(alpha, x))

    @layer
    def elu(self, x: Value, alpha: float = 1.0, **_: Unpack[LayerOptions]) -> Value:
        return activations.Elu(alpha)(x)

    @layer
    def gelu(self, x: Value, approximate: bool = False, **_: Unpack[LayerOptions]) -> Value:
        return activations.Gelu(approximate)(x)

    @layer
    def hard_swish(self, x: Value, **_: Unpack[LayerOptions]) -> Value:
        return activations.HardSwish()(x)

    @layer
    def softplus(self, x: Value, **_: Unpack[LayerOptions]) -> Value:
        return activations.Softplus()(x)

    @layer
    def sigmoid(self, x: Value, **_: Unpack[LayerOptions]) -> Value:
        return unary("sigmoid", x)

    @layer
    def tanh(
        self, x: Value, scale: float = 1.0, slope: float = 1.0, **_: Unpack[LayerOptions]
    ) -> Value:
        """`scale * tanh(slope * x)`."""
        result = unary("tanh", x if slope == 1 else x * slope)
        return result if scale == 1 else result * scale

    @layer
    def affine(
        self, x: Value, scale: TensorLike, offset: TensorLike, **_: Unpack[LayerOptions]
    ) -> Value:
        return x * operand(scale, x) + operand(offset, x)

    @layer
    def cast(self, x: Value, dtype: DTypeLike, **_: Unpack[LayerOptions]) -> Value:
        """A cast from floats to integers rounds toward zero and saturates."""
        return elementwise.cast(quantized.dequantize(x), dtype)

    def quantize(self, x: Value, quantization: Quantization, *, name: str | None = None) -> Value:
        """Quantize `x`, or requantize it if it is already quantized."""

        def compute() -> Value:
            return quantized.quantize(elementwise.cast(operand(x), FLOAT32), quantization)

        return self.layer("Quantize", compute, name=name)

    @layer
    def dequantize(self, x: Value, dtype: DTypeLike = FLOAT32, **_: Unpack[LayerOptions]) -> Value:
        return elementwise.cast(quantized.dequantize(x), dtype)

    @layer
    def fake_quantize(
        self, x: Value, low: float, high: float, levels: bool = False, **_: Unpack[LayerOptions]
    ) -> Value:
        """Round `x` to 256 evenly spaced values from `low` to `high`.

        With `levels`, the result is each value's index, from 0 to 255, in place of the value.
        """
        require(low <= 0 <= high and low < high, f"the range {low} to {high} must include zero")
        grid = Quantization("uint8", (high - low) / 255, int(-low * 255 / (high - low)))
        stored = self.quantize(x, grid)
        return self.cast(
            quantized.Reinterpret(None)(stored) if levels else stored, x.type.real.dtype
        )

    @layer
    def reduce(
        self,
        function: str,
        x: Value,
        axes: Axes = None,
        keep: bool = False,
        **_: Unpack[LayerOptions],
    ) -> Value:
        """Reduce `axes`, by default all, with "add", "mul", "max", "min" or "mean".

        With `keep`, the reduced axes remain, with a size of 1.
        """
        return reduce(function, x, [axes] if isinstance(axes, int) else axes, keep)

    @layer
    def mean(
        self, x: Value, axes: Axes = None, keep: bool = False, **_: Unpack[LayerOptions]
    ) -> Value:
        return self.reduce("mean", x, axes, keep)

    @layer
    def arg_max(
        self, x: Value, axis: int = -1, dtype: DTypeLike = INT32, **_: Unpack[LayerOptions]
    ) -> Value:
        return _arg_extreme("max", x, axis, dtype)

    @layer
    def arg_min(
        self, x: Value, axis: int = -1, dtype: DTypeLike = INT32, **_: Unpack[LayerOptions]
    ) -> Value:
        return _arg_extreme("min", x, axis, dtype)

    @layer
    def fully_connected(
        self,
        x: Value,
        weights: TensorLike,
        bias: TensorLike | None = None,
        **_: Unpack[LayerOptions],
    ) -> Value:
        """`x @ weights.T + bias`, with weights of `[outputs, inputs]`."""
        matrix = operand(weights, x)
        return FullyConnected()(x, matrix, *bias_operand(bias, x, matrix))

    @layer
    def matmul(
        self,
        a: TensorLike,
        b: TensorLike,
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
        **_: Unpack[LayerOptions],
    ) -> Value:
        """`a @ b`. Axes before the last two broadcast."""
        left, right = (
            transposed(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2)) if swaps else x
            for x, swaps in zip(operands(a, b), (transpose_a, transpose_b), strict=True)
        )
        return matmul(left, right)

    @layer
    def adjugate(self, x: Value, **_: Unpack[LayerOptions]) -> Value:
        """The adjugate (transposed cofactors) of small square matrices, by Faddeev-LeVerrier."""
        require(x.rank >= 2, "the input needs at least two axes")
        require_equal(x.shape[-2], x.shape[-1], "the matrices must be square")
        size, wide = int(x.shape[-1]), elementwise.cast(x, FLOAT64)
        identity = constant(np.eye(size))
        result = broadcast_to(identity, x.shape)
        for step in range(1, size):
            product = MatMul()(wide, result)
            result = reduce("add", product * identity, (-2, -1)) / step * identity - product
        return elementwise.cast(result, x.type.real.dtype)


def _arg_extreme(function: str, x: Value, axis: int, dtype: DTypeLike) -> Value:
    axis = check_axis(axis, x.rank)
    return squeeze(ArgExtreme(function, axis, as_dtype(dtype))(x), axis)
