"""Rewrites for this backend alone: tiled operators, packed weights, and storage types."""

from __future__ import annotations

from ulna.backends.codegen.packing import with_weights_packed
from ulna.backends.codegen.scatters import may_sum_many
from ulna.backends.cpu.lowering.coded import lower_coded
from ulna.backends.cpu.lowering.columns import lower_column_reduction
from ulna.backends.cpu.lowering.products import lower_products
from ulna.backends.cpu.lowering.rescales import lower_rescale
from ulna.backends.cpu.lowering.storage import choose_storage
from ulna.backends.cpu.machine import Machine
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value
from ulna.ir.rewrite import Replacement, Uses, map_parameters, parameters, rewrite, with_operands
from ulna.ir.types import FLOAT64
from ulna.ops.elementwise import cast


def prepare(graph: Graph, machine: Machine) -> Graph:
    def lower(node: Node, uses: Uses) -> Replacement:
        if not parameters(node.op, Graph):
            result = (
                lower_products(node, machine)
                or lower_coded(node, machine.isa)
                or lower_column_reduction(node)
                or lower_rescale(node)
                or _scatter_in_float64(node)
            )
            return result and with_weights_packed(node, result)
        op = map_parameters(node.op, Graph, lambda body: prepare(body, machine))
        return with_operands(node, node.inputs, op).outputs

    return choose_storage(rewrite(graph, lower))


def _scatter_in_float64(node: Node) -> Value | None:
    """Sums in memory cannot be blocked, so long ones are made in a wider type."""
    if not may_sum_many(node):
        return None
    x, updates, *indices = node.inputs
    return cast(node.op(cast(x, FLOAT64), cast(updates, FLOAT64), *indices), x.dtype)
