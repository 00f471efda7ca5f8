"""What a lowered graph is made of."""

from ulna.ir.graph import Graph
from ulna.ir.rewrite import map_parameters
from ulna.ir.types import is_float
from ulna.ops.contraction import Conv, MatMul
from ulna.ops.elementwise import Binary, Unary
from ulna.ops.reduction import Cumulative, Reduce
from ulna.options import Options
from ulna.passes.pipeline import optimize

_EXACT = {"add", "sub", "mul", "div", "min", "max", "sqrt", "abs", "neg", "sign"}
_EXACT |= {"floor", "ceil", "trunc", "round"}


def primitives(graph, rounding="nearest"):
    """Every node that a backend would be given, those in loops too."""
    found = []

    def gather(body):
        for node in body.nodes:
            found.append(node)
            map_parameters(node.op, Graph, gather)
        return body

    gather(optimize(graph, Options(rounding=rounding), lambda node: node.op.is_primitive))
    return found


def assert_reproducible(graph, rounding):
    """No float operation is one whose bits a backend may choose."""
    for node in primitives(graph, rounding):
        op = node.op
        if node.inputs and is_float(node.inputs[0].dtype):
            assert not isinstance(op, Conv | MatMul | Cumulative), node
            assert not isinstance(op, Reduce) or op.function in ("min", "max"), node
            assert not isinstance(op, Unary | Binary) or op.function in _EXACT, node
