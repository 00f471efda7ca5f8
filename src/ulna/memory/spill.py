"""Spills unpacked and packed weights to disk as they are made, while a large model is compiled.

Otherwise they and the file's own weights would all be in memory together. They go to an unnamed
temporary file, so no other program can truncate it. It is deleted with the last array that maps it.
"""

from __future__ import annotations

import mmap
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path

import numpy as np

from ulna.ir.types import Array
from ulna.system import SYSTEM

# A compilation's first arrays stay in memory, up to this total, so a small model writes nothing.
KEPT_BYTES = 24 << 20
_SMALLEST_SPILLED = 1 << 16
_mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()


class _SpillFile:
    """The file is sparse and mapped whole. Its pages take memory only once they are read."""

    def __init__(self, folder: Path, capacity: int, closing: ExitStack) -> None:
        self._folder, self._capacity, self._closing = folder, capacity, closing
        self._kept = self._end = 0
        self._lock = threading.Lock()

    @cached_property
    def _opened(self) -> tuple[int, Array]:
        import tempfile

        file = self._closing.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
        os.ftruncate(file.fileno(), self._capacity)
        return file.fileno(), np.frombuffer(mapped(file.fileno(), self._capacity), np.uint8)

    def add(self, array: Array) -> Array:
        with self._lock:
            return self._add(array)

    def _add(self, array: Array) -> Array:
        start, size = self._end, array.nbytes
        if self._kept + size <= KEPT_BYTES:
            self._kept += size
        elif start + size <= self._capacity:
            # If the folder is full or read-only, this array and all later ones stay in memory.
            with suppress(OSError):
                descriptor, memory = self._opened
                content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                if os.pwrite(descriptor, content.data, start) == size:
                    self._end += size + -size % mmap.PAGESIZE
                    drop_pages()
                    return memory[start : start + size].view(array.dtype).reshape(array.shape)
            self._capacity = 0
        return array


_file: ContextVar[_SpillFile | None] = ContextVar("spill_file", default=None)


@contextmanager
def spilling(folder: Path, capacity: int) -> Iterator[None]:
    """In this context, `spilled` moves up to `capacity` bytes to `folder`, if it is writable."""
    with ExitStack() as stack:
        if SYSTEM.has_posix_files:
            stack.callback(_file.reset, _file.set(_SpillFile(folder, capacity, stack)))
        yield


def spilled(array: Array) -> Array:
    """An equal array. If spilling is on, a large one may be on disk and read-only."""
    file = _file.get()
    is_worth = array.nbytes >= _SMALLEST_SPILLED and _is_allocated(array)
    return file.add(array) if file and is_worth else array


def _is_allocated(array: Array) -> bool:
    """Whether it is in memory of NumPy's own, and not a view of a model's file or a spill file."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.base is None


def mapped(descriptor: int, size: int) -> mmap.mmap:
    """A file, read-only, whose pages `drop_pages` drops."""
    mapping = mmap.mmap(descriptor, size, prot=mmap.PROT_READ)
    _mappings[id(mapping)] = mapping
    return mapping


def drop_pages() -> None:
    """Take what has been read of mapped files out of the process's memory. It stays valid."""
    for mapping in _mappings.copy().values():
        mapping.madvise(mmap.MADV_DONTNEED)
