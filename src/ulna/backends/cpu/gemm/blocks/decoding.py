"""Reading codes and scales from a packed panel, with a column in each lane, for any format."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, reduce

import numpy as np

from ulna.backends.cpu.gemm.blocks.packing import PANEL_VECTORS, STEP, PanelLayout
from ulna.backends.cpu.irbuilder import float16
from ulna.backends.cpu.irbuilder.memory import Pointer
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.ir.types import FLOAT32, INT8, INT32, UINT8, as_dtype
from ulna.ops.block_formats import BitField, BlockFormat, Numbers, fields, floats, scalar


def code_range(layout: PanelLayout) -> tuple[int, int]:
    """The largest code that the dot product may be given, and the one that stands for zero."""
    codes = layout.format.codes
    if codes.levels:
        return (127, 0) if layout.signed else (255, 128)
    return 2 ** codes.bits.shape[1] - 1, codes.zero


@cache
def unpacked_layout(layout: PanelLayout) -> PanelLayout:
    """The layout that needs no decoding. A block is one run, with bytes and float32 factors."""
    if layout.format.codes.is_float:
        return replace(layout, source=floats("float32", layout.run))
    codes, scale, offset = fields(layout.run, 4, 4)
    numbers = Numbers(codes, "int8" if layout.signed else "uint8", code_range(layout)[1])
    offsets = (scalar(offset, "float32"),) if layout.format.offset else ()
    return replace(layout, source=BlockFormat(numbers, (scalar(scale, "float32"),), offsets))


class PanelBlock:
    """One block of each of a panel's columns, at `memory`. Methods give a value for each vector."""

    def __init__(self, layout: PanelLayout, memory: Pointer) -> None:
        self._layout, self._format, self._memory = layout, layout.format, memory.for_rereading()
        self._lanes = layout.width // PANEL_VECTORS

    def codes(self, position: int) -> list[Vector]:
        """The step of codes from `position` on, as bytes."""
        codes = self._format.codes
        found = [self._bits(codes.select(position), STEP, v) for v in range(PANEL_VECTORS)]
        if codes.levels:
            levels = (np.array(codes.levels) + code_range(self._layout)[1]).astype(UINT8)
            k = self._memory.k
            return [k.isa.shuffle_bytes(Vector.listing(k, levels), each) for each in found]
        return found

    def floats(self, position: int) -> list[Vector]:
        """The weight at `position` in float32, in a format that is not quantized."""
        return self._product([self._format.codes], position)

    def scale(self, position: int) -> list[Vector]:
        """The float32 scale of the code at `position`."""
        return self._product(self._format.scale, position)

    def offset(self, position: int) -> list[Vector]:
        """The same for its offset. The list is empty if the format has none."""
        offsets = self._product(self._format.offset, position) if self._format.offset else []
        return offsets if self._format.offset_sign > 0 else [-x for x in offsets]

    def _product(self, factors: Iterable[Numbers], position: int) -> list[Vector]:
        own = [x.select(position * len(x) // self._format.length) for x in factors]
        return [
            reduce(Vector.__mul__, (self._number(x, v) for x in own)) for v in range(PANEL_VECTORS)
        ]

    def _number(self, number: Numbers, vector: int) -> Vector:
        dtype = as_dtype(number.dtype)
        if number.is_float:
            stored = self._load(int(number.bits[0, 0]) // 8, dtype.itemsize, vector)
            return float16.widen(stored.bits_as(dtype))
        integer = self._bits(number, 1, vector).bits_as(INT8 if dtype == INT8 else UINT8).to(INT32)
        return (integer - number.zero if number.zero else integer).to(FLOAT32)

    def _bits(self, number: Numbers, unit: int, vector: int) -> Vector:
        """The bits of `number`, and of its neighbours in the other bytes of its `unit`."""

        def part(field: BitField) -> Vector:
            stored = self._load(int(field.byte[0]), unit, vector)
            if field.width == 8:
                return stored
            shift = int(field.shift[0]) - field.first
            moved = stored >> shift if shift > 0 else stored << -shift if shift else stored
            return moved & (1 << field.width) - 1 << field.first

        return reduce(Vector.__or__, map(part, number.bit_fields()))

    def _load(self, byte: int, unit: int, vector: int) -> Vector:
        size = unit * self._lanes
        return self._memory.vector(byte * self._layout.width + vector * size, size)
