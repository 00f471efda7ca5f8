"""Finding out which memory has been written to, without reading it.

It needs `page_protection`, and memory that only this process's CPU writes to. All other memory
always counts as written.
"""

from __future__ import annotations

import bisect
import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .forks import new_lock
from .page_protection import PageProtection, Span, bounds_of, page_protection

# Reading fewer bytes is as quick as a system call, and so is scanning a gap of this size.
_LEAST_TRACKED_BYTES, _WIDEST_GAP = 1 << 16, 1 << 19
# Tracking splits mappings, of which Linux allows a process 65,530 by default.
_MOST_MAPPINGS = 30_000
_lock = new_lock()


class _Mapping(NamedTuple):
    start: int
    end: int
    # 0 for anonymous memory.
    inode: int


def _has_pinned_pages() -> bool:
    """RDMA and io_uring write to pinned pages without the page tables. Linux does not list them."""
    status = Path("/proc/self/status").read_bytes()
    if int(status.partition(b"VmPin:")[2].split()[0]):
        return True
    # That count may leave out the buffers that a privileged process has registered with a ring.
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if descriptor.readlink().name == "anon_inode:[io_uring]":
                details = Path("/proc/self/fdinfo", descriptor.name).read_bytes()
                if b"UserBufs:\t0\n" not in details:
                    return True
    return False


def _trackable_mappings() -> list[_Mapping]:
    """The memory that only this process writes to, with neighbours of one kind joined."""
    lines = Path("/proc/self/maps").read_bytes().split(b"\n")[:-1]
    if len(lines) > _MOST_MAPPINGS or _has_pinned_pages():
        return []
    mappings: list[_Mapping] = []
    for addresses, access, _, _, inode, *_ in map(bytes.split, lines):
        if access == b"rw-p":
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            if mappings and (mappings[-1].end, mappings[-1].inode) == (start, int(inode)):
                start = mappings.pop().start
            mappings.append(_Mapping(start, end, int(inode)))
    return mappings


def _clusters(spans: Sequence[Span]) -> Iterator[tuple[Span, list[int], bool]]:
    """Pages to scan at once, the positions of the spans on them, and whether they map a file."""
    mappings = _trackable_mappings()
    groups: list[tuple[_Mapping, list[int]]] = []
    reached = 0
    for n in sorted(range(len(spans)), key=spans.__getitem__):
        start, end = spans[n]
        place = bisect.bisect(mappings, start, key=lambda mapping: mapping.start) - 1
        if place >= 0 and end <= mappings[place].end:
            if not groups or groups[-1][0] != mappings[place] or start - reached > _WIDEST_GAP:
                groups.append((mappings[place], []))
            groups[-1][1].append(n)
            reached = max(reached, end)
    for mapping, members in groups:
        if _size(spans[n] for n in members) >= _LEAST_TRACKED_BYTES:
            start, end = spans[members[0]].start, max(spans[n].end for n in members)
            pages = Span(start - start % mmap.PAGESIZE, end + -end % mmap.PAGESIZE)
            yield pages, members, mapping.inode != 0


def _size(spans: Iterable[Span]) -> int:
    return sum(end - start for start, end in spans)


class WriteTracker:
    """Narrows down which of some spans of memory have been written to. They must stay mapped.

    A write to a span's page counts as one to the span.
    """

    def __init__(self, spans: Sequence[Span]) -> None:
        self._all = [*range(len(spans))]
        self._starts, self._ends = np.array(spans, np.uint64).reshape(-1, 2).T
        self._is_untracked = np.ones(len(spans), bool)
        self._scans: list[Callable[[], bytes]] = []
        self._truncation_scans: list[Callable[[], bytes]] = []
        self._release: Callable[[], object] = lambda: None
        with _lock:
            is_worthwhile = _size(spans) >= _LEAST_TRACKED_BYTES
            self._kernel = kernel = page_protection(os.getpid()) if is_worthwhile else None
            if kernel:
                self._protect(kernel, spans)
            self._protections = kernel.protections if kernel else 0
        self.untracked: list[int] = np.flatnonzero(self._is_untracked).tolist()
        self._runs, self._written = [b""] * len(self._scans), self.untracked

    def _protect(self, kernel: PageProtection, spans: Sequence[Span]) -> None:
        protected: list[Span] = []
        self._release = weakref.finalize(self, kernel.release, protected)
        for pages, members, maps_file in _clusters(spans):
            try:
                if maps_file:
                    kernel.detach_from_file(pages)
                kernel.protect(pages)
            except OSError:
                continue
            protected.append(pages)
            self._is_untracked[members] = False
            self._scans.append(kernel.scanner(pages))
            if maps_file:
                # Truncating the file discards the pages past its end, but not their protection.
                last_page = Span(pages.end - mmap.PAGESIZE, pages.end)
                self._truncation_scans.append(kernel.scanner(last_page, file_backed=True))

    def written(self) -> list[int]:
        """The positions of spans, among which are all that were written to since the last call.

        A span stays among them once its page is written to. Only a new tracker clears that.
        """
        kernel = self._kernel
        if kernel is None:
            return self._all
        if kernel.pid != os.getpid() or any(scan() for scan in self._truncation_scans):
            self.close()
            return self._all
        with _lock:
            runs = [scan() for scan in self._scans]
            if self._protections != kernel.protections:
                self._protections = kernel.protections
                return self._all
        if runs != self._runs:
            self._runs, self._written = runs, self._spans_on(b"".join(runs))
        return self._written

    def close(self) -> None:
        """Lift the protection, as collecting the tracker does. All spans then count as written."""
        self._kernel = None
        self._release()

    def _spans_on(self, runs: bytes) -> list[int]:
        starts, ends = bounds_of(runs)
        # The runs that start before a span's end, less those that end before its start.
        overlaps = starts.searchsorted(self._ends) - ends.searchsorted(self._starts, "right")
        positions: list[int] = np.flatnonzero((overlaps > 0) | self._is_untracked).tolist()
        return positions
