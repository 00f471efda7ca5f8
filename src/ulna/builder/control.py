"""Arm NN's control layers: Switch, Merge, and StandIn, a placeholder that a plug-in runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from ulna.builder.core import BuilderBase, LayerOptions, layer
from ulna.ir.conditions import require
from ulna.ir.nodes import Value, sort_nodes
from ulna.ir.types import TensorType
from ulna.ops.elementwise import Select, cast
from ulna.ops.movement import reshape
from ulna.ops.placeholders import StandIn, Switch


def _branches(value: Value) -> dict[Value, bool]:
    """Maps a switch's predicate to the branch that `value` is on, unless it depends on both."""
    nodes = sort_nodes([value])
    read = {value, *(operand for node in nodes for operand in node.inputs)}
    branches: dict[Value, set[bool]] = {}
    for node in nodes:
        if isinstance(node.op, Switch):
            taken = (bool(n) for n, result in enumerate(node.outputs) if result in read)
            branches.setdefault(node.inputs[1], set()).update(taken)
    return {predicate: used.pop() for predicate, used in branches.items() if len(used) == 1}


class Control(BuilderBase):
    @layer
    def switch(self, x: Value, predicate: Value, **_: Unpack[LayerOptions]) -> tuple[Value, ...]:
        """`x` twice: first for the branch where `predicate` is false, then for the true branch."""
        return Switch().apply([x, predicate]).outputs

    @layer
    def merge(self, a: Value, b: Value, **_: Unpack[LayerOptions]) -> Value:
        """Select the operand on the branch that its `switch` chose. Both branches are computed."""
        left, right = _branches(a), _branches(b)
        opposed = [p for p, branch in left.items() if right.get(p, branch) != branch]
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
        """A placeholder that Ulna cannot run. A plug-in backend recognizes it by its `label`."""
        return StandIn(tuple(results), label).apply(operands).outputs
