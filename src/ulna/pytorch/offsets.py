"""Finding the calls of `as_strided` whose result depends on where a tensor lies in its storage.

Dynamo does not guard where an input lies in its storage, so that may differ from the trace.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ulna.formats.pt2.functionalization import is_as_strided, storage_of, tensors_of
from ulna.pytorch.strides import has_gaps

OFFSET_IN_AN_INPUT = "the storage offset of an input may differ in each call"


def has_storage_offset(node: Any) -> bool:
    if not is_as_strided(node):
        return False
    position = 4 if "scatter" in str(node.target) else 3
    given = node.args[position] if position < len(node.args) else node.kwargs.get("storage_offset")
    return given is not None


def why_storage_is_needed(module: Any, changed: Collection[int]) -> str | None:
    """Why a graph of Dynamo's must run on PyTorch's own tensors, if its `as_strided` demands that.

    AOTAutograd would give it a copy of a `changed` input, and Ulna's results have no gaps.
    """
    inputs = module.graph.find_nodes(op="placeholder")
    input_storages = {*map(storage_of, tensors_of(inputs))}
    changed_inputs = tensors_of(inputs[n] for n in changed)
    for call in filter(is_as_strided, module.graph.nodes):
        for operand in tensors_of(call.all_input_nodes):
            storage = storage_of(operand)
            written = [x for x in changed_inputs if storage_of(x) == storage]
            if written and has_storage_offset(call):
                return f"it has as_strided on an input that it changes, and {OFFSET_IN_AN_INPUT}"
            made = operand if operand._base is None else operand._base
            if any(map(has_gaps, written if storage in input_storages else [made])):
                return "it has as_strided on a tensor with gaps that it changes or makes"
    return None
