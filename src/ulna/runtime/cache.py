"""Compiled code and packed weights on disk.

An entry is a file: a header, a pickle, and the pickle's large buffers, each on a page boundary so
that they are used straight from a mapping. The cache only ever saves time: whatever goes wrong
with it, the caller compiles.
"""

from __future__ import annotations

import hashlib
import mmap
import os
import pickle
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ulna.logs import log

T = TypeVar("T")

DEFAULT_LIMIT = 4 << 30
MOST_ENTRIES = 2048
_SUFFIX, _PARTIAL = ".ulna", ".ulna-partial"
# The checksum, the pickle's length and the number of buffers; the buffers' lengths follow.
_HEADER = struct.Struct("<32sQQ")
_PAGE = mmap.PAGESIZE
_SMALLEST_MAPPED = 1 << 16
_ABANDONED_SECONDS = 3600


class Cache:
    """Objects by key, in `folder`. With no folder or no key, nothing is kept."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder if folder and _prepare(folder) else None

    def has(self, key: str | None) -> bool:
        path = self._path(key)
        return path is not None and os.access(path, os.R_OK)

    def load(self, key: str | None) -> Any:
        """What was stored under `key`, or None."""
        if (path := self._path(key)) is None:
            return None
        try:
            item = _read(path)
        except FileNotFoundError:
            return None
        except Exception as error:
            log(__name__).warning("the cache entry %s will be built again: %s", path, error)
            return None
        with suppress(OSError):
            os.utime(path)
        return item

    def store(self, key: str | None, item: T) -> T:
        """Keep `item` if it can be kept. Gives an equal one, with large buffers on shared pages."""
        if (path := self._path(key)) is None:
            return item
        buffers: list[memoryview] = []
        try:
            pickled = pickle.dumps(item, 5, buffer_callback=lambda b: buffers.append(b.raw()))
            size = len(pickled) + sum(map(len, buffers))
            if size > _limit():
                return item
            _make_room(path.parent, _limit() - size)
            _write(path, pickled, buffers)
        except Exception as error:
            log(__name__).info("%s is not cached: %s", type(item).__name__, error)
            return item
        mapped = self.load(key) if size - len(pickled) >= _SMALLEST_MAPPED else None
        return item if mapped is None else mapped

    def _path(self, key: str | None) -> Path | None:
        if self.folder is None or key is None:
            return None
        name = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
        return self.folder / (name + _SUFFIX)


def _limit() -> int:
    return int(os.environ.get("ULNA_CACHE_BYTES", DEFAULT_LIMIT))


def _is_private(status: os.stat_result) -> bool:
    """Whether none but this user, and the administrator, can have written it."""
    if not hasattr(os, "getuid"):
        return True
    return status.st_uid in (os.getuid(), 0) and not status.st_mode & 0o022


def _prepare(folder: Path) -> bool:
    try:
        if not folder.is_dir():
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(folder.stat()):
            return True
        log(__name__).warning("the cache %s is not used, since other users can write to it", folder)
    except OSError as error:
        log(__name__).info("there is no cache: %s", error)
    return False


def _checksum(path: Path, pickled: bytes | memoryview, buffers: Sequence[memoryview]) -> bytes:
    """Weights are summed a kilobyte at a time before they are hashed, at the speed of memory."""
    digest = hashlib.sha256(path.name.encode())
    digest.update(pickled)
    for buffer in buffers:
        whole = len(buffer) // 1024 * 1024
        digest.update(np.frombuffer(buffer[:whole], np.uint64).reshape(-1, 128).sum(1).tobytes())
        digest.update(buffer[whole:])
    return digest.digest()


def _write(path: Path, pickled: bytes, buffers: Sequence[memoryview]) -> None:
    partial = path.with_name(os.urandom(16).hex() + _PARTIAL)
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_HEADER.pack(_checksum(path, pickled, buffers), len(pickled), len(buffers)))
            file.write(struct.pack(f"<{len(buffers)}Q", *map(len, buffers)))
            file.write(pickled)
            for buffer in buffers:
                file.write(bytes(-file.tell() % _PAGE))
                file.write(buffer)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _read(path: Path) -> Any:
    with path.open("rb", buffering=0) as file:
        # The open file is checked, since a folder above the cache may be anyone's to change.
        if not _is_private(os.fstat(file.fileno())):
            raise ValueError("other users can write to it")
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    checksum, length, count = _HEADER.unpack_from(data)
    start = _HEADER.size + 8 * count
    pickled, end = data[start : start + length], start + length
    buffers = []
    for size in struct.unpack_from(f"<{count}Q", data, _HEADER.size):
        start = end + -end % _PAGE
        buffers.append(data[start : (end := start + size)])
    if end != len(data) or checksum != _checksum(path, pickled, buffers):
        raise ValueError("it is damaged")
    return pickle.loads(pickled, buffers=buffers)


def _make_room(folder: Path, size: int) -> None:
    """Remove what killed writers left, and the least recently used entries past `size` bytes."""
    entries = []
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            status = entry.stat()
            if entry.name.endswith(_SUFFIX):
                entries.append((status.st_mtime, status.st_size, entry.name))
            elif (
                entry.name.endswith(_PARTIAL) and status.st_mtime < time.time() - _ABANDONED_SECONDS
            ):
                (folder / entry.name).unlink()
    for count, (_, entry_size, name) in enumerate(sorted(entries, reverse=True), 1):
        if (size := size - entry_size) < 0 or count >= MOST_ENTRIES:
            (folder / name).unlink(missing_ok=True)
