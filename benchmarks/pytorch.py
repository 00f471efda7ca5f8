"""Time `torch.compile(backend="ulna")` beside eager PyTorch, Inductor and Ulna on the ONNX export.

Run it with the Python of `.ci/torch-models-python`. Inductor needs a C++ compiler, and runs with
freezing. The models have random weights, and batch 1.
"""

from __future__ import annotations

import argparse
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
from typing import Any

import torch
from torch import nn

import ulna
from benchmarks import torch_libraries  # noqa: F401
from benchmarks.exports import Fields, from_timm
from ulna.tools.performance.timing import time_interleaved

ENGINES = ("eager", "inductor", "ulna", "onnx")
TOLERANCE = 1e-3


def classifier(name: str) -> tuple[nn.Module, torch.Tensor]:
    return from_timm(name, pretrained=False), torch.rand(1, 3, 224, 224)


def minilm() -> tuple[nn.Module, torch.Tensor]:
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    model = Fields(BertModel(BertConfig(**sizes)), "last_hidden_state")
    return model, torch.randint(1000, 20000, (1, 128))


CLASSIFIERS = ("resnet18", "mobilenetv4_conv_small", "efficientnet_b0", "convnext_atto")
MODELS = {name: partial(classifier, name) for name in (*CLASSIFIERS, "vit_tiny_patch16_224")}
MODELS["minilm"] = partial(minilm)


def build(name: str) -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    model, x = MODELS[name]()
    return model.eval(), x


def bind(engine: str, model: nn.Module, x: torch.Tensor) -> Callable[[], Any]:
    if engine == "onnx":
        exported = torch.onnx.export(model, (x,), verbose=False).model_proto
        loaded, array = ulna.load(exported, threads=torch.get_num_threads()), x.numpy().copy()
        return lambda: [*loaded.run(array).values()]
    if engine == "inductor":
        from torch._inductor import config

        config.freezing = True
    return partial(model if engine == "eager" else torch.compile(model, backend=engine), x)


def first_tensor(result: Any) -> torch.Tensor:
    return torch.as_tensor(result[0] if isinstance(result, list | tuple) else result)


def latencies(name: str, arguments: argparse.Namespace) -> dict[str, float]:
    """Check each engine's answer against eager PyTorch's, and then time them in turns."""
    torch.compiler.reset()
    model, x = build(name)
    calls = {engine: bind(engine, model, x) for engine in arguments.engine or ENGINES}
    expected = first_tensor(model(x))
    for engine, call in calls.items():
        error = (first_tensor(call()) - expected).norm() / expected.norm()
        if not error <= TOLERANCE:
            raise SystemExit(f"{engine} is wrong on {name}: the error is {error:.3g}")
    timings = time_interleaved(calls, arguments.seconds, arguments.rounds)
    return {engine: timing.median for engine, timing in timings.items()}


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
    model, x = build(name)
    before = sum(os.times()[:4])
    bind(engine, model, x)()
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
    parser.add_argument("models", nargs="*", help=f"default: {', '.join(MODELS)}")
    parser.add_argument("--engine", action="append", choices=ENGINES, help="default: all")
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
    if arguments.first_result:
        for name in arguments.models or MODELS:
            found = first_results(name, arguments.threads)
            print(f"{name:<24}", *(f"{key} {s:.1f} s " for key, s in found.items()), flush=True)
        return 0
    rows = []
    for name in arguments.models or MODELS:
        rows.append(latencies(name, arguments))
        print(f"{name:<24}", *(f"{e} {s * 1e3:.2f} ms " for e, s in rows[-1].items()), flush=True)
    for engine in rows[0].keys() - {"ulna"} if "ulna" in rows[0] else ():
        ratio = statistics.geometric_mean(row[engine] / row["ulna"] for row in rows)
        print(f"{ratio:.2f} times the speed of {engine}, as a geometric mean")
    print("One call:", *(f"{name} {s * 1e6:.0f} us " for name, s in call_overhead().items()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
