"""The base of operators that a backend computes a tile at a time, in a kernel of their own."""

from __future__ import annotations

from ulna.backends.codegen.places import Order
from ulna.ir.nodes import Op


class Anchor(Op):
    """Its operands are read from memory, and the elementwise nodes after it are its epilogue."""

    def operand_order(self, position: int) -> Order:
        """How an operand must lie in memory."""
        return Order.DENSE if position else Order.ROWS
