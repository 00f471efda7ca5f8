"""The process's worker threads. They are native threads that never enter Python.

A call that finds the pool in use runs on its own thread alone. A caller also steals the work of any
worker that has not woken yet, so it never waits for one that has not begun.
"""

from __future__ import annotations

import ctypes
import os
import threading
import weakref

import numpy as np

from ulna.backends.cpu.native.image import Code, libc
from ulna.backends.cpu.native.layout import LINE, Pool, Seat
from ulna.ir.types import Array


class Workers:
    """`threads - 1` threads that run the `work` function of `code`, until this is collected."""

    def __init__(self, threads: int, code: Code) -> None:
        memory = np.zeros(Pool.SEATS + (threads + 1) * LINE, np.int64)
        self._words = memory[-memory.ctypes.data // 8 % LINE :]
        self.address: int = self._words.ctypes.data
        self._threads, self._code = threads, code
        self._handles: list[ctypes.c_void_p] = []
        self.start()
        weakref.finalize(self, _stop, self._words, self._handles, code)

    def start(self) -> None:
        self._words[:] = 0
        self._handles.clear()
        for thread in range(self._threads):
            libc.sem_init(_semaphore(self._words, thread), 0, 0)
        entry, pool = ctypes.c_void_p(self._code.address("work")), ctypes.c_void_p(self.address)
        for _ in range(self._threads - 1):
            handle = ctypes.c_void_p()
            if libc.pthread_create(ctypes.byref(handle), None, entry, pool) == 0:
                self._handles.append(handle)


def _semaphore(words: Array, thread: int) -> ctypes.c_void_p:
    return ctypes.c_void_p(words[Pool.SEATS + thread * LINE + Seat.SEMAPHORE :].ctypes.data)


def _stop(words: Array, handles: list[ctypes.c_void_p], code: Code) -> None:
    """`code` is passed only so that it outlives the threads that run it."""
    words[Pool.STOPPING] = 1
    for thread in range(len(handles)):
        libc.sem_post(_semaphore(words, thread + 1))
    for handle in handles:
        libc.pthread_join(handle, None)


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


os.register_at_fork(after_in_child=_after_fork)
