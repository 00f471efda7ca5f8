"""The files of the cache: checksummed, written atomically, and evicted when least recently used.

A file is a header, a pickled description, and blocks of data, each aligned to 64 bytes.
"""

from __future__ import annotations

import hashlib
import os
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

import numpy as np

from ulna.logs import log
from ulna.memory.plan import ALIGNMENT

DEFAULT_LIMIT = 4 << 30
MOST_FILES = 2048
SUFFIX, _PARTIAL = ".ulna", ".ulna-partial"
_ABANDONED_SECONDS = 3600
# The checksum, and the length of the description.
_HEADER = struct.Struct("<32sQ")
_SUMMED_BYTES = 1024


def usable_folder(folder: Path) -> bool:
    """Make `folder` if need be, and say whether it can be trusted with executable code."""
    try:
        if not folder.is_dir():
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(folder.stat()):
            return True
        log(__name__).warning("the cache %s is not used, since other users can write to it", folder)
    except OSError as error:
        log(__name__).info("there is no cache: %s", error)
    return False


def _is_private(status: os.stat_result) -> bool:
    """Whether none but this user, and the administrator, can have written it."""
    if not hasattr(os, "getuid"):
        return True
    return status.st_uid in (os.getuid(), 0) and not status.st_mode & 0o022


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


def data_start(description: bytes | memoryview) -> int:
    return padded(_HEADER.size + len(description))


def _checksum(name: str, description: bytes | memoryview, blocks: Sequence[memoryview]) -> bytes:
    """Blocks are summed a kilobyte at a time before they are hashed, at the speed of memory."""
    digest = hashlib.sha256(name.encode())
    digest.update(description)
    for block in blocks:
        whole = len(block) - len(block) % _SUMMED_BYTES
        words = np.frombuffer(block[:whole], np.uint64).reshape(-1, _SUMMED_BYTES // 8)
        digest.update(words.sum(1).tobytes())
        digest.update(block[whole:])
    return digest.digest()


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
            file.write(_HEADER.pack(_checksum(path.name, description, blocks), len(description)))
            for part in (memoryview(description), *blocks):
                file.write(part)
                file.write(bytes(-file.tell() % ALIGNMENT))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def opened(path: Path) -> Iterator[FileIO]:
    with path.open("rb", buffering=0) as file:
        # The open file is checked, since a folder above the cache may be anyone's to change.
        if not _is_private(os.fstat(file.fileno())):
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


def check(name: str, content: memoryview, blocks: Sequence[memoryview] = ()) -> None:
    """Raises a `ValueError` unless `content`, with these `blocks` in it, is what was written."""
    description = description_in(content)
    size = data_start(description) + sum(padded(len(block)) for block in blocks)
    if len(content) != size or content[:32] != _checksum(name, description, blocks):
        raise ValueError("it is damaged")


def _make_room(folder: Path, size: int) -> None:
    """Remove what killed writers left, and the least recently used files past `size` bytes."""
    files = []
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            status = entry.stat()
            is_old = status.st_mtime < time.time() - _ABANDONED_SECONDS
            if entry.name.endswith(SUFFIX):
                files.append((status.st_mtime, status.st_size, entry.name))
            elif entry.name.endswith(_PARTIAL) and is_old:
                (folder / entry.name).unlink()
    for count, (_, file_size, name) in enumerate(sorted(files, reverse=True), 1):
        if (size := size - file_size) < 0 or count >= MOST_FILES:
            (folder / name).unlink(missing_ok=True)
