"""Turning a subgraph's operators into nodes, one after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ulna.errors import InputError, ModelError, UlnaError, UnsupportedError
from ulna.formats.flatbuffers import damaged
from ulna.formats.tflite import schema
from ulna.formats.tflite.call import BUILTINS, CUSTOM, Call
from ulna.formats.tflite.file import File, Tensor
from ulna.formats.tflite.variables import Variables, zeros
from ulna.ir.nodes import Layer, as_tuple, origin
from ulna.ir.types import FLOAT32, Array, TensorType
from ulna.ops.quantized import Reinterpret, quantize

_DEEPEST = 32


def layer_of(file: File, subgraph: int, index: int, operator: schema.Operator) -> Layer:
    """A layer goes by the name of its first output, since the format gives it none."""
    kind, _ = file.operator_name(operator)
    outputs = tuple(file.tensor(subgraph, n).name for n in operator.outputs)
    return Layer(index, outputs[0] if outputs else f"{kind}_{index}", kind, outputs)


class Scope:
    """One use of a subgraph. `values` holds a `Value` for each tensor, or a resource's name."""

    def __init__(self, file: File, index: int, variables: Variables, depth: int = 0) -> None:
        if depth > _DEEPEST:
            raise ModelError(f"subgraphs call each other more than {_DEEPEST} deep")
        self.file, self.index, self.variables, self.depth = file, index, variables, depth
        self.table = file.subgraph(index)
        self.values: dict[int, Any] = {}
        self.layers: list[Layer] = []

    def inner(self, index: int, variables: Variables) -> Scope:
        return Scope(self.file, index, variables, self.depth + 1)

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
                if self.depth:
                    self._convert(operator)
                else:
                    with origin(layer):
                        self._convert(operator)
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
            return self.variables.get(self.variable_name(index), lambda: _fresh(tensor))
        if tensor.value is None:
            raise damaged(f"{tensor.name!r} is read before anything writes it")
        return tensor.value

    def variable_name(self, index: int) -> str:
        name = self.tensor(index).name
        return f"{name} in subgraph {self.index}" if self.depth else name

    def _convert(self, operator: schema.Operator) -> None:
        name, is_custom = self.file.operator_name(operator)
        call = Call(self, operator, tuple(map(self.tensor, operator.outputs)))
        operands = [None if index == -1 else self.value(index) for index in operator.inputs]
        if any(isinstance(x, str) for x in operands) and name not in _TAKE_RESOURCES:
            raise UnsupportedError("it cannot take a resource")
        results = as_tuple((CUSTOM if is_custom else BUILTINS)[name](call, operands))
        if call.stored_options and (unread := call.stored_options.unread()):
            raise UnsupportedError(f"these options are not supported: {', '.join(unread)}")
        if len(results) != len(call.outputs):
            raise ModelError(f"expected {len(results)} outputs, got {len(call.outputs)}")
        for index, tensor, result in zip(operator.outputs, call.outputs, results, strict=True):
            self.values[index] = conformed(result, tensor)


_TAKE_RESOURCES = ("READ_VARIABLE", "ASSIGN_VARIABLE", "IF", "WHILE", "STABLEHLO_COMPOSITE")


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
