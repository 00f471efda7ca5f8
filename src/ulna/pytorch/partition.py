"""Cutting an FX graph of ATen operators into segments for Ulna, between those left to PyTorch."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from ulna.formats.pt2.from_torch import DTYPE_CODES, name_of
from ulna.formats.pt2.functionalization import is_as_strided
from ulna.formats.pt2.operators import translations
from ulna.logs import log
from ulna.pytorch.offsets import OFFSET_IN_AN_INPUT, has_storage_offset
from ulna.pytorch.strides import (
    SegmentInputs,
    example_size,
    inverse,
    order_of,
    permutation,
    permuted,
    placeholder,
)
from ulna.pytorch.views import ONLY_GIVES_LAYOUT, base_of, is_view, with_own_views

# It makes the function that runs a segment: `function(weights, *other_inputs)`. It is given the
# segment's module, how many of its first inputs are weights, and the results that may be written
# over an input, as a mapping from the result's position to the input's.
SegmentMaker: TypeAlias = Callable[[Any, int, Mapping[int, int]], Callable[..., Sequence[Any]]]

# These overwrite a part of a tensor, so running them in place saves copying the rest.
_SCATTERS = ("index_put", "index_copy", "scatter.src", "slice_scatter", "select_scatter")
_CONTROL_FLOW = ("higher_order.cond", "higher_order.while_loop")


def partition(
    module: Any,
    weights: Collection[Any],
    make_segment: SegmentMaker,
    refused: Mapping[str, str] | None = None,
    mutations: Mapping[Any, Any] | None = None,
) -> Any:
    """`module` with calls to segments.

    `refused` has the reasons of nodes to leave, by name. `mutations` has, for each result that the
    caller will copy to an input, that input.
    """
    layouts = [node for node in module.graph.nodes if ONLY_GIVES_LAYOUT in node.meta]
    calls = [x for x in module.graph.nodes if x.op == "call_function" and x not in layouts]
    reasons: dict[Any, str | None] = {}
    for node in calls:
        if node.target is operator.getitem:
            reasons[node] = reasons.get(node.args[0], "its operand is a list")
        else:
            reasons[node] = (refused or {}).get(node.name) or _why_in_pytorch(node)
    left = (n for n in calls if reasons[n] and n.target is not operator.getitem)
    for name, reason in dict.fromkeys((name_of(node.target), reasons[node]) for node in left):
        log(__name__).warning("%s runs in PyTorch: %s", name, reason)

    # Dynamo guards the strides of its own graph's inputs, and not those of a segment's.
    outer = _OuterGraph(weights, make_segment, mutations or {}, has_guarded_inputs=refused is None)
    outer.copy([node for node in module.graph.nodes if node.op in ("placeholder", "get_attr")])
    # A list's items are taken at once, so that no list passes between Ulna and PyTorch.
    ordered = [
        each
        for node in calls
        if node.target is not operator.getitem or node.args[0].op != "call_function"
        for each in _with_items(node)
    ]
    groups = [
        (is_left, [*group] if is_left else with_own_views([*group], lambda x: not reasons.get(x)))
        for is_left, group in itertools.groupby(ordered, key=lambda node: bool(reasons[node]))
    ]
    for is_left, nodes in groups:
        (outer.copy if is_left else outer.add_segment)(nodes)
    outer.copy([*layouts, module.graph.output_node()])
    return fx.GraphModule(module, outer.graph)


def _with_items(node: Any) -> list[Any]:
    items = (user for user in node.users if user.target is operator.getitem)
    return [node, *(each for item in items for each in _with_items(item))]


def _why_in_pytorch(node: Any) -> str | None:
    name = name_of(node.target)
    is_wrapper = name.startswith("higher_order.") and name not in _CONTROL_FLOW
    if name not in translations() or is_wrapper:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        return "it draws random numbers" if is_random else "Ulna has no such operator"
    if _has_offset_in_an_input(node):
        return OFFSET_IN_AN_INPUT
    for example in tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)]):
        if isinstance(example, torch.Tensor):
            if example.device.type != "cpu":
                return f"it has a tensor on the device {example.device}"
            if example.dtype not in DTYPE_CODES or example.layout != torch.strided:
                return f"it has a tensor of {example.dtype}, {example.layout}"
            if example.is_neg():
                return "it has a tensor whose negation is pending"
    return None


def _has_offset_in_an_input(node: Any) -> bool:
    bodies = filter(None, map(_subgraph, node.all_input_nodes))
    if any(_has_offset_in_an_input(inner) for body in bodies for inner in body.graph.nodes):
        return True
    return has_storage_offset(node) and base_of(node.args[0]).op != "call_function"


def _is_static_tensor(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and all(type(n) is int for n in example.shape)


def _subgraph(node: Any) -> Any:
    """The module that a node names, such as a branch of `cond`, or None."""
    if node.op != "get_attr":
        return None
    found = operator.attrgetter(node.target)(node.graph.owning_module)
    return found if isinstance(found, fx.GraphModule) else None


def _is_contiguous(example: Any) -> bool:
    return order_of(example) == [*range(example.ndim)]


class _OuterGraph:
    def __init__(
        self,
        weights: Collection[Any],
        make_segment: SegmentMaker,
        mutations: Mapping[Any, Any],
        has_guarded_inputs: bool,
    ) -> None:
        self.graph, self._weights, self._make_segment = fx.Graph(), weights, make_segment
        self._mutations, self._has_guarded_inputs = mutations, has_guarded_inputs
        self._copies: dict[Any, Any] = {}

    def copy(self, nodes: Sequence[Any]) -> None:
        for node in nodes:
            self._copies[node] = self.graph.node_copy(node, self._copies.__getitem__)

    def add_segment(self, nodes: Sequence[Any]) -> None:
        replayed, results = _ends(nodes)
        if not any(isinstance(node.meta.get("val"), torch.Tensor) for node in results):
            self.copy(nodes)
            return
        inner, copies = fx.Graph(), {}
        members = set(nodes)
        read = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in members)
        subgraphs = [*filter(_subgraph, read)]
        weights = [x for x in read if x in self._weights and _is_static_tensor(x.meta.get("val"))]
        constants = {*weights, *subgraphs}
        others = [x for x in read if x not in constants]
        for node in weights:
            copies[node] = placeholder(inner, node.name, node.meta["val"])
        inputs = SegmentInputs(self.graph, inner)
        for node in others:
            is_guarded = self._has_guarded_inputs and node.op == "placeholder"
            copies[node] = inputs.add(node, self._copies[node], is_guarded)
        for node in (*subgraphs, *nodes):
            copies[node] = inner.node_copy(node, copies.__getitem__)
        orders = [permutation(node) for node in results]
        inner.output(
            [
                permuted(inner, copies[node], order, node.meta["val"].permute(order))
                if order
                else copies[node]
                for node, order in zip(results, orders, strict=True)
            ]
        )
        placeholders = inner.find_nodes(op="placeholder")
        in_place = {
            position: placeholders.index(copies[self._mutations[node]])
            for position, node in enumerate(results)
            if self._may_run_in_place(node, members, replayed)
        }
        module = fx.GraphModule({x.target: _subgraph(x) for x in subgraphs}, inner)
        run = self._make_segment(module, len(weights), in_place)
        operands = (tuple(map(self._copies.get, weights)), *inputs.arguments)
        call = self.graph.call_function(run, operands, name="ulna_segment")
        for position, (node, order) in enumerate(zip(results, orders, strict=True)):
            item = self.graph.call_function(operator.getitem, (call, position))
            self._copies[node] = permuted(self.graph, item, inverse(order)) if order else item
        self.copy(replayed)

    def _may_run_in_place(self, result: Any, members: set[Any], replayed: Sequence[Any]) -> bool:
        """Whether a result is a changed input, whose old contents only this segment reads."""
        if (changed := self._mutations.get(result)) is None:
            return False
        readers = [user for user in changed.users if ONLY_GIVES_LAYOUT not in user.meta]
        return (
            name_of(result.target) in _SCATTERS
            and bool(readers)
            and members.issuperset(readers)
            and changed not in map(base_of, replayed)
            and all(_is_contiguous(node.meta["val"]) for node in (result, changed))
        )


def _ends(nodes: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The nodes that PyTorch repeats after a segment, and those that the segment gives.

    Ulna's results are new, dense tensors. So PyTorch takes each view that has gaps or that shares
    its memory with another result or an input. It also does the arithmetic on numbers.
    """
    members = set(nodes)
    needed = {node for node in nodes if not members.issuperset(node.users)}
    while True:
        sharers = Counter(map(base_of, needed))
        replayed = {node for node in needed if _is_replayed(node, members, sharers)}
        operands = members.intersection(x for node in replayed for x in node.all_input_nodes)
        if operands <= needed:
            given = needed - replayed
            return [n for n in nodes if n in replayed], [n for n in nodes if n in given]
        needed |= operands


def _is_replayed(node: Any, members: Collection[Any], sharers: Mapping[Any, int]) -> bool:
    example = node.meta.get("val")
    if not is_view(node):
        return node.target is not operator.getitem and not isinstance(example, torch.Tensor)
    base = base_of(node)
    if base not in members or sharers[base] > 1 or not isinstance(example, torch.Tensor):
        return True
    # `as_strided` may read the base outside the view.
    if any(map(is_as_strided, node.users)):
        return True
    return order_of(example) is None or example_size(example.storage_offset()) != 0
