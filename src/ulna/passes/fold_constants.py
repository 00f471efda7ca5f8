"""Constant folding: compute at load time what does not depend on the inputs."""

import numpy as np

from ulna.errors import InputError
from ulna.ir.dims import Expr, is_static, static
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Op, Value
from ulna.ir.rewrite import Replacement, Uses, parameters
from ulna.limits import spend_memory
from ulna.memory.spill import spilled
from ulna.ops.evaluation import evaluate
from ulna.ops.host import HostOp
from ulna.ops.movement import Broadcast, Reshape, Slice, Transpose
from ulna.ops.packing import Unpack
from ulna.ops.quantized import Reinterpret
from ulna.passes.rules import on, preserves_quantization

# A folded result may have this many elements more than four times its operands'. A larger one is
# cheaper to compute at run time than to store.
_GROWTH = 1 << 16
# How many unfolded broadcasts, reshapes and slices to look through for a constant.
_MOST_UNFOLDED = 3


@on(Op)
def fold_constants(op: Op, node: Node, uses: Uses) -> Replacement:
    for value in node.inputs:
        if not _is_constant(value, _MOST_UNFOLDED):
            return None
    if isinstance(op, HostOp) or (node.is_quantized and not _moves_stored_numbers(node)):
        return None
    # Unpacking weights in one step frees its large intermediates at once.
    if not op.is_primitive and not isinstance(op, Unpack):
        return op.decompose(*node.inputs)
    graph = Graph.between([], node.outputs)
    if any(parameters(n.op, (Expr, Graph)) for n in graph.nodes):
        return None
    stored = sum(value.data.size for value in graph.readers if value.data is not None)
    if any(int(v.type.size) > 4 * stored + _GROWTH for n in graph.nodes for v in n.outputs):
        return None
    # One fold cannot grow a constant much, but a chain of them can double it again and again.
    largest = max((int(value.type.nbytes) for value in node.inputs), default=0)
    spend_memory(growth := max(sum(int(value.type.nbytes) for value in node.outputs) - largest, 0))
    try:
        arrays = evaluate(graph, [])
    except InputError:
        return None  # A bad index is an error only if a run reaches it.
    arrays = [*map(spilled, arrays)] if growth else arrays
    return [Value(v.type, data=array) for v, array in zip(node.outputs, arrays, strict=True)]


def _is_constant(value: Value, depth: int) -> bool:
    """Whether `value` is a constant, or a broadcast of one that was too large to fold.

    The scales of block-quantized weights are an example of the latter.
    """
    node = value.node
    if node is None or not depth or not isinstance(node.op, (Broadcast, Reshape, Slice)):
        return value.data is not None
    return not node.is_quantized and _is_constant(node.inputs[0], depth - 1)


def _moves_stored_numbers(node: Node) -> bool:
    if isinstance(node.op, Reshape | Transpose):
        kept = node.op.inherited_quantization(node.inputs[0].type)
        return preserves_quantization(node) or (
            kept is not None and kept == node.output.quantization
        )
    return isinstance(node.op, Reinterpret)


@on(Op)
def fold_empty(op: Op, node: Node, uses: Uses) -> Replacement:
    """Replace a tensor that has no elements by a constant."""
    if 0 not in node.outputs[0].type.shape or isinstance(op, HostOp):
        return None
    if not all(is_static(value.shape) and 0 in value.shape for value in node.outputs):
        return None
    return [Value(v.type, data=np.empty(static(v.shape), v.dtype)) for v in node.outputs]
