"""Operators that mark a place in a graph and compute nothing themselves."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.ir.conditions import require
from ulna.ir.nodes import Op, Value
from ulna.ir.types import TensorType


class StandIn(Op):
    """An operator that only a plug-in backend can run. `label` tells it which."""

    results: tuple[TensorType, ...]
    label: str = ""
    takes_quantized_types = True

    def infer(self, *operands: TensorType) -> Sequence[TensorType]:
        return self.results


class Switch(Op):
    """`x` twice: where the branches for a false and for a true `predicate` begin."""

    copies_elements = True

    def decompose(self, x: Value, predicate: Value) -> tuple[Value, Value]:
        require(predicate.type.size == 1, "the predicate must be one element")
        return x, x
