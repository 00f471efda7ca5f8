"""Time converting TFLite models to TOSA and running the results, with Ulna and with Arm's tools.

Arm's conversion takes two programs: its converter, and `tosa-translate` to write the file.
"command" is the time from starting the programs to their exit. "call" is the time of a conversion
in a process that has already made one. `tosa-translate` has no Python API, so for "call" its
executable is timed without its Python wrapper.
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
from ulna.tools.outputs.formatting import format_seconds

Times = dict[str, float | None]
# For each table, the pairs of times that it shows with their ratio.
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
    # Let Python cache bytecode, as an installed package would have.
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
    programs, bytecode = tools / "tosa-converter-for-tflite" / "bin", folder / "arm.mlirbc"
    (bare,) = tools.glob("tosa-tools/lib/*/site-packages/tosa_tools/bin/tosa-translate")
    wrapped = tools / "tosa-tools" / "bin" / "tosa-translate"
    serialize: list[Path | str] = ["--serialize", bytecode, "-o", folder / "arm.tosa"]
    try:
        command = command_time(programs / "tosa-converter-for-tflite", source, "-o", bytecode)
        call = float(output_of(programs / "python", "-c", _ARMS_CALL, source, bytecode))
        return {
            "Arm's": command + command_time(wrapped, *serialize),
            "Arm's call": call + command_time(bare, *serialize),
        }
    except subprocess.CalledProcessError:
        return {"Arm's": None, "Arm's call": None}


def run_times(source: Path, exported: Path, tools: Path) -> Times:
    """Times on one thread, as Arm's reference model runs, and also Ulna's on all cores."""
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
        return converting | run_times(source, exported, tools)


def compared(first: float | None, second: float | None) -> list[str]:
    shown = [format_seconds(seconds) if seconds else "fails" for seconds in (first, second)]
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
    print(f"Starting Python and importing NumPy takes {format_seconds(floor)} of each command.")
    if arguments.json:
        report = {"processor": processor_name(), "seconds": results, "numpy": floor}
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
