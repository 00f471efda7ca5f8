"""Block formats as data: which bits of a block hold its codes, scales and offsets.

One declaration serves dequantization here, and a backend's packing and microkernels.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from typing import NamedTuple

import numpy as np

from ulna.ir.conditions import require_equal
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, INT32, UINT8, Array, as_dtype
from ulna.ops.elementwise import Bitcast, cast
from ulna.ops.indexing import take
from ulna.ops.movement import reshape
from ulna.ops.small_types import convert


class BitField(NamedTuple):
    """`width` adjacent bits of each number, from its bit `first` up, that lie in one stored byte.

    `byte` and `shift` say where, for each number.
    """

    first: int
    width: int
    byte: Array
    shift: Array


@dataclass(frozen=True, eq=False)
class Numbers:
    """An array of numbers that a block stores, such as its codes or its scales.

    `bits[n]` lists the positions in the block of number `n`'s bits, the least significant first.
    Its value is those bits read as `dtype`, minus `zero`. With `levels`, the bits are instead an
    index into that lookup table.
    """

    bits: Array
    dtype: str = "uint8"
    zero: int = 0
    levels: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.bits)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def bit_fields(self) -> Iterator[BitField]:
        is_break = ((np.diff(self.bits) != 1) | (self.bits[:, 1:] % 8 == 0)).any(0)
        edges = [0, *(np.flatnonzero(is_break) + 1).tolist(), self.bits.shape[1]]
        for first, end in itertools.pairwise(edges):
            yield BitField(first, end - first, *divmod(self.bits[:, first], 8))

    def select(self, index: int) -> Numbers:
        return replace(self, bits=self.bits[index : index + 1])

    def read(self, blocks: Value) -> Value:
        """The float32 numbers of `blocks`, which is uint8 `[block, byte]`."""
        dtype = as_dtype(self.dtype)
        word = np.dtype(f"u{dtype.itemsize}")

        def part(field: BitField) -> Value:
            stored = take(blocks, constant(field.byte, INT32), 1)
            if field.width < 8:
                stored = stored >> constant(field.shift, UINT8) & 2**field.width - 1
            return cast(stored, word) << field.first if field.first else cast(stored, word)

        bits = reduce(operator.or_, map(part, self.bit_fields()))
        if self.levels:
            return take(constant(self.levels, FLOAT32), cast(bits, INT32), 0)
        numbers = convert(bits if dtype == word else Bitcast(dtype)(bits), FLOAT32)
        return numbers - self.zero if self.zero else numbers


@dataclass(frozen=True, eq=False, repr=False)
class BlockFormat:
    """A weight is `code * scale + offset_sign * offset`.

    The scale is the product of the factors in `scale`, and likewise the offset, if there is one.
    A factor with several numbers has one for each equal run of codes.
    """

    codes: Numbers
    scale: tuple[Numbers, ...] = ()
    offset: tuple[Numbers, ...] = ()
    offset_sign: int = 1

    @cached_property
    def size(self) -> int:
        """The bytes in a block."""
        return (
            max(int(each.bits.max()) for each in (self.codes, *self.scale, *self.offset)) // 8 + 1
        )

    @property
    def length(self) -> int:
        """The weights in a block."""
        return len(self.codes)

    @property
    def run(self) -> int:
        """How many consecutive weights share a scale and an offset."""
        return self.length // max(map(len, self.scale + self.offset), default=1)

    def dequantize(self, rows: Value) -> Value:
        """The float32 weights of `rows`, whose last axis is the bytes of whole blocks."""
        require_equal(rows.shape[-1] % self.size, 0, f"a block has {self.size} bytes")
        count = rows.type.size // self.size
        blocks = reshape(rows, (count, self.size))

        def product(factors: tuple[Numbers, ...]) -> Value:
            return reduce(operator.mul, (factor.read(blocks)[..., None] for factor in factors))

        weights = reshape(self.codes.read(blocks), (count, self.length // self.run, self.run))
        if self.scale:
            weights *= product(self.scale)
        if self.offset:
            weights += product(self.offset) * self.offset_sign
        return reshape(weights, (*rows.shape[:-1], rows.shape[-1] // self.size * self.length))

    def __repr__(self) -> str:
        return f"<{self.length} codes of {self.codes.bits.shape[1]} bits in {self.size} bytes>"


def fields(*sizes: int) -> list[Array]:
    """The bit positions, as `[byte, 8]`, of consecutive fields of these `sizes` in bytes."""
    return np.split(np.arange(8 * sum(sizes)).reshape(-1, 8), np.cumsum(sizes)[:-1])


def planes(field: Array, bits: int, run: int) -> Array:
    """The positions of `bits`-wide numbers that are packed in a field.

    Each group of `run` bytes holds a number in the lowest bits of every byte, then one in the next
    lowest bits of every byte, and so on.
    """
    return field.reshape(-1, run, 8 // bits, bits).swapaxes(1, 2).reshape(-1, bits)


def scalar(field: Array, dtype: str = "float16") -> Numbers:
    """The one number that fills a field."""
    return Numbers(field.reshape(1, -1), dtype)


@cache
def floats(dtype: str, length: int) -> BlockFormat:
    """Weights that are not quantized, in blocks of `length`."""
    size = 4 if dtype == "float32" else 2
    return BlockFormat(Numbers(fields(size * length)[0].reshape(length, -1), dtype))
