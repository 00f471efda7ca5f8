"""Time and memory up to the first result, for Ulna and its peers, in new processes. Linux only."""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common, first_result
from benchmarks.catalog import Entry
from benchmarks.engines import OpenVINO, Ulna, peers_for
from ulna.tools.outputs.formatting import format_bytes, format_seconds
from ulna.tools.peers import OWN_ENGINES

Costs = dict[str, float]
COLD, WARM = "Ulna, cold", "Ulna, warm"


COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "import": ("import", format_seconds),
    "first": ("first result", format_seconds),
    "late imports": ("late imports", format_seconds),
    "again": ("again", format_seconds),
    "process": ("process", format_seconds),
    "peak": ("peak memory", format_bytes),
    "private": ("private", format_bytes),
}


def run_process(job: Mapping[str, Any], cache: str, again: bool = False) -> Costs:
    """Run `first_result` in a new process, and return its costs.

    The time of any imports that the engine makes while it loads is moved from `first` to `late
    imports`.
    """
    command = [sys.executable, "-P", "-X", "importtime", first_result.__file__]
    environment = os.environ | {"ULNA_CACHE_DIR": cache, "ORT_DISABLE_TELEMETRY": "1"}
    start = time.perf_counter()
    done = subprocess.run(
        [*command, json.dumps({**job, "again": again})],
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    process = time.perf_counter() - start
    log = done.stderr.partition(f"\n{first_result.LOADING}\n")[2]
    late = sum(int(own) for own in re.findall(r"^import time: +(\d+)", log, re.MULTILINE)) / 1e6
    costs = json.loads(done.stdout.splitlines()[-1])
    return costs | {"first": costs["first"] - late, "late imports": late, "process": process}


def last_message(log: str) -> str:
    lines = [line for line in log.splitlines() if line and not line.startswith("import time:")]
    return lines[-1][:160]


def measure_once(job: Mapping[str, Any]) -> dict[str, Costs]:
    with tempfile.TemporaryDirectory() as cache:
        found = {COLD: run_process(job, cache)} if job["engine"] == Ulna.name else {}
        costs = run_process(job, cache) | {"again": run_process(job, cache, again=True)["again"]}
        return found | {WARM if found else job["engine"]: costs}


def measure(entry: Entry, arguments: argparse.Namespace) -> dict[str, Costs]:
    """Each engine's median costs. An engine that fails is left out."""
    engines = [Ulna.name, *(peer.name for peer in peers_for(entry.path, arguments.peer))]
    runs: dict[str, list[Costs]] = {}
    with tempfile.TemporaryDirectory() as folder:
        inputs = [str(Path(folder, f"{n}.npy")) for n in range(len(entry.arrays))]
        for path, array in zip(inputs, entry.arrays, strict=True):
            np.save(path, array)
        job = {"model": str(entry.path), "inputs": inputs, "threads": arguments.threads}
        job["options"] = common.ulna_options(arguments)
        for _ in range(arguments.rounds):
            for engine in list(engines):
                try:
                    for name, costs in measure_once(job | {"engine": engine}).items():
                        runs.setdefault(name, []).append(costs)
                except subprocess.CalledProcessError as error:
                    print(f"  {engine} fails: {last_message(error.stderr)}")
                    engines.remove(engine)
    return {
        name: {key: statistics.median(run[key] for run in found) for key in found[0]}
        for name, found in runs.items()
    }


def ratios(entry: Entry, costs: Mapping[str, Costs]) -> dict[str, float]:
    """Ulna's costs divided by a peer's: lower is better."""
    own = OWN_ENGINES[entry.path.suffix].name
    peers = [name for name in costs if name not in (COLD, WARM)]
    leanest = min(peers, key=lambda name: costs[name]["private"], default="")
    pairs = {
        "cold first result over OpenVINO's": (COLD, OpenVINO.name, "first"),
        "warm first result over LiteRT's or ONNX Runtime's": (WARM, own, "first"),
        f"whole process's time over {own}'s": (WARM, own, "process"),
        f"whole process's memory over {own}'s": (WARM, own, "peak"),
        "private memory over the leanest peer's": (WARM, leanest, "private"),
    }
    return {
        title: costs[ours][key] / costs[theirs][key]
        for title, (ours, theirs, key) in pairs.items()
        if ours in costs and theirs in costs and min(costs[ours][key], costs[theirs][key]) > 0
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args(argv)
    results, gathered = [], {}
    common.print_row(["", *(heading for heading, _ in COLUMNS.values())])
    for entry in common.select_entries(arguments):
        print(entry.path.name)
        costs = measure(entry, arguments)
        results.append({"file": entry.path.name, "costs": costs})
        for name, found in costs.items():
            shown = (
                show(found[key]) if key in found else "-" for key, (_, show) in COLUMNS.items()
            )
            common.print_row([f"  {name}", *shown])
        for title, ratio in ratios(entry, costs).items():
            gathered.setdefault(title, []).append(ratio)
    means = {title: statistics.geometric_mean(found) for title, found in gathered.items()}
    print("\nGeometric means; lower is better:")
    for title, mean in means.items():
        print(f"  {mean:5.2f}x  {title}, on {len(gathered[title])} models")
    common.save(arguments, {"models": results, "means": means})


if __name__ == "__main__":
    main()
