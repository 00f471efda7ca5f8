"""Run a pool channels-first if it is left between two transposes that no convolution needs."""

from collections.abc import Callable
from dataclasses import replace

from ulna.ir.nodes import Node
from ulna.ir.rewrite import Replacement, Uses
from ulna.ops.movement import Transpose, reshape
from ulna.ops.pooling import Pool
from ulna.passes.rules import Rewrite, match_producer, on


def channels_first_pooling(keeps: Callable[[Node], bool]) -> Rewrite:
    """Make the rewrite. It skips a pool that a backend runs whole, as `keeps` says."""

    @on(Transpose)
    def pool_channels_first(op: Transpose, node: Node, uses: Uses) -> Replacement:
        (pooled,) = node.inputs
        made, rank = pooled.node, pooled.rank
        if not made or not isinstance(made.op, Pool) or not uses.once(pooled) or keeps(made):
            return None
        pool, before = made.op, match_producer(made.inputs[0], Transpose)
        to_last, to_first = (0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))
        if not before or (before[0].order, op.order) != (to_last, to_first):
            return None
        # Treat the channels as an extra spatial axis, on which the window has size 1.
        pool = replace(pool, window=(1, *pool.window), pads=((0, 0), *pool.pads))
        pool = replace(pool, strides=(1, *pool.strides), dilations=(1, *pool.dilations))
        return reshape(pool(before[1][..., None]), node.output.shape)

    return pool_channels_first
