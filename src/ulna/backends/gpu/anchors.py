"""The operators that have kernels of their own, with the nodes after them as epilogues."""

from __future__ import annotations

from ulna.backends.codegen.anchor import Anchor
from ulna.backends.codegen.buffers import Contiguity
from ulna.ir.dims import Shape
from ulna.ir.types import FLOAT32, INT32, TensorType
from ulna.ops.normalization import LayerNorm, Softmax


class Windowed(Anchor):
    """A sum of products. The input counts as `fill` in the `pads` before it, and after its end.

    A matrix product has no window. The weights' last axis is padded to a multiple of four columns.
    """

    shape: Shape
    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    fill: int

    def infer(self, x: TensorType, weights: TensorType) -> TensorType:
        return TensorType(self.shape, FLOAT32 if x.dtype == FLOAT32 else INT32)


class Gemm(Windowed):
    """Weights are `[*batch, group, tap, step, column]`, and a step is one word of the input.

    If that is four bytes, the weights have a last axis of four too. Both then count as signed, a
    uint8 being 128 less, and each weight is `excess` too large.
    """

    excess: int
    in_bytes: bool

    def operand_contiguity(self, position: int) -> Contiguity:
        return super().operand_contiguity(position) if self.in_bytes else Contiguity.ANY


class Depthwise(Windowed):
    """Weights are `[tap, channel]`, in the dtype of the sums."""


class Normalize(Anchor):
    """`whole`, over the last axis."""

    whole: Softmax | LayerNorm

    def infer(self, x: TensorType) -> TensorType:
        return x
