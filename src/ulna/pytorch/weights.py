"""Noticing that tensors which were compiled in as constants have changed.

A tensor's version counter is not enough: writes through `.data` and `.numpy()` do not advance it.
So each storage is marked copy-on-write, with no second owner. PyTorch then clears the mark before
anything may write to it, and copies nothing. A storage that has lost its mark is checksummed, since
some operators that only read also clear it.

Memory that PyTorch does not own, or has shared, can be written to behind its back. For that there
are the version counter and a comparison of the bytes: all of them if they are few, or else samples.
"""

from __future__ import annotations

import ctypes
import itertools
import weakref
import zlib
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from ulna.formats.pt2.from_torch import bytes_of
from ulna.ir.types import Array

address_of: Callable[[Any], int] = torch.Tensor.const_data_ptr
_is_marked: Callable[[Any], bool] = torch._C._is_cow_tensor
_version_of = attrgetter("_version")
_MOST_COMPARED_BYTES = 256 << 10
# A prime, so that the samples of a matrix are in different columns.
_SAMPLES = 31


class _Marks:
    """Numbers each marking. A storage that keeps its mark and its number has not been written to.

    The mark alone does not show that, since another graph may have marked the storage again.
    """

    def __init__(self) -> None:
        self.latest = 0
        self._serials = itertools.count(1)
        self._numbers = WeakIdKeyDictionary()

    def number_of(self, tensor: Any) -> int | None:
        """Mark `tensor` unless it is marked. None if its memory is not PyTorch's alone."""
        storage = tensor.untyped_storage()
        if not storage.resizable() or storage.is_shared():
            return None
        if not _is_marked(tensor) or storage not in self._numbers:
            self._numbers[storage] = self.latest = next(self._serials)
            try:
                torch._lazy_clone(tensor.detach())
            except RuntimeError:
                return None
        number: int = self._numbers[storage]
        return number


_marks = _Marks()


def _memory(tensor: Any) -> Array:
    """The bytes that a tensor spans. They are valid while it stays at its address."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    size = span * tensor.element_size() if tensor.numel() else 0
    return np.asarray((ctypes.c_uint8 * size).from_address(address_of(tensor)))


def _samples(memory: Array) -> Array:
    words = memory[: memory.size // 8 * 8].view(np.uint64)
    return words[:: words.size // _SAMPLES | 1] if words.size > _SAMPLES else memory


class Watch:
    """The contents that some tensors had. It is asked only about tensors at the same addresses.

    It does not keep them alive, and calls `when_freed` once the memory of one is gone.
    """

    def __init__(self, tensors: Sequence[Any], when_freed: Callable[[], object]) -> None:
        self._storages = [weakref.ref(x.untyped_storage(), lambda _: when_freed()) for x in tensors]
        self._observe(tensors)
        self._checksums = [zlib.crc32(bytes_of(x).data) for x in tensors]

    def _observe(self, tensors: Sequence[Any]) -> None:
        self._numbers = [*map(_marks.number_of, tensors)]
        self._latest = _marks.latest
        self._is_owned = [number is not None for number in self._numbers]
        shared = [x for x, is_owned in zip(tensors, self._is_owned, strict=True) if not is_owned]
        self._is_versioned = [
            not is_owned and not x.is_inference()
            for x, is_owned in zip(tensors, self._is_owned, strict=True)
        ]
        self._compared = [*map(_memory, shared)]
        if sum(memory.size for memory in self._compared) > _MOST_COMPARED_BYTES:
            self._compared = [*map(_samples, self._compared)]
        self._evidence = self._gather_evidence(tensors)

    def _gather_evidence(self, tensors: Sequence[Any]) -> list[Any]:
        versions = map(_version_of, itertools.compress(tensors, self._is_versioned))
        return [*versions, *map(np.ndarray.tobytes, self._compared)]

    def is_undisturbed(self, tensors: Sequence[Any]) -> bool:
        """The quick check of each call. If it fails, `changed` has the answer."""
        if self._latest != _marks.latest:
            return False
        if not self._compared:
            return all(map(_is_marked, tensors))
        owned = itertools.compress(tensors, self._is_owned)
        return all(map(_is_marked, owned)) and self._evidence == self._gather_evidence(tensors)

    def changed(self, tensors: Sequence[Any]) -> list[int]:
        """The positions of the tensors whose contents differ. If any do, the watch is spent."""
        numbers, is_shared_same = self._numbers, self._evidence == self._gather_evidence(tensors)
        self._observe(tensors)
        return [
            position
            for position, (before, now) in enumerate(zip(numbers, self._numbers, strict=True))
            if (before != now or (now is None and not is_shared_same))
            and zlib.crc32(bytes_of(tensors[position]).data) != self._checksums[position]
        ]
