"""Merge two casts in a row into one, if the first is lossless."""

import numpy as np

from ulna.ir.nodes import Node
from ulna.ir.rewrite import Replacement, Uses
from ulna.ir.types import BOOL, FLOAT32, FLOAT64, DType, is_half, is_integer
from ulna.ops.elementwise import Cast, cast
from ulna.passes.rules import match_producer, on


@on(Cast)
def merge_casts(op: Cast, node: Node, uses: Uses) -> Replacement:
    made = match_producer(node.inputs[0], Cast)
    if not made or node.is_quantized or not _widens(made[1].dtype, made[0].dtype):
        return None
    return cast(made[1], op.dtype)


def _widens(narrow: DType, wide: DType) -> bool:
    # Integer to float does not count: a second cast to an integer would then saturate, while the
    # merged cast would wrap around.
    if is_integer(narrow):
        return is_integer(wide) and np.can_cast(narrow, wide)
    return narrow == BOOL or wide == FLOAT64 or (is_half(narrow) and wide == FLOAT32)
