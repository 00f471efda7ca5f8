"""Passing tensors of any strides to a segment, whose model takes only contiguous arrays.

The outer graph makes a contiguous view of the tensor's memory, and the segment's own graph starts
by turning that back into the tensor. So Ulna's kernels read it in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ulna.formats.pt2.operators.movement import memory_order
from ulna.limits import TENSOR_BYTES

aten = torch.ops.aten
# Stands for a size that depends on data, where only the order of strides matters.
_SOME_SIZE = 7
# Of Python's numbers a model takes only integers, so these are passed as tensors with no axes.
_BOXED_DTYPES = {torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


def example_size(size: Any) -> int:
    """A size or a stride, as it was in the call that PyTorch traced."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    if size.node.hint is not None:
        return int(size.node.hint)
    formula = size.node.expr
    return int(formula.subs(dict.fromkeys(formula.free_symbols, _SOME_SIZE)))


def order_of(example: Any) -> list[int] | None:
    """A tensor's axes as they lie in memory, or None if it has gaps or overlaps."""
    shape, strides = ([*map(example_size, each)] for each in (example.shape, example.stride()))
    order = memory_order(shape, strides)
    long_axes = [axis for axis in order or () if shape[axis] != 1]
    is_plain = 0 in shape or (order is not None and long_axes == sorted(long_axes))
    return list(range(len(shape))) if is_plain else order


def has_gaps(example: Any) -> bool:
    """Whether it is a tensor whose strides leave gaps or overlap."""
    return isinstance(example, torch.Tensor) and order_of(example) is None


def _by_stride(example: Any) -> list[int]:
    return sorted(range(example.ndim), key=lambda axis: -example_size(example.stride(axis)))


def permutation(node: Any) -> list[int] | None:
    """The order in which a tensor's axes lie in memory, if it is not that of its shape.

    A dense tensor in that order allows every `view` that one with gaps does.
    """
    example = node.meta.get("val")
    if not isinstance(example, torch.Tensor):
        return None
    order = order_of(example) or _by_stride(example)
    return order if order != sorted(order) else None


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def placeholder(graph: Any, name: str, example: Any) -> Any:
    node = graph.placeholder(name)
    node.meta["val"] = example
    return node


def _call(graph: Any, target: Any, arguments: tuple[Any, ...], example: Any) -> Any:
    node = graph.call_function(target, arguments)
    node.meta["val"] = example
    return node


def permuted(graph: Any, node: Any, order: Sequence[int], example: Any = None) -> Any:
    return _call(graph, aten.permute.default, (node, order), example)


def span_of(shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    """How many elements lie from the first of a tensor that is not empty to its last."""
    return 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))


def bytes_spanned(tensor: Any) -> int:
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    return int(span_of(tensor.shape, tensor.stride()) * tensor.element_size())


def _spanned_memory(tensor: Any) -> Any:
    return tensor.as_strided((span_of(tensor.shape, tensor.stride()),), (1,))


def _carrier(size: int) -> Any:
    """An empty tensor that passes a number in its shape, for which a model can be specialized."""
    return torch.empty(0, size, dtype=torch.uint8, device="cpu")


def _boxed(number: float, dtype: Any) -> Any:
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")


def _has_usable_gaps(example: Any) -> bool:
    if not has_gaps(example):
        return False
    numbers = [n for n in (*example.shape, *example.stride()) if isinstance(n, torch.SymInt)]
    # A size that depends on data may be 0, and then the formula for the span fails.
    if any(n.node.hint is None for n in numbers):
        return False
    span = example_size(span_of(example.shape, example.stride()))
    return bool(span * example.element_size() <= TENSOR_BYTES.value)


class SegmentInputs:
    """Adds placeholders to a segment's graph, and lists the outer graph's `arguments` for them."""

    def __init__(self, outer: Any, inner: Any) -> None:
        self.arguments: list[Any] = []
        self._outer, self._inner = outer, inner
        self._numbers: dict[Any, Any] = {}

    def add(self, node: Any, argument: Any, is_guarded: bool) -> Any:
        """The segment's node for `node`. If it `is_guarded`, its strides are those of the trace."""
        example = node.meta.get("val")
        if dtype := _BOXED_DTYPES.get(type(example)):
            box = self._outer.call_function(_boxed, (argument, dtype))
            tensor = self._pass(f"{node.name}_boxed", box, _boxed(0, dtype))
            return _call(self._inner, aten._local_scalar_dense.default, (tensor,), example)
        if is_guarded and _has_usable_gaps(example):
            return self._with_gaps(node.name, argument, example)
        if order := permutation(node):
            dense = self._pass(
                node.name, permuted(self._outer, argument, order), example.permute(order)
            )
            return permuted(self._inner, dense, inverse(order), example)
        return self._pass(node.name, argument, example)

    def _pass(self, name: str, argument: Any, example: Any) -> Any:
        self.arguments.append(argument)
        with self._inner.inserting_before(self._first_call()):
            return placeholder(self._inner, name, example)

    def _first_call(self) -> Any:
        return next((x for x in self._inner.nodes if x.op != "placeholder"), self._inner._root)

    def _with_gaps(self, name: str, argument: Any, example: Any) -> Any:
        span = span_of(example.shape, example.stride())
        memory = self._outer.call_function(_spanned_memory, (argument,))
        flat = self._pass(name, memory, example.new_empty([span]))
        # Of symbolic strides, the importer cannot tell which is the widest.
        order = _by_stride(example)
        sizes = [self._number(argument, example, "size", axis) for axis in order]
        strides = [
            0 if size == 1 else self._number(argument, example, "stride", axis)
            for axis, size in zip(order, sizes, strict=True)
        ]
        view = _call(
            self._inner, aten.as_strided.default, (flat, sizes, strides), example.permute(order)
        )
        return permuted(self._inner, view, inverse(order), example)

    def _number(self, argument: Any, example: Any, method: str, axis: int) -> Any:
        """A tensor's size or stride: an integer, or the segment's node for a symbolic one."""
        number = getattr(example, method)(axis)
        if not isinstance(number, torch.SymInt) or number.node.expr.is_number:
            return example_size(number)
        if (formula := number.node.expr) not in self._numbers:
            actual = self._outer.call_method(method, (argument, axis))
            carrier = self._pass(
                f"carrier_{len(self._numbers)}",
                self._outer.call_function(_carrier, (actual,)),
                example.new_empty([0, number], dtype=torch.uint8),
            )
            self._numbers[formula] = _call(self._inner, aten.sym_size.int, (carrier, 1), number)
        return self._numbers[formula]
