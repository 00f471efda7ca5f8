"""Finding the graphs whose results change when PyTorch functionalizes them.

Functionalization replaces in-place writes by pure operators. The original graph is Dynamo's, or
that of `torch.export`.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

# A write to `unfold`'s windows becomes this, which zeroes the elements between them and sums those
# that overlap. It is never decomposed, so that such a graph can be recognized.
UNFOLD_INVERSE = torch.ops.aten.unfold_backward.default
_ARITHMETIC = "add and floordiv lshift mod mul or pow rshift sub truediv xor"
_WRITING_OPERATORS = {"setitem", *(f"i{name}" for name in _ARITHMETIC.split())}
# These look like writes, but change no element.
_NOT_WRITES = {"detach_", "requires_grad_", "squeeze_", "t_", "transpose_", "unsqueeze_"}


def why_unfaithful(original: Any, functional: Any) -> str | None:
    """Why the `functional` module may not compute what the `original` does, or None."""
    if any(_is_view_of_expanded(x) for node in nodes_of(original) for x in _written_by(node)):
        # PyTorch adds (new - old) to the base, which rounds, and turns infinities into NaN.
        return "it writes to an expanded tensor"
    if any(node.target is UNFOLD_INVERSE for node in nodes_of(functional)):
        return "it writes to the windows of unfold"
    if not _strided_operands(original) <= _strided_operands(functional):
        return "it has as_strided on a tensor whose strides PyTorch's compiler does not keep"
    return None


def is_as_strided(node: Any) -> bool:
    """It includes forms such as `as_strided_` and `as_strided_copy`."""
    return _name(node).startswith("as_strided")


def tensors_of(nodes: Iterable[Any]) -> list[Any]:
    """The strided tensors that the nodes had as values while they were traced."""
    examples = (node.meta.get("example_value", node.meta.get("val")) for node in nodes)
    leaves = tree_leaves([*examples])
    return [x for x in leaves if isinstance(x, torch.Tensor) and x.layout == torch.strided]


def storage_of(example: Any) -> Any:
    return StorageWeakRef(example.untyped_storage())


def nodes_of(module: Any) -> list[Any]:
    """The nodes of a module's graph and of its subgraphs, such as the branches of `cond`."""
    modules = [x for x in module.modules() if isinstance(x, torch.fx.GraphModule)]
    return [node for x in modules for node in x.graph.nodes]


def _name(node: Any) -> str:
    name: str = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return name.partition(".")[0]


def _written_by(node: Any) -> list[Any]:
    """The operands that a call writes to in place."""
    name = _name(node)
    # A trailing underscore does not mark a write in `operator.and_` or `__add__`.
    is_python_operator = getattr(operator, name, None) is node.target or name.startswith("__")
    if is_python_operator:
        is_in_place = name.strip("_") in _WRITING_OPERATORS
    else:
        is_in_place = name.endswith("_") and name not in _NOT_WRITES
    first = node.args[:1] if is_in_place or node.kwargs.get("inplace") else ()
    return [x for x in tree_leaves([first, node.kwargs.get("out")]) if isinstance(x, torch.fx.Node)]


def _is_view_of_expanded(node: Any) -> bool:
    """Whether `node`, or any tensor in the chain of views that leads to it, is expanded."""
    storages, chain = {*map(storage_of, tensors_of([node]))}, {node}
    while chain:
        aliases = {x: [y for y in tensors_of([x]) if storage_of(y) in storages] for x in chain}
        if any(_is_expanded(y) for each in aliases.values() for y in each):
            return True
        chain = {y for x, each in aliases.items() if each for y in x.all_input_nodes}
    return False


def _is_expanded(example: Any) -> bool:
    return any(
        statically_known_true(step == 0) and not statically_known_true(size <= 1)
        for size, step in zip(example.shape, example.stride(), strict=True)
    )


def _strided_operands(module: Any) -> set[tuple[Any, ...]]:
    """The shapes and strides that `as_strided` is given, with the sizes of the traced call."""
    calls = (node for node in nodes_of(module) if is_as_strided(node) and node.users)
    return {
        tuple(n if isinstance(n, int) else n.node.hint for n in (*x.shape, *x.stride()))
        for call in calls
        for x in tensors_of(call.all_input_nodes[:1])
    }
