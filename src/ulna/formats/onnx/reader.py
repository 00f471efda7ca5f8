"""From a whole ONNX file to a graph."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ulna.errors import ModelError
from ulna.formats.onnx.messages import ModelProto, opsets_of
from ulna.formats.onnx.scope import File, Scope
from ulna.formats.onnx.tensors import dtype_of
from ulna.ir.dims import symbol
from ulna.ir.graph import Graph
from ulna.ir.nodes import Layer, Value, origin
from ulna.ir.types import TensorType
from ulna.ops.host import collect_definitions


def read_model(data: bytes, path: Path | None) -> Graph:
    model = ModelProto.parse(data)
    if model.graph is None:
        raise ModelError("the ONNX file holds no graph")
    scope = Scope(File(model, path), opsets_of(model))
    scope.add_initializers(model.graph)
    inputs = {i.name: Value(_type(i)) for i in model.graph.input if i.name not in scope.names}
    scope.names.update(inputs)
    layers = [
        Layer(index, node.name, node.op_type, tuple(node.output))
        for index, node in enumerate(model.graph.node)
    ]
    with collect_definitions() as definitions:
        for layer, node in zip(layers, model.graph.node, strict=True):
            with origin(layer):
                scope.translate(node)
    tensors = {name: item for name, item in scope.names.items() if isinstance(item, Value)}
    outputs = {output.name: tensors[output.name] for output in model.graph.output}
    return Graph(inputs, outputs, (), tuple(definitions), tuple(layers), tensors)


def _type(info: Any) -> TensorType:
    declared = info.type.tensor_type
    shape = tuple(
        symbol(dim.dim_param or f"{info.name}[{axis}]") if dim.dim_value is None else dim.dim_value
        for axis, dim in enumerate(declared.shape.dim)
    )
    return TensorType(shape, dtype_of(declared.elem_type))
