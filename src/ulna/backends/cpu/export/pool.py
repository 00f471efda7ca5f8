"""An exported object's own thread pool, which lives in memory that the caller gives.

It has the words of a `Pool`, a `Seat` for each thread, and then each worker's `pthread_t`.
"""

from __future__ import annotations

from ulna.backends.cpu.export.memory import NULL, align, clear
from ulna.backends.cpu.irbuilder.function import Function, Variable
from ulna.backends.cpu.irbuilder.memory import Pointer
from ulna.backends.cpu.irbuilder.module import Module
from ulna.backends.cpu.launcher.threads import add_worker
from ulna.backends.cpu.native.layout import LINE, Pool, Seat
from ulna.ir.dims import Dim
from ulna.ir.types import INT32, INT64
from ulna.memory.plan import ALIGNMENT


def pool_words(threads: int) -> int:
    """The words that running kernels use."""
    return Pool.SEATS + threads * LINE


def pool_bytes(threads: int) -> int:
    return 8 * (pool_words(threads) + threads) + ALIGNMENT


def _semaphore(thread: Dim) -> Dim:
    return thread * LINE + Pool.SEATS + Seat.SEMAPHORE


def add_pool(module: Module, prefix: str, threads: int) -> None:
    """Define `PREFIX_pool_start(pool, threads)` and `PREFIX_pool_stop(pool)`."""
    _add_start(module, f"{prefix}_pool_start", threads)
    _add_stop(module, f"{prefix}_pool_stop", threads)


def _handles(pool: Pointer, most: int) -> Pointer:
    """The first word counts the workers that have started. Worker `n` has word `n`."""
    return pool + pool_words(most)


def _add_start(module: Module, name: str, most: int) -> None:
    k = Function(module.isa, "pi", returns=True)
    pool, zero = align(k, k.parameters[0]).as_type(INT64), k.constant(0, INT32)
    clear(k, pool, pool_words(most) + most)
    for thread in k.loop(most):
        k.call("sem_init", pool.at(_semaphore(thread)), zero, zero)
    handles, work, started = _handles(pool, most), add_worker(module), Variable(k.constant(0))
    for _ in k.between(1, k.index(k.parameters[1].at_most(most).at_least(1)), most):
        handle = handles.at(k.index(started.get()) + 1)
        error = k.call_for(INT32, "pthread_create", handle, NULL, work, pool.address)
        started.set(started.get() + error.equals(0).to(INT64))
    handles.put(0, started.get())
    module.add(name, k, started.get() + 1, exported=True)


def _add_stop(module: Module, name: str, most: int) -> None:
    k = Function(module.isa, "p")
    pool = align(k, k.parameters[0]).as_type(INT64)
    handles = _handles(pool, most)
    workers = k.index(handles.vector(0))
    pool.store_release(Pool.STOPPING, k.constant(1))
    for worker in k.loop(workers):
        k.call("sem_post", pool.at(_semaphore(worker + 1)))
    for worker in k.loop(workers):
        # A `pthread_t` is as wide as a pointer.
        k.call("pthread_join", handles.address_at(worker + 1), NULL)
    handles.put(0, k.constant(0))
    module.add(name, k, exported=True)
