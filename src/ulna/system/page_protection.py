"""Linux's asynchronous write protection, with which it records the pages that were written to.

From Linux 6.7, userfaultfd can protect a page so that the first write lifts the protection, with no
signal and no handler. The ioctl PAGEMAP_SCAN then lists the pages that have lost it.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import SYSTEM

_SYS_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_UFFD_USER_MODE_ONLY, _UFFD_API, _UFFD_FEATURE_WP_ASYNC = 1, 0xAA, 1 << 15
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_UNREGISTER = 0xC018AA3F, 0xC020AA00, 0x8010AA01
_UFFDIO_WRITEPROTECT, _PAGEMAP_SCAN = 0xC018AA06, 0xC0606610
_UFFDIO_REGISTER_MODE_WP, _UFFDIO_WRITEPROTECT_MODE_WP = 2, 1
_PAGE_IS_WRITTEN, _PAGE_IS_FILE, _PAGE_IS_PRESENT = 2, 4, 8
_MADV_POPULATE_WRITE = 23
# A scan's results are runs of pages, each with a start, an end and its categories.
_WORDS_PER_RUN = 3


class Span(NamedTuple):
    start: int
    end: int


class PageProtection:
    """The descriptors of one process. In a forked child they would act on the parent."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        # Another thread could keep the GIL for milliseconds, so these short calls hold on to it.
        self._libc = ctypes.PyDLL(None, use_errno=True)
        number = _SYS_USERFAULTFD[SYSTEM.architecture()]
        flags = os.O_CLOEXEC | _UFFD_USER_MODE_ONLY
        self._userfaultfd = _checked(self._libc.syscall(*map(ctypes.c_long, (number, flags))))
        weakref.finalize(self, os.close, self._userfaultfd)
        _checked(self._request(_UFFDIO_API, _UFFD_API, _UFFD_FEATURE_WP_ASYNC, 0))
        self._pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
        weakref.finalize(self, os.close, self._pagemap)
        # Counts the calls of `protect`, which hides a page's earlier writes from other trackers.
        self.protections = 0

    def _request(self, request: int, *words: int) -> int:
        argument = (ctypes.c_uint64 * len(words))(*words)
        return int(self._libc.ioctl(self._userfaultfd, ctypes.c_ulong(request), argument))

    def protect(self, pages: Span) -> None:
        start, size = pages.start, pages.end - pages.start
        self.protections += 1
        _checked(self._request(_UFFDIO_REGISTER, start, size, _UFFDIO_REGISTER_MODE_WP, 0))
        _checked(self._request(_UFFDIO_WRITEPROTECT, start, size, _UFFDIO_WRITEPROTECT_MODE_WP))

    def release(self, clusters: Sequence[Span]) -> None:
        """Unregister pages, which may be unmapped by now. Other trackers see them as written."""
        if self.pid != os.getpid():
            return
        for start, end in clusters:
            self._request(_UFFDIO_UNREGISTER, start, end - start)

    def detach_from_file(self, pages: Span) -> None:
        """Give a private file mapping its own pages. Until then, writes to the file show in it."""
        if self.scanner(pages, file_backed=True)():
            span = ctypes.c_void_p(pages.start), ctypes.c_size_t(pages.end - pages.start)
            # This copies them, which takes long enough to let go of the GIL.
            _checked(ctypes.CDLL(None, use_errno=True).madvise(*span, _MADV_POPULATE_WRITE))

    def scanner(self, pages: Span, file_backed: bool = False) -> Callable[[], bytes]:
        """A function that gives the runs of written pages, or else of the `file_backed` ones."""
        most_runs = (pages.end - pages.start) // (2 * mmap.PAGESIZE) + 1
        runs = np.empty((most_runs, _WORDS_PER_RUN), np.uint64)
        # category_inverted, category_mask, category_anyof_mask and return_mask.
        masks = (0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN)
        if file_backed:
            # A page that is not present will be read from the file too.
            masks = (_PAGE_IS_PRESENT, 0, _PAGE_IS_FILE | _PAGE_IS_PRESENT, 0)
        # struct pm_scan_arg: size, flags, start, end, walk_end, vec, vec_len, max_pages, masks.
        argument = (ctypes.c_uint64 * 12)(96, 0, *pages, 0, runs.ctypes.data, most_runs, 0, *masks)
        ioctl = partial(self._libc.ioctl, self._pagemap, ctypes.c_ulong(_PAGEMAP_SCAN), argument)
        found = runs.data
        return lambda: found[: _checked(count)].tobytes() if (count := ioctl()) else b""


def bounds_of(runs: bytes) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """The starts and the ends of the runs that scanners have given."""
    starts, ends, _ = np.frombuffer(runs, np.uint64).reshape(-1, _WORDS_PER_RUN).T
    return starts, ends


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@cache
def page_protection(pid: int) -> PageProtection | None:
    """One for each process: `pid` is this one's. None off Linux, and in some sandboxes."""
    if SYSTEM.name != "Linux" or SYSTEM.architecture() not in _SYS_USERFAULTFD:
        return None
    try:
        return PageProtection(pid)
    except OSError:
        return None
