"""Runs pickled workloads for another process, on whatever CPU this one is on."""

import ctypes
import mmap
import pickle
import sys

import numpy as np

from ulna.errors import UlnaError


def before_guard_page(array):
    """A copy of `array` that ends where the mapping does, so that any access past it faults."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run_guarded(workload, arguments, results, sizes):
    arrays = tuple(map(before_guard_page, (*arguments, *results)))
    arena = before_guard_page(np.full(workload.arena_bytes(sizes), 0xFF, np.uint8))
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
