"""Exported models on the cpu backend, and the time to export them, beside Arm's own tools.

Arm's route has two programs: its converter, and `tosa-translate` to write the file. "command" is
all from start to exit. "call" is in a process that has converted before; `tosa-translate` has no
such call, so there it counts as the bare program, without its Python wrapper.
"""

from __future__ import annotations

import argparse
import json
import os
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

Times = dict[str, float | None]
# Each table's columns, and which of them are divided by which.
TABLES = {
    "Running": (
        ("exported", "original"),
        ("Arm's model", "exported"),
        ("Arm's model", "all cores"),
    ),
    "Converting": (("command", "Arm's"), ("call", "Arm's call")),
}
_REPEATS = 5
_ARMS_CALL = f"""
import sys, timeit, tosa_converter_for_tflite as arm
form = arm.TosaConverterOutputFormat.Bytecode
convert = lambda: arm.tflite_flatbuffer_to_tosa_mlir(*sys.argv[1:], form)
print(min(timeit.repeat(convert, number=1, repeat={_REPEATS})))
"""


def best_time(action: Callable[[], object], repeats: int = _REPEATS) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def output_of(*command: Path | str) -> bytes:
    # An installed package has its bytecode.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    return subprocess.run(command, check=True, capture_output=True, env=environment).stdout


def command_time(*command: Path | str) -> float:
    return best_time(lambda: output_of(*command))


def our_conversion(source: Path, target: Path) -> Times:
    return {
        "command": command_time(sys.executable, "-m", "ulna", "convert", source, target),
        "call": best_time(lambda: ulna.write(ulna.read(source), target)),
    }


def arms_conversion(source: Path, tools: Path, folder: Path) -> Times:
    programs, between = tools / "tosa-converter-for-tflite" / "bin", folder / "arm.mlirbc"
    (bare,) = tools.glob("tosa-tools/lib/*/site-packages/tosa_tools/bin/tosa-translate")
    wrapped = tools / "tosa-tools" / "bin" / "tosa-translate"
    serialize: list[Path | str] = ["--serialize", between, "-o", folder / "arm.tosa"]
    try:
        command = command_time(programs / "tosa-converter-for-tflite", source, "-o", between)
        call = float(output_of(programs / "python", "-c", _ARMS_CALL, source, between))
        return {
            "Arm's": command + command_time(wrapped, *serialize),
            "Arm's call": call + command_time(bare, *serialize),
        }
    except subprocess.CalledProcessError:
        return {"Arm's": None, "Arm's call": None}


def running(source: Path, exported: Path, tools: Path) -> Times:
    """On one thread, which is all that Arm's model uses, and with Ulna's default of all cores."""
    models = [ulna.load(path, backends=["cpu"], threads=1) for path in (source, exported)]
    models.append(ulna.load(exported, backends=["cpu"]))
    rng = np.random.default_rng(0)
    inputs = [rng.uniform(0, 127, x.shape).astype(x.dtype) for x in models[1].inputs]
    worker, file = Worker(str(tools / "tosa-tools" / "bin" / "python")), exported.read_bytes()
    worker.start()
    return {
        "original": best_time(lambda: models[0].run(*inputs), 200),
        "exported": best_time(lambda: models[1].run(*inputs), 200),
        "all cores": best_time(lambda: models[2].run(*inputs), 200),
        "Arm's model": best_time(lambda: worker.run(file, [x.tobytes() for x in inputs]), 3),
    }


def measure(source: Path, tools: Path) -> Times:
    with tempfile.TemporaryDirectory() as folder:
        exported = Path(folder, "ulna.tosa")
        converting = our_conversion(source, exported) | arms_conversion(source, tools, Path(folder))
        return converting | running(source, exported, tools)


def compared(first: float | None, second: float | None) -> list[str]:
    shown = [show_seconds(seconds) if seconds else "fails" for seconds in (first, second)]
    return [*shown, f"{first / second:.2f}x" if first and second else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="TFLITE_FILE")
    parser.add_argument(
        "--tools", type=Path, default=Path("build/tosa"), help="the folder of .ci/tosa-tools"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args()
    results = {source.name: measure(source, arguments.tools) for source in arguments.models}
    for title, pairs in TABLES.items():
        print_row([title, *(heading for pair in pairs for heading in (*pair, "ratio"))])
        for name, times in results.items():
            print_row([name, *(cell for a, b in pairs for cell in compared(times[a], times[b]))])
        print()
    floor = command_time(sys.executable, "-c", "import numpy")
    print(f"Starting Python and importing NumPy takes {show_seconds(floor)} of each command.")
    if arguments.json:
        report = {"processor": processor_name(), "seconds": results, "numpy": floor}
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
