"""Finds scatters that add so many updates to one element that float32 would lose accuracy."""

from __future__ import annotations

import numpy as np

from ulna.ir.dims import bounds, product
from ulna.ir.nodes import Node
from ulna.ir.types import is_float
from ulna.ops.elementwise import broadcast_shapes
from ulna.ops.error_bound import LONGEST_PLAIN_SUM
from ulna.ops.indexing import Scatter


def may_sum_many(node: Node) -> bool:
    """Whether `node` is a scatter that may add too many updates to one element for its dtype."""
    op = node.op
    if not isinstance(op, Scatter) or op.combine not in ("add", "sub"):
        return False
    indices, dtype = node.inputs[2:], node.output.dtype
    if not is_float(dtype) or dtype.itemsize == 8:
        return False
    most = bounds(product(broadcast_shapes(*(index.shape for index in indices))))[1]
    if len(indices) == 1 and (data := indices[0].data) is not None and most > LONGEST_PLAIN_SUM:
        # An element may be reached by a negative index as well.
        most = np.unique(data, return_counts=True)[1].max() * (1 + (data.min() < 0))
    return bool(most > LONGEST_PLAIN_SUM)
