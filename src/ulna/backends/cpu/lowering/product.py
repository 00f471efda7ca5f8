"""One description of convolutions and matrix products, for the rewrites that lower them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ulna.backends.cpu.irbuilder.target import Dot
from ulna.ir.dims import Dim, Expr, Shape, product
from ulna.ir.nodes import Value
from ulna.ir.types import Array, DType
from ulna.ops.movement import Pads, Transpose, pad
from ulna.ops.ranges import stored_range

# A depthwise kernel is straight code over its window.
_MOST_DEPTHWISE_TAPS = 256
# A layer of more weights, with rows unknown, is taken for a language model's, which mostly has one.
_HUGE = 1 << 22
_Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Product:
    """A convolution; or, with no `window`, a matrix product with weights of `[..., N, K]`."""

    x: Value
    weights: Value
    bias: Value | None
    shape: Shape
    total: DType
    input_zero: int
    weight_zero: int
    window: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: Pads = ()
    groups: int = 1

    @property
    def depth(self) -> Dim:
        return self.weights.shape[-1] * math.prod(self.window)

    @property
    def joins_row(self) -> bool:
        """Whether the inputs of a whole row of the window are one stretch of memory."""
        return self.window[1:] > (1,) and self.dilations[1] == 1 and self.groups == 1

    @property
    def run(self) -> Dim:
        """How many consecutive inputs each tap reads."""
        return self.weights.shape[-1] * (self.window[1] if self.joins_row else 1)

    @property
    def pixels(self) -> Dim:
        """How many rows of the result use the same weights."""
        batched = not self.window and product(self.weights.shape[:-2]) != 1
        return self.shape[-2] if batched else product(self.shape[:-1])

    @property
    def waits_for_weights(self) -> bool:
        """Whether reading the weights may take longer than using them, so they must stay small."""
        is_huge = isinstance(size := self.weights.type.size, int) and size > _HUGE
        return is_huge if isinstance(self.pixels, Expr) else self.pixels <= (8 if is_huge else 3)

    @property
    def is_depthwise(self) -> bool:
        few_taps = math.prod(self.window) <= _MOST_DEPTHWISE_TAPS
        return self.groups > 1 and self.weights.shape[-1] == 1 and few_taps

    @property
    def padded(self) -> Value:
        return pad(self.x, ((0, 0), *self.pads, (0, 0)), self.input_zero) if self.pads else self.x

    def tiling(self, dot: Dot) -> tuple[Shape, Dot, _Sizes, _Sizes, _Sizes, Dim]:
        """The parameters that every `Tiled` operator has."""
        multiply_adds = product(self.shape) * self.depth
        return self.shape, dot, self.window, self.strides, self.dilations, multiply_adds


def stored(value: Value) -> Array | None:
    """The elements of a constant, or of one that is transposed."""
    if moved := value.made_by(Transpose):
        data = stored(moved[1][0])
        return None if data is None else moved[0].evaluate(data)
    return value.data


def span(value: Value, zero: int) -> tuple[int, int]:
    """The range of `value - zero`, with zero in it for the padding."""
    low, high = stored_range(value.dtype, stored(value))
    return min(low - zero, 0), max(high - zero, 0)
