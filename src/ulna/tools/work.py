"""How much arithmetic a graph asks for."""

from __future__ import annotations

from ulna.ir.dims import Dim, maximum, product
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node
from ulna.ops.contraction import Conv, MatMul
from ulna.ops.control import If, Scan, While
from ulna.ops.conv_transpose import ConvTranspose


def multiply_adds(graph: Graph) -> Dim:
    """Those of its convolutions and matrix products, as written. A `While` counts one turn."""
    return sum(map(node_multiply_adds, graph.nodes))


def node_multiply_adds(node: Node) -> Dim:
    match node.op:
        case Conv():
            return node.output.type.size * product(node.inputs[1].shape[1:])
        case ConvTranspose():
            return product(node.inputs[0].shape[:-1]) * node.inputs[1].type.size
        case MatMul():
            return node.output.type.size * node.inputs[0].shape[-1]
        case If() | While() | Scan():
            bodies = (part for part in vars(node.op).values() if isinstance(part, Graph))
            turns = node.op.length if isinstance(node.op, Scan) else 1
            return maximum(*map(multiply_adds, bodies)) * turns
    if node.op.is_primitive or node.op.elementwise or node.op.sees_storage:
        return 0
    return multiply_adds(Graph.trace(node.op.decompose, [x.type.real for x in node.inputs]))
