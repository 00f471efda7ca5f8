"""A pool between two transposes, with no convolution to share them, stays channels-first."""

from collections.abc import Callable
from dataclasses import replace

from ulna.ir.nodes import Node
from ulna.ir.rewrite import Replacement, Uses
from ulna.ops.movement import Transpose, reshape
from ulna.ops.pooling import Pool
from ulna.passes.rules import Rewrite, match_producer, on


def pooling_in_place(keeps: Callable[[Node], bool]) -> Rewrite:
    """A backend that `keeps` the pool whole gets it as it is."""

    @on(Transpose)
    def pool_in_place(op: Transpose, node: Node, uses: Uses) -> Replacement:
        (pooled,) = node.inputs
        made, rank = pooled.node, pooled.rank
        if not made or not isinstance(made.op, Pool) or not uses.once(pooled) or keeps(made):
            return None
        pool, before = made.op, match_producer(made.inputs[0], Transpose)
        to_last, to_first = (0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))
        if not before or (before[0].order, op.order) != (to_last, to_first):
            return None
        # The channels become a first axis, whose window is one element.
        pool = replace(pool, window=(1, *pool.window), pads=((0, 0), *pool.pads))
        pool = replace(pool, strides=(1, *pool.strides), dilations=(1, *pool.dilations))
        return reshape(pool(before[1][..., None]), node.output.shape)

    return pool_in_place
