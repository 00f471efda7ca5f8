"""Hashes of files' contents, and when a file's times can stand in for hashing it again."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ulna.runtime.caching.cache import Cache

# File times are coarse: a file that changed this lately may change again and look the same.
_SETTLED_NANOSECONDS = 2 * 10**9
# The file systems whose change times this kernel sets itself, by the numbers of statfs(2):
# ext2 to ext4, XFS, Btrfs, F2FS, ZFS, tmpfs and OverlayFS.
_LOCAL_FILE_SYSTEMS = (
    0xEF53,
    0x58465342,
    0x9123683E,
    0xF2F52010,
    0x2FC12FC1,
    0x1021994,
    0x794C7630,
)


class Stamp(NamedTuple):
    """What changes when a file is written to."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @staticmethod
    def of(status: os.stat_result) -> Stamp:
        times = status.st_mtime_ns, status.st_ctime_ns
        return Stamp(status.st_dev, status.st_ino, status.st_size, *times)

    @property
    def is_telling(self) -> bool:
        """An image that is built to be reproducible gives every file a time in whole seconds."""
        return self.changed % 10**9 != 0 and time.time_ns() - self.changed > _SETTLED_NANOSECONDS


def keeps_true_times(file: int | str) -> bool:
    """Whether a descriptor or a path is on a file system where any write changes a `Stamp`."""
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return False
    libc, answer = ctypes.CDLL(None), (ctypes.c_uint64 * 32)()
    if isinstance(file, int):
        failed = libc.fstatfs(file, answer)
    else:
        failed = libc.statfs(os.fsencode(file), answer)
    return not failed and answer[0] in _LOCAL_FILE_SYSTEMS


def remembered(stamps: object, compute: Callable[[], str | None], cache: Cache) -> str | None:
    """The digest that `compute` gave for files with these stamps, in this process or another."""
    key = f"digest of {stamps}"
    digest: str | None = cache.load(key)
    if digest is None and (digest := compute()):
        cache.store(key, digest)
    return digest


class Package:
    """The source files of a top-level package or module, as they were when first asked for."""

    def __init__(self, name: str) -> None:
        module = sys.modules.get(name)
        file = getattr(module, "__file__", None)
        self._roots: list[str] = [*getattr(module, "__path__", [file] if file else [])]
        self._stamps = self._scan()
        self._digest: str | None = None

    @functools.cached_property
    def version(self) -> str:
        """Differs for another process that imported other files."""
        return hashlib.sha256(ascii([stamp for _, stamp in self._stamps]).encode()).hexdigest()

    def digest(self, cache: Cache) -> str | None:
        """None if the files have changed since, as in an upgrade under a running program."""
        if self._digest is None:
            is_telling = all(stamp.is_telling for _, stamp in self._stamps)
            if is_telling and all(map(keeps_true_times, self._roots)):
                self._digest = remembered(self.version, self._hash, cache)
            else:
                self._digest = self._hash()
        return self._digest

    def _hash(self) -> str | None:
        digest = hashlib.sha256()
        with suppress(OSError):
            for path, stamp in self._stamps:
                digest.update(ascii((Path(path).name, stamp.size)).encode())
                digest.update(Path(path).read_bytes())
        return digest.hexdigest() if self._scan() == self._stamps else None

    def _scan(self) -> list[tuple[str, Stamp]]:
        return sorted(each for root in self._roots for each in _python_files(root))


def _python_files(path: str) -> Iterator[tuple[str, Stamp]]:
    with suppress(OSError):
        if path.endswith(".py"):
            yield path, Stamp.of(os.stat(path))  # noqa: PTH116  # This is on the path of an import.
            return
        for entry in os.scandir(path):
            if entry.name.endswith(".py") or (entry.name != "__pycache__" and entry.is_dir()):
                yield from _python_files(entry.path)


package = functools.cache(Package)
# Scanned now, so that an upgrade under a running program cannot give old code the new files' key.
ULNA = package("ulna")
