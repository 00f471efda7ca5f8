"""LiteRT and ONNX Runtime behind one interface, to check results and compare speed against.

Each engine is imported on first use.
"""

from __future__ import annotations

import importlib.util
import os
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ulna.errors import InputError, UnsupportedError
from ulna.ir.types import Array


class Peer(ABC):
    """One model in another engine.

    For timing, the engine keeps its default options. With `oracle`, it turns off the kernels that
    are known to give wrong results. With `plain`, it turns off its optimized kernels as well.
    """

    name: ClassVar[str]
    module: ClassVar[str]
    package: ClassVar[str]

    def __init__(
        self, path: Path, threads: int = 1, plain: bool = False, oracle: bool = False
    ) -> None:
        self.path, self.threads, self.plain, self.oracle = path, threads, plain, oracle or plain

    @classmethod
    def is_installed(cls) -> bool:
        return importlib.util.find_spec(cls.module) is not None

    @abstractmethod
    def bind(self, arrays: Sequence[Array]) -> Callable[[], Sequence[Array]]:
        """Load the model. The result is a function that runs it on `arrays`, returning outputs."""

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """The outputs of a first run, in the model's order."""
        return [np.array(output) for output in self.bind(arrays)()]

    def tensors(self, arrays: Sequence[Array], names: Collection[str]) -> dict[str, Array]:
        """The named intermediate tensors of a first run, as far as the engine can return them."""
        return {}


class LiteRT(Peer):
    name, module, package = "LiteRT", "ai_edge_litert", "ai-edge-litert"

    def _interpreter(self, arrays: Sequence[Array], keeps_tensors: bool = False) -> Any:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        kernels = OpResolverType.BUILTIN_REF if self.plain else OpResolverType.AUTO
        engine = Interpreter(
            str(self.path),
            num_threads=self.threads,
            experimental_op_resolver_type=kernels,
            experimental_preserve_all_tensors=keeps_tensors,
        )
        for details, array in zip(engine.get_input_details(), arrays, strict=True):
            if tuple(details["shape"]) != array.shape:
                engine.resize_tensor_input(details["index"], array.shape)
        engine.allocate_tensors()
        return engine

    @staticmethod
    def _call(engine: Any, arrays: Sequence[Array]) -> Callable[[], Sequence[Array]]:
        indices = (details["index"] for details in engine.get_input_details())
        inputs = list(zip(indices, arrays, strict=True))
        outputs = [details["index"] for details in engine.get_output_details()]

        def call() -> list[Array]:
            for index, array in inputs:
                engine.set_tensor(index, array)
            engine.invoke()
            return [engine.get_tensor(index) for index in outputs]

        return call

    def bind(self, arrays: Sequence[Array]) -> Callable[[], Sequence[Array]]:
        return self._call(self._interpreter(arrays), arrays)

    def tensors(self, arrays: Sequence[Array], names: Collection[str]) -> dict[str, Array]:
        with warnings.catch_warnings(action="ignore"):
            engine = self._interpreter(arrays, keeps_tensors=True)
        self._call(engine, arrays)()
        listed = [(details["name"], details["index"]) for details in engine.get_tensor_details()]
        uses = Counter(name for name, _ in listed)
        found = {}
        for name, index in listed:
            if name in names and uses[name] == 1:
                with suppress(ValueError):
                    found[name] = np.asarray(engine.get_tensor(index))
        return found


class OnnxRuntime(Peer):
    name, module, package = "ONNX Runtime", "onnxruntime", "onnxruntime"

    def session(self, model: bytes | None = None) -> Any:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 4
        if self.oracle:
            # Its default 8-bit kernels saturate on x86 CPUs that have no VNNI.
            options.add_session_config_entry("session.x64quantprecision", "1")
        if self.plain:
            # At a lower optimization level, it ignores `x64quantprecision`.
            levels = onnxruntime.GraphOptimizationLevel
            options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        source = model or str(self.path)
        start = partial(onnxruntime.InferenceSession, source, options, ["CPUExecutionProvider"])
        if not self.oracle:
            return start()
        try:
            return start()
        except onnxruntime.capi.onnxruntime_pybind11_state.Fail:
            # The exact kernels need uint8 weights, and its conversion fails on shared constants.
            options.add_session_config_entry("session.disable_quant_qdq", "1")
            return start(disabled_optimizers=["QDQS8ToU8Transformer"])

    @staticmethod
    def _call(session: Any, arrays: Sequence[Array]) -> Callable[[], Sequence[Array]]:
        for info in session.get_inputs() + session.get_outputs():
            if info.type.startswith(("seq", "map", "optional")) or info.type == "tensor(string)":
                raise UnsupportedError(f"Ulna compares numbers, but {info.name!r} is {info.type}")
        feed = {info.name: array for info, array in zip(session.get_inputs(), arrays, strict=True)}
        names = [info.name for info in session.get_outputs()]
        return lambda: session.run(names, feed)

    def bind(self, arrays: Sequence[Array]) -> Callable[[], Sequence[Array]]:
        return self._call(self.session(), arrays)

    def tensors(self, arrays: Sequence[Array], names: Collection[str]) -> dict[str, Array]:
        import onnx

        model = onnx.load(self.path, "protobuf")
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        results = self._call(self.session(model.SerializeToString()), arrays)()
        return dict(zip(names, results, strict=True))


# Each format's native engine, by file suffix.
OWN_ENGINES: dict[str, type[Peer]] = {".tflite": LiteRT, ".onnx": OnnxRuntime}
PEERS: dict[str, type[Peer]] = {"litert": LiteRT, "onnxruntime": OnnxRuntime}


def find_peer(name: str) -> type[Peer]:
    if (peer := PEERS.get(name.lower())) is None:
        raise InputError(f"expected an engine from {list(PEERS)}, but got {name!r}")
    if not peer.is_installed():
        raise UnsupportedError(f"{peer.name} is not installed: pip install {peer.package}")
    return peer


@contextmanager
def peer_errors(peer: Peer) -> Iterator[None]:
    """Convert an engine's exceptions, which share no base but `Exception`, to Ulna's."""
    try:
        yield
    except Exception as error:
        raise UnsupportedError(f"{peer.name} cannot run {peer.path.name}: {error}") from None
