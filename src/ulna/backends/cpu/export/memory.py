"""Constants in the object file, and the caller's buffers, which may be at any address."""

from __future__ import annotations

import hashlib

from ulna.backends.cpu.irbuilder.function import Function
from ulna.backends.cpu.irbuilder.instructions import Address
from ulna.backends.cpu.irbuilder.memory import Pointer, stack_memory
from ulna.backends.cpu.irbuilder.module import Module
from ulna.ir.types import INT32, INT64, UINT8, Array
from ulna.memory.plan import ALIGNMENT

NULL = Address("null", 0)


def align(k: Function, address: Address) -> Pointer:
    """Round `address` up to the alignment, using only its low 32 bits, which every target has."""
    word = stack_memory(k, INT64, 1)
    word.put_address(0, address)
    gap = -word.as_type(INT32).vector(0) & ALIGNMENT - 1
    return Pointer(k, address, UINT8) + k.index(gap, ALIGNMENT)


def copy(k: Function, target: Address, source: Address, size: int) -> None:
    for line in k.loop(size // ALIGNMENT):
        data = Pointer(k, source, UINT8).vector(line * ALIGNMENT, ALIGNMENT)
        Pointer(k, target, UINT8).put(line * ALIGNMENT, data)


def clear(k: Function, words: Pointer, count: int) -> None:
    for word in k.loop(count):
        words.put(word, k.constant(0))


class Constants:
    """Patches weights into the object file, since as LLVM text they would triple in size.

    The module only reserves room for each array, and marks that room with a hash.
    """

    def __init__(self, module: Module) -> None:
        self._module = module
        self._marked: dict[bytes, Array] = {}

    def add(self, data: Array) -> Address:
        digest = hashlib.sha256(bytes([len(self._marked)]))
        digest.update(data.data)
        self._marked[digest.digest()] = data
        return self._module.add_constant(digest.digest(), data.nbytes)

    def filled(self, code: bytes) -> bytes:
        filled = bytearray(code)
        for mark, data in self._marked.items():
            start = code.index(mark)
            filled[start : start + data.nbytes] = data.data
        return bytes(filled)
