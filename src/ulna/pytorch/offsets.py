"""Finding the calls of `as_strided` whose result depends on where a tensor lies in its storage.

Dynamo does not guard where an input lies in its storage, so that may differ from the trace.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ulna.pytorch.strides import has_gaps

OFFSET_IN_AN_INPUT = "the storage offset of an input may differ in each call"


def is_as_strided(node: Any) -> bool:
    """For a node of Dynamo's graph or of an ATen graph. It includes forms such as `as_strided_`."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return bool(name.startswith("as_strided"))


def has_storage_offset(node: Any) -> bool:
    if not is_as_strided(node):
        return False
    position = 4 if "scatter" in str(node.target) else 3
    given = node.args[position] if position < len(node.args) else node.kwargs.get("storage_offset")
    return given is not None


def why_storage_is_needed(module: Any) -> str | None:
    """Why a graph of Dynamo's must run on PyTorch's own tensors, if its `as_strided` demands that.

    AOTAutograd would give it a copy of a changed input, and Ulna's results have no gaps.
    """
    calls = [*filter(is_as_strided, module.graph.nodes)]
    inputs = _tensors_of(module.graph.find_nodes(op="placeholder")) if calls else []
    for call in calls:
        for operand in _tensors_of(call.all_input_nodes):
            given = [x for x in inputs if _storage_of(x) == _storage_of(operand)]
            changed = [x for x in given if x._version]
            if changed and has_storage_offset(call):
                return f"it has as_strided on an input that it changes, and {OFFSET_IN_AN_INPUT}"
            made = operand if operand._base is None else operand._base
            if any(map(has_gaps, changed if given else [made])):
                return "it has as_strided on a tensor with gaps that it changes or makes"
    return None


def _tensors_of(nodes: Iterable[Any]) -> list[Any]:
    examples = (node.meta.get("example_value") for node in nodes)
    return [x for x in examples if isinstance(x, torch.Tensor) and x.layout == torch.strided]


def _storage_of(example: Any) -> Any:
    return StorageWeakRef(example.untyped_storage())
