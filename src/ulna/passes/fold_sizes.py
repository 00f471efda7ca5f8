"""Fold arithmetic on symbolic sizes to a constant, where the result is the same for all sizes."""

from ulna.ir.nodes import Node, Op, Value
from ulna.ir.rewrite import Replacement, Uses
from ulna.ops.elementwise import Size
from ulna.ops.known import known
from ulna.passes.rules import Rewrite, on

_LONGEST_SHAPE = 64


def size_folding() -> Rewrite:
    """Make the rewrite. It keeps state, so each sweep over a graph needs a new one."""
    from_sizes: set[Value] = set()

    @on(Op)
    def fold_sizes(op: Op, node: Node, uses: Uses) -> Replacement:
        if not isinstance(op, Size) and from_sizes.isdisjoint(node.inputs):
            return None
        if len(node.outputs) > 1 or any(
            v.data is None and v not in from_sizes for v in node.inputs
        ):
            return None
        size = node.output.type.size
        array = known(node.output) if isinstance(size, int) and size <= _LONGEST_SHAPE else None
        if array is None:
            return None
        if array.dtype != object:
            return Value(node.output.type, data=array)
        from_sizes.add(node.output)
        return None

    return fold_sizes
