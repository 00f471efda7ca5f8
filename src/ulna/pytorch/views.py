"""The nodes of an FX graph that are views of other tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from ulna.pytorch.strides import aten, has_gaps

# The key in a node's `meta` that marks a result of which the caller reads no element.
ONLY_GIVES_LAYOUT = "ulna_only_gives_layout"


def is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    # The schema of `_unsafe_view` hides that it is one.
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def base_of(node: Any) -> Any:
    while is_view(node):
        node = node.args[0]
    return node


def with_own_views(segment: Sequence[Any], runs_in_ulna: Callable[[Any], bool]) -> list[Any]:
    """A segment's nodes, with copies of the earlier views that it reads and that have gaps.

    Such a view would be copied on its way into the segment, whereas its base passes in place.
    """
    members, nodes = set(segment), list[Any]()
    copies: dict[Any, Any] = {}

    def copy_of(node: Any) -> Any:
        if node not in copies and is_view(node) and runs_in_ulna(node):
            copies[node] = node.graph.node_copy(node, copy_of)
            nodes.append(copies[node])
        return copies.get(node, node)

    for user in segment:
        with user.graph.inserting_before(user):
            for operand in user.all_input_nodes:
                if operand not in members and has_gaps(operand.meta.get("val")):
                    user.replace_input_with(operand, copy_of(operand))
        nodes.append(user)
    return nodes
