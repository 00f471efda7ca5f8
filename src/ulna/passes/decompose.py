"""Replace operators by their decompositions."""

from collections.abc import Callable

from ulna.ir.graph import Graph
from ulna.ir.nodes import Node
from ulna.ir.rewrite import Replacement, Uses, rewrite
from ulna.passes.bodies import with_bodies


def decompose(graph: Graph, keeps: Callable[[Node], bool]) -> Graph:
    """Decompose each node that `keeps` rejects, repeatedly, in `graph` and in its bodies."""
    finished: set[Graph] = set()

    def rule(node: Node, uses: Uses) -> Replacement:
        if results := with_bodies(node, lambda body: decompose(body, keeps), finished):
            return results
        return None if keeps(node) else node.op.decompose(*node.inputs)

    return rewrite(graph, rule, revisit=True)
