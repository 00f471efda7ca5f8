"""Operators on the matrices in the last two axes."""

from __future__ import annotations

from ulna.ir.conditions import require, require_equal
from ulna.ir.dims import product, provably_below
from ulna.ir.nodes import Op, Value
from ulna.ir.types import BOOL, INT32, is_float
from ulna.ops.elementwise import cast, equal, unary, where, widen
from ulna.ops.indexing import Gather, take
from ulna.ops.movement import full, iota, reshape
from ulna.ops.recurrent import scan
from ulna.ops.reduction import ArgExtreme, reduce


class Determinant(Op):
    """By elimination, on the greatest pivot of each column."""

    def decompose(self, x: Value) -> Value:
        require(x.rank >= 2 and is_float(x.dtype), "it needs matrices of floats")
        count, size = product(x.shape[:-2]), x.shape[-1]
        require_equal(x.shape[-2], size, "the matrices must be square")
        matrices = reshape(widen(x), (count, size, size))
        carried = [full((count, 1), 1, matrices.dtype), matrices, full((count, size), True, BOOL)]
        total, *_ = scan(_eliminate, carried, [iota(size, INT32)])
        return cast(reshape(total, x.shape[:-2]), x.dtype)


def _eliminate(total: Value, matrices: Value, unused: Value, step: Value) -> list[Value]:
    """Clear one column. Rows stay where they are, and `unused` marks those with no pivot yet."""
    count, size = unused.shape
    column, rows, batch = take(matrices, step, 2), iota(size, INT32), iota(count, INT32, 1)
    chosen = ArgExtreme("max", 1, INT32)(where(unused, unary("abs", column), -1))
    pivot = Gather()(column, batch, chosen)
    swaps = reduce("add", cast(unused & (rows < chosen), INT32), [1])
    factors = where(equal(pivot, 0), 0, column / pivot)
    return [
        total * where(equal(swaps & 1, 0), pivot, -pivot),
        matrices - factors[..., None] * Gather()(matrices, batch, chosen),
        unused & ~equal(rows, chosen),
    ]


class GroupedMatMul(Op):
    """`result[m, s] = rows[m] @ weights[groups[m, s]]`, as in a mixture of experts."""

    def decompose(self, rows: Value, weights: Value, groups: Value) -> Value:
        ranks = (rows.rank, weights.rank, groups.rank)
        require(ranks == (2, 3, 2), "the rows and the groups need two axes, the weights three")
        require_equal(rows.shape[1], weights.shape[1], "the inner sizes must match")
        require_equal(rows.shape[0], groups.shape[0], "each row needs its groups")
        # A matrix product is about eight times as quick as a sum that gathers its weights.
        if provably_below(weights.shape[0], 8 * groups.shape[1] + 1):
            return Gather()(rows @ weights, groups, iota(rows.shape[0], INT32, 1))
        terms = widen(rows)[:, None, :, None] * widen(take(weights, groups, 0))
        return cast(reduce("add", terms, [2], keep=False), rows.dtype)
