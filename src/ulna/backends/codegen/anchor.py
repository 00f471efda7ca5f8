"""The base of operators that a backend computes a tile at a time, in a kernel of their own."""

from __future__ import annotations

from ulna.backends.codegen.buffers import Contiguity
from ulna.ir.nodes import Op


class Anchor(Op):
    """Its operands are read from memory, and the elementwise nodes after it are its epilogue."""

    def operand_contiguity(self, position: int) -> Contiguity:
        """How an operand must lie in memory."""
        return Contiguity.DENSE if position else Contiguity.ROWS
