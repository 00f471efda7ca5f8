"""Other engines behind one interface, as oracles and rivals. Each is imported on first use."""

from __future__ import annotations

import importlib.util
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ulna.ir.types import Array


class Peer(ABC):
    """One model in another engine, with that engine's default options.

    `plain` turns its optimizations off. `tensors` names inner tensors to give after the outputs.
    """

    name: ClassVar[str]
    module: ClassVar[str]
    package: ClassVar[str]

    def __init__(
        self, path: Path, threads: int = 1, plain: bool = False, tensors: Sequence[str] = ()
    ) -> None:
        self.path, self.threads, self.plain, self.tensors = path, threads, plain, tensors

    @classmethod
    def is_installed(cls) -> bool:
        return importlib.util.find_spec(cls.module) is not None

    @abstractmethod
    def bind(self, arrays: Sequence[Array]) -> Callable[[], Sequence[Array]]:
        """Load the model. Calling the result hands in `arrays`, runs, and takes the outputs."""

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """The outputs of a first run, in the model's order."""
        return [np.array(output) for output in self.bind(arrays)()]


class LiteRT(Peer):
    name, module, package = "LiteRT", "ai_edge_litert", "ai-edge-litert"

    def bind(self, arrays: Sequence[Array]) -> Callable[[], Sequence[Array]]:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        kernels = OpResolverType.BUILTIN_REF if self.plain else OpResolverType.AUTO
        engine = Interpreter(
            str(self.path),
            num_threads=self.threads,
            experimental_op_resolver_type=kernels,
            experimental_preserve_all_tensors=bool(self.tensors),
        )
        inputs = []
        for details, array in zip(engine.get_input_details(), arrays, strict=True):
            inputs.append((details["index"], array))
            if tuple(details["shape"]) != array.shape:
                engine.resize_tensor_input(details["index"], array.shape)
        engine.allocate_tensors()
        outputs = [details["index"] for details in engine.get_output_details()]
        if self.tensors:
            indices = {details["name"]: details["index"] for details in engine.get_tensor_details()}
            outputs += [indices[name] for name in self.tensors]

        def call() -> list[Array]:
            for index, array in inputs:
                engine.set_tensor(index, array)
            engine.invoke()
            return [engine.get_tensor(index) for index in outputs]

        return call


class OnnxRuntime(Peer):
    name, module, package = "ONNX Runtime", "onnxruntime", "onnxruntime"

    def session(self) -> Any:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 4
        if self.plain:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        source = self._with_tensors_exposed() if self.tensors else str(self.path)
        return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])

    def _with_tensors_exposed(self) -> bytes:
        import onnx

        model = onnx.load(self.path)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.tensors)
        return bytes(model.SerializeToString())

    def bind(self, arrays: Sequence[Array]) -> Callable[[], Sequence[Array]]:
        session = self.session()
        feed = {info.name: array for info, array in zip(session.get_inputs(), arrays, strict=True)}
        names = [info.name for info in session.get_outputs()]
        return lambda: session.run(names, feed)


# The engine that each format is made for, by the file's suffix.
OWN_ENGINES: dict[str, type[Peer]] = {".tflite": LiteRT, ".onnx": OnnxRuntime}
