"""The argument of the functions that translate Arm NN's layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ulna.builder import Builder
from ulna.formats.armnn import schema
from ulna.formats.armnn.descriptors import AXES
from ulna.formats.armnn.tensors import DTYPES, fixed_shape_of, present, value_of
from ulna.ir.conditions import require
from ulna.ir.nodes import Value, as_tuple
from ulna.ir.types import DType

Translation: TypeAlias = "Callable[[LayerContext], Value | Sequence[Value]]"


@dataclass
class LayerContext:
    """One layer of the file: its table, its input values, and the types of its output slots."""

    builder: Builder
    table: Any
    inputs: Sequence[Value]
    declared: Sequence[schema.TensorInfo | None]
    features: schema.Features

    def run(self, translation: Translation) -> Sequence[Value]:
        results, slots = as_tuple(translation(self)), len(self.declared)
        require(len(results) == slots, f"it has {slots} output slots for {len(results)} results")
        return results

    @property
    def descriptor(self) -> Any:
        """The layer's parameters. If an early file omits them, they have their defaults."""
        return self.table.descriptor or schema.descriptor_of(self.table.kind)()

    def operands(self, count: int) -> Sequence[Value]:
        require(len(self.inputs) == count, f"it takes {count} inputs, and has {len(self.inputs)}")
        return self.inputs

    @property
    def x(self) -> Value:
        return self.operands(1)[0]

    def embedded_tensor(self, name: str) -> Value:
        """A constant that is stored in the layer's own table, and is not one of its inputs."""
        return value_of(present(getattr(self.table, name), f"the {name} tensor"))

    def weighted(self) -> tuple[Value, Value, Value | None]:
        """The input, weights and bias. Embedded weights win over the file's feature flags."""
        biased = self.descriptor.bias_enabled
        if getattr(self.table, "weights", None):
            require(self.inputs, "it has no input")
            return (
                self.inputs[0],
                self.embedded_tensor("weights"),
                self.embedded_tensor("biases") if biased else None,
            )
        x, weights, *bias = self.operands(3 if biased else 2)
        return x, weights, next(iter(bias), None)

    def along(self, prefix: str, count: int) -> list[int]:
        """The descriptor's "pool", "stride" or "dilation" for each of `count` spatial axes."""
        suffixes = [axis[0 if prefix == "pool" else 1] for axis in AXES[-count:]]
        return [getattr(self.descriptor, f"{prefix}_{suffix}") for suffix in suffixes]

    def pads(self, count: int) -> list[list[int]]:
        return [
            [getattr(self.descriptor, f"pad_{side}") for side in axis[2:]] for axis in AXES[-count:]
        ]

    @property
    def dtype(self) -> DType | None:
        """The declared dtype of the first result."""
        info = next(iter(self.declared), None)
        return DTYPES[info.data_type] if info else None

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The declared shape of the first result, if all of it is specified."""
        return fixed_shape_of(next(iter(self.declared), None))
