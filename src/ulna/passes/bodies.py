"""Passes and rewrites for the subgraphs, or bodies, of `If`, `While` and `Scan`."""

from collections.abc import Callable

from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Op, Value
from ulna.ir.rewrite import Replacement, Uses, inline, map_parameters, parameters, with_operands
from ulna.ops.control import If, Scan, While
from ulna.passes.rules import on

_CONTROL = (If, While, Scan)


def operators_in(graph: Graph) -> set[type[Op]]:
    """The operator classes that occur in `graph` and in its bodies."""
    kinds = {type(node.op) for node in graph.nodes}
    for node in graph.nodes if kinds.intersection(_CONTROL) else ():
        kinds.update(*map(operators_in, parameters(node.op, Graph)))
    return kinds


def with_bodies(
    node: Node, function: Callable[[Graph], Graph], finished: set[Graph]
) -> tuple[Value, ...] | None:
    """Apply `function` to the bodies of `node`. Returns the new results, or None if none changed.

    `finished` collects the graphs that `function` has returned, so that none is processed twice.
    The graphs of host operators are skipped, since they are optimized when the host runs them.
    """
    if not isinstance(node.op, _CONTROL):
        return None

    def finish(body: Graph) -> Graph:
        body = body if body in finished else function(body)
        finished.add(body)
        return body

    op = map_parameters(node.op, Graph, finish)
    return None if op is node.op else with_operands(node, node.inputs, op).outputs


@on(If)
def take_constant_branch(op: If, node: Node, uses: Uses) -> Replacement:
    flag, *arguments = node.inputs
    return None if flag.data is None else inline(op.then if flag.data else op.otherwise, arguments)


@on(*_CONTROL)
def bind_constants(op: If | While | Scan, node: Node, uses: Uses) -> Replacement:
    """Move loop-invariant constant operands into the bodies, where weights can be packed."""
    flags = node.inputs[: isinstance(op, If)]
    operands = node.inputs[len(flags) :]
    varying = op.carries + op.scanned if isinstance(op, Scan) else 0
    varying = len(op.body.results) if isinstance(op, While) else varying
    bound = {n for n, value in enumerate(operands) if n >= varying and value.data is not None}
    if not bound:
        return None

    def bind(body: Graph) -> Graph:
        given = [operands[n] if n in bound else Value(v.type) for n, v in enumerate(body.arguments)]
        return Graph.between([v for v in given if v.data is None], inline(body, given))

    rest = [value for n, value in enumerate(operands) if n not in bound]
    return with_operands(node, [*flags, *rest], map_parameters(op, Graph, bind)).outputs
