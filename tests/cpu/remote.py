"""Runs pickled workloads for another process, on whatever CPU this one is on."""

import ctypes
import mmap
import pickle
import sys

import numpy as np

from ulna.errors import UlnaError

_libc = ctypes.CDLL(None)


def beside_guard_page(array, at_start=False):
    """A copy of `array` that ends, or starts, at a page where any access faults."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        guard = ctypes.c_void_p(memory.ctypes.data + offset)
        assert _libc.mprotect(guard, ctypes.c_size_t(page), 0) == 0
    start = page if at_start else page + size - array.nbytes
    copy = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    return copy


def run_guarded(workload, arguments, results, sizes):
    arrays = tuple(map(beside_guard_page, (*arguments, *results)))
    arena = beside_guard_page(np.full(workload.arena_bytes(sizes), 0xFF, np.uint8))
    if status := workload.bind(arena, sizes)(arrays):
        raise workload.error(status)
    return [array.copy() for array in arrays[len(arguments) :]]


if __name__ == "__main__":
    while sys.stdin.buffer.peek(1):
        try:
            answer = run_guarded(*pickle.load(sys.stdin.buffer))
        except UlnaError as error:
            answer = error
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()
