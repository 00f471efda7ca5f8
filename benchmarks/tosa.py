"""Exported models on the cpu backend, beside the original file and Arm's own tools."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import ulna
from benchmarks.common import print_row, processor_name
from ulna.backends.tosa.worker import Worker
from ulna.tools.text import show_seconds

COLUMNS = ("original", "exported", "Arm's model", "convert", "Arm's convert")


def best_time(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def commands(*lines: list[Path | str]) -> Callable[[], object]:
    return lambda: [subprocess.run(line, check=True, capture_output=True) for line in lines]


def measure(source: Path, tools: Path, folder: Path) -> dict[str, float | None]:
    """Seconds on one thread. A conversion is a whole command, start-up included."""
    ours, theirs, between = folder / "ulna.tosa", folder / "arm.tosa", folder / "arm.mlirbc"
    convert = best_time(commands([sys.executable, "-m", "ulna", "convert", source, ours]), 3)
    converter = tools / "tosa-converter-for-tflite" / "bin" / "tosa-converter-for-tflite"
    translate = tools / "tosa-tools" / "bin" / "tosa-translate"
    arms = commands(
        [converter, source, "--bytecode", "-o", between],
        [translate, "--serialize", between, "-o", theirs],
    )
    try:
        arms_convert = best_time(arms, 3)
    except subprocess.CalledProcessError:
        arms_convert = None
    rng = np.random.default_rng(0)
    inputs = [rng.uniform(0, 127, x.shape).astype(x.dtype) for x in ulna.load(ours).inputs]
    models = [ulna.load(path, backends=["cpu"], threads=1) for path in (source, ours)]
    runs = [best_time(lambda model=model: model.run(*inputs), 200) for model in models]
    worker, file = Worker(str(tools / "tosa-tools" / "bin" / "python")), ours.read_bytes()
    worker.start()
    arms_run = best_time(lambda: worker.run(file, [x.tobytes() for x in inputs]), 3)
    return dict(zip(COLUMNS, (*runs, arms_run, convert, arms_convert), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="TFLITE_FILE")
    parser.add_argument(
        "--tools", type=Path, default=Path("build/tosa"), help="the folder of .ci/tosa-tools"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments, results = parser.parse_args(), {}
    print_row(["model", *COLUMNS, "over original", "Arm's over"])
    for source in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            times = results[source.name] = measure(source, arguments.tools, Path(folder))
        original, exported, arms = (times[name] for name in COLUMNS[:3])
        shown = [show_seconds(seconds) if seconds else "fails" for seconds in times.values()]
        print_row([source.name, *shown, f"{exported / original:.2f}x", f"{arms / exported:.0f}x"])
    if arguments.json:
        report = {"processor": processor_name(), "seconds": results}
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
