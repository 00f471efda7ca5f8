"""Replace operators by their decompositions."""

from collections.abc import Callable

from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, as_tuple
from ulna.ir.rewrite import Replacement, Uses, map_parameters, rewrite, with_operands


def decompose(graph: Graph, keeps: Callable[[Node], bool]) -> Graph:
    """`graph`, bodies included, with all that `keeps` rejects decomposed as far as it goes."""

    def rule(node: Node, uses: Uses) -> Replacement:
        op = map_parameters(node.op, Graph, lambda body: decompose(body, keeps))
        if op is not node.op:
            return with_operands(node, node.inputs, op).outputs
        parts = None if keeps(node) else node.op.decompose(*node.inputs)
        if parts is None:
            return None
        return decompose(Graph.between(dict.fromkeys(node.inputs), as_tuple(parts)), keeps).results

    return rewrite(graph, rule)
