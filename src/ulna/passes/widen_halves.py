"""Compute a float16 or bfloat16 model in float32, treating 16 bits as a storage format only.

A value is rounded to 16 bits where the model casts it, outputs it or passes it to a subgraph, but
not between one layer and the next. So later passes and kernels see a float32 model.
"""

from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Op, Value
from ulna.ir.rewrite import Replacement, Uses, map_parameters, rewrite, with_operands
from ulna.ir.types import is_half
from ulna.ops.attention import Attention, WindowedAttention
from ulna.ops.elementwise import Bitcast, Cast, cast, widen
from ulna.ops.indexing import Scatter
from ulna.ops.kv_cache import CachedAttention
from ulna.ops.small_types import Encode

# The operands that these operators read in 16 bits themselves.
_KV_CACHES: dict[type[Op], tuple[int, ...]] = {
    Attention: (1, 2),
    WindowedAttention: (1, 2),
    CachedAttention: (3, 4),
}


def widen_halves(graph: Graph) -> Graph:
    unrounded: dict[Value, Value] = {}

    def rule(node: Node, uses: Uses) -> Replacement:
        op = map_parameters(node.op, Graph, widen_halves)
        if op is not node.op:
            return with_operands(node, node.inputs, op).outputs
        halves = [value for value in node.inputs if is_half(value.dtype)]
        if not halves or op.takes_quantized_types or isinstance(op, Cast | Bitcast | Encode):
            return None
        # Data movement is exact in 16 bits, and this keeps an embedding table at half the size.
        if op.copies_elements and not any(value in unrounded for value in halves):
            return None
        # Widening a KV cache would cost its whole capacity in every step.
        if isinstance(op, Scatter) and op.combine == "set" and node.inputs[0] not in unrounded:
            return None
        operands = [
            unrounded.get(x) or (x if n in _KV_CACHES.get(type(op), ()) else widen(x))
            for n, x in enumerate(node.inputs)
        ]
        wide = with_operands(node, operands).outputs
        pairs = zip(wide, node.outputs, strict=True)
        results = [cast(new, old.dtype) if is_half(old.dtype) else new for new, old in pairs]
        unrounded.update((x, new) for x, new in zip(results, wide, strict=True) if x is not new)
        return results

    return rewrite(graph, rule)
