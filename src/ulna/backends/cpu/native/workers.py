"""The process's worker threads. They are native threads that never enter Python.

A call that finds the pool in use runs on its own thread alone. A caller also steals the work of any
worker that has not woken yet, so it never waits for one that has not begun.
"""

from __future__ import annotations

import threading
import weakref

import numpy as np

from ulna.backends.cpu.native.image import Code
from ulna.backends.cpu.native.layout import LINE, Pool, Seat
from ulna.ir.types import Array
from ulna.system import SYSTEM


class Workers:
    """`threads - 1` threads that run the `work` function of `code`, until this is collected."""

    def __init__(self, threads: int, code: Code) -> None:
        memory = np.zeros(Pool.SEATS + (threads + 1) * LINE, np.int64)
        self._words = memory[-memory.ctypes.data // 8 % LINE :]
        self.address: int = self._words.ctypes.data
        self._threads, self._code = threads, code
        self._handles: list[int] = []
        self.start()
        weakref.finalize(self, _stop, self._words, self._handles, code)

    def start(self) -> None:
        self._words[:] = 0
        self._handles.clear()
        for _ in range(self._threads - 1):
            # Threads take their seats in turn, after the caller's.
            semaphore = _semaphore(self._words, len(self._handles) + 1)
            if not SYSTEM.create_semaphore(semaphore):
                break
            if (handle := SYSTEM.start_thread(self._code.address("work"), self.address)) is None:
                SYSTEM.destroy_semaphore(semaphore)
                break
            self._handles.append(handle)


def _semaphore(words: Array, thread: int) -> int:
    return int(words[Pool.SEATS + thread * LINE + Seat.SEMAPHORE :].ctypes.data)


def _stop(words: Array, handles: list[int], code: Code) -> None:
    """`code` is passed only so that it outlives the threads that run it."""
    words[Pool.STOPPING] = 1
    semaphores = [_semaphore(words, thread + 1) for thread in range(len(handles))]
    for semaphore in semaphores:
        SYSTEM.post_semaphore(semaphore)
    for handle in handles:
        SYSTEM.join_thread(handle)
    for semaphore in semaphores:
        SYSTEM.destroy_semaphore(semaphore)


_pools: weakref.WeakValueDictionary[int, Workers] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def workers(threads: int, code: Code) -> Workers:
    """The process-wide pool with that many threads, which all workloads share."""
    with _lock:
        pool = _pools[threads] = _pools.get(threads) or Workers(threads, code)
        return pool


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    for pool in _pools.values():
        pool.start()


SYSTEM.on_fork(after_in_child=_after_fork)
