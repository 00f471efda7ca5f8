"""The inputs that a graph changes, as AOTAutograd hands them to a backend.

Its graphs are functional: a changed input is a further result, which its wrapper copies back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch._subclasses import FakeTensor

from ulna.pytorch.strides import bytes_spanned
from ulna.pytorch.views import ONLY_GIVES_LAYOUT, is_view


def overlap_check(module: Any) -> Callable[[Sequence[Any]], bool] | None:
    """For a graph of Dynamo's, whether a call changes an input that overlaps another.

    A functional graph does not show the write through the other input. AOTAutograd tries to, but
    only for the call that it traces, and gets views wrong. None if the graph changes no input.
    """
    examples = [x.meta.get("example_value") for x in module.graph.find_nodes(op="placeholder")]
    tensors = {
        n: x
        for n, x in enumerate(examples)
        if type(x) is FakeTensor and x.layout == torch.strided and x.device.type == "cpu"
    }
    if not (changed := {n for n, x in tensors.items() if x._version}):
        return None
    # Dynamo's guards keep these as they are, and most inputs are such weights.
    known_sizes = {n: bytes_spanned(x) for n, x in tensors.items() if _has_static_layout(x)}

    def has_overlap(inputs: Sequence[Any]) -> bool:
        end = end_of_changed = 0
        for start, n in sorted([(inputs[n].const_data_ptr(), n) for n in tensors]):
            if size := known_sizes.get(n) or bytes_spanned(inputs[n]):
                if start < (end if n in changed else end_of_changed):
                    return True
                end = max(end, start + size)
                if n in changed:
                    end_of_changed = end
        return False

    return has_overlap


def _has_static_layout(example: Any) -> bool:
    return all(type(n) is int for n in (*example.shape, *example.stride()))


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


def view_the_inputs_themselves(module: Any) -> bool:
    """Make each result that views a changed input do so, and not view its new contents.

    The wrapper takes such a result's strides and offset, and applies them to the input. The new
    contents lie in other memory, so theirs would be wrong. Gives False if that cannot be done.
    """
    metadata = TracingContext.get().fw_metadata
    graph, changed = module.graph, metadata.mutated_inp_runtime_indices
    aliases = {
        len(changed) + n: info.base_idx
        for n, info in enumerate(metadata.output_info)
        if info.output_type.name == "alias_of_input" and info.base_idx in changed
    }
    if not aliases:
        return True
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    if metadata.tokens or len(inputs) != len(metadata.input_info):
        return False
    results = [*output.args[0]]
    for position, base in aliases.items():
        chain, contents = [results[position]], results[changed.index(base)]
        while chain[0] not in (contents, inputs[base]):
            if not is_view(chain[0]):
                return False
            chain.insert(0, chain[0].args[0])
        results[position] = inputs[base]
        for node in chain[1:]:
            with graph.inserting_before(output):
                view = graph.node_copy(node)
            view.update_arg(0, results[position])
            view.meta[ONLY_GIVES_LAYOUT] = True
            results[position] = view
    output.args = (tuple(results),)
    return True
