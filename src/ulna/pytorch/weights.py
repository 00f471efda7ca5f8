"""Noticing that tensors which were compiled in as constants have changed.

PyTorch cannot tell: a write through `.data`, NumPy or a raw pointer advances no version counter.
So each call checksums the weights, apart from those whose pages the system knows to be unwritten.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from xxhash import xxh3_64_intdigest as checksum

from ulna.logs import log
from ulna.parallel import parallel_map
from ulna.pytorch.strides import bytes_spanned
from ulna.system.page_protection import Span
from ulna.system.write_tracking import WriteTracker

address_of: Callable[[Any], int] = torch.Tensor.const_data_ptr
_version_of = operator.attrgetter("_version")
_BYTES_WORTH_A_WARNING = 1 << 20
_BYTES_WORTH_A_THREAD = 1 << 23
_LEAST_SPLIT_BYTES, _MOST_PIECE_BYTES = 4 * mmap.PAGESIZE, 1 << 22
# Pages that were written to are checksummed in each call until a new tracker protects them. That
# takes milliseconds, so it is considered only once in so many calls.
_CALLS_BETWEEN_REVIEWS = 16


def _pieces(tensor: Any) -> list[Span]:
    """A tensor's memory, in pieces for threads. Those at its ends share a page with other data."""
    size = bytes_spanned(tensor)
    start, end = address_of(tensor), address_of(tensor) + size
    first_page, last_page = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    cuts = [*range(first_page, last_page, _MOST_PIECE_BYTES), last_page]
    bounds = [start, *cuts, end] if size >= _LEAST_SPLIT_BYTES else [start, end]
    return [Span(*pair) for pair in itertools.pairwise(bounds) if pair[0] < pair[1]]


class Watch:
    """The contents that some tensors had. It is asked only about tensors at the same addresses.

    It does not keep them alive, and calls `when_freed` once the memory of one is gone. If it
    `trusts_versions`, it looks at the memory only after a version counter has advanced.
    """

    def __init__(
        self,
        tensors: Sequence[Any],
        when_freed: Callable[[], object],
        threads: int,
        trusts_versions: bool,
    ) -> None:
        self._storages = [weakref.ref(x.untyped_storage(), lambda _: when_freed()) for x in tensors]
        self._addresses = [x.untyped_storage().data_ptr() for x in tensors]
        pieces = [(n, span) for n, tensor in enumerate(tensors) for span in _pieces(tensor)]
        self._owners, self._spans = [n for n, _ in pieces], [span for _, span in pieces]
        self._memories = [
            (ctypes.c_char * (end - start)).from_address(start) for start, end in self._spans
        ]
        self._checksums = [*map(checksum, self._memories)]
        # A tensor that was made in inference mode has no version counter.
        self._trusts_versions = trusts_versions and not any(x.is_inference() for x in tensors)
        self._versions: list[int] = []
        self._tracker: WriteTracker | None = None
        self._threads, self._calls, self._untracked_bytes = threads, 0, 0
        self._is_quick_to_compare = False
        # Whether the latest comparison ran to its end, and found no difference.
        self._is_verified = False

    def start(self, tensors: Sequence[Any]) -> None:
        """Begin to track writes. Call it after compiling, which dirties the pages near weights."""
        if not self._trusts_versions:
            self._track(tensors)
            if self._untracked_bytes >= _BYTES_WORTH_A_WARNING:
                log(__name__).warning(
                    "%.0f MB of weights are checksummed in each call, since the system does not "
                    "track writes to their memory. The option trust_versions=True skips that",
                    self._untracked_bytes / 1e6,
                )
            is_small = self._untracked_bytes < _BYTES_WORTH_A_THREAD
            self._is_quick_to_compare = self._tracker is None and is_small
        self.changed(tensors)

    @property
    def has_moved(self) -> bool:
        """Whether a storage has left its memory, as `share_memory` and `resize_` make it."""
        storages = (reference() for reference in self._storages)
        pairs = zip(storages, self._addresses, strict=True)
        return any(x is None or x.data_ptr() != address for x, address in pairs)

    def changed(self, tensors: Sequence[Any]) -> set[int]:
        """The positions of the tensors whose contents differ."""
        # A small module's whole call takes microseconds, so it skips the bookkeeping below.
        if self._is_quick_to_compare and [*map(checksum, self._memories)] == self._checksums:
            return set()
        # A write is reported only once, so after an interruption everything is compared.
        was_verified, self._is_verified = self._is_verified, False
        suspects = self._suspects(tensors)
        if not was_verified:
            suspects = range(len(self._spans))
        if (threads := min(self._threads, self._untracked_bytes // _BYTES_WORTH_A_THREAD)) > 1:
            by_size = sorted(suspects, key=lambda n: len(self._memories[n]))
            shares = [by_size[n::threads] for n in range(threads)]
            changed = set().union(*parallel_map(self._differing, shares, threads))
        else:
            changed = self._differing(suspects)
        self._is_verified = not changed
        return changed

    def _differing(self, pieces: Sequence[int]) -> set[int]:
        memories, checksums = self._memories, self._checksums
        return {self._owners[n] for n in pieces if checksum(memories[n]) != checksums[n]}

    def _suspects(self, tensors: Sequence[Any]) -> Sequence[int]:
        """The pieces that may have been written to since the last call."""
        if self._trusts_versions:
            # Another module's weights may have come to lie at these addresses.
            before = self._versions
            self._versions = [*map(_version_of, tensors), *map(torch._C._storage_address, tensors)]
            if before == self._versions:
                return ()
        elif self._tracker:
            written = self._tracker.written()
            self._calls += 1
            is_due = self._calls % _CALLS_BETWEEN_REVIEWS == 0
            if not (is_due and self._bytes_of_large(written) > self._untracked_bytes):
                return written
            self._track(tensors)
        return range(len(self._spans))

    def _track(self, tensors: Sequence[Any]) -> None:
        if self._tracker:
            self._tracker.close()
        # A GPU writes to pinned memory without the page tables.
        tracker = None if any(x.is_pinned() for x in tensors) else WriteTracker(self._spans)
        untracked = tracker.untracked if tracker else range(len(self._spans))
        self._tracker = tracker if len(untracked) < len(self._spans) else None
        self._untracked_bytes = self._bytes_of_large(untracked)

    def _bytes_of_large(self, pieces: Sequence[int]) -> int:
        """A small piece does not count, since its neighbours on the page may always be written."""
        sizes = (len(self._memories[n]) for n in pieces)
        return sum(size for size in sizes if size >= _LEAST_SPLIT_BYTES)
