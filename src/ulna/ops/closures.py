"""Closure conversion: turning the outer values that a loop body or branch reads into arguments."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value
from ulna.ir.rewrite import detach


def captured_by(results: Sequence[Value], arguments: Sequence[Value], first: int) -> list[Value]:
    """The outer values that a body reads, apart from constants and its own `arguments`.

    The body consists of the nodes behind `results` whose serial is at least `first`.
    """
    captured: dict[Value, None] = {}
    visited: set[Node] = set()
    pending = list(reversed(results))
    while pending:
        value = pending.pop()
        if value.node and value.node.serial >= first:
            pending += () if value.node in visited else reversed(value.node.inputs)
            visited.add(value.node)
        elif value.data is None and value not in arguments:
            captured[value] = None
    return list(captured)


def closed(
    arguments: Sequence[Value], results: Sequence[Value], definitions: Sequence[Value] = ()
) -> Graph:
    """The graph from `arguments` to `results`, detached from the graph around it."""
    ends = Graph.between(arguments, results)
    return detach(Graph(ends.inputs, ends.outputs, definitions=tuple(definitions)))
