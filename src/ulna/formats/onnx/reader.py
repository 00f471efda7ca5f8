"""From a whole ONNX file to a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from ulna.errors import ModelError, UlnaError, UndecidedError, UnsupportedError
from ulna.formats.onnx.axis_names import AxisGroups
from ulna.formats.onnx.containers import (
    pack_node,
    packed_infos,
    replace_maps,
    unpack_sequence_inputs,
)
from ulna.formats.onnx.declarations import declared_shape, input_type, type_notation
from ulna.formats.onnx.deferred import LayerEntry, LayerList, tensors_in
from ulna.formats.onnx.functions import Functions
from ulna.formats.onnx.guards import Probe
from ulna.formats.onnx.messages import (
    GraphProto,
    ModelProto,
    NodeProto,
    ValueInfoProto,
    message,
    opsets_of,
)
from ulna.formats.onnx.naming import member_name
from ulna.formats.onnx.node import NeedsValueError, TensorList
from ulna.formats.onnx.quantization import as_quantized
from ulna.formats.onnx.randomness import generator_for, with_generator
from ulna.formats.onnx.scope import ModelResources, Scope
from ulna.formats.onnx.selectors import selector_values
from ulna.formats.onnx.strings import StringEncoder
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
from ulna.ir.importer import Importer
from ulna.ir.nodes import Layer, Value, sort_nodes
from ulna.ir.types import DType, TensorType
from ulna.limits import UNROLLED
from ulna.ops.host import collect_definitions

NEWEST_OPSET = 29


class _Lowering(NamedTuple):
    """The result of making a file numeric: what the metadata says of it, and the layers refused."""

    metadata: Mapping[str, Any]
    refused: set[NodeProto]


def read_model(importer: Importer) -> Graph:
    model = ModelProto.parse(importer.data)
    if model.graph is None or not model.graph.output:
        raise ModelError("the ONNX file holds no graph with outputs")
    opsets = opsets_of(model)
    require(opsets, "the ONNX file names no opset")
    if opsets.get("", 1) > NEWEST_OPSET:
        raise UnsupportedError(f"the model has opset {opsets['']}; Ulna knows up to {NEWEST_OPSET}")
    resources = ModelResources(
        TensorStore(importer.path, importer.external), Functions(model.functions)
    )
    resources.functions.check_size(model.graph.node)
    # The cache key covers every external data file, even one that only a deferred layer reads.
    resources.store.open_files(stored_tensors(model))
    return _graph(model, model.graph, resources, _lower_to_tensors(model.graph), importer)


def _lower_to_tensors(graph: GraphProto) -> _Lowering:
    """Rewrite `graph` in place, so that numeric tensors stand for its strings and its maps."""
    input_types = {info.name: type_notation(info.type) for info in graph.input}
    output_types = {info.name: type_notation(info.type) for info in graph.output}
    strings = StringEncoder(graph)
    keys = replace_maps(graph)
    unpack_sequence_inputs(graph)
    metadata = {
        "input_types": input_types,
        "output_types": output_types,
        "map_keys": keys,
        "strings": tuple(strings.ids),
        "string_tensors": tuple(n for n in (*input_types, *output_types) if n in strings.tensors),
    }
    return _Lowering(metadata, strings.refused)


def _graph(
    model: ModelProto,
    proto: GraphProto,
    resources: ModelResources,
    lowering: _Lowering,
    importer: Importer,
) -> Graph:
    """The graph with inputs of the importer's `shapes`, and any `outputs` in place of its own."""
    scope = Scope(resources, opsets_of(model), generator=generator_for(model))
    scope.add_initializers(proto)
    ends = _described(proto, importer.outputs) if importer.outputs else proto.output
    entries = [_entry(index, node) for index, node in enumerate(proto.node)]
    layer_list = LayerList([entries[n] for n in execution_order(proto.node)], ends)
    types = _input_types(proto, layer_list, scope, importer)
    inputs = {name: Value(type) for name, type in types.items()}
    scope.names.update(inputs)
    unranked = tuple(name for name, value in inputs.items() if is_unranked(value.type))
    arguments = list(inputs.values())
    with collect_definitions() as definitions:
        cut = _translate(layer_list, scope, arguments, definitions, lowering.refused)
        layer_list = _with_tensor_outputs(layer_list, scope, is_deferred=cut is not None)
        if cut is None:
            for position in range(len(entries), len(layer_list.entries)):
                layer_list.translate(scope, position)
            results = layer_list.results(scope)
        else:
            results = layer_list.defer(scope, cut, () if cut else arguments)
    layers = tuple(entry.layer for entry in (*entries, *layer_list.entries[len(entries) :]))
    named = zip(layer_list.outputs, results, strict=True)
    outputs = {info.name: as_quantized(value) for info, value in named}
    tensors = {
        name: as_quantized(item) for name, item in scope.names.items() if isinstance(item, Value)
    }
    graph = Graph(
        inputs,
        outputs,
        definitions=tuple(definitions),
        layers=layers,
        tensors=tensors | outputs,
        selector_values={} if cut is None else selector_values(proto, inputs, resources.store),
        metadata=_metadata(model, proto)
        | dict(lowering.metadata)
        | {
            "unranked_inputs": unranked,
            "external_files": tuple(resources.store.files),
        },
    )
    return with_generator(graph, scope.generator)


