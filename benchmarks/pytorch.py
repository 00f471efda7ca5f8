"""Time `torch.compile(backend="ulna")` beside eager PyTorch, Inductor and Ulna on two exports.

The engine "export" is `ulna.load` of an `ExportedProgram`, and "onnx" that of an ONNX model.
"untracked" is "ulna" on a system that does not track writes, where each call checksums the weights.

Run it with the Python of `.ci/torch-models-python`. Inductor needs a C++ compiler, and runs with
freezing. The models are those of `benchmarks.torch_architectures`, at batch 1 and 128 tokens.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._inductor import config as inductor_config
from torch.utils._pytree import tree_leaves

import ulna
from benchmarks.torch_architectures import ARCHITECTURES, calibrated
from ulna.files import replacing
from ulna.tools.performance.timing import time_interleaved

ENGINES = ("eager", "inductor", "ulna", "untracked", "export", "onnx")
QUICK_ENGINES = ("eager", "ulna")
TOLERANCE = 1e-3
LENGTH = 128


def build(name: str) -> tuple[nn.Module, list[torch.Tensor]]:
    torch.manual_seed(0)
    model = ARCHITECTURES[name].make()
    # An untrained network has whole layers of zero weights, unlike any model that people run.
    for weight in model.parameters():
        if not weight.any():
            weight.normal_(std=0.1)
    return calibrated(model, ARCHITECTURES[name], 4), ARCHITECTURES[name].inputs(1, LENGTH)


def bind(engine: str, model: nn.Module, inputs: Sequence[torch.Tensor]) -> Callable[[], Any]:
    """A function that runs the model. What needs compiling has been compiled."""
    if engine in ("export", "onnx"):
        if engine == "onnx":
            exported = torch.onnx.export(model, tuple(inputs), verbose=False).model_proto
        else:
            exported = torch.export.export(model, tuple(inputs))
        loaded = ulna.load(exported, threads=torch.get_num_threads())
        arrays = [x.numpy().copy() for x in inputs]
        return lambda: [*loaded.run(*arrays).values()]
    if engine == "eager":
        return partial(model, *inputs)
    if engine == "untracked":
        with mock.patch("ulna.system.write_tracking.page_protection", return_value=None):
            return bind("ulna", model, inputs)
    # Otherwise a call would first try the guards of the other engine's code.
    call = partial(torch.compile(model, backend=engine, isolate_recompiles=True), *inputs)
    # Dynamo reads this setting too, so it must be off while Ulna's graph is traced.
    with inductor_config.patch(freezing=engine == "inductor"):
        call()
    return call


def latencies(name: str, engines: Sequence[str], seconds: float, rounds: int) -> dict[str, float]:
    """Check each engine's answers against eager PyTorch's, and then time them in turns."""
    torch.compiler.reset()
    model, inputs = build(name)
    calls = {engine: bind(engine, copy.deepcopy(model), inputs) for engine in engines}
    expected = tree_leaves(model(*inputs))
    for engine, call in calls.items():
        for actual, right in zip(tree_leaves(call()), expected, strict=True):
            error = (torch.as_tensor(actual) - right).norm() / right.norm()
            if not error <= TOLERANCE:
                raise SystemExit(f"{engine} is wrong on {name}: the error is {error:.3g}")
    timings = time_interleaved(calls, seconds, rounds)
    return {engine: timing.median for engine, timing in timings.items()}


def compare(names: Sequence[str], arguments: argparse.Namespace) -> None:
    results: Path | None = arguments.results
    rows = json.loads(results.read_text()) if results and results.exists() else {}
    for name in names:
        if name not in rows:
            has_all = list(ARCHITECTURES).index(name) % arguments.every == 0
            engines = [x for x in arguments.engine or ENGINES if has_all or x in QUICK_ENGINES]
            rows[name] = latencies(name, engines, arguments.seconds, arguments.rounds)
            if results:
                with replacing(results) as file:
                    file.write(json.dumps(rows, indent=1).encode())
        print(f"{name:<24}", *(f"{e} {s * 1e3:.2f} ms " for e, s in rows[name].items()), flush=True)
    for ours, theirs in itertools.product(
        ("ulna", "untracked", "export"), ("eager", "inductor", "onnx")
    ):
        if both := [rows[name] for name in names if {ours, theirs} <= rows[name].keys()]:
            ratio = statistics.geometric_mean(row[theirs] / row[ours] for row in both)
            print(f"{ours}: {ratio:.2f} times the speed of {theirs}, on {len(both)} models")


def first_results(name: str, threads: int) -> dict[str, float]:
    """CPU seconds from `torch.compile` to a result, in a new process, with its children's."""
    seconds = {}
    for engine in ("inductor", "ulna"):
        with tempfile.TemporaryDirectory() as folder:
            caches = dict.fromkeys(("ULNA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder)
            command = [sys.executable, "-m", __spec__.name, name, "--threads", str(threads)]
            for state in ("cold", "warm"):
                printed = subprocess.check_output(
                    [*command, "--child", engine], env=os.environ | caches
                )
                seconds[f"{engine} {state}"] = json.loads(printed)
    return seconds


def time_first_result(name: str, engine: str) -> float:
    model, inputs = build(name)
    before = sum(os.times()[:4])
    bind(engine, model, inputs)
    return sum(os.times()[:4]) - before


def call_overhead() -> dict[str, float]:
    """Seconds for a call of a tiny module. A backend that does nothing shows Dynamo's own cost."""
    module, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval(), torch.rand(1, 4)
    backends = {"dynamo alone": lambda graph, inputs: lambda *_: (x,), "ulna": "ulna"}
    seconds = {}
    for name, backend in backends.items():
        # Otherwise each call would first try the guards of the other backend's code.
        torch.compiler.reset()
        call = partial(torch.compile(module, backend=backend), x)
        seconds[name] = (
            min(timeit.repeat(call, number=200, repeat=20, timer=time.thread_time)) / 200
        )
    return seconds


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"default: {', '.join(ARCHITECTURES)}")
    parser.add_argument("--engine", action="append", choices=ENGINES, help="default: all")
    parser.add_argument(
        "--every", type=int, default=1, metavar="N", help="Inductor and exports on each Nth model"
    )
    parser.add_argument("--results", type=Path, help="a JSON file to add to, and to resume from")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1, help="for each engine and model")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--first-result", action="store_true", help="time compiling instead")
    parser.add_argument("--child", choices=ENGINES, help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    torch.set_num_threads(arguments.threads)
    if arguments.child:
        print(time_first_result(*arguments.models, arguments.child))
        return 0
    names = arguments.models or [*ARCHITECTURES]
    if arguments.first_result:
        for name in names:
            found = first_results(name, arguments.threads)
            print(f"{name:<24}", *(f"{key} {s:.1f} s " for key, s in found.items()), flush=True)
        return 0
    compare(names, arguments)
    print("One call:", *(f"{name} {s * 1e6:.0f} us " for name, s in call_overhead().items()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
