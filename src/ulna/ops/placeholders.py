"""Placeholder operators, which compute nothing themselves."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.ir.conditions import require
from ulna.ir.nodes import Op, Value
from ulna.ir.types import TensorType


class StandIn(Op):
    """A placeholder for an operator that only a plug-in backend can run, identified by `label`."""

    results: tuple[TensorType, ...]
    label: str = ""
    takes_quantized_types = True

    def infer(self, *operands: TensorType) -> Sequence[TensorType]:
        return self.results


class Switch(Op):
    """Arm NN's Switch: `x` twice, for the branches of a false and of a true `predicate`."""

    copies_elements = True

    def decompose(self, x: Value, predicate: Value) -> tuple[Value, Value]:
        require(predicate.type.size == 1, "the predicate must be one element")
        return x, x
