"""A graph as the caller asked for it: its `signature`, `input_shapes` and `outputs`."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Mapping, Sequence

from ulna.errors import InputError, ModelError
from ulna.ir.dims import Symbol, substitute
from ulna.ir.graph import Graph
from ulna.ir.rewrite import specialize
from ulna.ops.host import Dispatch
from ulna.runtime.settings import Settings
from ulna.runtime.sizes import bind_symbols


def select(graph: Graph, settings: Settings) -> Graph:
    """The file's tensors stay within reach, even those that no output needs."""
    if settings.signature is not None:
        graph = _with_signature(graph, settings.signature)
    if settings.outputs:
        graph = _within_reach(graph, settings.outputs)
    if settings.input_shapes:
        graph = _with_shapes(graph, settings.input_shapes)
    if settings.outputs:
        graph = with_outputs(graph, settings.outputs)
    return graph


def with_outputs(graph: Graph, names: Sequence[str]) -> Graph:
    tensors = {**graph.tensors, **graph.inputs, **graph.outputs}
    for name in names:
        if name not in tensors:
            near = difflib.get_close_matches(name, tensors, cutoff=0)
            raise InputError(f"outputs: the model has no tensor {name!r}; the nearest are {near}")
    return dataclasses.replace(graph, outputs={name: tensors[name] for name in names})


def _within_reach(graph: Graph, names: Sequence[str]) -> Graph:
    """An ONNX layer that is translated during a run has no tensors until they are asked for."""
    later = {name for layer in graph.layers for name in layer.outputs} - graph.tensors.keys()
    if graph.metadata.get("format") != "onnx" or later.isdisjoint(names):
        return graph
    exposed = [name for name in names if name in later or name in graph.tensors]
    again: Graph = graph.metadata["reread"]({}, exposed=exposed)
    return again


def _with_signature(graph: Graph, name: str) -> Graph:
    if name not in (names := list(graph.metadata.get("signatures", ()))):
        raise InputError(f"signature: expected one of {names}, but got {name!r}")
    chosen: Graph = graph.metadata["reread"]({}, signature=name)
    return chosen


def _with_shapes(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> Graph:
    optional = shapes.keys() & graph.metadata.get("optional_inputs", {}).keys()
    unranked = shapes.keys() & graph.metadata.get("unranked_inputs", ())
    if unranked or optional - graph.inputs.keys():
        graph = graph.metadata["reread"]({name: shapes[name] for name in optional | unranked})
    if unknown := [name for name in shapes if name not in graph.inputs]:
        raise InputError(f"input_shapes: expected names from {list(graph.inputs)}, got {unknown}")
    sizes: dict[Symbol, int] = {}
    for name, shape in shapes.items():
        bind_symbols(graph.inputs[name].shape, shape, sizes)
    try:
        if _is_translated_late(graph):
            return _specialised(graph.metadata["reread"](shapes), {}, shapes)
        for name, shape in shapes.items():
            declared = graph.inputs[name].shape
            if tuple(substitute(dim, sizes) for dim in declared) == shape:
                continue
            if reread := graph.metadata.get("reread"):
                return _specialised(reread(shapes), {}, shapes)
            raise InputError(f"input_shapes: {name!r} is {list(declared)}, but got {list(shape)}")
        return _specialised(graph, sizes, shapes)
    except ModelError as error:
        raise InputError(f"input_shapes: the model cannot run with {shapes}: {error}") from None


def _is_translated_late(graph: Graph) -> bool:
    """Whether ONNX layers wait for a run. With the inputs' sizes they may not have to."""
    is_onnx = graph.metadata.get("format") == "onnx"
    return is_onnx and any(isinstance(node.op, Dispatch) for node in graph.nodes)


def _specialised(
    graph: Graph, sizes: Mapping[Symbol, int], shapes: Mapping[str, tuple[int, ...]]
) -> Graph:
    defaults = {name: shape for name, shape in graph.default_shapes.items() if name not in shapes}
    # As definitions, the tensors that are dead come through as well.
    everything = dataclasses.replace(
        graph, definitions=(*graph.definitions, *graph.tensors.values())
    )
    fixed = specialize(everything, sizes)
    constants = {name: value for name, value in graph.tensors.items() if value.data is not None}
    return dataclasses.replace(
        fixed,
        definitions=fixed.definitions[: len(graph.definitions)],
        tensors={**constants, **fixed.tensors},
        default_shapes=defaults,
    )
