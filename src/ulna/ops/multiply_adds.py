"""Counting multiply-adds (MACs) as the layers define them, whatever algorithm runs them."""

from __future__ import annotations

from collections import defaultdict

from ulna.ir.dims import Dim, product, symbol
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node
from ulna.ops.contraction import Conv, MatMul
from ulna.ops.control import If, Scan, While
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.host import DefineSizes, HostOp


def varying_nodes(graph: Graph) -> list[Node]:
    """The nodes that depend on an input or a state, and so are not folded into constants."""
    varying = set(graph.arguments)
    nodes = []
    for node in graph.nodes:
        if not node.inputs or not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            nodes.append(node)
    return nodes


def multiply_adds(graph: Graph) -> Dim:
    """The multiply-adds in one run's convolutions and matrix products. It may be symbolic."""
    return sum(map(node_multiply_adds, varying_nodes(graph)))


def layer_multiply_adds(graph: Graph) -> dict[int, int | None]:
    """Each layer's count, by its index: None where it depends on a dynamic size or on the data."""
    counts: dict[int, Dim] = defaultdict(int)
    for node in varying_nodes(graph):
        for layer in node.origin[-1:]:
            counts[layer.index] += node_multiply_adds(node)
    return {index: count if isinstance(count, int) else None for index, count in counts.items()}


def node_multiply_adds(node: Node) -> Dim:
    match node.op:
        case Conv():
            return node.output.type.size * product(node.inputs[1].shape[1:])
        case ConvTranspose():
            return product(node.inputs[0].shape[:-1]) * node.inputs[1].type.size
        case MatMul():
            return node.output.type.size * node.inputs[0].shape[-1]
        case Scan():
            return multiply_adds(node.op.body) * node.op.length
        case While():
            return (multiply_adds(node.op.condition) + multiply_adds(node.op.body)) * symbol(
                "turns"
            )
        case If():
            then, otherwise = multiply_adds(node.op.then), multiply_adds(node.op.otherwise)
            return then if then == otherwise else symbol("branch")
        case HostOp():
            return 0 if isinstance(node.op, DefineSizes) else symbol("hidden")
    if node.op.is_primitive or node.op.elementwise or node.op.takes_quantized_types:
        return 0
    return multiply_adds(Graph.trace(node.op.decompose, [x.type.real for x in node.inputs]))
