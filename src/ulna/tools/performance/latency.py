"""Measuring the latency of whole runs."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from functools import partial

from ulna.ir.types import Array
from ulna.runtime.model import Model
from ulna.tools.comparison.agreement import distance
from ulna.tools.peers import Peer, peer_errors
from ulna.tools.performance.timing import Timing, time_batch, time_interleaved

_BUDGET_SECONDS, _MAX_RUNS = 0.03, 25
FLOAT32_ENGINE = "Ulna in float32"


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
    # The largest relative L2 error of an output against float32, if the precision is lower.
    error: float | None = None


def benchmark(
    model: Model,
    arrays: Sequence[Array],
    seconds: float,
    peers: Sequence[Peer] = (),
    in_float32: Model | None = None,
) -> Benchmark:
    """Time `model`, `peers` and the same model in float32 on `arrays`, in alternating rounds."""
    calls: dict[str, Callable[[], object]] = {"Ulna": partial(model.run, *arrays)}
    first = time_batch(calls["Ulna"], 1)
    prepare_for(model, arrays)
    error = None
    if in_float32:
        prepare_for(in_float32, arrays)
        calls[FLOAT32_ENGINE] = partial(in_float32.run, *arrays)
        # A model with state must have had as many runs as the other.
        in_float32.run(*arrays)
        error = max(map(distance, model.run(*arrays).values(), in_float32.run(*arrays).values()))
    for peer in peers:
        with peer_errors(peer):
            calls[peer.name] = peer.bind(arrays)
            calls[peer.name]()
    rounds = 5 if len(calls) > 1 else 1
    return Benchmark(first, time_interleaved(calls, seconds, rounds), error)
