"""Time the programs of `clients`: on their own engine, and on Ulna with a cold and a warm cache."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from benchmarks.clients import CLIENTS
from ulna.substitution import standing_in

REPEATS = 6


def measure(client: str, samples: str, environment: dict[str, str]) -> dict[str, float]:
    """The seconds that a whole process takes for one result, and that each further result takes."""

    def run(repeats: int) -> dict[str, float]:
        command = [sys.executable, "-m", "benchmarks.clients", client, samples, str(repeats)]
        done = subprocess.run(command, env=environment, capture_output=True, check=True)
        return json.loads(done.stdout.splitlines()[-1])

    def process() -> float:
        start = time.perf_counter()
        run(1)
        return time.perf_counter() - start

    first, later = process(), run(REPEATS)["later"]
    return {"first process": first, "next process": process(), "each further result": later}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", metavar="SAMPLES_FOLDER")
    parser.add_argument("--only", action="append", choices=list(CLIENTS), help="repeatable")
    arguments = parser.parse_args(argv)
    for client in arguments.only or CLIENTS:
        with tempfile.TemporaryDirectory() as cache:
            usual = measure(client, arguments.samples, dict(os.environ))
            on_ulna = standing_in({**os.environ, "ULNA_CACHE_DIR": cache})
            found = measure(client, arguments.samples, on_ulna)
        for figure, seconds in found.items():
            times = f"own engine {usual[figure]:7.3f} s   Ulna {seconds:7.3f} s"
            print(f"{client:<14}{figure:<22}{times}   {usual[figure] / seconds:.2f}x", flush=True)


if __name__ == "__main__":
    main()
