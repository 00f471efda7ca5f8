"""The in-place writes that PyTorch functionalizes wrongly, or not at all."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

# A write to `unfold`'s windows becomes this, which zeroes the elements between them and sums those
# that overlap. It is never decomposed, so that such a graph can be recognized.
UNFOLD_INVERSE = torch.ops.aten.unfold_backward.default
EXPANDED_WRITE = "it writes to an expanded tensor, whose elements share their memory"
STRIDED_WRITE = "it writes to a view of the result of as_strided"
# PyTorch refuses any other write to an expanded tensor.
_ALLOWED_WRITES = ("fill_", "zero_", "index_fill_", "index_put_", "masked_fill_", "setitem")


def has_expanded_write(module: Any) -> bool:
    """For a graph of Dynamo's or of `torch.export`. The functional one writes only one alias."""
    for node in module.graph.nodes:
        name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
        if name.partition(".")[0] in _ALLOWED_WRITES and node.all_input_nodes:
            meta = node.all_input_nodes[0].meta
            if _is_expanded(meta.get("example_value", meta.get("val"))):
                return True
    return False


def is_write_through_as_strided(error: RuntimeError) -> bool:
    """Whether that is why functionalizing a graph has failed."""
    return "as_strided() is non-compositional" in str(error)


def _is_expanded(example: Any) -> bool:
    if not isinstance(example, torch.Tensor) or example.layout != torch.strided:
        return False
    return any(
        statically_known_true(step == 0) and not statically_known_true(size <= 1)
        for size, step in zip(example.shape, example.stride(), strict=True)
    )
