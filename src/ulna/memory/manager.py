"""The working memory of a model: one arena for each concurrent run."""

from __future__ import annotations

import weakref
from typing import Any, Protocol

import numpy as np

from ulna.errors import InputError
from ulna.ir.types import UINT8, Array
from ulna.memory.external import map_memory
from ulna.memory.plan import ALIGNMENT
from ulna.signals import reraise_from_handler


def aligned_bytes(size: int) -> Array:
    room = np.empty(size + ALIGNMENT, UINT8)
    return room[-room.ctypes.data % ALIGNMENT :][:size]


_NOTHING = aligned_bytes(0)


class Allocator(Protocol):
    """A user-supplied allocator for working memory."""

    def allocate(self, size: int, alignment: int) -> Any:
        """A writable buffer of at least `size` bytes, at a multiple of `alignment`."""

    def free(self, buffer: Any) -> None:
        """Take back a buffer that `allocate` gave."""


class Arena:
    """Working memory, and the calls that are bound to it, keyed by the runner that bound each."""

    __slots__ = ("calls", "memory")

    def __init__(self) -> None:
        self.empty()

    def empty(self) -> None:
        self.memory = _NOTHING
        self.calls: dict[object, Any] = {}


class MemoryManager:
    """A pool of arenas. A run pops one from `idle` and appends it afterwards, without a lock."""

    def __init__(self, allocator: Allocator | None = None) -> None:
        self.idle: list[Arena] = []
        self._allocator = allocator

    def take(self, size: int) -> Arena:
        """An arena of at least `size` bytes: the one that was used last, if any is idle."""
        try:
            arena = self.idle.pop()
        except IndexError as error:
            reraise_from_handler(error)
            arena = Arena()
        self.enlarge(arena, size)
        return arena

    def enlarge(self, arena: Arena, size: int) -> None:
        if arena.memory.size < size:
            # A length that grows with each run, such as a decoder's past, would otherwise pay for
            # fresh pages each time. Pages that are never touched cost nothing.
            if self._allocator is None:
                size = max(size, arena.memory.size * 5 // 4)
            # Free the old memory first, so that the two are never held at once.
            arena.empty()
            arena.memory = self._allocate(size)

    def unbind(self) -> None:
        """Forget the bound calls, which keep their code alive."""
        for arena in self.idle.copy():
            arena.calls = {}

    def release(self) -> None:
        """Free the arenas that no run is using."""
        self.idle.clear()

    def _allocate(self, size: int) -> Array:
        if self._allocator is None:
            return aligned_bytes(size)
        buffer = self._allocator.allocate(size, ALIGNMENT)
        memory = map_memory(buffer, (size,), UINT8)
        # Every view keeps the base array alive, so `free` is called only when the last view is
        # gone.
        weakref.finalize(memory.base, self._allocator.free, buffer).atexit = False
        if memory.ctypes.data % ALIGNMENT or not memory.flags.writeable:
            raise InputError(f"the allocator must give writable memory aligned to {ALIGNMENT}")
        return memory
