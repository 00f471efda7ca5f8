"""Numbers that have a scale and a zero for each block of a row, as language models' weights do."""

from __future__ import annotations

from ulna.ir.conditions import require, require_equal
from ulna.ir.dims import Dim, ceil_div
from ulna.ir.nodes import Op, Value
from ulna.ir.types import FLOAT32
from ulna.ops.contraction import FullyConnected
from ulna.ops.elementwise import cast
from ulna.ops.movement import broadcast_to, expand_dims, narrow, replaced, reshape


class DecodeBlocks(Op):
    """`(codes - zeros) * scales` in float32, with a scale for each `block` of `axis`."""

    axis: int
    block: int

    def decompose(self, codes: Value, scales: Value, zeros: Value) -> Value:
        require(self.block > 0 and 0 <= self.axis < codes.rank, "it needs blocks along an axis")
        require(scales.rank == codes.rank, "it needs a scale for each block")
        require(zeros.rank in (0, codes.rank), "it needs one zero, or one for each block")

        def spread(x: Value) -> Value:
            x = cast(x, FLOAT32)
            return repeat_blocks(x, self.axis, self.block, codes.shape[self.axis]) if x.rank else x

        return (cast(codes, FLOAT32) - spread(zeros)) * spread(scales)


class BlockProduct(Op):
    """`FullyConnected` on weights that are still in blocks along their rows."""

    block: int

    def decompose(self, x: Value, codes: Value, scales: Value, zeros: Value, *bias: Value) -> Value:
        return FullyConnected()(x, DecodeBlocks(1, self.block)(codes, scales, zeros), *bias)


def repeat_blocks(x: Value, axis: int, times: int, size: Dim) -> Value:
    """Each element along `axis` `times` over, up to `size` in all."""
    require_equal(x.shape[axis], ceil_div(size, times), "each block needs one parameter")
    times = min(times, size) if isinstance(size, int) else times
    blocks = x.shape[axis]
    copies = broadcast_to(expand_dims(x, axis + 1), replaced(x.shape, axis, blocks, times))
    return narrow(reshape(copies, replaced(x.shape, axis, blocks * times)), axis, 0, size)
