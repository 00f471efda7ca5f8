"""The files of the cache: checksummed, written atomically, and evicted when least recently used.

A file is a header, a pickled description, and blocks of data, each padded to whole kilobytes.
"""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

import numpy as np

from ulna.logs import log
from ulna.memory.spill import drop_pages
from ulna.runtime.caching.hashing import hash_of
from ulna.system import SYSTEM

DEFAULT_LIMIT = 4 << 30
MOST_FILES = 2048
SUFFIX, _PARTIAL = ".ulna", ".ulna-partial"
_ABANDONED_SECONDS = 3600
# The checksum, and the length of the description.
_HEADER = struct.Struct("<32sQ")
# Blocks are summed in rows of this many bytes before they are hashed, at the speed of memory.
_ROW = 1024


def usable_folder(folder: Path) -> bool:
    """Make `folder` if need be, and say whether it can be trusted with executable code."""
    try:
        if not folder.is_dir():
            SYSTEM.make_private_folder(folder)
        if SYSTEM.is_private(folder):
            return True
        log(__name__).warning("the cache %s is not used, since other users can write to it", folder)
    except OSError as error:
        log(__name__).info("there is no cache: %s", error)
    return False


def padded(size: int) -> int:
    return size + -size % _ROW


def data_start(description: bytes | memoryview) -> int:
    return padded(_HEADER.size + len(description))


def row_sums(data: memoryview) -> bytes:
    """The sum of each row's words, as if `data` were padded with zeros."""
    whole = len(data) - len(data) % _ROW
    rest = bytes(data[whole:]).ljust(padded(len(data)) - whole, b"\0")
    parts = (np.frombuffer(part, np.uint64).reshape(-1, _ROW // 8) for part in (data[:whole], rest))
    return b"".join(np.einsum("rw->r", rows).tobytes() for rows in parts)


def _checksum(name: str, description: bytes | memoryview, sums: bytes) -> bytes:
    return hash_of(name.encode() + hash_of(description) + hash_of(sums))


def write(path: Path, description: bytes, blocks: Sequence[memoryview] = ()) -> None:
    """Raises an `OSError` if the folder is read-only or full, or the file is past the limit."""
    limit = int(os.environ.get("ULNA_CACHE_BYTES", DEFAULT_LIMIT))
    size = data_start(description) + sum(padded(len(block)) for block in blocks)
    if size > limit:
        raise OSError(f"{size} bytes are more than ULNA_CACHE_BYTES")
    partial = path.with_name(os.urandom(16).hex() + _PARTIAL)
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            _make_room(path.parent, limit - size)
            file.write((bytes(_HEADER.size) + description).ljust(data_start(description), b"\0"))
            sums = []
            for block in blocks:
                sums.append(row_sums(block))
                file.writelines((block, bytes(-len(block) % _ROW)))
                drop_pages()
            file.seek(0)
            checksum = _checksum(path.name, description, b"".join(sums))
            file.write(_HEADER.pack(checksum, len(description)))
        SYSTEM.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def opened(path: Path) -> Iterator[FileIO]:
    with SYSTEM.open_to_read(path) as file:
        # The open file is checked, since a folder above the cache may be anyone's to change.
        if not SYSTEM.is_private(file.fileno()):
            raise ValueError("other users can write to it")
        yield file


def mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def read_description(file: FileIO) -> bytes:
    """The description alone, which is not checked."""
    _, length = _HEADER.unpack(file.read(_HEADER.size))
    return file.read(min(length, os.fstat(file.fileno()).st_size))


def description_in(content: memoryview) -> memoryview:
    _, length = _HEADER.unpack_from(content)
    return content[_HEADER.size : _HEADER.size + length]


def check(name: str, content: memoryview, sums: bytes | None = None) -> None:
    """Raises a `ValueError` unless `content` is what was written. `sums` are its `row_sums`."""
    description = description_in(content)
    of_blocks = (sums or row_sums(content))[data_start(description) // _ROW * 8 :]
    if len(content) % _ROW or content[:32] != _checksum(name, description, of_blocks):
        raise ValueError("it is damaged")


def _make_room(folder: Path, size: int) -> None:
    """Remove what killed writers left, and the least recently used files past `size` bytes."""
    files = []
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError, PermissionError):
            status = entry.stat()
            is_old = status.st_mtime < time.time() - _ABANDONED_SECONDS
            if entry.name.endswith(SUFFIX):
                files.append((status.st_mtime, status.st_size, entry.name))
            elif entry.name.endswith(_PARTIAL) and is_old:
                (folder / entry.name).unlink()
    for count, (_, file_size, name) in enumerate(sorted(files, reverse=True), 1):
        if (size := size - file_size) < 0 or count >= MOST_FILES:
            # Windows refuses while another process is reading it.
            with suppress(PermissionError):
                (folder / name).unlink(missing_ok=True)
