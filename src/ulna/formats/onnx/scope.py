"""Translating a list of ONNX nodes, whose names stand for values of the graph being made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from ulna.errors import ModelError, UlnaError, UnsupportedError
from ulna.formats.onnx.messages import AttributeProto, GraphProto, ModelProto, NodeProto
from ulna.formats.onnx.node import Item, NeedsValueError, OnnxNode
from ulna.formats.onnx.registry import translations
from ulna.formats.onnx.tensors import TensorStore
from ulna.ir.nodes import Value, as_tuple, constant
from ulna.ir.types import Array
from ulna.ops.known import known


class File:
    """What all the scopes of one model share."""

    def __init__(self, model: ModelProto, path: Path | None) -> None:
        self.store = TensorStore(path and path.parent)


class Scope:
    def __init__(self, file: File, opsets: Mapping[str, int]) -> None:
        self.file, self.opsets = file, opsets
        self.names: dict[str, Item] = {}

    def __getitem__(self, name: str) -> Item:
        if name not in self.names:
            raise ModelError(f"the tensor {name!r} is read before anything gives it a value")
        return self.names[name]

    def attributes_of(self, proto: NodeProto) -> dict[str, AttributeProto]:
        return {attribute.name: attribute for attribute in proto.attribute}

    def elements(self, value: Value) -> Array:
        array = known(value)
        if array is None or array.dtype == object:
            raise NeedsValueError(value)
        return array

    def add_initializers(self, graph: GraphProto) -> None:
        for tensor in graph.initializer:
            self.names[tensor.name] = constant(self.file.store.dense(tensor))

    def translate(self, proto: NodeProto) -> None:
        try:
            node = OnnxNode(proto, self)
            translation = translations().get((node.domain, node.operator))
            if translation is None:
                raise UnsupportedError("there is no such operator")
            results: Sequence[Item] = as_tuple(translation(node))
            if node.unread:
                raise UnsupportedError(f"the attributes {sorted(node.unread)} are not supported")
        except UlnaError as error:
            error.args = (f"{proto.op_type} {proto.name!r}: {error}",)
            raise
        self.names.update(zip(proto.output, results, strict=False))
