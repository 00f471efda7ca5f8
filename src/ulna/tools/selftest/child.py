"""The child process of `ulna selftest`.

Arguments: how many checks to skip, and an instruction set or nothing. For each check it prints two
lines of JSON: the name, and then the name, whether it passed, and what it found.
"""

from __future__ import annotations

import json
import platform
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ulna import api
from ulna.backends.cpu import CpuBackend
from ulna.backends.cpu.isa import host, registry
from ulna.errors import UlnaError, UnsupportedError
from ulna.ir.graph import Graph
from ulna.ir.types import Array, is_integer
from ulna.runtime.caching.cache import Cache
from ulna.runtime.model import Model
from ulna.runtime.settings import Settings
from ulna.system import SYSTEM
from ulna.tools.comparison.agreement import PRECISION_TOLERANCES, distance
from ulna.tools.selftest import samples

_FLOAT32_TOLERANCE = 1e-5
_OPEN_SIZE = 37
_THREADED_RUNS = 200


class CheckError(UlnaError):
    """A check found a wrong result."""


def _software() -> str:
    import llvmlite

    return (
        f"Ulna {sys.modules['ulna'].__version__}, Python {platform.python_version()}, "
        f"NumPy {np.__version__}, llvmlite {llvmlite.__version__}"
    )


def _system() -> str:
    memory = SYSTEM.usable_memory() / 2**30
    return f"{SYSTEM.name} {platform.release()} on {host.architecture()}, {memory:.0f} GB"


def _cpu() -> str:
    level1, level2 = (size >> 10 for size in host.caches())
    return (
        f"{host.identity() or 'unknown'}; {SYSTEM.usable_cores()} cores; L1 {level1} KB, "
        f"L2 {level2} KB; {' '.join(sorted(host.features()))}"
    )


def _instruction_set(isa: str | None) -> str:
    if reason := host.why_unusable():
        raise UnsupportedError(f"the cpu backend declines, since {reason}")
    return f"{CpuBackend.choose_isa(isa)}, of {', '.join(registry.available())}"


def _peaks(isa: str | None) -> str:
    from ulna.backends.cpu.peak import multiply_adds_per_second

    rates = {numbers: multiply_adds_per_second(numbers, isa) for numbers in ("float32", "int8")}
    listed = ", ".join(f"{numbers} {rate / 1e9:.1f}" for numbers, rate in rates.items())
    return f"{listed} billion multiply-adds a second, on one core"


def _inputs(model: Model) -> list[Array]:
    random, arrays = np.random.default_rng(0), []
    for info in model.inputs:
        shape = [size if isinstance(size, int) else _OPEN_SIZE for size in info.shape]
        spread = 30 if is_integer(info.dtype) else 1
        arrays.append(random.normal(0, spread, shape).clip(-127, 127).astype(info.dtype))
    return arrays


def _compiled(graph: Graph, **options: Any) -> Model:
    defaults = {"backends": ["cpu"], "cache_dir": False, "threads": 1, "specialize": False}
    return api.compile(graph, **defaults | {"precision": "float32"} | options)


def _compare(actual: Mapping[str, Array], expected: Mapping[str, Array], tolerance: float) -> float:
    """The largest relative error. Integers must be exact."""
    errors = {name: distance(actual[name], wanted, 0) for name, wanted in expected.items()}
    for name, error in errors.items():
        if not error <= (0 if is_integer(expected[name].dtype) else tolerance):
            raise CheckError(f"{name} has a relative error of {error:.1e}")
    return max(errors.values())


def _kernels(build: Callable[[], Graph], isa: str | None, precision: str = "float32") -> str:
    graph = build()
    model = _compiled(graph, isa=isa, precision=precision)
    arrays = _inputs(model)
    expected = _compiled(graph, backends=["reference"]).run(*arrays)
    tolerance = _FLOAT32_TOLERANCE if precision == "float32" else PRECISION_TOLERANCES[precision]
    error = _compare(model.run(*arrays), expected, tolerance)
    return f"error {error:.0e}" if error else "exact"


def _threads(isa: str | None) -> str:
    graph = samples.quantized_convolutions(size=64)
    model = _compiled(graph, isa=isa, threads=SYSTEM.usable_cores())
    arrays = _inputs(model)
    expected = _compiled(graph, backends=["reference"]).run(*arrays)
    for _ in range(_THREADED_RUNS):
        _compare(model.run(*arrays), expected, 0)
    kernels = model.profile(*arrays)
    if not all(kernel.seconds >= 0 for kernel in kernels) or not any(k.seconds for k in kernels):
        raise CheckError("the clock does not advance")
    if (used := max(kernel.threads for kernel in kernels)) < min(SYSTEM.usable_cores(), 2):
        raise CheckError("no kernel ran on more than one thread")
    return f"exact in {_THREADED_RUNS} runs on {used}"


def _cache(isa: str | None) -> str:
    graph = samples.matrix_products()
    with tempfile.TemporaryDirectory() as parent:
        _, warm = (_compiled(graph, isa=isa, cache_dir=f"{parent}/cache") for _ in range(2))
    if warm.compilations:
        raise CheckError("a model that should have been in the cache was compiled again")
    arrays = _inputs(warm)
    expected = _compiled(graph, backends=["reference"]).run(*arrays)
    _compare(warm.run(*arrays), expected, _FLOAT32_TOLERANCE)
    is_usable = Cache(Settings.parse({}).options.cache_dir).folder is not None
    return "it works" if is_usable else "it works, but not in this user's own folder"


def checks(isa: str | None) -> dict[str, Callable[[], str]]:
    """Each gives what it found, or raises an exception."""
    found: dict[str, Callable[[], str]] = {
        "software": _software,
        "system": _system,
        "CPU": _cpu,
        "instruction set": partial(_instruction_set, isa),
    }
    if host.why_unusable():
        return found
    found["peaks"] = partial(_peaks, isa)
    found |= {name: partial(_kernels, build, isa) for name, build in samples.SAMPLES.items()}
    for precision in ("float16", "bfloat16"):
        found[precision] = partial(_kernels, samples.convolutions, isa, precision)
    return found | {"threads": partial(_threads, isa), "cache": partial(_cache, isa)}


def main(skipped: str, isa: str) -> None:
    for name, check in list(checks(isa or None).items())[int(skipped) :]:
        print(json.dumps([name]), flush=True)
        try:
            passed, detail = True, check()
        except Exception as error:
            passed, detail = False, str(error) if isinstance(error, UlnaError) else repr(error)
        print(json.dumps([name, passed, detail]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
