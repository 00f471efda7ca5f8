"""A line on the terminal while a long compilation runs."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

_SECONDS = 1.0


@contextmanager
def show_progress() -> Iterator[None]:
    """Count the seconds on standard error, if it is a terminal, and erase them at the end."""
    if not _is_terminal(sys.stderr):
        yield
        return
    done = threading.Event()
    counter = threading.Thread(target=_count, args=(sys.stderr, done), daemon=True)
    counter.start()
    try:
        yield
    finally:
        done.set()
        counter.join()


def _is_terminal(stream: TextIO) -> bool:
    """A program may have closed it, or replaced it with None or an object that only writes."""
    return hasattr(stream, "isatty") and not getattr(stream, "closed", False) and stream.isatty()


def _count(terminal: TextIO, done: threading.Event) -> None:
    line = ""
    for ticks in itertools.count(1):
        if done.wait(_SECONDS):
            break
        line = f"Compiling the model... {ticks * _SECONDS:.0f} s"
        print(f"\r{line}", end="", file=terminal, flush=True)
    if line:
        print(f"\r{' ' * len(line)}\r", end="", file=terminal, flush=True)
