"""Operators on the matrices in the last two axes."""

from __future__ import annotations

from ulna.ir.conditions import require, require_equal
from ulna.ir.dims import product, provably_below
from ulna.ir.nodes import Op, Value
from ulna.ir.types import BOOL, INT32, is_float
from ulna.ops.elementwise import cast, equal, unary, where, widen
from ulna.ops.indexing import Gather, take
from ulna.ops.movement import broadcast_to, concat, full, iota, move_axis, narrow, reshape
from ulna.ops.recurrent import scan
from ulna.ops.reduction import ArgExtreme, reduce


class Determinant(Op):
    def decompose(self, x: Value) -> Value:
        matrices = _square_matrices(x)
        count, size, _ = matrices.shape

        def step(total: Value, matrices: Value, unused: Value, column: Value) -> list[Value]:
            cleared, chosen, pivot = _eliminated(matrices, unused, column)
            rows = iota(size, INT32)
            swaps = reduce("add", cast(unused & (rows < chosen), INT32), [1])
            signed = where(equal(swaps & 1, 0), pivot, -pivot)
            return [total * signed, cleared, unused & ~equal(rows, chosen)]

        carried = [full((count, 1), 1, matrices.dtype), matrices, full((count, size), True, BOOL)]
        total, *_ = scan(step, carried, [iota(size, INT32)])
        return cast(reshape(total, x.shape[:-2]), x.dtype)


class Inverse(Op):
    """Gauss-Jordan elimination with partial pivoting, on the matrix joined with the identity."""

    def decompose(self, x: Value) -> Value:
        matrices = _square_matrices(x)
        count, size, _ = matrices.shape
        rows = iota(size, INT32)
        identity = broadcast_to(cast(equal(rows[:, None], rows), matrices.dtype), matrices.shape)

        def step(both: Value, unused: Value, column: Value) -> list[Value]:
            cleared, chosen, pivot = _eliminated(both, unused, column)
            is_chosen = equal(rows, chosen)
            both = where(is_chosen[..., None], both / pivot[..., None], cleared)
            return [both, unused & ~is_chosen, chosen[:, 0]]

        carried = [concat([matrices, identity], 2), full((count, size), True, BOOL)]
        both, _, order = scan(step, carried, [rows])
        inverses = Gather()(
            narrow(both, 2, size, size), iota(count, INT32, 1), move_axis(order, 0, 1)
        )
        return cast(reshape(inverses, x.shape), x.dtype)


def _square_matrices(x: Value) -> Value:
    require(x.rank >= 2 and is_float(x.dtype), "it needs matrices of floats")
    require_equal(x.shape[-2], x.shape[-1], "the matrices must be square")
    return reshape(widen(x), (product(x.shape[:-2]), x.shape[-1], x.shape[-1]))


def _eliminated(matrices: Value, unused: Value, step: Value) -> tuple[Value, Value, Value]:
    """Eliminate the column `step`, using the largest pivot in the `unused` rows.

    Rows are not swapped. Returns the matrices, the pivots' row numbers and the pivots.
    """
    column, batch = take(matrices, step, 2), iota(matrices.shape[0], INT32, 1)
    chosen = ArgExtreme("max", 1, INT32)(where(unused, unary("abs", column), -1))
    pivot = Gather()(column, batch, chosen)
    factors = where(equal(pivot, 0), 0, column / pivot)
    return matrices - factors[..., None] * Gather()(matrices, batch, chosen), chosen, pivot


class GroupedMatMul(Op):
    """`result[m, s] = rows[m] @ weights[groups[m, s]]`, as in a mixture of experts."""

    def decompose(self, rows: Value, weights: Value, groups: Value) -> Value:
        ranks = (rows.rank, weights.rank, groups.rank)
        require(ranks == (2, 3, 2), "the rows and the groups need two axes, the weights three")
        require_equal(rows.shape[1], weights.shape[1], "the inner sizes must match")
        require_equal(rows.shape[0], groups.shape[0], "each row needs its groups")
        # A matrix product is about eight times as fast as a sum over gathered weights. So with few
        # experts, it is faster to multiply by them all and gather the results.
        if provably_below(weights.shape[0], 8 * groups.shape[1] + 1):
            return Gather()(rows @ weights, groups, iota(rows.shape[0], INT32, 1))
        terms = widen(rows)[:, None, :, None] * widen(take(weights, groups, 0))
        return cast(reduce("add", terms, [2], keep=False), rows.dtype)