def _input_types(
    proto: GraphProto, layer_list: LayerList, scope: Scope, importer: Importer
) -> dict[str, TensorType]:
    """Axes of one name share a symbol, unless all the layers were seen and none relates them."""
    shapes = importer.shapes
    infos = [info for info in proto.input if info.name not in scope.names or info.name in shapes]
    named, separate = (
        {info.name: input_type(info, shapes.get(info.name), shares_names) for info in infos}
        for shares_names in (True, False)
    )
    if importer.unshared_dims:
        return separate
    groups = AxisGroups(named, separate)
    inputs = {name: Value(type) for name, type in separate.items()}
    trial = replace(scope, names=scope.names.new_child({**inputs}), random_layers=count())
    seen: set[Value] = set()
    for position, (layer, _) in enumerate(layer_list.entries):
        if not groups.unconfirmed:
            break
        try:
            with collect_definitions():
                layer_list.translate(trial, position)
        except UlnaError:
            return named
        nodes = sort_nodes([x for name in layer.outputs for x in tensors_in(trial[name])], seen)
        seen.update(value for node in nodes for value in node.outputs)
        groups.learn(nodes)
    return groups.types()


def _entry(index: int, node: NodeProto) -> LayerEntry:
    layer = Layer(index, layer_name(node), node.op_type, tuple(filter(None, node.output)))
    return LayerEntry(layer, node)


def _with_tensor_outputs(layer_list: LayerList, scope: Scope, is_deferred: bool) -> LayerList:
    """`layer_list`, with tensors in place of the outputs that are sequences or empty optionals.

    If part of it `is_deferred` to a run, the length of a sequence is not known yet.
    """
    entries, outputs = list(layer_list.entries), []
    declared = {info.name for info in layer_list.outputs}
    for info in layer_list.outputs:
        item = None if is_deferred else scope[info.name]
        if isinstance(item, Value) or (is_deferred and (not info.type or info.type.tensor_type)):
            outputs.append(info)
            continue
        if isinstance(item, TensorList) and (tensors := _listed(item)):
            members = {member_name(info.name, n): x for n, x in enumerate(tensors)}
            scope.names.update(members)
            parts = [message(ValueInfoProto, name=name) for name in members]
        else:
            parts = packed_infos(info)
            # An output that is also an input is packed already.
            if parts[0].name not in scope.names:
                entries.append(_entry(len(entries), pack_node(info)))
        if clashes := declared & {part.name for part in parts}:
            raise UnsupportedError(f"the outputs {info.name!r} and {min(clashes)!r} clash in name")
        outputs += parts
    return LayerList(entries, outputs)


def _listed(sequence: TensorList) -> Sequence[Value]:
    """The tensors of a sequence; none if a loop made it too long to list, or of unknown length."""
    length = sequence.length
    if not isinstance(length, int) or (sequence.ends_in_stack and length > UNROLLED.value):
        return ()
    return sequence.members(length)


def _described(proto: GraphProto, names: Sequence[str]) -> list[ValueInfoProto]:
    inner = map(ValueInfoProto.parse, proto.value_info)
    declared = {info.name: info for info in (*inner, *proto.input, *proto.output)}
    return [declared.get(name) or message(ValueInfoProto, name=name) for name in names]


def _translate(
    layer_list: LayerList,
    scope: Scope,
    inputs: Sequence[Value],
    definitions: list[Value],
    needing_strings: set[NodeProto],
) -> int | None:
    """Translate the layers, up to the first whose structure only a run can decide.

    Returns the position from which layers must wait for a run, or None if none must. One error
    lists every layer that Ulna cannot run.
    """
    refusals: list[str] = []
    lost: set[str] = set()
    cut = 0 if any(is_unranked(value.type) for value in inputs) else None
    for position, (_, node) in enumerate(layer_list.entries):
        unknown = scope.resources.functions.unknown_within(node, scope.opsets)
        refusals += [f"{describe(inner)}: Ulna has no such operator" for inner in unknown]
        if node in needing_strings and not unknown:
            refusals.append(f"{describe(node)}: strings can only be moved, compared and looked up")
        is_refused = bool(unknown) or node in needing_strings
        if is_refused or cut is not None or (lost and not lost.isdisjoint(names_read(node))):
            lost.update(node.output)
            continue
        defined = len(definitions)
        try:
            layer_list.translate(scope, position)
        except UndecidedError as error:
            # If only input sizes and small integer inputs decide, defer the whole model, so
            # that each run is one native call.
            cut = 0 if _is_cheap(error, inputs, definitions) else position
            del definitions[defined if cut else 0 :]
        except UnsupportedError as error:
            refusals.append(str(error))
            lost.update(node.output)
    if refusals:
        listed = "".join(f"\n  {refusal}" for refusal in dict.fromkeys(refusals))
        raise UnsupportedError(f"the model has layers that Ulna cannot run:{listed}")
    return cut


def _is_cheap(error: UndecidedError, inputs: Sequence[Value], definitions: Sequence[Value]) -> bool:
    """Whether the open question can be answered from the inputs, without running any layer."""
    if not isinstance(error, NeedsValueError):
        return not definitions
    probe = Probe.of(error.value, inputs, definitions)
    return probe is not None and probe.is_cheap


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
    """The overridable initializers: each is a constant unless `input_shapes` names it.

    Before IR version 4 every initializer had to be listed as an input, and none is overridable.
    """
    codes = {x.name: x.data_type for x in graph.initializer} if model.ir_version >= 4 else {}
    return {info.name: dtype_of(codes[info.name]) for info in graph.input if info.name in codes}
