"""Layers that choose between branches, and the stand-in for a layer that a plug-in runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from ulna.builder.core import Core, LayerOptions, layer
from ulna.ir.conditions import require
from ulna.ir.graph import sort_nodes
from ulna.ir.nodes import Value
from ulna.ir.types import TensorType
from ulna.ops.elementwise import Select, cast
from ulna.ops.movement import reshape
from ulna.ops.placeholders import StandIn, Switch


def _sides(value: Value) -> dict[Value, bool]:
    """Each predicate of which `value` depends on one side only, and that side."""
    nodes = sort_nodes([value])
    read = {value, *(operand for node in nodes for operand in node.inputs)}
    sides: dict[Value, set[bool]] = {}
    for node in nodes:
        if isinstance(node.op, Switch):
            taken = (bool(n) for n, result in enumerate(node.outputs) if result in read)
            sides.setdefault(node.inputs[1], set()).update(taken)
    return {predicate: side.pop() for predicate, side in sides.items() if len(side) == 1}


class Control(Core):
    @layer
    def switch(self, x: Value, predicate: Value, **_: Unpack[LayerOptions]) -> tuple[Value, ...]:
        """`x` for the branch where `predicate` is false, and for the one where it is true."""
        return Switch().apply([x, predicate]).outputs

    @layer
    def merge(self, a: Value, b: Value, **_: Unpack[LayerOptions]) -> Value:
        """The result of whichever branch of a `switch` was taken. Both are computed."""
        left, right = _sides(a), _sides(b)
        opposed = [p for p, side in left.items() if right.get(p, side) != side]
        require(opposed, "its operands must come from the two sides of a switch")
        predicate = opposed[-1]
        chosen, other = (a, b) if left[predicate] else (b, a)
        flag = cast(reshape(predicate, ()), "bool")
        return Select()(flag, chosen, other, quantization=a.quantization)

    @layer
    def stand_in(
        self,
        operands: Sequence[Value],
        results: Sequence[TensorType],
        label: str = "",
        **_: Unpack[LayerOptions],
    ) -> tuple[Value, ...]:
        """A layer with no meaning of its own, for a plug-in backend to claim by its `label`."""
        return StandIn(tuple(results), label).apply(operands).outputs
