"""Turning a subgraph's operators into nodes, one after another."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from ulna.errors import InputError, ModelError, UlnaError, UndecidedError, UnsupportedError
from ulna.flatbuffers import damaged
from ulna.formats.tflite import schema
from ulna.formats.tflite.call import Call, converter_for
from ulna.formats.tflite.deferred import deferred
from ulna.formats.tflite.file import File, Tensor
from ulna.formats.tflite.variables import Variables, zeros
from ulna.ir.nodes import Layer, Value, as_tuple, origin
from ulna.ir.types import FLOAT32, Array, TensorType
from ulna.limits import NESTING
from ulna.ops.quantized import Reinterpret, quantize


def layer_of(file: File, subgraph: int, index: int, operator: schema.Operator) -> Layer:
    """A layer goes by the name of its first output, since the format gives it none."""
    kind, _ = file.operator_name(operator)
    outputs = tuple(file.tensor(subgraph, n).name for n in operator.outputs)
    return Layer(index, outputs[0] if outputs else f"{kind}_{index}", kind, outputs)


@dataclass
class Scope:
    """One use of a subgraph. `values` holds a `Value` for each tensor, or a resource's name.

    If it `defers`, a layer that only a run can convert becomes a host operator.
    """

    file: File
    index: int
    variables: Variables
    defers: bool
    depth: int = 0

    def __post_init__(self) -> None:
        NESTING.check(self.depth, "subgraphs call each other to")
        self.table = self.file.subgraph(self.index)
        self.values: dict[int, Any] = {}
        self.layers: list[Layer] = []
        # For each slice of a first axis alone: its operand, and its start and size as given.
        self.spans: dict[Value, tuple[Value, Any, Any]] = {}

    def inner(self, index: int, variables: Variables) -> Scope:
        return Scope(self.file, index, variables, self.defers, self.depth + 1)

    def tensor(self, index: int) -> Tensor:
        return self.file.tensor(self.index, index)

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        """The subgraph's outputs, computed from `arguments`."""
        if len(arguments) != len(self.table.inputs):
            raise ModelError(f"a subgraph of {len(self.table.inputs)} inputs got {len(arguments)}")
        for index, argument in zip(self.table.inputs, arguments, strict=True):
            self.values[index] = conformed(argument, self.tensor(index))
        for position, operator in enumerate(self.table.operators):
            layer = layer_of(self.file, self.index, position, operator)
            self.layers.append(layer)
            try:
                # The layers of a body count as the one that calls it.
                with nullcontext() if self.depth else origin(layer):
                    self._convert(layer, operator)
            except (UlnaError, ArithmeticError, LookupError, ValueError) as error:
                ours = isinstance(error, UlnaError) and not isinstance(error, InputError)
                kind = type(error) if ours else ModelError
                raise kind(f"layer {layer.name!r} ({layer.operator}): {error}") from error
        return [self.value(index) for index in self.table.outputs]

    def value(self, index: int) -> Any:
        if index in self.values:
            return self.values[index]
        tensor = self.tensor(index)
        if tensor.table.is_variable:
            return self.variables.get(self.variable_name(tensor), lambda: _fresh(tensor))
        if tensor.value is None:
            raise damaged(f"{tensor.name!r} is read before anything writes it")
        return tensor.value

    def variable_name(self, tensor: Tensor) -> str:
        return f"{tensor.name} in subgraph {self.index}" if self.depth else tensor.name

    def _convert(self, layer: Layer, operator: schema.Operator) -> None:
        operands = [None if index == -1 else self.value(index) for index in operator.inputs]
        try:
            results = self._results(operator, operands)
        except UndecidedError:
            if not self.defers or any(isinstance(operand, str) for operand in operands):
                raise
            alone = partial(_stateless_results, self.file, self.index, operator)
            outputs = [self.tensor(index) for index in operator.outputs]
            results = deferred(layer.name, alone, operands, outputs)
        self.values.update(zip(operator.outputs, results, strict=True))

    def _results(self, operator: schema.Operator, operands: Sequence[Any]) -> Sequence[Any]:
        converter = converter_for(*self.file.operator_name(operator))
        assert converter is not None
        call = Call(self, operator, tuple(map(self.tensor, operator.outputs)))
        results = as_tuple(converter(call, operands))
        if call.stored_options and (unread := call.stored_options.unread()):
            raise UnsupportedError(f"these options are not supported: {', '.join(unread)}")
        if len(results) != len(call.outputs):
            raise ModelError(f"expected {len(results)} outputs, got {len(call.outputs)}")
        return list(map(conformed, results, call.outputs))


def _stateless_results(
    file: File, subgraph: int, operator: schema.Operator, operands: Sequence[Any]
) -> Sequence[Any]:
    scope = Scope(file, subgraph, Variables(), defers=False)
    results = scope._results(operator, operands)
    if scope.variables.now:
        raise UnsupportedError("a layer that has state cannot change its structure between runs")
    return results


def _fresh(tensor: Tensor) -> tuple[TensorType, Array]:
    type = TensorType(tensor.shape, tensor.dtype, tensor.quantization)
    return type, zeros(type)


def conformed(value: Any, tensor: Tensor) -> Any:
    """`value` as the file types it: reals are quantized, and integers keep their stored bits."""
    if isinstance(value, str) != (tensor.table.type == "RESOURCE"):
        raise ModelError(f"{tensor.name!r} is declared {tensor.table.type}, but is given {value}")
    if isinstance(value, str):
        return value
    if value.dtype == FLOAT32 and tensor.quantization:
        return quantize(value, tensor.quantization)
    if value.dtype != tensor.dtype:
        raise ModelError(f"{tensor.name!r} is declared {tensor.dtype}, but is given {value.dtype}")
    if value.quantization == tensor.quantization:
        return value
    if value.quantization and value.quantization == tensor.stated_quantization:
        return value
    return Reinterpret(tensor.quantization)(value)
