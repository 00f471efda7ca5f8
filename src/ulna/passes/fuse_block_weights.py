"""Fuse a matrix product with the dequantization of its block-quantized weights.

This must run before constant folding, which would expand the weights to floats.
"""

from ulna.ir.nodes import Node, Value
from ulna.ir.rewrite import Replacement, Uses
from ulna.ir.types import FLOAT32, is_float
from ulna.ops.blocks import BlockProduct, DecodeBlocks
from ulna.ops.contraction import FullyConnected, MatMul
from ulna.ops.elementwise import Cast
from ulna.ops.movement import transpose
from ulna.passes.rules import on


@on(FullyConnected, MatMul)
def fuse_block_weights(op: FullyConnected | MatMul, node: Node, uses: Uses) -> Replacement:
    x, weights, *bias = node.inputs
    if node.is_quantized or x.dtype != FLOAT32 or weights.rank != 2:
        return None
    decoded = _before_float_casts(weights).made_by(DecodeBlocks)
    if not decoded or decoded[0].axis != isinstance(op, FullyConnected):
        return None
    blocks, stored = decoded
    if isinstance(op, MatMul):
        stored = tuple(transpose(value, (1, 0)) if value.rank else value for value in stored)
    return BlockProduct(blocks.block)(x, *stored, *bias)


def _before_float_casts(weights: Value) -> Value:
    """Skip casts of the weights to 16-bit floats, since such a model computes in float32 anyway."""
    while (converted := weights.made_by(Cast)) and is_float(weights.dtype):
        (weights,) = converted[1]
    return weights
