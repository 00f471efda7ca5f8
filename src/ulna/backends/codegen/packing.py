"""Packing is spelled out in ordinary operators. For stored weights they are run at load time."""

from __future__ import annotations

from ulna.ir.dims import is_static, static
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value, constant
from ulna.ir.rewrite import Replacement, Uses, rewrite
from ulna.limits import check_array
from ulna.memory.spill import spilled
from ulna.ops.evaluation import evaluate_node


def with_weights_packed(node: Node, result: Value) -> Replacement:
    """`result`, which replaces `node`, with all that its constant operands decide computed."""
    operands = dict.fromkeys(value for value in node.inputs if value.data is None)
    packed = rewrite(Graph.between(operands, [result]), _pack)
    for value in packed.readers:
        if value.data is not None and value not in node.inputs:
            value.data = spilled(value.data)
    return packed.results


def _pack(node: Node, uses: Uses) -> Replacement:
    """Unlike constant folding, this goes ahead however much the padding adds."""
    operands = [value.data for value in node.inputs if value.data is not None]
    if len(operands) < len(node.inputs) or not node.op.is_primitive:
        return None
    if not is_static(node.output.shape):
        return None
    check_array(static(node.output.shape), node.output.dtype.itemsize)
    return constant(evaluate_node(node, operands)[0])
