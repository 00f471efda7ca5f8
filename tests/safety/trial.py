"""What becomes of a file: it is read, compiled for `cpu`, and run between guard pages."""

import collections
import gc
import hashlib
import logging
import traceback
import warnings
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple
from unittest import mock

import llvmlite
import numpy as np

import ulna
from tests.cpu.remote import beside_guard_page
from tests.safety import extremes
from tests.safety.confinement import OverTime, allowing, confined
from tests.safety.mutations import changed_array
from tests.support.resources import ROOT
from ulna.backends.cpu.irbuilder import module
from ulna.backends.cpu.isa import registry
from ulna.backends.cpu.native.workload import CpuWorkload
from ulna.files import replacing
from ulna.runtime.executing import table

SECONDS, SECONDS_TO_RUN = 3, 0.3
LARGEST_INPUT = 16 << 20
_OBJECTS = ROOT / "build" / "objects"
# A model may ask for any amount of work, so a long run is no fault. A long load is.
SOUND = ("ran", "refused", "loaded", "ran long")


class Outcome(NamedTuple):
    kind: str
    detail: str = ""


def _guarded(at_start):
    """Makes `cpu` run on copies, each with a guard page at its start or else at its end."""
    bind = CpuWorkload.bind

    def bind_guarded(workload, arena, sizes, times=None):
        workload.weights = tuple(beside_guard_page(x, at_start) for x in workload.weights)
        vars(workload).pop("_template", None)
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


def _timed_apart(announce):
    """Gives what is compiled in the middle of a run the time of a load."""
    compile = table.obtain

    def compile_timed(job, context):
        announce("compile")
        try:
            with allowing(SECONDS):
                return compile(job, context)
        finally:
            announce("run")

    return mock.patch.object(table, "obtain", compile_timed)


def _keeping_objects():
    """LLVM takes half of a trial's time, and most changes to a model leave its IR as it was."""
    compile = module.object_file_task
    _OBJECTS.mkdir(parents=True, exist_ok=True)

    def compile_once(text, isa, optimize=True):
        key = repr((llvmlite.__version__, isa.llvm_cpu, isa.llvm_features, optimize, text))
        path = _OBJECTS / hashlib.sha256(key.encode()).hexdigest()
        if not path.exists():
            code = compile(text, isa, optimize)()
            with replacing(path) as file:
                file.write(code)
        return path.read_bytes

    return mock.patch.object(module, "object_file_task", compile_once)


def _inputs(model, examples, random):
    arrays = []
    for n, info in enumerate(model.inputs):
        like = examples[n] if n < len(examples) else np.arange(3)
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


def _attempt(case, item, announce):
    is_running = False
    try:
        announce("load")
        seed, random = case(item)
        # Most of a seed's cases have the same options, so that they can share object code.
        chooser = random if random.random() < 0.15 else Random(seed.name)
        options = {
            "rounding": chooser.choice(("nearest", "nearest", "reference")),
            "isa": chooser.choice(registry.available()),
            "threads": chooser.choice((1, 2)),
        }
        with _guarded(at_start=random.random() < 0.25):
            model = ulna.load(seed.data, backends=["cpu"], cache_dir=False, **options)
            # Other sizes bring the code that serves any size.
            for _ in range(2):
                if (arrays := _inputs(model, seed.arrays, random)) is None:
                    return Outcome("loaded")
                is_running = True
                announce("run")
                with _timed_apart(announce), allowing(SECONDS_TO_RUN):
                    model.run(*arrays)
    except OverTime as error:
        if is_running and "compile_timed" not in "".join(traceback.format_exception(error)):
            return Outcome("ran long")
        return Outcome("slow", _where(error))
    except Exception as error:
        return judged(error)
    return Outcome("ran")


def _died(signal, stage):
    return Outcome("ran long") if (signal, stage) == ("SIGPROF", "run") else Outcome(signal, stage)


def outcomes(case, items):
    """Each item with its outcome. `case(item)` gives a `Seed`, and the generator for all else."""
    # What the children inherit, they need not each import.
    ulna.load(extremes.dense_chain(2), backends=["cpu"], cache_dir=False, threads=1)
    with warnings.catch_warnings(action="ignore"), _keeping_objects():
        yield from zip(items, confined(partial(_attempt, case), items, SECONDS, _died), strict=True)


def report(case, items):
    """Print each fault and the counts as they come. Gives whether there was a fault."""
    logging.disable()
    gc.freeze()
    counts = collections.Counter()
    for item, outcome in outcomes(case, items):
        counts[outcome.kind] += 1
        if outcome.detail:
            print(item, case(item)[0].name[:40], *outcome, sep=" | ", flush=True)
        if counts.total() % 500 == 0 or counts.total() == len(items):
            print(counts.total(), "cases:", dict(counts), flush=True)
    return any(kind not in SOUND for kind in counts)
