"""One operator of a file, as the function that converts it sees it; and the table of those."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from ulna.errors import ModelError, UnsupportedError
from ulna.flatbuffers import Table, TableT, element
from ulna.formats.tflite import schema
from ulna.formats.tflite.file import Tensor
from ulna.formats.tflite.flexbuffers import NamedOptions
from ulna.ir.nodes import Value
from ulna.ir.types import DType, Quantization

if TYPE_CHECKING:
    from ulna.formats.tflite.subgraphs import Scope

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


@dataclass(frozen=True)
class Call:
    scope: Scope
    table: schema.Operator
    outputs: tuple[Tensor, ...]

    @property
    def stored_options(self) -> Table | None:
        return self.table.builtin_options or self.table.builtin_options_2

    def options(self, kind: type[TableT]) -> TableT:
        """The operator's options; the defaults, if the file has none."""
        found = self.stored_options
        return found if isinstance(found, kind) else kind()

    @property
    def custom_options(self) -> bytes:
        table = self.table
        place = table.large_custom_options_offset, table.large_custom_options_size
        return self.scope.file.bytes_at(*place, table.custom_options).tobytes()

    @cached_property
    def named_options(self) -> NamedOptions:
        return NamedOptions.decode(self.custom_options)

    def input(self, position: int) -> Tensor:
        return self.scope.tensor(element(self.table.inputs, position, "operand"))

    def output(self, position: int = 0) -> Tensor:
        return element(self.outputs, position, "result")

    @property
    def dtype(self) -> DType:
        """That of the first result, as is `quantization`."""
        return self.output().dtype

    @property
    def quantization(self) -> Quantization | None:
        return self.output().quantization


@dataclass(frozen=True)
class Converter:
    """`function(call, *operands)` gives the results. An absent operand is None.

    It may be absent if its parameter has a default, or anywhere if the converter `takes_gaps`.
    If it `takes_resources`, an operand may be a resource's name.
    """

    function: Callable[..., Value | Sequence[Value]]
    takes_gaps: bool = False
    takes_resources: bool = False

    @cached_property
    def _operand_counts(self) -> tuple[int, int | None, int | None]:
        """The fewest and the most operands, and how many of the first must be present."""
        _, *parameters = inspect.signature(self.function).parameters.values()
        named = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        fewest = sum(p.default is p.empty for p in named)
        if any(p.kind is p.VAR_POSITIONAL for p in parameters):
            return fewest, None, fewest if self.takes_gaps else None
        return fewest, len(named), fewest

    def __call__(self, call: Call, operands: Sequence[Any]) -> Value | Sequence[Value]:
        fewest, most, present = self._operand_counts
        if len(operands) < fewest or (most is not None and len(operands) > most):
            expected = fewest if fewest == most else f"{fewest} to {most or 'any number of'}"
            raise ModelError(f"expected {expected} operands, got {len(operands)}")
        if None in operands[:present]:
            raise ModelError(f"operand {operands.index(None)} is absent, and is not optional")
        if not self.takes_resources and any(isinstance(operand, str) for operand in operands):
            raise UnsupportedError("it cannot take a resource")
        return self.function(call, *operands)


BUILTINS: dict[str, Converter] = {}
CUSTOM: dict[str, Converter] = {}
# The custom operators that users define.
REGISTERED: dict[str, Converter] = {}


def converter_for(name: str, is_custom: bool) -> Converter | None:
    return CUSTOM.get(name, REGISTERED.get(name)) if is_custom else BUILTINS.get(name)


def builtin(name: str, **traits: bool) -> Callable[[FunctionT], FunctionT]:
    return _registering(BUILTINS, name, traits)


def custom(name: str, **traits: bool) -> Callable[[FunctionT], FunctionT]:
    return _registering(CUSTOM, name, traits)


def _registering(
    table: dict[str, Converter], name: str, traits: dict[str, bool]
) -> Callable[[FunctionT], FunctionT]:
    def register(function: FunctionT) -> FunctionT:
        table[name] = Converter(function, **traits)
        return function

    return register
