"""The engines that are timed. Each is called in the fastest way that its usual API offers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ulna
from ulna.backends.cpu.isa import host
from ulna.ir.types import Array
from ulna.tools.peers import OWN_ENGINES, LiteRT, OnnxRuntime, Peer
from ulna.tools.performance.latency import prepare_for


class Ulna(Peer):
    name, module, package = "Ulna", "ulna", "ulna"

    def __init__(self, path: Path, threads: int = 1, **options: Any) -> None:
        super().__init__(path, threads)
        self.options = options

    def bind(self, arrays: Sequence[Array]) -> Callable[[], Any]:
        model = ulna.load(self.path, threads=self.threads, **self.options)
        prepare_for(model, arrays)
        return partial(model.run, *arrays)


class OpenVINO(Peer):
    name, module, package = "OpenVINO", "openvino", "openvino"
    # By default, OpenVINO computes float32 models in bfloat16 on CPUs that have it.
    precision = "f32"

    def compile(self, shapes: Sequence[Sequence[int]] = ()) -> Any:
        import openvino

        core = openvino.Core()
        model = core.read_model(self.path)
        if shapes and model.is_dynamic():
            model.reshape({n: openvino.PartialShape(list(s)) for n, s in enumerate(shapes)})
        options = {
            "INFERENCE_PRECISION_HINT": self.precision,
            "INFERENCE_NUM_THREADS": self.threads,
        }
        return core.compile_model(model, "CPU", options).create_infer_request()

    def bind(self, arrays: Sequence[Array]) -> Callable[[], Any]:
        request = self.compile([array.shape for array in arrays])
        return partial(request.infer, list(arrays), share_inputs=True)


class OpenVINOBfloat16(OpenVINO):
    """The rival of Ulna's lower precisions. It does not count among the float32 peers."""

    name, precision = "OpenVINO in bfloat16", "bf16"

    @staticmethod
    def is_native() -> bool:
        """Whether this CPU has bfloat16 instructions, which OpenVINO otherwise only emulates."""
        return bool({"avx512_bf16", "bf16"} & host.features())


ENGINES = {engine.name: engine for engine in (Ulna, LiteRT, OnnxRuntime, OpenVINO)}


def peers_for(path: Path, names: Sequence[str] = ()) -> list[type[Peer]]:
    """The installed engines that read this file; only those in `names`, if there are any."""
    peers = (OWN_ENGINES[path.suffix], OpenVINO)
    return [peer for peer in peers if peer.is_installed() and (not names or peer.name in names)]


def as_list(outputs: Any) -> list[Array]:
    """A copy of any engine's results, in the model's order."""
    return [array.copy() for array in (outputs if isinstance(outputs, list) else outputs.values())]
