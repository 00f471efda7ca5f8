"""A progress bar on standard error, which stays below the lines that a command prints."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Self, TypeVar

from ulna.cli.console import bar, console

T = TypeVar("T")
_ERASE_LINE = "\r\x1b[K"


class Progress:
    """It is redrawn between runs. A drawing thread would compete with the model for a core."""

    def __init__(self, total: int, label: str = "") -> None:
        self._label = f" {label}" if label else ""
        self._total, self._done, self._start = total, 0, time.monotonic()
        self._console = console(stderr=True)

    def __enter__(self) -> Self:
        self._draw()
        return self

    def __exit__(self, *exception: object) -> None:
        self._erase()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Advance by one. Anything printed inside the block appears above the bar."""
        self._erase()
        yield
        sys.stdout.flush()
        self._done += 1
        self._draw()

    def _erase(self) -> None:
        if self._console.is_interactive:
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)

    def _draw(self) -> None:
        if not self._console.is_interactive:
            return
        figures = f"| {self._done}/{self._total}"
        if self._done:
            left = (time.monotonic() - self._start) * (self._total / self._done - 1)
            figures += f", {timedelta(seconds=round(left))} left"
        self._console.print(bar(self._done / self._total, 30), figures, self._label, end="", sep="")


def track(stage: str, items: Sequence[T]) -> Iterator[T]:
    """Yield `items`, with a bar that shows how many of them have been dealt with."""
    with Progress(len(items), stage) as progress:
        for item in items:
            yield item
            with progress.step():
                pass
