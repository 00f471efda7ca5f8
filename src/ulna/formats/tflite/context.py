"""What a converter is told about the operator that it converts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ulna.flatbuffers import Table, TableT, element
from ulna.formats.tflite import schema
from ulna.formats.tflite.file import Tensor
from ulna.formats.tflite.flexbuffers import NamedOptions
from ulna.formats.tflite.scope import SubgraphScope
from ulna.ir.types import DType, Quantization


@dataclass(frozen=True)
class OperatorContext:
    """One operator of the file: its options, and the declarations of its tensors."""

    scope: SubgraphScope
    table: schema.Operator
    outputs: tuple[Tensor, ...]

    @property
    def stored_options(self) -> Table | None:
        return self.table.builtin_options or self.table.builtin_options_2

    def options(self, kind: type[TableT]) -> TableT:
        """The operator's options, or their defaults if the file stores none."""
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
        """The declared dtype of the first output."""
        return self.output().dtype

    @property
    def quantization(self) -> Quantization | None:
        """The declared quantization of the first output."""
        return self.output().quantization
