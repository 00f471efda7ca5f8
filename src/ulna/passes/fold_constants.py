"""Compute at load time what does not depend on the inputs."""

from ulna.ir.dims import Expr, is_static
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, constant
from ulna.ir.rewrite import Replacement, Uses, map_parameters
from ulna.ops.control import While
from ulna.ops.evaluation import evaluate_node
from ulna.ops.host import HostOp

# A result may outgrow its operands by this many elements; past that it is cheaper to compute.
_GROWTH = 1 << 16


def fold_constants(node: Node, uses: Uses) -> Replacement:
    operands = [value.data for value in node.inputs if value.data is not None]
    if len(operands) < len(node.inputs) or node.is_quantized:
        return None
    if isinstance(node.op, HostOp | While) or not all(is_static(v.shape) for v in node.outputs):
        return None
    if map_parameters(node.op, (Expr, Graph), lambda _: None) is not node.op:
        return None
    if sum(int(v.type.size) for v in node.outputs) > 4 * sum(x.size for x in operands) + _GROWTH:
        return None
    return [constant(array) for array in evaluate_node(node, operands)]
