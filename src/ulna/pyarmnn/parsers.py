"""The three parsers. Each tells the format from the file's content, as `ulna.read` does."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ulna.api import read
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value
from ulna.pyarmnn.errors import ArmNNError
from ulna.pyarmnn.network import INetwork, Source
from ulna.pyarmnn.tensors import Binding, TensorInfo
from ulna.tools.armnn.shapes import with_fixed_shapes
from ulna.tools.raising import raising


def source_of(data: bytes, shapes: Mapping[str, Iterable[int]]) -> tuple[Source, Graph]:
    graph, fixed = with_fixed_shapes(read(data), {name: tuple(s) for name, s in shapes.items()})
    return Source(data, fixed, _ids(graph, "inputs"), _ids(graph, "outputs")), graph


def _ids(graph: Graph, side: str) -> dict[str, int]:
    """A `.armnn` file has its own. In TFLite, Arm NN makes them from the tensors' indices."""
    if "bindings" in graph.metadata:
        return dict(graph.metadata["bindings"][side])
    names, ends = graph.metadata.get("tensor_names", ()), getattr(graph, side)
    if all(name in names for name in ends):
        return {name: 256 * names.index(name) for name in ends}
    return {name: position for position, name in enumerate(ends)}


class _Parser:
    def __init__(self) -> None:
        self._bindings: dict[str, dict[str, Binding]] = {"input": {}, "output": {}}

    def _parse(self, path: str | os.PathLike[str], shapes: Mapping[str, Iterable[int]]) -> INetwork:
        try:
            data = Path(path).read_bytes()
        except OSError as error:
            raise ArmNNError(f"Cannot read the file {path}: {error.strerror}") from None
        with raising(ArmNNError):
            source, graph = source_of(data, shapes)
            self._bindings["input"] = _bindings(source.inputs, graph.inputs)
            self._bindings["output"] = _bindings(source.outputs, graph.outputs)
        return INetwork(source)

    def _binding(self, side: str, name: str) -> Binding:
        if name not in (known := self._bindings[side]):
            raise ArmNNError(f"No {side} binding found for {name!r}; there are {list(known)}")
        return known[name][0], TensorInfo(known[name][1])


def _bindings(ids: Mapping[str, int], values: Mapping[str, Value]) -> dict[str, Binding]:
    return {name: (ids[name], TensorInfo.of(value.type)) for name, value in values.items()}


@dataclass
class TfLiteParserOptions:
    """Shapes are always inferred, and an unsupported operator is always an error."""

    m_StandInLayerForUnsupported: bool = False
    m_InferAndValidate: bool = False
    m_AllowExpandedDims: bool = False


class ITfLiteParser(_Parser):
    """A file is one subgraph, number 0, which holds any others that it calls."""

    def __init__(self, options: TfLiteParserOptions | None = None) -> None:
        super().__init__()

    def CreateNetworkFromBinaryFile(self, graphFile: str | os.PathLike[str]) -> INetwork:
        return self._parse(graphFile, {})

    def GetSubgraphCount(self) -> int:
        return 1

    def GetSubgraphInputTensorNames(self, subgraphId: int) -> tuple[str, ...]:
        return tuple(self._bindings[_in_subgraph(subgraphId, "input")])

    def GetSubgraphOutputTensorNames(self, subgraphId: int) -> tuple[str, ...]:
        return tuple(self._bindings[_in_subgraph(subgraphId, "output")])

    def GetNetworkInputBindingInfo(self, subgraphId: int, name: str) -> Binding:
        return self._binding(_in_subgraph(subgraphId, "input"), name)

    def GetNetworkOutputBindingInfo(self, subgraphId: int, name: str) -> Binding:
        return self._binding(_in_subgraph(subgraphId, "output"), name)


def _in_subgraph(number: int, side: str) -> str:
    if number != 0:
        raise ArmNNError(f"expected subgraph 0, but got {number}")
    return side


class IOnnxParser(_Parser):
    def CreateNetworkFromBinaryFile(
        self,
        graphFile: str | os.PathLike[str],
        inputShapes: Mapping[str, Iterable[int]] | None = None,
    ) -> INetwork:
        return self._parse(graphFile, inputShapes or {})

    def GetNetworkInputBindingInfo(self, name: str) -> Binding:
        return self._binding("input", name)

    def GetNetworkOutputBindingInfo(self, name: str) -> Binding:
        return self._binding("output", name)


class IDeserializer(_Parser):
    def CreateNetworkFromBinary(self, graphFile: str | os.PathLike[str]) -> INetwork:
        return self._parse(graphFile, {})

    def GetNetworkInputBindingInfo(self, layerId: int, name: str) -> Binding:
        return self._binding("input", name)

    def GetNetworkOutputBindingInfo(self, layerId: int, name: str) -> Binding:
        return self._binding("output", name)
