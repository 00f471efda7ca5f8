"""The errors that a user can cause."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any


class UlnaError(Exception):
    """Base of every error that a user can cause."""


class ModelError(UlnaError):
    """A model is damaged, or breaks an operator's rules."""


class UnsupportedError(UlnaError):
    """A model is valid, but asks for something that Ulna or a backend cannot do."""


class InputError(UlnaError):
    """An array or an option is not what was expected."""


class ContextFullError(InputError):
    """A language model's context has no room for more tokens."""


class IndexRangeError(InputError):
    """An index that a run computed is outside its axis.

    `layers` are the file's layers behind the node that met it, and `inputs` the names of the
    model inputs that those read.
    """

    def __init__(
        self, index: int, extent: int, layers: Sequence[Any] = (), inputs: Sequence[str] = ()
    ) -> None:
        super().__init__(index, extent, layers, inputs)
        self.index, self.extent, self.layers, self.inputs = index, extent, layers, inputs

    def with_inputs(self, inputs_by_layer: Mapping[int, Sequence[str]]) -> IndexRangeError:
        names = (name for layer in self.layers for name in inputs_by_layer.get(layer.index, ()))
        return IndexRangeError(self.index, self.extent, self.layers, list(dict.fromkeys(names)))

    def __str__(self) -> str:
        text = f"index {self.index} is out of range for an axis of {self.extent}"
        if self.layers:
            text += " in the layer " + " or ".join(
                f"{x.name!r} ({x.operator})" for x in self.layers
            )
        if self.inputs:
            noun = "inputs" if len(self.inputs) > 1 else "input"
            names = ", ".join(map(repr, self.inputs))
            text += f"; check the values and shape of the {noun} {names}"
        return text


class UndecidedError(UnsupportedError):
    """The graph's structure depends on a size or a value that only a run will tell."""
