"""Noticing that tensors which were compiled in as constants have changed.

A tensor's version counter is not enough: writes through `.data` and `.numpy()` do not advance it.
So each storage is marked copy-on-write, with no second owner. PyTorch then clears the mark before
anything may write to it, and copies nothing. A storage that has lost its mark is checksummed, since
some operators that only read also clear it.

Memory that is not PyTorch's alone can be written to behind its back, so each call compares all of
it with a copy.
"""

from __future__ import annotations

import ctypes
import itertools
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ulna.logs import log
from ulna.pytorch.ownership import aliases_of

address_of: Callable[[Any], int] = torch.Tensor.const_data_ptr
_is_marked: Callable[[Any], bool] = torch._C._is_cow_tensor
_BYTES_WORTH_A_WARNING = 1 << 20


class _Marks:
    """Numbers each marking. A storage that keeps its mark and its number has not been written to.

    The mark alone does not show that, since another graph may have marked the storage again.
    """

    def __init__(self) -> None:
        self.latest = 0
        self._serials = itertools.count(1)
        self._numbers = WeakIdKeyDictionary()

    def numbers_of(self, tensors: Sequence[Any]) -> list[int | None]:
        """Mark the tensors that are not marked. None for memory that is not PyTorch's alone."""
        unmarked = [x for x in tensors if self._number_of(x) is None]
        for tensor, aliases in zip(unmarked, aliases_of(unmarked), strict=True):
            storage = tensor.untyped_storage()
            self._numbers.pop(storage, None)
            if aliases and not storage.is_shared():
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
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    size = span * tensor.element_size() if tensor.numel() else 0
    return memoryview((ctypes.c_uint8 * size).from_address(address_of(tensor)))


class Watch:
    """The contents that some tensors had. It is asked only about tensors at the same addresses.

    It does not keep them alive, and calls `when_freed` once the memory of one is gone.
    """

    def __init__(self, tensors: Sequence[Any], when_freed: Callable[[], object]) -> None:
        self._storages = [weakref.ref(x.untyped_storage(), lambda _: when_freed()) for x in tensors]
        self._memories = [*map(_memory, tensors)]
        # By position, each tensor has either the number of its mark or a copy of its bytes.
        self._numbers: dict[int, int] = {}
        self._copies: dict[int, bytearray] = {}
        self._observe(tensors, range(len(tensors)))
        self._checksums = {n: zlib.crc32(self._memories[n]) for n in self._numbers}

    def _observe(self, tensors: Sequence[Any], positions: Sequence[int]) -> None:
        numbers = dict(
            zip(positions, _marks.numbers_of([tensors[n] for n in positions]), strict=True)
        )
        self._latest = _marks.latest
        self._numbers = {n: number for n, number in numbers.items() if number is not None}
        copies = {n: bytearray(self._memories[n]) for n in numbers if n not in self._numbers}
        self._copies |= copies
        self._has_number = [n in self._numbers for n in range(len(tensors))]
        if (size := sum(map(len, copies.values()))) >= _BYTES_WORTH_A_WARNING:
            log(__name__).warning(
                "%.0f MB of weights are compared in each call, since NumPy or another process may "
                "write to their memory. `weight.data = weight.data.clone()` ends the sharing",
                size / 1e6,
            )

    def _overwritten(self) -> list[int]:
        return [n for n, copy in self._copies.items() if copy != self._memories[n]]

    def is_undisturbed(self, tensors: Sequence[Any]) -> bool:
        """The quick check of each call. If it fails, `changed` has the answer."""
        if self._latest != _marks.latest:
            return False
        if not self._copies:
            return all(map(_is_marked, tensors))
        numbered = itertools.compress(tensors, self._has_number)
        return all(map(_is_marked, numbered)) and not self._overwritten()

    def changed(self, tensors: Sequence[Any]) -> list[int]:
        """The positions of the tensors whose contents differ. If any do, the watch is spent."""
        before, overwritten = self._numbers, self._overwritten()
        self._observe(tensors, [*before])
        touched = (n for n, number in before.items() if self._numbers.get(n) != number)
        return overwritten + [
            n for n in touched if zlib.crc32(self._memories[n]) != self._checksums[n]
        ]
