"""The TFLite, ONNX and `.armnn` parsers. Each detects the format from the file's content."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ulna.api import read
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value
from ulna.pyarmnn.errors import ArmNNError
from ulna.pyarmnn.network import INetwork, SerializedNetwork
from ulna.pyarmnn.tensors import Binding, TensorInfo
from ulna.tools.armnn.shapes import with_fixed_shapes
from ulna.tools.error_mapping import reraise_as


def parse_network(
    data: bytes, shapes: Mapping[str, Iterable[int]]
) -> tuple[SerializedNetwork, Graph]:
    graph, fixed = with_fixed_shapes(read(data), {name: tuple(s) for name, s in shapes.items()})
    return SerializedNetwork(
        data, fixed, _binding_ids(graph, "inputs"), _binding_ids(graph, "outputs")
    ), graph


def _binding_ids(graph: Graph, side: str) -> dict[str, int]:
    """The binding ids of the graph's "inputs" or "outputs", by name.

    A `.armnn` file stores them. For TFLite, Arm NN derives them from the tensors' indices.
    For ONNX they are positions.
    """
    if "bindings" in graph.metadata:
        return dict(graph.metadata["bindings"][side])
    names, tensors = graph.metadata.get("tensor_names", ()), getattr(graph, side)
    if all(name in names for name in tensors):
        return {name: 256 * names.index(name) for name in tensors}
    return {name: position for position, name in enumerate(tensors)}


class _Parser:
    def __init__(self) -> None:
        self._bindings: dict[str, dict[str, Binding]] = {"input": {}, "output": {}}

    def _parse(self, path: str | os.PathLike[str], shapes: Mapping[str, Iterable[int]]) -> INetwork:
        try:
            data = Path(path).read_bytes()
        except OSError as error:
            raise ArmNNError(f"Cannot read the file {path}: {error.strerror}") from None
        with reraise_as(ArmNNError):
            source, graph = parse_network(data, shapes)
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
    """These have no effect: shapes are always inferred, and an unsupported operator is an error."""

    m_StandInLayerForUnsupported: bool = False
    m_InferAndValidate: bool = False
    m_AllowExpandedDims: bool = False


class ITfLiteParser(_Parser):
    """Presents a file as one subgraph, number 0, which includes any subgraphs that it calls."""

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
