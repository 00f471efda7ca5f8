"""Conditions on sizes that a model's file states, beyond those that its operators imply."""

from __future__ import annotations

from ulna.ir.conditions import require, require_at_most
from ulna.ir.dims import Dim, bounds
from ulna.ir.nodes import Op, Value
from ulna.ir.types import TensorType


class Assume(Op):
    """The operand, unchanged. Sizes that make `margin` negative are refused, with `rule`."""

    margin: Dim
    rule: str
    copies_elements = True

    def infer(self, x: TensorType) -> TensorType:
        require(bounds(self.margin)[1] >= 0, "{}", self.rule)
        require_at_most(0, self.margin, self.rule)
        return x

    def decompose(self, x: Value) -> Value:
        return x
