"""The inputs that a graph changes, as AOTAutograd hands them to a backend.

Its graphs are functional: a changed input is a further result, which its wrapper copies back.
"""

from __future__ import annotations

from typing import Any

from torch._guards import TracingContext

from ulna.errors import UnsupportedError
from ulna.formats.pt2.functionalization import tensors_of
from ulna.pytorch.views import ONLY_GIVES_LAYOUT, is_view

_RETURNED_VIEW = "it returns a view of an input that it changes"


def inputs_with_new_versions(module: Any) -> set[int]:
    """The inputs of Dynamo's graph whose version counters advanced. It misses `.data` writes."""
    inputs = enumerate(module.graph.find_nodes(op="placeholder"))
    return {n for n, node in inputs if any(x._version for x in tensors_of([node]))}


def changed_inputs(module: Any) -> set[int]:
    """The inputs that a functional graph changes, by their positions in Dynamo's graph."""
    metadata = TracingContext.get().fw_metadata
    inputs = module.graph.find_nodes(op="placeholder")[len(metadata.tokens) :]
    positions = set()
    for node, info in zip(inputs, metadata.input_info, strict=False):
        if info.mutates_data:
            origin = node.meta["desc"]
            # It may be a part of a tensor subclass, or the base of several inputs.
            while inner := getattr(origin, "base", None) or getattr(origin, "base_of", None):
                origin = inner
            if hasattr(origin, "idx"):
                positions.add(origin.idx)
    return positions


def updated_inputs(module: Any) -> dict[Any, Any]:
    """For each result that the wrapper will copy to an input, the node of that input."""
    metadata = TracingContext.get().fw_metadata
    inputs, (results,) = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args
    if metadata.tokens or len(inputs) != len(metadata.input_info):
        return {}
    return {
        result: inputs[n]
        for result, n in zip(results, metadata.mutated_inp_runtime_indices, strict=False)
        if not (metadata.input_info[n].mutates_metadata or metadata.input_info[n].requires_grad)
    }


def view_the_inputs_themselves(module: Any) -> None:
    """Make each result that views a changed input do so, and not view its new contents.

    The wrapper takes such a result's strides and offset, and applies them to the input. The new
    contents lie in other memory, so theirs would be wrong.
    """
    metadata = TracingContext.get().fw_metadata
    graph, changed = module.graph, metadata.mutated_inp_runtime_indices
    aliases = {
        len(changed) + n: info.base_idx
        for n, info in enumerate(metadata.output_info)
        if info.output_type.name == "alias_of_input" and info.base_idx in changed
    }
    if not aliases:
        return
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    if metadata.tokens or len(inputs) != len(metadata.input_info):
        raise UnsupportedError(_RETURNED_VIEW)
    results = [*output.args[0]]
    for position, base in aliases.items():
        chain, contents = [results[position]], results[changed.index(base)]
        while chain[0] not in (contents, inputs[base]):
            if not is_view(chain[0]):
                raise UnsupportedError(_RETURNED_VIEW)
            chain.insert(0, chain[0].args[0])
        results[position] = inputs[base]
        for node in chain[1:]:
            with graph.inserting_before(output):
                view = graph.node_copy(node)
            view.update_arg(0, results[position])
            view.meta[ONLY_GIVES_LAYOUT] = True
            results[position] = view
    output.args = (tuple(results),)
