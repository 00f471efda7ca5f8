"""Reduces the columns of a wide matrix a few rows at a time.

Walking down a whole column would touch a new page for every row, and cause conflict misses in a few
cache sets. A few rows are a few sequential streams, which the hardware prefetches.
"""

from __future__ import annotations

from ulna.ir.dims import is_static, product
from ulna.ir.nodes import Node, Value
from ulna.ir.types import is_half
from ulna.ops.movement import concat, narrow, reshape
from ulna.ops.reduction import Reduce, reduce

_ROWS_TOGETHER = 8
_LEAST_ROWS, _LEAST_ROW_BYTES, _LEAST_BYTES = 32, 2048, 1 << 18


def lower_column_reduction(node: Node) -> Value | None:
    op = node.op
    if not isinstance(op, Reduce) or not op.axes or is_half(node.output.dtype):
        return None
    (x,), first, end = node.inputs, op.axes[0], op.axes[-1] + 1
    if len(op.axes) != end - first or not is_static(x.shape[first:]):
        return None
    before, rows, width = x.shape[:first], product(x.shape[first:end]), product(x.shape[end:])
    row_bytes = width * x.dtype.itemsize
    if rows < _LEAST_ROWS or row_bytes < _LEAST_ROW_BYTES or rows * row_bytes < _LEAST_BYTES:
        return None
    x = reshape(x, (*before, rows, width))
    while (rows := x.shape[-2]) >= _LEAST_ROWS:
        groups, rest = divmod(int(rows), _ROWS_TOGETHER)
        grouped = reshape(narrow(x, -2, 0, rows - rest), (*before, groups, _ROWS_TOGETHER, width))
        partial = reduce(op.function, grouped, [-2], keep=False)
        x = concat([partial, narrow(x, -2, rows - rest, rest)], -2) if rest else partial
    return reshape(reduce(op.function, x, [-2]), node.output.shape)
