"""Mutated models, through reading, compiling for `cpu`, and a run between guard pages.

python -m tests.safety.mutate --cases 100000
python -m tests.safety.mutate --first 4711 --cases 1 --save model.bin
"""

import argparse
import collections
import logging
import traceback
import warnings
from pathlib import Path
from random import Random
from typing import NamedTuple
from unittest import mock

import numpy as np

import ulna
from tests.cpu.remote import beside_guard_page
from tests.safety.confinement import OverTime, confined
from tests.safety.mutations import changed_array, mutated
from tests.safety.seeds import FORMATS, seeds
from ulna.backends.cpu.isa import host
from ulna.backends.cpu.native.workload import CpuWorkload

SECONDS = 3
LARGEST_INPUT = 16 << 20
# A model may ask for any amount of work, so a long run is no fault. A long load is.
SOUND = ("ran", "refused", "loaded", "ran long")


class Outcome(NamedTuple):
    kind: str
    detail: str = ""


def case(number):
    """The seed, the file, and the generator for all else, of the case with this number."""
    random, format = Random(number), list(FORMATS)[number % len(FORMATS)]
    seed = random.choice(seeds(format))
    return seed, mutated(random, format, seed.data, seeds(format)), random


def _guarded(at_start):
    """Makes `cpu` run on copies, each with a guard page at its start or else at its end."""
    bind = CpuWorkload.bind

    def bind_guarded(workload, arena, sizes, times=None):
        workload.weights = beside_guard_page(workload.weights, at_start)
        call = bind(
            workload, beside_guard_page(arena[: workload.arena_bytes(sizes)], at_start), sizes
        )

        def call_guarded(arrays):
            copies = tuple(beside_guard_page(array, at_start) for array in arrays)
            status = call(copies)
            for array, copy in zip(arrays, copies, strict=True):
                if array.flags.writeable:
                    array[...] = copy
            return status

        return call_guarded

    return mock.patch.object(CpuWorkload, "bind", bind_guarded)


def _inputs(model, seed, random):
    arrays = []
    for n, info in enumerate(model.inputs):
        like = seed.arrays[n] if n < len(seed.arrays) else np.arange(3)
        usual = like.shape if like.ndim == len(info.shape) else (2,) * len(info.shape)
        shape = [
            size if isinstance(size, int) else random.choice((given,) * 6 + (0, 1, 5, 19))
            for size, given in zip(info.shape, usual, strict=True)
        ]
        if np.prod([size or 1 for size in shape], dtype=float) * 8 > LARGEST_INPUT:
            return None
        array = np.resize(like.real.astype(np.float64).astype(info.dtype), shape).astype(info.dtype)
        arrays.append(changed_array(random, array) if random.random() < 0.3 else array)
    return arrays


def _where(error):
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "/ulna/" in f.filename]
    path = " < ".join(f"{Path(f.filename).name}:{f.lineno}" for f in frames[:-6:-1])
    return f"{path}: {str(error)[:150]}"


def judged(error):
    """A refusal is sound unless it stands for a want of memory or a failure of the compiler."""
    cause = error
    while isinstance(cause, ulna.UlnaError) and cause.__cause__:
        cause = cause.__cause__
    hidden = isinstance(cause, MemoryError) or "failed to compile" in str(error)
    hidden = hidden or "unforeseen" in str(error)
    if isinstance(error, ulna.UlnaError) and (not hidden or isinstance(cause, ulna.UlnaError)):
        return Outcome("refused")
    return Outcome(type(cause).__name__, _where(cause))


def attempt(number, announce):
    stage = "load"
    try:
        announce(stage)
        seed, data, random = case(number)
        options = {
            "rounding": random.choice(("nearest", "nearest", "reference")),
            "isa": random.choice(host.instruction_sets()),
            "threads": random.choice((1, 2)),
        }
        with _guarded(at_start=random.random() < 0.25):
            model = ulna.load(data, backends=["cpu"], cache_dir=False, **options)
            # Other sizes bring the code that serves any size.
            for _ in range(2):
                if (arrays := _inputs(model, seed, random)) is None:
                    return Outcome("loaded")
                announce(stage := "run")
                model.run(*arrays)
    except OverTime as error:
        running = stage == "run" and "_compile" not in "".join(traceback.format_exception(error))
        return Outcome("ran long") if running else Outcome("slow", _where(error))
    except Exception as error:
        return judged(error)
    return Outcome("ran")


def _died(signal, stage):
    return Outcome("ran long") if (signal, stage) == ("SIGPROF", "run") else Outcome(signal, stage)


def outcomes(numbers):
    for format in FORMATS:
        # What the children inherit, they need not each import or make.
        ulna.load(seeds(format)[0].data, backends=["cpu"], cache_dir=False, threads=1)
    with warnings.catch_warnings(action="ignore"):
        yield from zip(numbers, confined(attempt, numbers, SECONDS, _died), strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--save", type=Path, help="where to write the first case's file")
    arguments = parser.parse_args()
    if arguments.save:
        arguments.save.write_bytes(case(arguments.first)[1])
    logging.disable()
    counts = collections.Counter()
    for number, outcome in outcomes(range(arguments.first, arguments.first + arguments.cases)):
        counts[outcome.kind] += 1
        if outcome.detail:
            print(number, case(number)[0].name[:40], *outcome, sep=" | ", flush=True)
        if counts.total() % 500 == 0 or counts.total() == arguments.cases:
            print(counts.total(), "cases:", dict(counts), flush=True)
    raise SystemExit(any(kind not in SOUND for kind in counts))


if __name__ == "__main__":
    main()
