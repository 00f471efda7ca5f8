"""Turns variables, which operators update in place, into SSA values."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from ulna.ir.dims import fresh_symbol, static
from ulna.ir.graph import State
from ulna.ir.nodes import Value
from ulna.ir.types import Array, TensorType
from ulna.limits import spend_memory

_Create = Callable[[], tuple[TensorType, Array]]


def zeros(type: TensorType) -> Array:
    """A tensor of zeros; if `type` is quantized, of its zero point."""
    spend_memory(int(type.nbytes))
    zero = type.quantization.arrays(type.rank)[1] if type.quantization else np.zeros(())
    return np.broadcast_to(zero.astype(type.dtype), static(type.shape))


class Variables:
    """The variables that a graph uses, by name.

    `on_entry` has each one's value when the graph starts, `current` its value after the operators
    converted so far, and `initial` its contents before the first run. In a control-flow body,
    `outer` is the enclosing graph's, and the variables become extra arguments and results.
    """

    def __init__(
        self, outer: Variables | None = None, types: Mapping[str, TensorType] | None = None
    ) -> None:
        """`types` overrides the entry type of variables whose shape changes inside a loop."""
        self.outer, self.types = outer, types or {}
        self.on_entry: dict[str, Value] = {}
        self.current: dict[str, Value] = {}
        self.initial: dict[str, Array] = {}

    def get(self, name: str, create: _Create | None = None, resizable: bool = False) -> Value:
        """A variable's current value. For a new one, `create` gives its type and initial contents.

        If `resizable` is set on first use, the variable gets dynamic dimensions.
        """
        if name not in self.current:
            if self.outer is not None:
                type = self.outer.get(name, create, resizable).type
            elif name in self.initial:
                first = self.initial[name]
                shape = tuple(fresh_symbol() if resizable else size for size in first.shape)
                type = TensorType(shape, first.dtype)
            else:
                assert create is not None
                type, self.initial[name] = create()
            self.on_entry[name] = self.current[name] = Value(self.types.get(name, type))
        return self.current[name]

    @property
    def outermost(self) -> Variables:
        return self if self.outer is None else self.outer.outermost

    @property
    def states(self) -> tuple[State, ...]:
        return tuple(
            State(name, value, self.current[name], self.initial[name])
            for name, value in self.on_entry.items()
        )
