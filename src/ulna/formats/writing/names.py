"""Unique names for a file's tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value


class Names:
    """Hands out names that differ from each other, and from those that are `reserved`."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)
        self._uses = Counter[str]()

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted]}"
        self._taken.add(name)
        return name

    def of_results(self, graph: Graph, named: Iterable[Value]) -> dict[Value, str]:
        """Names for the nodes' results that are not `named` yet, after the source model's tensors.

        Of the nodes that do one layer's work, the last gets the name of that layer's result.
        """
        names: dict[Value, str] = {}
        skipped, finished = set(named), set()
        for node in reversed(graph.nodes):
            layer = node.origin[-1] if node.origin else None
            own = layer.outputs if layer and layer not in finished else ()
            finished.add(layer)
            for n, value in enumerate(node.outputs):
                if value not in skipped:
                    is_own = len(own) == len(node.outputs)
                    names[value] = self.unique(own[n] if is_own else node_name(node))
        return names


def node_name(node: Node) -> str:
    return f"{node.origin[-1].name}/{node.op.name}" if node.origin else node.op.name
