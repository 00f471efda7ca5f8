"""Laying out a FlatBuffer back to front. A *position* here is a distance from the file's end.

The `flatbuffers` package has such a builder too, but it takes five times as long, and it copies the
weights each time that its buffer grows.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TypeAlias

from ulna.errors import UnsupportedError

# A table's entry in one slot: the position of out-of-line data that it refers to, or inline bytes
# and their alignment.
Item: TypeAlias = int | tuple[bytes, int]

_MAX_BYTES = 2**31 - 1
_WORD = struct.Struct("<i").pack


class Builder:
    def __init__(self) -> None:
        self._chunks: list[bytes | memoryview] = []
        self._size = 0
        self._alignment = 4
        self._texts: dict[str, int] = {}
        self._vtables: dict[tuple[int, ...], int] = {}

    def _put(self, data: bytes | memoryview, alignment: int) -> int:
        end = self._size + len(data)
        if padding := -end % alignment:
            self._chunks.append(bytes(padding))
        self._chunks.append(data)
        self._size = end + padding
        if self._size > _MAX_BYTES:
            raise UnsupportedError("the model is too large: a FlatBuffers file holds at most 2 GB")
        if alignment > self._alignment:
            self._alignment = alignment
        return self._size

    def _next_word(self) -> int:
        """The position that an aligned 32-bit word would get if it were written next."""
        return (self._size + 7) & -4

    def vector(self, data: bytes | memoryview, count: int, alignment: int = 4) -> int:
        self._put(data, max(alignment, 4))
        return self._put(_WORD(count), 4)

    def text(self, text: str) -> int:
        if text not in self._texts:
            data = text.encode()
            self._texts[text] = self.vector(data + b"\0", len(data))
        return self._texts[text]

    def references(self, positions: Sequence[int]) -> int:
        count = len(positions)
        first = self._next_word() + 4 * (count - 1)
        offsets = [first - 4 * n - position for n, position in enumerate(positions)]
        return self.vector(struct.pack(f"<{count}I", *offsets), count)

    def table(self, items: dict[int, Item]) -> int:
        """Write a table of `items` by slot. Tables of one layout share a vtable."""
        end, positions = self._size, [0] * (max(items, default=-1) + 1)
        for slot, item in items.items():
            stored = (_WORD(self._next_word() - item), 4) if isinstance(item, int) else item
            positions[slot] = self._put(*stored)
        start = self._next_word()
        layout = (
            4 + 2 * len(positions),
            start - end,
            *[position and start - position for position in positions],
        )
        is_new = layout not in self._vtables
        self._put(_WORD(self._vtables.setdefault(layout, start + layout[0]) - start), 4)
        if is_new:
            self._put(struct.pack(f"<{len(layout)}H", *layout), 2)
        return start

    def finish(self, root: int, identifier: bytes) -> bytes:
        self._put(bytes(4) + identifier, self._alignment)
        self._chunks[-1] = _WORD(self._size - root) + identifier
        return b"".join(reversed(self._chunks))
