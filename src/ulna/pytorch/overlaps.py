"""Finding the calls in which an input that a graph changes shares memory, with another or itself.

A functional graph does not show a write through the other alias. AOTAutograd tries to, but only for
the call that it traces, and gets views wrong.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ulna.pytorch.strides import bytes_spanned


class OverlapCheck:
    """For a graph of Dynamo's, whose inputs at the positions `changed` are written to."""

    def __init__(self, module: Any, inputs: Sequence[Any], changed: Collection[int]) -> None:
        self._changed = changed
        # Most inputs are weights, whose sizes Dynamo's guards keep as they are.
        self._fixed_sizes: dict[int, int] = {}
        self._others: list[int] = []
        for n, node in enumerate(module.graph.find_nodes(op="placeholder")):
            tensors = [*_plain_tensors(inputs[n])]
            is_plain = len(tensors) == 1 and tensors[0] is inputs[n]
            if is_plain and n not in changed and _has_static_layout(node.meta["example_value"]):
                self._fixed_sizes[n] = bytes_spanned(inputs[n])
            elif tensors:
                self._others.append(n)

    def has_overlap(self, inputs: Sequence[Any]) -> bool:
        spans = [(inputs[n].const_data_ptr(), size, False) for n, size in self._fixed_sizes.items()]
        for n in self._others:
            for tensor in _plain_tensors(inputs[n]):
                if n in self._changed and _may_overlap_itself(tensor):
                    return True
                spans.append((tensor.const_data_ptr(), bytes_spanned(tensor), n in self._changed))
        # Sweep by address, keeping the furthest end of any span and of any changed span.
        end = end_of_changed = 0
        for start, size, is_changed in sorted(spans):
            if size and start < (end if is_changed else end_of_changed):
                return True
            end = max(end, start + size)
            if is_changed and size:
                end_of_changed = end
        return False


def _plain_tensors(given: Any) -> Iterator[Any]:
    if type(given) is not torch.Tensor and is_traceable_wrapper_subclass(given):
        for name in given.__tensor_flatten__()[0]:
            yield from _plain_tensors(getattr(given, name))
    elif isinstance(given, torch.Tensor) and given.is_cpu and given.layout == torch.strided:
        yield given


def _has_static_layout(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and all(
        type(n) is int for n in (*example.shape, *example.stride())
    )


def _may_overlap_itself(tensor: Any) -> bool:
    if tensor.is_contiguous():
        return False
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False
