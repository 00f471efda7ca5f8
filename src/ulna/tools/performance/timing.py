"""Timing several functions in alternation, so that changes in machine load affect all alike."""

from __future__ import annotations

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

# Quick calls are timed in batches of about this many seconds, so that the clock costs nothing.
BATCH_SECONDS = 1e-4
POLL_SECONDS = 0.005
MAX_WAIT_SECONDS = 1.0


class Timing(NamedTuple):
    """The median, minimum and 90th percentile of the seconds per call, over `calls` calls."""

    median: float
    least: float
    p90: float
    calls: int


def time_interleaved(
    functions: Mapping[str, Callable[[], object]], seconds: float = 1.0, rounds: int = 10
) -> dict[str, Timing]:
    """Time each function for about `seconds` in total, over `rounds` rounds in rotating order.

    A function starts only once the previous one's threads have stopped spinning. Its first batch in
    each round is not counted, since that refills the caches and wakes the worker threads.
    """
    batches = {name: _batch_size(function) for name, function in functions.items()}
    samples: dict[str, list[float]] = {name: [] for name in functions}
    names = list(functions)
    collecting = gc.isenabled()
    gc.disable()
    try:
        for _ in range(rounds):
            for name in names:
                wait_until_idle()
                samples[name] += _turn(functions[name], batches[name], seconds / rounds)
            names = names[1:] + names[:1]
    finally:
        if collecting:
            gc.enable()
    return {name: _summary(found, batches[name]) for name, found in samples.items()}


def wait_until_idle() -> None:
    """Sleep until no thread of this process is spinning."""
    deadline = time.perf_counter() + MAX_WAIT_SECONDS
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(POLL_SECONDS)
        if time.process_time() - used < POLL_SECONDS / 10:
            return


def time_batch(function: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in itertools.repeat(None, calls):
        function()
    return (time.perf_counter() - start) / calls


def _batch_size(function: Callable[[], object]) -> int:
    return max(1, round(BATCH_SECONDS / min(time_batch(function, 1) for _ in range(3))))


def _turn(function: Callable[[], object], calls: int, seconds: float) -> list[float]:
    time_batch(function, calls)
    end = time.perf_counter() + seconds
    samples = [time_batch(function, calls)]
    while time.perf_counter() < end:
        samples.append(time_batch(function, calls))
    return samples


def _summary(samples: list[float], batch: int) -> Timing:
    p90 = sorted(samples)[len(samples) * 9 // 10]
    return Timing(statistics.median(samples), min(samples), p90, len(samples) * batch)
