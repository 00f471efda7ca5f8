"""Latency on Windows' Python under Wine, beside Linux's. Run `.ci/windows` first.

A process on each system holds the models, and the two take turns, so that they meet the same noise.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from typing import Any

import ulna
from benchmarks.catalog import fill_inputs
from tests.support.resources import SHARED, catalog
from tests.system.catalog_sample import SAMPLE

_TURN_SECONDS = 0.03


@cache
def _prepared(file: str, threads: int) -> tuple[ulna.Model, list[Any]]:
    model = ulna.load(SHARED / "models" / file, backends=["cpu"], threads=threads, specialize=False)
    return model, fill_inputs(catalog()[file]["inputs"], SHARED / "samples")


def serve() -> None:
    """For each line of a file's name and a number of threads, print the median of some runs."""
    for line in sys.stdin:
        file, threads = line.split()
        model, inputs = _prepared(file, int(threads))
        model.run(*inputs)
        seconds: list[float] = []
        while sum(seconds) < _TURN_SECONDS:
            start = time.perf_counter()
            model.run(*inputs)
            seconds.append(time.perf_counter() - start)
        print(statistics.median(seconds), flush=True)


def _turn(server: subprocess.Popen[str], file: str, threads: int) -> float:
    assert server.stdin and server.stdout
    print(file, threads, file=server.stdin, flush=True)
    return float(server.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=20)
    options = parser.parse_args()
    wine = Path(os.environ.get("ULNA_WINDOWS", "build/windows"), "python")
    script, pipe = "from benchmarks.windows import serve; serve()", subprocess.PIPE
    servers = [
        subprocess.Popen([python, "-c", script], stdin=pipe, stdout=pipe, text=True)
        for python in (sys.executable, wine)
    ]
    print(f"{'model':42}{'Linux ms':>10}{'Wine ms':>10}{'ratio':>8}")
    for file in SAMPLE:
        turns = [[_turn(x, file, options.threads) for x in servers] for _ in range(options.turns)]
        linux, windows = (1e3 * statistics.median(each) for each in zip(*turns, strict=True))
        print(f"{file:42}{linux:10.3f}{windows:10.3f}{windows / linux:8.2f}", flush=True)
    for server in servers:
        server.communicate()


if __name__ == "__main__":
    main()
