"""Memory that holds a copy of a file, and that processes with the same file share.

Mapping the file itself would be simpler, but a mapped file that another program truncates kills the
process with SIGBUS. A System V segment cannot be truncated and takes no descriptor. On Linux one
that is marked for removal can still be attached, and is freed when its last user ends.
"""

from __future__ import annotations

import ctypes
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

import numpy as np

from ulna.ir.types import Array

_PRIVATE_KEY, _REMOVE, _READ_ONLY, _OWNER_ONLY = 0, 0, 0o10000, 0o600
_LONGEST_WAIT_SECONDS = 5


class _Segment:
    """Stays attached for as long as an array refers to it."""

    def __init__(self, libc: ctypes.CDLL, number: int, size: int, flags: int) -> None:
        libc.shmat.restype = ctypes.c_ssize_t
        if (address := libc.shmat(number, None, flags)) == -1:
            raise OSError("the segment cannot be attached")
        weakref.finalize(self, libc.shmdt, ctypes.c_void_p(address)).atexit = False
        data = (address, bool(flags & _READ_ONLY))
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "u1", "data": data}


def existing(size: int) -> Iterator[Array]:
    """Each segment of `size` bytes that `create` may have made for this user. Check its content."""
    with suppress(OSError):
        for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]:
            _, number, mode, length, _, _, _, owner, _, creator, *_ = line.split()
            is_own = int(owner) == int(creator) == os.geteuid()
            if is_own and int(length) == size and int(mode, 8) & 0o777 == _OWNER_ONLY:
                with suppress(OSError):
                    yield np.asarray(_Segment(ctypes.CDLL(None), int(number), size, _READ_ONLY))


def create(size: int) -> Array:
    """A new segment. Raises an `OSError` where the system gives none."""
    libc = ctypes.CDLL(None)
    if (number := libc.shmget(_PRIVATE_KEY, ctypes.c_size_t(size), _OWNER_ONLY)) == -1:
        raise OSError("the system gives no shared memory")
    try:
        return np.asarray(_Segment(libc, number, size, 0))
    finally:
        libc.shmctl(number, _REMOVE, None)


@contextmanager
def taking_turns(file: FileIO) -> Iterator[None]:
    """Of processes that start together, one copies `file`, and the others then find its copy."""
    import fcntl

    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    with suppress(OSError):
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.005)
    try:
        yield
    finally:
        # Closing would not do, if a child that was forked meanwhile has the file open too.
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)
