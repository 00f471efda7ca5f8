"""Letting an exception from the program's own signal handler through, whatever its class.

Python calls a handler on the main thread, between any two bytecodes. What the handler raises could
land in any `except` clause, Ulna's or a library's, and be taken for a missing file or a bad model.
"""

from __future__ import annotations

import contextvars
import signal
import threading
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar

T = TypeVar("T")

# A signal that the system gives to another thread does not end the main thread's wait.
_POLL_SECONDS = 0.05
_abandoned: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar(
    "abandoned", default=None
)


class _Abandoned(BaseException):
    """Unwinds work whose caller has gone. No `except Exception` stops it."""


def _handlers() -> list[Any]:
    """The program's handlers. Python's own, for Ctrl-C, raises what nothing here catches."""
    installed = map(signal.getsignal, range(1, signal.NSIG))
    return [each for each in installed if callable(each) and each is not signal.default_int_handler]


def shielded(work: Callable[[], T]) -> T:
    """The result of `work`, which runs on another thread if a handler could interrupt this one.

    This thread then only waits, so a handler's exception goes straight to the caller. The work
    stops at its next `stop_if_abandoned`.
    """
    if threading.current_thread() is not threading.main_thread() or not _handlers():
        return work()
    abandoned, finished = threading.Event(), threading.Lock()
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        _abandoned.set(abandoned)
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        finally:
            finished.release()

    finished.acquire()
    thread = threading.Thread(None, contextvars.copy_context().run, "ulna-load", [run], daemon=True)
    try:
        try:
            thread.start()
        except RuntimeError as error:
            # The system allows no more threads.
            reraise_from_handler(error)
            return work()
        while not finished.acquire(timeout=_POLL_SECONDS):
            pass
    finally:
        abandoned.set()
    if errors:
        raise errors.pop()
    return results.pop()


def stop_if_abandoned() -> None:
    if (abandoned := _abandoned.get()) is not None and abandoned.is_set():
        raise _Abandoned


def reraise_from_handler(error: BaseException) -> None:
    """Raise `error` again if a signal handler raised it. For code that is too quick to shield."""
    frames, trace = [], error.__traceback__
    while trace:
        frames.append(trace.tb_frame)
        trace = trace.tb_next
    for caller, frame in pairwise(frames):
        # A handler is given the frame that it interrupted, perhaps within `*args`.
        for value in frame.f_locals.values():
            if any(each is caller for each in (value if type(value) is tuple else [value])):
                raise error
        if any(frame.f_code is getattr(each, "__code__", None) for each in _handlers()):
            raise error
