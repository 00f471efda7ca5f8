"""Laying out a FlatBuffer, from its end to its start. A *place* is a distance from the end.

The `flatbuffers` package does the same, but takes five times as long, and copies weights again
each time that its buffer grows.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TypeAlias

from ulna.errors import UnsupportedError

# What a table holds in a slot: the place of something that it refers to, or bytes and their
# alignment.
Item: TypeAlias = int | tuple[bytes, int]

_MOST_BYTES = 2**31 - 1
_WORD = struct.Struct("<i").pack


class Builder:
    def __init__(self) -> None:
        self._chunks: list[bytes | memoryview] = []
        self._size = 0
        self._alignment = 4
        self._texts: dict[str, int] = {}
        self._directories: dict[tuple[int, ...], int] = {}

    def _put(self, data: bytes | memoryview, alignment: int) -> int:
        end = self._size + len(data)
        if padding := -end % alignment:
            self._chunks.append(bytes(padding))
        self._chunks.append(data)
        self._size = end + padding
        if self._size > _MOST_BYTES:
            raise UnsupportedError("the model is too large: a FlatBuffers file holds at most 2 GB")
        if alignment > self._alignment:
            self._alignment = alignment
        return self._size

    def _next_word(self) -> int:
        """The place that four bytes would get."""
        return (self._size + 7) & -4

    def vector(self, data: bytes | memoryview, count: int, alignment: int = 4) -> int:
        self._put(data, max(alignment, 4))
        return self._put(_WORD(count), 4)

    def text(self, text: str) -> int:
        if text not in self._texts:
            data = text.encode()
            self._texts[text] = self.vector(data + b"\0", len(data))
        return self._texts[text]

    def references(self, places: Sequence[int]) -> int:
        count = len(places)
        first = self._next_word() + 4 * (count - 1)
        offsets = [first - 4 * n - place for n, place in enumerate(places)]
        return self.vector(struct.pack(f"<{count}I", *offsets), count)

    def table(self, items: dict[int, Item]) -> int:
        """`items` are by slot. Tables of one layout share a directory, which comes before them."""
        end, places = self._size, [0] * (max(items, default=-1) + 1)
        for slot, item in items.items():
            stored = (_WORD(self._next_word() - item), 4) if isinstance(item, int) else item
            places[slot] = self._put(*stored)
        start = self._next_word()
        layout = (4 + 2 * len(places), start - end, *[place and start - place for place in places])
        is_new = layout not in self._directories
        self._put(_WORD(self._directories.setdefault(layout, start + layout[0]) - start), 4)
        if is_new:
            self._put(struct.pack(f"<{len(layout)}H", *layout), 2)
        return start

    def finish(self, root: int, identifier: bytes) -> bytes:
        self._put(bytes(4) + identifier, self._alignment)
        self._chunks[-1] = _WORD(self._size - root) + identifier
        return b"".join(reversed(self._chunks))
