"""Spills packed weights to disk as they are made, while a large model is compiled.

Otherwise the original and the packed weights would all be in memory together. They go to an unnamed
temporary file, so no other program can truncate it, and it is deleted with the last array that maps
it.
"""

from __future__ import annotations

import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from ulna.ir.types import Array

_SMALLEST_SPILLED = 1 << 16


class _SpillFile:
    """The file is sparse and mapped whole. Its pages take memory only once they are read."""

    def __init__(self, descriptor: int, capacity: int) -> None:
        os.ftruncate(descriptor, capacity)
        self._memory = np.frombuffer(mmap.mmap(descriptor, capacity, prot=mmap.PROT_READ), np.uint8)
        self._descriptor, self._end = descriptor, 0

    def add(self, array: Array) -> Array:
        start, size = self._end, array.nbytes
        if start + size > self._memory.size or np.may_share_memory(array, self._memory):
            return array
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        # On a full disk, the array stays in memory.
        with suppress(OSError):
            if os.pwrite(self._descriptor, content.data, start) == size:
                self._end += size + -size % mmap.PAGESIZE
                return self._memory[start : start + size].view(array.dtype).reshape(array.shape)
        return array


_file: ContextVar[_SpillFile | None] = ContextVar("spill_file", default=None)


@contextmanager
def spilling(folder: Path, capacity: int) -> Iterator[None]:
    """In this context, `spilled` moves up to `capacity` bytes to `folder`, if it is writable."""
    with ExitStack() as stack:
        with suppress(OSError):
            file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            stack.callback(_file.reset, _file.set(_SpillFile(file.fileno(), capacity)))
        yield


def spilled(array: Array) -> Array:
    """An equal array. If spilling is on, a large one is on disk and read-only."""
    if (file := _file.get()) is None:
        return array
    # A small array is copied, since it may be a view that keeps the model's whole file in memory.
    return file.add(array) if array.nbytes >= _SMALLEST_SPILLED else array.copy()
