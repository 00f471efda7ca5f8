"""From a whole ONNX file to a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ulna.errors import ModelError, UndecidedError, UnsupportedError
from ulna.formats.onnx.declarations import declared_shape, input_type
from ulna.formats.onnx.functions import Functions
from ulna.formats.onnx.guards import Probe
from ulna.formats.onnx.messages import GraphProto, ModelProto, ValueInfoProto, opsets_of
from ulna.formats.onnx.node import NeedsValueError
from ulna.formats.onnx.program import Program, Step
from ulna.formats.onnx.quantization import with_encoding
from ulna.formats.onnx.randomness import generator_for, with_generator
from ulna.formats.onnx.scope import File, Scope
from ulna.formats.onnx.structure import (
    describe,
    execution_order,
    layer_name,
    names_read,
    stored_tensors,
)
from ulna.formats.onnx.tensors import TensorStore, dtype_of
from ulna.formats.unranked import is_unranked
from ulna.ir.conditions import require
from ulna.ir.graph import Graph
from ulna.ir.nodes import Layer, Value
from ulna.ir.types import DType
from ulna.ops.host import collect_definitions

NEWEST_OPSET = 29


def read_model(data: bytes, path: Path | None) -> Graph:
    model = ModelProto.parse(data)
    if model.graph is None or not model.graph.output:
        raise ModelError("the ONNX file holds no graph with outputs")
    opsets = opsets_of(model)
    require(opsets, "the ONNX file names no opset")
    if opsets.get("", 1) > NEWEST_OPSET:
        raise UnsupportedError(f"the model has opset {opsets['']}; Ulna knows up to {NEWEST_OPSET}")
    file = File(TensorStore(path and path.parent), Functions(model.functions))
    file.functions.check_size(model.graph.node)
    # The cache must know of every file, even one that only a run will read.
    file.store.open_files(stored_tensors(model))
    return _graph(model, model.graph, file, {})


def _graph(
    model: ModelProto,
    proto: GraphProto,
    file: File,
    shapes: Mapping[str, Sequence[int]],
    exposed: Sequence[str] = (),
    shares_names: bool = True,
) -> Graph:
    """The graph with inputs of `shapes`, and the tensors `exposed` in place of its outputs."""
    scope = Scope(file, opsets_of(model), generator=generator_for(model))
    scope.add_initializers(proto)
    inputs = {
        info.name: Value(input_type(info, shapes.get(info.name), shares_names))
        for info in proto.input
        if info.name not in scope.names or info.name in shapes
    }
    scope.names.update(inputs)
    unranked = tuple(name for name, value in inputs.items() if is_unranked(value.type))
    ends = _described(proto, exposed) if exposed else proto.output
    layers = tuple(
        Layer(index, layer_name(node), node.op_type, tuple(filter(None, node.output)))
        for index, node in enumerate(proto.node)
    )
    program = Program([Step(layers[n], proto.node[n]) for n in execution_order(proto.node)], ends)
    with collect_definitions() as definitions:
        results = _translate(program, scope, list(inputs.values()), definitions)
    outputs = {info.name: with_encoding(value) for info, value in zip(ends, results, strict=True)}
    tensors = {
        name: with_encoding(item) for name, item in scope.names.items() if isinstance(item, Value)
    }
    graph = Graph(
        inputs,
        outputs,
        definitions=tuple(definitions),
        layers=layers,
        tensors=tensors | outputs,
        metadata=_metadata(model, proto)
        | {
            "reread": partial(
                _graph, model, proto, file, exposed=exposed, shares_names=shares_names
            ),
            "unranked_inputs": unranked,
            "external_files": tuple(file.store.files),
        },
    )
    return with_generator(graph, scope.generator)


def _described(proto: GraphProto, names: Sequence[str]) -> list[ValueInfoProto]:
    inner = map(ValueInfoProto.parse, proto.value_info)
    declared = {info.name: info for info in (*inner, *proto.input, *proto.output)}
    return [declared.get(name) or ValueInfoProto.named(name) for name in names]


def _translate(
    program: Program, scope: Scope, inputs: Sequence[Value], definitions: list[Value]
) -> list[Value]:
    """The outputs; or one error that lists every layer that Ulna cannot run."""
    refusals: list[str] = []
    lost: set[str] = set()
    cut = 0 if any(is_unranked(value.type) for value in inputs) else None
    for position, (_, node) in enumerate(program.steps):
        unknown = scope.file.functions.unknown_within(node, scope.opsets)
        refusals += [f"{describe(inner)}: Ulna has no such operator" for inner in unknown]
        if unknown or cut is not None or (lost and not lost.isdisjoint(names_read(node))):
            lost.update(node.output)
            continue
        defined = len(definitions)
        try:
            program.translate(scope, position)
        except UndecidedError as error:
            # If sizes and settings decide it, the whole model can run as one graph.
            cut = 0 if _is_light(error, inputs, definitions) else position
            del definitions[defined if cut else 0 :]
        except UnsupportedError as error:
            refusals.append(str(error))
            lost.update(node.output)
    if refusals:
        listed = "".join(f"\n  {refusal}" for refusal in dict.fromkeys(refusals))
        raise UnsupportedError(f"the model has layers that Ulna cannot run:{listed}")
    if cut is None:
        return program.results(scope)
    return program.defer(scope, cut, () if cut else inputs)


def _is_light(error: UndecidedError, inputs: Sequence[Value], definitions: Sequence[Value]) -> bool:
    if not isinstance(error, NeedsValueError):
        return not definitions
    probe = Probe.of(error.value, inputs, definitions)
    return probe is not None and probe.is_light


def _metadata(model: ModelProto, graph: GraphProto) -> dict[str, Any]:
    return {
        "format": "onnx",
        "opsets": opsets_of(model),
        "producer": model.producer_name,
        "producer_version": model.producer_version,
        "domain": model.domain,
        "version": model.model_version,
        "description": model.doc_string,
        "graph_name": graph.name,
        "graph_description": graph.doc_string,
        "custom": {entry.key: entry.value for entry in model.metadata_props},
        "optional_inputs": _optional_inputs(model, graph),
        "declared_shapes": {i.name: declared_shape(i) for i in (*graph.input, *graph.output)},
    }


def _optional_inputs(model: ModelProto, graph: GraphProto) -> dict[str, DType]:
    """Inputs with a default, which is a constant unless `input_shapes` names them.

    Before version 4 of the format every constant had to be listed among the inputs.
    """
    codes = {x.name: x.data_type for x in graph.initializer} if model.ir_version >= 4 else {}
    return {info.name: dtype_of(codes[info.name]) for info in graph.input if info.name in codes}
