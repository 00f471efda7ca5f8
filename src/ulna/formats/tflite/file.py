"""A `.tflite` file as it is stored: its tensors, buffers and operator codes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulna.errors import ModelError, UnsupportedError
from ulna.flatbuffers import damaged, decode, element, span
from ulna.formats.tflite import schema, unpacking
from ulna.formats.tflite.builtin_codes import BUILTIN_NAMES
from ulna.ir.nodes import Value, constant
from ulna.ir.types import Array, DType, Quantization, as_dtype, is_integer
from ulna.limits import check_tensor, spend_memory

NOT_NUMERIC = ("STRING", "VARIANT")
# Types narrower than a byte are widened to one.
_PACKED = {"INT4": ("int8", 4), "UINT4": ("uint8", 4), "INT2": ("int8", 2)}


class File:
    def __init__(self, data: bytes) -> None:
        self.data, self.model = data, decode(schema.Model, data)
        if self.model.version != 3:
            raise ModelError(f"expected version 3 of the TFLite format, not {self.model.version}")
        # False once the graph depends on more than these bytes, such as a random seed.
        self.cacheable = True
        self._tensors: dict[int, tuple[Tensor, ...]] = {}

    def subgraph(self, index: int) -> schema.SubGraph:
        return element(self.model.subgraphs, index, "subgraph")

    def tensors(self, subgraph: int) -> tuple[Tensor, ...]:
        """A subgraph's tensors. An empty or duplicate name is made unique with the index."""
        if subgraph not in self._tensors:
            named: dict[str, Tensor] = {}
            for index, table in enumerate(self.subgraph(subgraph).tensors):
                name = table.name or f"tensor_{index}"
                while name in named:
                    name += f"_{index}"
                named[name] = Tensor(self, subgraph, index, name, table)
            self._tensors[subgraph] = tuple(named.values())
        return self._tensors[subgraph]

    def tensor(self, subgraph: int, index: int) -> Tensor:
        return element(self.tensors(subgraph), index, "tensor")

    def operator_name(self, operator: schema.Operator) -> tuple[str, bool]:
        """The operator's name, such as "CONV_2D", and whether it is a custom operator."""
        code = element(self.model.operator_codes, operator.opcode_index, "operator code")
        number = max(code.builtin_code, code.deprecated_builtin_code)
        name = BUILTIN_NAMES[number] if 0 <= number < len(BUILTIN_NAMES) else f"builtin {number}"
        return (code.custom_code, True) if name == "CUSTOM" else (name, False)

    def buffer(self, index: int) -> Array:
        if index == 0 and not self.model.buffers:
            return np.empty(0, np.uint8)
        buffer = element(self.model.buffers, index, "buffer")
        return self.bytes_at(buffer.offset, buffer.size, buffer.data)

    def bytes_at(self, offset: int, size: int, inline: Array) -> Array:
        """Bytes stored after the FlatBuffer if `offset` is above 1, and otherwise `inline`."""
        if offset <= 1:
            return inline
        return np.frombuffer(self.data, np.uint8, size, span(self.data, offset, size))


@dataclass(eq=False, repr=False)
class Tensor:
    """A tensor's declaration. Its shape is trusted only if it is an input or a constant."""

    file: File
    subgraph: int
    index: int
    name: str
    table: schema.Tensor

    @cached_property
    def dtype(self) -> DType:
        name = self.table.type
        if name in (*NOT_NUMERIC, "RESOURCE"):
            raise UnsupportedError(f"{self.name!r} is a {name} tensor; only numbers are supported")
        return as_dtype(_PACKED[name][0] if name in _PACKED else name.lower())

    @property
    def bits(self) -> int:
        return (
            _PACKED[self.table.type][1] if self.table.type in _PACKED else 8 * self.dtype.itemsize
        )

    @property
    def shape(self) -> tuple[int, ...]:
        if min(self.table.shape, default=0) < 0:
            raise damaged(f"{self.name!r} has the shape {list(self.table.shape)}")
        check_tensor(self.table.shape, 1)
        return self.table.shape

    @property
    def is_unranked(self) -> bool:
        """Whether the rank is unknown.

        Early converters never set `has_rank`. If no tensor has it, an empty shape means a scalar.
        """
        if self.table.shape or self.table.has_rank:
            return False
        return any(other.table.has_rank for other in self.file.tensors(self.subgraph))

    @cached_property
    def declared_quantization(self) -> Quantization | None:
        found = self.table.quantization
        if found is None or not is_integer(self.dtype) or not np.count_nonzero(found.scale):
            return None
        zero_points = found.zero_point if found.zero_point.size else 0
        if found.scale.size == 1 and found.zero_point.size > 1:
            zero_points = found.zero_point[0]
        return Quantization(self.dtype, found.scale, zero_points, found.quantized_dimension)

    @property
    def quantization(self) -> Quantization | None:
        """`declared_quantization`, but None for integers of more than 16 bits.

        Files often give such tensors, indices for example, a scale that means nothing. A converter
        that expects a quantized int32 reads `declared_quantization` itself.
        """
        return self.declared_quantization if self.dtype.itemsize <= 2 else None

    @cached_property
    def value(self) -> Value | None:
        """The tensor's contents if it is a constant, or else None."""
        stored = self._stored()
        if stored is None:
            return None
        details = self.table.quantization.details if self.table.quantization else None
        if details is None:
            return constant(stored, quantization=self.quantization)
        if not isinstance(details, schema.BlockwiseQuantization) or details.block_shape:
            raise UnsupportedError(f"{self.name!r} is quantized in a way that is not supported")
        scales = self.file.tensor(self.subgraph, details.scales)._stored()
        if scales is None:
            raise damaged(f"the scales of {self.name!r} are not constant")
        zeros = details.zero_points
        zero_points = None if zeros < 0 else self.file.tensor(self.subgraph, zeros)._stored()
        return unpacking.dequantize_blocks(stored, scales, zero_points, details.block_size)

    def _stored(self) -> Array | None:
        if self.table.external_buffer:
            raise UnsupportedError(f"{self.name!r} is stored in another file, which is not read")
        raw, count = self.file.buffer(self.table.buffer), math.prod(self.shape)
        if self.table.sparsity is not None:
            positions = unpacking.sparse_positions(self.table.sparsity, self.shape)
            spend_memory(count * self.dtype.itemsize)
            dense = np.zeros(count, self.dtype)
            dense[positions] = unpacking.unpack(raw, self.dtype, self.bits, positions.size)
            return dense.reshape(self.shape)
        if count and not raw.size:
            return None
        return unpacking.unpack(raw, self.dtype, self.bits, count).reshape(self.shape)
