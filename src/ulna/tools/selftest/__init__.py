"""Checking that generated code works on this machine.

The checks run in a child process, since a wrong instruction or calling convention would kill it.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from ulna.errors import UnsupportedError
from ulna.system import python_interpreter

# A check takes about a second. One that takes this long has hung.
_TIMEOUT_SECONDS = 60
_CHILD = ("-m", "ulna.tools.selftest.child")


class Result(NamedTuple):
    """`detail` is what was found out, or why the check failed."""

    name: str
    passed: bool
    detail: str


def run_checks(isa: str | None = None) -> Iterator[Result]:
    """Yields each result as it comes. After a crash, a new child goes on from the next check."""
    if (python := python_interpreter()) is None:
        raise UnsupportedError("the checks need a Python interpreter to run in; there is none")
    reported = 0
    while True:
        running = None
        try:
            # The child prints a check's name before it starts, and its result afterwards.
            for name, *outcome in _lines([python, "-P", *_CHILD, str(reported), isa or ""]):
                running = None if outcome else name
                if outcome:
                    reported += 1
                    yield Result(name, *outcome)
            return
        except ChildProcessError as error:
            reported += 1
            yield Result(running or "child process", False, str(error))
            if running is None:
                return


def _lines(command: list[str]) -> Iterator[list[Any]]:
    """The JSON that a child prints. Raises a `ChildProcessError` if it crashes or hangs."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=environment) as child,
    ):
        assert child.stdout is not None
        while line := _next_line(child.stdout, child.kill):
            if line.startswith(b"["):
                yield json.loads(line)
        if status := child.wait():
            errors.seek(0)
            last_words = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            # Windows reports a crash as a status, such as 0xc0000005 for an access violation.
            cause = signal.strsignal(-status) if status < 0 else f"status {status:#x}"
            raise ChildProcessError(f"the process ended: {cause}. {last_words}".strip())


def _next_line(output: IO[bytes], kill: Callable[[], None]) -> bytes:
    has_hung = threading.Event()

    def give_up() -> None:
        has_hung.set()
        kill()

    timer = threading.Timer(_TIMEOUT_SECONDS, give_up)
    timer.start()
    try:
        line = output.readline()
        if has_hung.is_set():
            raise ChildProcessError(f"it had not finished after {_TIMEOUT_SECONDS} seconds")
        return line
    finally:
        timer.cancel()
