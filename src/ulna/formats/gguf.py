"""GGUF, llama.cpp's container of metadata and tensors. It holds no graph.

Every count and offset is checked against the file's size before anything is allocated for it.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.sniffing import describe_unknown_file
from ulna.ir.types import Array
from ulna.limits import OPERANDS
from ulna.ops.gguf import FORMATS

MAGIC = b"GGUF"
TENSOR_TYPES = {
    0: "f32",
    1: "f16",
    2: "q4_0",
    3: "q4_1",
    6: "q5_0",
    7: "q5_1",
    8: "q8_0",
    10: "q2_k",
    11: "q3_k",
    12: "q4_k",
    13: "q5_k",
    14: "q6_k",
    20: "iq4_nl",
    23: "iq4_xs",
    30: "bf16",
}
# These are only for naming what is refused.
_OTHER_TYPES = {
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    21: "IQ3_S",
    22: "IQ2_S",
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
    40: "NVFP4",
}
# The `struct` code of each type of metadata number.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MOST_AXES = 4
_LENGTH = struct.Struct("<Q")


class Tensor(NamedTuple):
    """`data` has the stored bytes: uint8 of the same `shape`, except in its last axis."""

    format: str
    shape: tuple[int, ...]
    data: Array


class GgufFile(NamedTuple):
    """A metadata value is a number, a string, a list of strings or an array of numbers."""

    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self.data, self.offset = data, 0

    def require(self, size: int) -> None:
        if size > len(self.data) - self.offset:
            raise ModelError(
                f"the GGUF file is cut short or damaged: it has {len(self.data):,} bytes, "
                f"but describes {size:,} at offset {self.offset:,}"
            )

    def skip(self, size: int) -> int:
        """Move past `size` bytes, and return their offset."""
        self.require(size)
        self.offset += size
        return self.offset - size

    def number(self, code: str) -> Any:
        return struct.unpack_from("<" + code, self.data, self.skip(struct.calcsize("<" + code)))[0]

    def string(self) -> str:
        start = self.skip(_LENGTH.unpack_from(self.data, self.skip(_LENGTH.size))[0])
        return str(self.data[start : self.offset], errors="replace")

    def _strings(self, count: int) -> list[str]:
        """As `string` so many times. A vocabulary has 100,000, so the bounds are checked once."""
        self.require(count * _LENGTH.size)
        data, end, last = self.data, self.offset, len(self.data) - _LENGTH.size
        strings: list[str] = []
        while len(strings) < count and end <= last:
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            strings.append(str(data[start:end], errors="replace") if end <= len(data) else "")
        self.skip(end - self.offset + (count - len(strings)) * _LENGTH.size)
        return strings

    def value(self) -> Any:
        kind = self.number("I")
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.number(_number_code(kind))
        kind, count = self.number("I"), self.number("Q")
        if kind == _STRING:
            return self._strings(count)
        dtype = np.dtype("<" + _number_code(kind))
        return np.frombuffer(self.data, dtype, count, self.skip(count * dtype.itemsize))


def _number_code(kind: int) -> str:
    if kind not in _NUMBERS:
        raise ModelError(f"the GGUF file is damaged: {kind} is not a type of number")
    return _NUMBERS[kind]


def read(data: bytes) -> GgufFile:
    """One file's contents. Arrays are views of `data`."""
    if data[: len(MAGIC)] != MAGIC:
        raise ModelError(describe_unknown_file(data))
    cursor = _Cursor(data)
    cursor.skip(len(MAGIC))
    version = cursor.number("I")
    if version not in (2, 3):
        kind = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
        raise UnsupportedError(f"the GGUF file is {kind}; Ulna reads little-endian 2 and 3")
    tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
    cursor.require(tensor_count + key_count)
    OPERANDS.check(tensor_count, "the GGUF file has")

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        _add(metadata, cursor.string(), cursor.value())
    entries = [_tensor_entry(cursor) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment <= 0 or alignment.bit_count() != 1:
        raise ModelError(f"general.alignment must be a power of two, not {alignment!r:.40}")
    start = cursor.offset + -cursor.offset % alignment
    tensors: dict[str, Tensor] = {}
    # Tensors may not overlap, or a small file could describe any amount of weights.
    for offset, name, format, shape in sorted(entries):
        if start + offset < cursor.offset or offset % alignment:
            raise ModelError(f"the tensor {name!r} is misaligned, or overlaps another")
        cursor.skip(start + offset - cursor.offset)
        stored = (*shape[:-1], _row_bytes(name, format, shape[-1]))
        size = math.prod(stored)
        array = np.frombuffer(data, np.uint8, size, cursor.skip(size)).reshape(stored)
        _add(tensors, name, Tensor(format, shape, array))
    return GgufFile(metadata, tensors)


def _tensor_entry(cursor: _Cursor) -> tuple[int, str, str, tuple[int, ...]]:
    name, rank = cursor.string(), cursor.number("I")
    if not 1 <= rank <= _MOST_AXES:
        raise ModelError(f"the tensor {name!r:.80} has {rank} axes, not 1 to {_MOST_AXES}")
    # The file lists the innermost axis first.
    shape = tuple(reversed([cursor.number("Q") for _ in range(rank)]))
    kind, offset = cursor.number("I"), cursor.number("Q")
    if kind not in TENSOR_TYPES:
        raise UnsupportedError(
            f"the tensor {name!r:.80} is of type {_OTHER_TYPES.get(kind, kind)}; "
            f"Ulna reads {', '.join(TENSOR_TYPES.values()).upper()}"
        )
    if 0 in shape:
        raise ModelError(f"the tensor {name!r:.80} is empty")
    return offset, name, TENSOR_TYPES[kind], shape


def _row_bytes(name: str, format: str, columns: int) -> int:
    block = FORMATS[format]
    if columns % block.length:
        raise ModelError(f"the rows of {name!r} are not whole blocks of {block.length} numbers")
    return columns // block.length * block.size


def _add(table: dict[str, Any], name: str, item: Any) -> None:
    if name in table:
        raise ModelError(f"the GGUF file defines {name!r:.80} twice")
    table[name] = item


def join(parts: Sequence[GgufFile]) -> GgufFile:
    """A model from all the files that it is split into, in order. The first has the metadata."""
    tensors: dict[str, Tensor] = {}
    for index, part in enumerate(parts):
        number, count = part.metadata.get("split.no", 0), part.metadata.get("split.count", 1)
        if not isinstance(number, int) or not isinstance(count, int):
            raise ModelError("split.no and split.count must be whole numbers")
        # Merging the parts leaves a count of 0.
        if (number, count or 1) != (index, len(parts)):
            raise ModelError(
                f"the file read as part {index + 1} of {len(parts)} is part {number + 1} of "
                f"{count}; split files are found by names such as model-00001-of-00003.gguf"
            )
        for name, tensor in part.tensors.items():
            _add(tensors, name, tensor)
    return GgufFile(parts[0].metadata, tensors)
