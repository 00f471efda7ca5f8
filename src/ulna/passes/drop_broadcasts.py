"""Remove a `Broadcast` that feeds an elementwise node, which broadcasts implicitly."""

from ulna.ir.nodes import Node, Op, Value, constant
from ulna.ir.rewrite import Replacement, Uses, with_operands
from ulna.ops.movement import Broadcast, broadcast_to
from ulna.passes.rules import constant_data, match_producer, on


@on(Op)
def drop_broadcasts(op: Op, node: Node, uses: Uses) -> Replacement:
    """Compute on the operands before they are broadcast, and broadcast the result if needed."""
    if not op.elementwise:
        return None
    operands = tuple(map(_before_broadcast, node.inputs))
    quantization = node.output.quantization
    if operands == node.inputs or (quantization and quantization.axis is not None):
        return None
    return broadcast_to(with_operands(node, operands).output, node.output.shape)


def _before_broadcast(value: Value) -> Value:
    if made := match_producer(value, Broadcast):
        op, operand = made
        return value if op.run_time_axes(operand.shape) else operand
    data = constant_data(value)
    if data is None or 0 not in data.strides or not data.size:
        return value
    # A constant-folded `Broadcast` is a NumPy view with strides of zero.
    distinct = data[tuple(slice(None if stride else 1) for stride in data.strides)]
    return value if distinct.shape == data.shape else constant(distinct)
