"""Exported objects beside `model.run`, with the same threads. A ratio above 1 favours the export.

    python -m benchmarks.exported mobilenet_v2.tflite --threads 2

Each object is linked into a shared library with `cc`, so that all are timed in one process.
"""

from __future__ import annotations

import argparse
import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

import ulna
from ulna.ir.types import Array
from ulna.tools.export import Export, export
from ulna.tools.inputs.feed import Feeder, arrays_of
from ulna.tools.performance.timing import time_interleaved


@contextmanager
def linked(done: Export, threads: int, ends: Sequence[Array]) -> Iterator[Callable[[], int]]:
    """A function that runs the object on these inputs and outputs, with its own pool."""
    path = done.object.with_suffix(".so")
    subprocess.run(["cc", "-shared", done.object, "-lm", "-pthread", "-o", path], check=True)
    library = ctypes.CDLL(str(path))
    pool, arena, state = (
        np.zeros(size, np.uint8) for size in (done.pool_bytes, done.arena_bytes, done.state_bytes)
    )
    buffers = [x for x in (pool, arena, state) if x.size] + [*ends]
    addresses = [ctypes.c_void_p(x.ctypes.data) for x in buffers]
    if state.size:
        library[f"{done.name}_reset"](ctypes.c_void_p(state.ctypes.data))
    if pool.size:
        library[f"{done.name}_pool_start"](addresses[0], ctypes.c_int64(threads))
    run = library[f"{done.name}_run_pooled" if pool.size else f"{done.name}_run"]
    try:
        yield lambda: int(run(*addresses))
    finally:
        if pool.size:
            library[f"{done.name}_pool_stop"](addresses[0])


def compare(path: Path, folder: Path, threads: int, seconds: float) -> None:
    inputs = arrays_of(Feeder(loaded := ulna.load(path, threads=threads)).feed(()))
    shapes = {info.name: array.shape for info, array in zip(loaded.inputs, inputs, strict=True)}
    loaded.prepare(shapes)
    wanted = list(loaded.run(*inputs).values())
    calls: dict[str, Callable[[], object]] = {"model.run": lambda: loaded.run(*inputs)}
    sizes = {}
    with ExitStack() as stack:
        for goal in ("speed", "size"):
            done = export(path, folder, goal, optimize=goal, threads=threads, input_shapes=shapes)
            outputs = [np.zeros_like(array) for array in wanted]
            calls[goal] = stack.enter_context(linked(done, threads, inputs + outputs))
            assert calls[goal]() == 0
            for found, array in zip(outputs, wanted, strict=True):
                error = 1e-4 * np.abs(array).max() if array.dtype.kind == "f" else 0
                np.testing.assert_allclose(found, array, rtol=0, atol=error)
            sizes[goal] = (
                f"weights {done.weight_bytes / done.model_weight_bytes:.2f} times the model's, "
                f"code {done.code_bytes / 1e3:.0f} kB"
            )
        timings = time_interleaved(calls, seconds)
    print(f"{path.name}: model.run {1000 * (own := timings['model.run'].median):.3f} ms")
    for goal, size in sizes.items():
        time = timings[goal].median
        print(f"  for {goal}: {1000 * time:.3f} ms ({own / time:.2f}x); {size}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1, help="for each contender")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for number, path in enumerate(arguments.models):
            compare(path, Path(folder, str(number)), arguments.threads, arguments.seconds)


if __name__ == "__main__":
    main()
