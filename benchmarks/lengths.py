"""Time MiniLM on sentences of random lengths, including any compiling that a new length causes."""

from __future__ import annotations

import argparse
import dataclasses
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import ulna
from benchmarks import common
from benchmarks.catalog import Entry, tolerance_for
from benchmarks.engines import OpenVINO, Ulna, as_list
from ulna.ir.types import Array
from ulna.tools.comparison.agreement import worst_agreement
from ulna.tools.outputs.formatting import format_seconds
from ulna.tools.peers import OnnxRuntime
from ulna.tools.performance.timing import wait_until_idle

WARM_UP = 3
SHORTEST, LONGEST = 4, 128


def sentences(entry: Entry, count: int) -> list[list[Array]]:
    lengths = np.random.default_rng(0).integers(SHORTEST, LONGEST, count, endpoint=True)
    shaped = ([x | {"shape": [1, length]} for x in entry.inputs] for length in lengths.tolist())
    return [dataclasses.replace(entry, inputs=inputs).arrays for inputs in shaped]


def load(
    name: str, entry: Entry, arguments: argparse.Namespace, cache: str
) -> Callable[[list[Array]], Any]:
    """Load the model with a dynamic sequence length, and return a function that runs it."""
    if name == Ulna.name:
        options = common.ulna_options(arguments)
        model = ulna.load(entry.path, threads=arguments.threads, cache_dir=cache, **options)
        return lambda arrays: model.run(*arrays)
    if name == OpenVINO.name:
        request = OpenVINO(entry.path, arguments.threads).compile()
        return lambda arrays: request.infer(arrays, share_inputs=True)
    session = OnnxRuntime(entry.path, arguments.threads).session()
    names = [info.name for info in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def total_time(run: Callable[[list[Array]], Any], feeds: list[list[Array]]) -> tuple[float, list]:
    wait_until_idle()
    for arrays in feeds[:WARM_UP]:
        run(arrays)
    start = time.perf_counter()
    outputs = [run(arrays) for arrays in feeds[WARM_UP:]]
    return time.perf_counter() - start, [as_list(output) for output in outputs]


def measure(entry: Entry, arguments: argparse.Namespace) -> dict[str, float]:
    """Each engine's median total time. Every round loads the model anew, with an empty cache."""
    feeds = sentences(entry, WARM_UP + arguments.sentences)
    names = [OnnxRuntime.name, Ulna.name]
    names += [OpenVINO.name] if OpenVINO.name in arguments.peer else []
    totals: dict[str, list[float]] = {name: [] for name in names}
    expected = None
    for _ in range(arguments.rounds):
        for name in names:
            with tempfile.TemporaryDirectory() as cache:
                total, outputs = total_time(load(name, entry, arguments, cache), feeds)
            totals[name].append(total)
            expected = expected or outputs
            for ours, theirs in zip(outputs, expected, strict=True):
                found = worst_agreement(ours, theirs, tolerance_for(entry.numbers))
                if not found.holds and arguments.precision == "float32":
                    raise SystemExit(f"{name} is wrong on {entry.path.name}: {found}")
    return {name: statistics.median(found) for name, found in totals.items()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.parser_for(__doc__)
    parser.add_argument("--sentences", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args(argv)
    arguments.only = arguments.only or ["minilm_l6_fp32.onnx"]
    results = []
    for entry in common.select_entries(arguments):
        seconds = measure(entry, arguments)
        ratio = seconds[OnnxRuntime.name] / seconds[Ulna.name]
        results.append({"file": entry.path.name, "seconds": seconds, "ratio": ratio})
        totals = ", ".join(f"{name} {format_seconds(total)}" for name, total in seconds.items())
        print(f"{entry.path.name}, {arguments.sentences} sentences: {totals}")
        print(f"Ulna is {ratio:.2f}x as fast as {OnnxRuntime.name}")
    common.save(arguments, {"sentences": arguments.sentences, "models": results})


if __name__ == "__main__":
    main()
