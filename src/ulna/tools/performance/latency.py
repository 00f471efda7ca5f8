"""Measuring the latency of whole runs."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from functools import partial

from ulna.ir.types import Array
from ulna.runtime.model import Model
from ulna.tools.peers import Peer, peer_errors
from ulna.tools.performance.timing import Timing, time_batch, time_interleaved

_BUDGET_SECONDS, _MAX_RUNS = 0.03, 25


def prepare_for(model: Model, arrays: Sequence[Array]) -> None:
    """Compile the specialized code that a long-running program would come to use on `arrays`."""
    model.prepare({info.name: array for info, array in zip(model.inputs, arrays, strict=True)})


def warm_latency(model: Model, arrays: Sequence[Array]) -> float:
    """The median seconds of a few runs. They use a clone, so the model's state is unchanged."""
    run = partial(model.clone().run, *arrays)
    times = [time_batch(run, 1)]
    while len(times) < _MAX_RUNS and sum(times) < _BUDGET_SECONDS:
        times.append(time_batch(run, 1))
    return statistics.median_low(times)


@dataclasses.dataclass(frozen=True)
class Benchmark:
    first_seconds: float
    timings: dict[str, Timing]


def benchmark(
    model: Model, arrays: Sequence[Array], seconds: float, peers: Sequence[Peer] = ()
) -> Benchmark:
    """Time `model.run` and each of `peers` on the same arrays, in alternating rounds."""
    calls: dict[str, Callable[[], object]] = {"Ulna": partial(model.run, *arrays)}
    first = time_batch(calls["Ulna"], 1)
    prepare_for(model, arrays)
    for peer in peers:
        with peer_errors(peer):
            calls[peer.name] = peer.bind(arrays)
            calls[peer.name]()
    return Benchmark(first, time_interleaved(calls, seconds, rounds=5 if peers else 1))
