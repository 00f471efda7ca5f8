"""Put a control-flow node's constant operands inside its bodies, where weights can be packed."""

from __future__ import annotations

from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value
from ulna.ir.rewrite import inline, map_parameters
from ulna.ops.control import If, Scan, While


def absorb_constants(node: Node) -> Node:
    op = node.op
    assert isinstance(op, If | While | Scan)
    flags = node.inputs[:1] if isinstance(op, If) else ()
    operands = node.inputs[len(flags) :]
    changing = 0
    if not isinstance(op, If):
        changing = op.carries + op.scanned if isinstance(op, Scan) else len(op.body.results)
    fixed = {n: x for n, x in enumerate(operands) if n >= changing and x.data is not None}
    if not fixed:
        return node

    def absorb(body: Graph) -> Graph:
        arguments = [fixed.get(n, Value(value.type)) for n, value in enumerate(body.arguments)]
        return Graph.between((x for x in arguments if x.data is None), inline(body, arguments))

    kept = [x for n, x in enumerate(operands) if n not in fixed]
    made: Node = map_parameters(op, Graph, absorb).apply([*flags, *kept])
    return made
