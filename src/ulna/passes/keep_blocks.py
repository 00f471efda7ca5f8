"""Join a product with the decoding of its weights, before folding makes them all floats."""

from ulna.ir.nodes import Node, Value
from ulna.ir.rewrite import Replacement, Uses
from ulna.ir.types import FLOAT32, is_float
from ulna.ops.blocks import BlockProduct, DecodeBlocks
from ulna.ops.contraction import FullyConnected, MatMul
from ulna.ops.elementwise import Cast
from ulna.ops.movement import transpose
from ulna.passes.rules import on


@on(FullyConnected, MatMul)
def keep_blocks(op: FullyConnected | MatMul, node: Node, uses: Uses) -> Replacement:
    x, weights, *bias = node.inputs
    if node.is_quantized or x.dtype != FLOAT32 or weights.rank != 2:
        return None
    decoded = _unrounded(weights).made_by(DecodeBlocks)
    if not decoded or decoded[0].axis != isinstance(op, FullyConnected):
        return None
    blocks, stored = decoded
    if isinstance(op, MatMul):
        stored = tuple(transpose(value, (1, 0)) if value.rank else value for value in stored)
    return BlockProduct(blocks.block)(x, *stored, *bias)


def _unrounded(weights: Value) -> Value:
    """A model in 16-bit floats computes in float32, so its weights need not pass through them."""
    while (converted := weights.made_by(Cast)) and is_float(weights.dtype):
        (weights,) = converted[1]
    return weights
