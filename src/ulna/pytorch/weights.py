"""Noticing that tensors which were compiled in as constants have changed.

A tensor's version counter is not enough: writes through `.data` and `.numpy()` do not advance it.
So each storage is marked copy-on-write, with no second owner. PyTorch then clears the mark before
anything may write to it, and copies nothing. A storage that has lost its mark is checksummed, since
some operators that only read also clear it.

Memory that is not PyTorch's alone can be written to behind its back, so each call compares all of
it with a copy. So it does where that is as quick as looking at the marks.

PyTorch cannot know who has kept a raw `data_ptr()`. Each call therefore also compares a few words
of every marked weight, which shows a write that replaces all of it. Such a weight is compared in
full from then on.
"""

from __future__ import annotations

import ctypes
import itertools
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from ulna.logs import log
from ulna.pytorch.ownership import aliases_of
from ulna.pytorch.strides import span_of

address_of: Callable[[Any], int] = torch.Tensor.const_data_ptr
_is_marked: Callable[[Any], bool] = torch._C._is_cow_tensor
_BYTES_WORTH_A_WARNING = 1 << 20
# A graph's weights are simply compared if together they have no more than this.
_BYTES_COMPARED_QUICKLY = 1 << 16
_WORD = 8
# A weight that is shorter has no room for the probes.
_LEAST_PROBED_BYTES = 8 * _WORD


class _Marks:
    """Numbers each marking. A storage that keeps its mark and its number has not been written to.

    The mark alone does not show that, since another graph may have marked the storage again.
    """

    def __init__(self) -> None:
        self.latest = 0
        self._serials = itertools.count(1)
        self._numbers = WeakIdKeyDictionary()
        self._exposed = WeakIdKeyDictionary()

    def distrust(self, tensor: Any) -> None:
        """Never number this storage again, since it was written to with its mark in place."""
        self._numbers.pop(tensor.untyped_storage(), None)
        self._exposed[tensor.untyped_storage()] = True
        self.latest = next(self._serials)

    def numbers_of(self, tensors: Sequence[Any]) -> list[int | None]:
        """Mark the tensors that are not marked. None for memory that is not PyTorch's alone."""
        unmarked = [x for x in tensors if self._number_of(x) is None]
        for tensor, aliases in zip(unmarked, aliases_of(unmarked), strict=True):
            storage = tensor.untyped_storage()
            self._numbers.pop(storage, None)
            if aliases and not storage.is_shared() and storage not in self._exposed:
                self.latest = number = next(self._serials)
                try:
                    torch._lazy_clone(tensor.detach())
                except RuntimeError:
                    continue  # PyTorch did not allocate it.
                self._numbers[storage] = number
        return [*map(self._number_of, tensors)]

    def _number_of(self, tensor: Any) -> int | None:
        return self._numbers.get(tensor.untyped_storage()) if _is_marked(tensor) else None


_marks = _Marks()


def _memory(tensor: Any) -> memoryview:
    """The bytes that a tensor spans. They are valid while it stays at its address."""
    size = span_of(tensor.shape, tensor.stride()) * tensor.element_size() if tensor.numel() else 0
    return memoryview((ctypes.c_uint8 * size).from_address(address_of(tensor)))


def _prober(spans: Sequence[tuple[int, int]]) -> Callable[[], bytes]:
    """A function that reads two words from each span of memory, given by its address and size."""
    words = np.array([(start + size * n // 3) // _WORD for start, size in spans for n in (1, 2)])
    if not len(words):
        return bytes
    first, last = int(words.min()), int(words.max())
    # One gather reads them all. It touches nothing else of this range, most of which is unmapped.
    between = (ctypes.c_uint64 * (last - first + 1)).from_address(first * _WORD)
    take, places = np.frombuffer(memoryview(between), np.uint64).take, words - first
    return lambda: take(places).tobytes()


class Watch:
    """The contents that some tensors had. It is asked only about tensors at the same addresses.

    It does not keep them alive, and calls `when_freed` once the memory of one is gone.
    """

    def __init__(self, tensors: Sequence[Any], when_freed: Callable[[], object]) -> None:
        self._storages = [weakref.ref(x.untyped_storage(), lambda _: when_freed()) for x in tensors]
        self._memories = [*map(_memory, tensors)]
        # By position, each tensor has either the number of its mark or a copy of its bytes.
        self._numbers: dict[int, int] = {}
        are_few = sum(map(len, self._memories)) <= _BYTES_COMPARED_QUICKLY
        self._copies = {
            n: bytearray(memory)
            for n, memory in enumerate(self._memories)
            if are_few or len(memory) < _LEAST_PROBED_BYTES
        }
        self._observe(tensors, [n for n in range(len(tensors)) if n not in self._copies])
        self._checksums = {n: zlib.crc32(self._memories[n]) for n in self._numbers}
        spans = [(address_of(tensors[n]), len(self._memories[n])) for n in self._numbers]
        self._probe = _prober(spans)
        self._probed = self._probe()

    def _observe(self, tensors: Sequence[Any], positions: Sequence[int]) -> None:
        numbers = dict(
            zip(positions, _marks.numbers_of([tensors[n] for n in positions]), strict=True)
        )
        self._latest = _marks.latest
        self._numbers = {n: number for n, number in numbers.items() if number is not None}
        copies = {n: bytearray(self._memories[n]) for n in numbers if n not in self._numbers}
        self._copies |= copies
        # Comparing two lists is one call, however many tensors they cover.
        self._copied = [*self._copies.values()], [self._memories[n] for n in self._copies]
        self._has_number = [n in self._numbers for n in range(len(tensors))]
        if (size := sum(map(len, copies.values()))) >= _BYTES_WORTH_A_WARNING:
            log(__name__).warning(
                "%.0f MB of weights are compared in each call, since NumPy, native code or another "
                "process may write to their memory. A copy.deepcopy of the module is free of that",
                size / 1e6,
            )

    def is_undisturbed(self, tensors: Sequence[Any]) -> bool:
        """The quick check of each call. If it fails, `changed` has the answer."""
        copies, memories = self._copied
        if copies != memories:
            return False
        return not self._numbers or (
            self._latest == _marks.latest
            and self._probe() == self._probed
            and all(map(_is_marked, itertools.compress(tensors, self._has_number)))
        )

    def changed(self, tensors: Sequence[Any]) -> list[int]:
        """The positions of the tensors whose contents differ. If any do, the watch is spent."""
        before = self._numbers
        overwritten = [n for n, copy in self._copies.items() if copy != self._memories[n]]
        self._observe(tensors, [*before])
        touched = {n for n, number in before.items() if self._numbers.get(n) != number}
        suspects = touched if self._probe() == self._probed else before
        changed = [n for n in suspects if zlib.crc32(self._memories[n]) != self._checksums[n]]
        for n in set(changed) - touched:
            _marks.distrust(tensors[n])
        return overwritten + changed
