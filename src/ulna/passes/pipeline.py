"""The order of the rewrites."""

from collections.abc import Callable, Sequence

from ulna.ir.graph import Graph
from ulna.ir.nodes import Node
from ulna.ir.rewrite import Rule, rewrite
from ulna.options import Options
from ulna.passes.decompose import decompose
from ulna.passes.fold_constants import fold_constants
from ulna.passes.quantization import lower_quantization

RULES: Sequence[Rule] = (fold_constants,)


def simplify(graph: Graph) -> Graph:
    """Apply the rewrites until none has anything left to do."""
    while True:
        before = graph
        for rule in RULES:
            graph = rewrite(graph, rule)
        if graph is before:
            return graph


def optimize(graph: Graph, options: Options, keeps: Callable[[Node], bool]) -> Graph:
    """A graph with no quantized types, in which all that `keeps` rejects is a primitive."""
    lowered = lower_quantization(simplify(graph), options.rounding)
    return simplify(decompose(simplify(lowered), keeps))
