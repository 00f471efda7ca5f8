"""Common subexpression elimination (CSE): merge nodes with the same operator and operands."""

from collections.abc import Hashable

from ulna.ir.nodes import Node, Op, Value
from ulna.ir.rewrite import Replacement, Uses
from ulna.ops.host import HostOp
from ulna.passes.rules import Rewrite, on

# Constants of up to this many bytes are compared by content, and larger ones by identity.
_SMALL = 256


def duplicate_merging() -> Rewrite:
    """Make the rewrite, which keeps state for one sweep.

    It must be the last in its list, so that no other rewrite replaces a node that it has recorded.
    """
    seen: dict[Hashable, Node] = {}

    @on(Op)
    def merge_duplicates(op: Op, node: Node, uses: Uses) -> Replacement:
        if isinstance(op, HostOp):
            return None
        encodings = tuple(value.type.quantization for value in node.outputs)
        first = seen.setdefault((op, encodings, *map(_identity, node.inputs)), node)
        # 0.0 and -0.0 are equal as parameters, but give different results.
        if first is node or repr(first.op) != repr(op):
            return None
        uses.absorb(first, node)
        return first.outputs

    return merge_duplicates


def _identity(value: Value) -> Hashable:
    data = value.data
    return value if data is None or data.nbytes > _SMALL else (value.type, data.tobytes())
