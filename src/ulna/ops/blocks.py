"""Block quantization, as in language models: each block of a row has a scale and a zero point."""

from __future__ import annotations

from ulna.ir.conditions import require, require_equal
from ulna.ir.dims import Dim, ceil_div
from ulna.ir.nodes import Op, Value
from ulna.ir.types import FLOAT32
from ulna.ops.contraction import FullyConnected
from ulna.ops.elementwise import cast
from ulna.ops.movement import broadcast_to, expand_dims, narrow, replaced, reshape


class DecodeBlocks(Op):
    """Dequantize to float32: `(codes - zeros) * scales`.

    Each run of `block` elements along `axis` has its own scale. `zeros` is shaped like `scales`, or
    is a scalar.
    """

    axis: int
    block: int

    def decompose(self, codes: Value, scales: Value, zeros: Value) -> Value:
        require(self.block > 0 and 0 <= self.axis < codes.rank, "it needs blocks along an axis")
        require(scales.rank == codes.rank, "it needs a scale for each block")
        require(zeros.rank in (0, codes.rank), "it needs one zero, or one for each block")

        def per_element(x: Value) -> Value:
            x = cast(x, FLOAT32)
            return repeat_blocks(x, self.axis, self.block, codes.shape[self.axis]) if x.rank else x

        return (cast(codes, FLOAT32) - per_element(zeros)) * per_element(scales)


class BlockProduct(Op):
    """`FullyConnected` on block-quantized weights: those of `DecodeBlocks` on axis 1.

    With `int8_inputs`, a backend may round `x` to int8 in blocks.
    """

    block: int
    int8_inputs: bool = False

    def decompose(self, x: Value, codes: Value, scales: Value, zeros: Value, *bias: Value) -> Value:
        return FullyConnected()(x, DecodeBlocks(1, self.block)(codes, scales, zeros), *bias)


def repeat_blocks(x: Value, axis: int, times: int, size: Dim) -> Value:
    """Repeat each element along `axis` `times` times, and cut the result to `size` elements."""
    require_equal(x.shape[axis], ceil_div(size, times), "each block needs one parameter")
    times = min(times, size) if isinstance(size, int) else times
    blocks = x.shape[axis]
    copies = broadcast_to(expand_dims(x, axis + 1), replaced(x.shape, axis, blocks, times))
    return narrow(reshape(copies, replaced(x.shape, axis, blocks * times)), axis, 0, size)
