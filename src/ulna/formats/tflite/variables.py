"""Tensors that operators change in place, turned into values that flow."""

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
    """The stored form of a tensor of real zeros."""
    spend_memory(int(type.nbytes))
    zero = type.quantization.arrays(type.rank)[1] if type.quantization else np.zeros(())
    return np.broadcast_to(zero.astype(type.dtype), static(type.shape))


class Variables:
    """The variables that a graph has touched: each as it was on entry, and as it is now.

    Those of a control-flow body have an `outer` scope, and become its extra arguments and results.
    """

    def __init__(
        self, outer: Variables | None = None, types: Mapping[str, TensorType] | None = None
    ) -> None:
        """`types` are those on entry, where they are wider than the outer ones."""
        self.outer, self.types = outer, types or {}
        self.on_entry: dict[str, Value] = {}
        self.now: dict[str, Value] = {}
        self.initial: dict[str, Array] = {}

    def get(self, name: str, create: _Create | None = None, resizable: bool = False) -> Value:
        """A variable's value. `create` gives the type and first contents of one that is new.

        If it is `resizable` when first touched, each run may leave it with other sizes.
        """
        if name not in self.now:
            if self.outer is not None:
                type = self.outer.get(name, create, resizable).type
            elif name in self.initial:
                first = self.initial[name]
                shape = tuple(fresh_symbol() if resizable else size for size in first.shape)
                type = TensorType(shape, first.dtype)
            else:
                assert create is not None
                type, self.initial[name] = create()
            self.on_entry[name] = self.now[name] = Value(self.types.get(name, type))
        return self.now[name]

    @property
    def outermost(self) -> Variables:
        return self if self.outer is None else self.outer.outermost

    @property
    def states(self) -> tuple[State, ...]:
        return tuple(
            State(name, value, self.now[name], self.initial[name])
            for name, value in self.on_entry.items()
        )
