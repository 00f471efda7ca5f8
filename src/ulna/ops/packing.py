"""Bit-packing of small integer codes into words along the last axis, least significant first.

Each run of `group` codes is read as the digits of one number in base `radix`. These numbers are
stored one after another, each in the fewest bits that can hold it.
"""

from __future__ import annotations

import math

from ulna.ir.conditions import require, require_equal
from ulna.ir.dims import Dim, ceil_div
from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import INT32, INT64, UINT8, UINT32, DType
from ulna.ops.elementwise import cast
from ulna.ops.movement import concat, iota, narrow, pad, reshape
from ulna.ops.reduction import reduce


class _Packing(Op):
    radix: int
    group: int

    def layout(self, count: Dim, word: DType) -> tuple[int, int, Dim]:
        """The bits in one number, the bits in one word, and the words that `count` codes need."""
        require(2 <= self.radix <= 256, f"the radix {self.radix} is not from 2 to 256")
        fits = 0 < self.group < 64 and self.radix**self.group < 2**63
        require(fits, f"groups of {self.group} codes do not fit in 63 bits")
        require(word in (UINT8, UINT32), f"words must be uint8 or uint32, not {word}")
        width, word_width = (self.radix**self.group - 1).bit_length(), 8 * word.itemsize
        return width, word_width, ceil_div(ceil_div(count, self.group) * width, word_width)

    def powers(self) -> Value:
        dtype = INT32 if self.radix**self.group < 2**31 else INT64
        return constant([self.radix**n for n in range(self.group)], dtype)


class Pack(_Packing):
    dtype: DType = UINT8

    def decompose(self, codes: Value) -> Value:
        require(codes.rank and codes.dtype == UINT8, "it needs an axis of uint8")
        width, word_width, _ = self.layout(codes.shape[-1], self.dtype)
        powers = self.powers()
        digits = _in_runs(cast(codes, powers.dtype), self.group)
        numbers = reduce("add", digits * powers, [-1], keep=False)
        return _regrouped(numbers, width, word_width, self.dtype)


class Unpack(_Packing):
    count: Dim

    def decompose(self, words: Value) -> Value:
        require(words.rank, "it needs an axis")
        width, word_width, length = self.layout(self.count, words.dtype)
        require_equal(words.shape[-1], length, f"{self.count} codes take another number of words")
        powers = self.powers()
        codes = _regrouped(words, word_width, width, powers.dtype if self.group > 1 else UINT8)
        if self.group > 1:
            codes = _flattened(codes[..., None] // powers % self.radix)
        return cast(narrow(codes, -1, 0, self.count), UINT8)


def _in_runs(x: Value, length: int) -> Value:
    """Split the last axis into runs of `length`. The last run is padded with zeros."""
    runs = ceil_div(x.shape[-1], length)
    padded = pad(x, [*[(0, 0)] * (x.rank - 1), (0, -x.shape[-1] % length)])
    return reshape(padded, (*x.shape[:-1], runs, length))


def _flattened(x: Value) -> Value:
    return reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


def _regrouped(x: Value, width: int, new_width: int, dtype: DType) -> Value:
    """Repack a stream of `width`-bit numbers as one of `new_width`-bit numbers."""
    unit = math.gcd(width, new_width)
    if x.data is not None and width // unit <= 4:
        # Stored weights are unpacked by NumPy, which is slow to broadcast along so short an axis.
        parts = [(x >> shift) & (2**unit - 1) for shift in range(0, width, unit)]
        pieces = concat([part[..., None] for part in parts], -1)
    else:
        pieces = (x[..., None] >> iota(width // unit, x.dtype) * unit) & (2**unit - 1)
    flat = cast(_flattened(pieces), dtype)
    if new_width == unit:
        return flat
    runs = _in_runs(flat, new_width // unit)
    return reduce("add", runs << iota(new_width // unit, dtype) * unit, [-1], keep=False)
