"""Rewrites for this backend alone: tiled operators, packed weights, and storage types."""

from __future__ import annotations

from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.prepare.bodies import absorb_constants
from ulna.backends.cpu.prepare.products import lower_products
from ulna.backends.cpu.prepare.storage import choose_storage
from ulna.ir.dims import is_static
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, constant
from ulna.ir.rewrite import Replacement, Uses, map_parameters, rewrite, with_operands
from ulna.ops.evaluation import evaluate_node


def prepare(graph: Graph, machine: Machine) -> Graph:
    def lower(node: Node, uses: Uses) -> Replacement:
        if map_parameters(node.op, Graph, lambda _: None) is node.op:
            result = lower_products(node, machine)
            operands = dict.fromkeys(value for value in node.inputs if value.data is None)
            return result and rewrite(Graph.between(operands, [result]), _pack).results
        node = absorb_constants(node)
        op = map_parameters(node.op, Graph, lambda body: prepare(body, machine))
        return with_operands(node, node.inputs, op).outputs

    return choose_storage(rewrite(graph, lower))


def _pack(node: Node, uses: Uses) -> Replacement:
    """Unlike constant folding, this goes ahead however much the padding adds."""
    operands = [value.data for value in node.inputs if value.data is not None]
    if len(operands) < len(node.inputs) or not node.op.is_primitive:
        return None
    if not is_static(node.output.shape):
        return None
    return constant(evaluate_node(node, operands)[0])
