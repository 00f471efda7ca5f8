"""Nodes that apply one operator to the same operands become one."""

from collections.abc import Hashable

from ulna.ir.nodes import Node, Op, Value
from ulna.ir.rewrite import Replacement, Uses
from ulna.ops.host import HostOp
from ulna.passes.rules import Rewrite, on

# Constants of up to this many bytes are the same if their contents are.
_SMALL = 256


def duplicate_merging() -> Rewrite:
    """The rewrite, for one sweep. It must come last, so that the nodes it remembers are final."""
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
