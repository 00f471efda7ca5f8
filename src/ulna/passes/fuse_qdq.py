"""QDQ fusion: Dequantize, an operator and Quantize become that operator on quantized tensors.

First each Dequantize sinks toward the outputs, past operators that only copy elements. Then each
Quantize looks back, past reshapes, transposes and clamps, for an operator whose operands are all
dequantized, and fuses with it.
"""

from __future__ import annotations

import numpy as np

from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Op, Value
from ulna.ir.rewrite import Replacement, Uses, inline
from ulna.ir.types import FLOAT32, Quantization, dequantize_array
from ulna.ops.activations import Swish
from ulna.ops.elementwise import Binary, Clamp
from ulna.ops.indexing import Gather
from ulna.ops.movement import Concat, Pad, Reshape, Slice, Transpose
from ulna.ops.pooling import Pool
from ulna.ops.quantized import Convert, dequantize, reinterpreted
from ulna.ops.rearrange import Rearrangement
from ulna.passes.litert_floats import with_litert_floats
from ulna.passes.quantization.conversion import to_stored
from ulna.passes.quantization.site import is_8_or_16_bit
from ulna.passes.quantization.tables import evaluate_function, every_value, look_up
from ulna.passes.recognise_activations import match_swish
from ulna.passes.rules import CONTRACTIONS, on

# The most nodes to look back through from a Quantize.
_MOST_NODES = 32


def _quantized_source(value: Value) -> Value | None:
    """The quantized tensor, if `value` is the result of dequantizing one."""
    source = value.made_by(Convert)
    return source[1][0] if source and source[1][0].quantization and not value.quantization else None


def _only_copies(op: Op) -> bool:
    if isinstance(op, Pool):
        return op.function == "max"
    if isinstance(op, Pad):
        return op.value == 0
    return isinstance(op, Concat | Gather | Rearrangement | Reshape | Slice | Transpose)


@on(Concat, Gather, Pad, Pool, Rearrangement, Reshape, Slice, Transpose)
def sink_dequantize(op: Op, node: Node, uses: Uses) -> Replacement:
    first = _quantized_source(node.inputs[0])
    if not first or node.is_quantized or not _only_copies(op):
        return None
    operands = [_quantized_source(value) or value for value in node.inputs]
    reals = [value for value in operands if value.type.real.dtype == FLOAT32]
    if any(value.quantization != first.quantization for value in reals):
        return None
    if isinstance(op, Pool) and first.quantization and first.quantization.axis is not None:
        return None
    results = op.apply(operands).outputs
    return [dequantize(value) for value in results] if results[0].quantization else None


@on(*CONTRACTIONS)
def fuse_dequantized_operands(op: Op, node: Node, uses: Uses) -> Replacement:
    """Multiply two quantized tensors on integers, which pays even if the result is a float."""
    if node.is_quantized or not all(map(_quantized_source, node.inputs[:2])):
        return None
    return op(*(_quantized_source(value) or value for value in node.inputs))


@on(Convert)
def fuse_quantize(op: Convert, node: Node, uses: Uses) -> Replacement:
    (real,), target = node.inputs, node.output.quantization
    if target is None or target.axis is not None or not target.scale or real.quantization:
        return None
    return _fuse_into(real, target, uses, _MOST_NODES)


def _fuse_into(real: Value, target: Quantization, uses: Uses, depth: int) -> Value | None:
    """`real` computed directly in `target`, or None if that would need a float tensor."""
    if quantized := _quantized_source(real):
        is_same = quantized.quantization == target
        return (
            quantized if is_same else Convert(through_floats=True)(quantized, quantization=target)
        )
    node = real.node
    if not node or not uses.once(real) or len(node.outputs) > 1 or node.op.takes_quantized_types:
        return None
    if isinstance(node.op, Clamp | Reshape | Transpose) and not node.is_quantized:
        inner = _fuse_into(node.inputs[0], target, uses, depth - 1) if depth else None
        return inner and _after_rounding(node.op, target)(inner)
    if (x := match_swish(real)) and (quantized := _quantized_source(x)):
        return Swish()(quantized, quantization=target)
    operands = [_quantized_source(value) or value for value in node.inputs]
    reals = [v for v in operands if v.type.real.dtype == FLOAT32 and v.data is None]
    if not reals or not all(value.quantization for value in reals):
        return None
    op = Binary(node.op.function, through_floats=True) if isinstance(node.op, Binary) else node.op
    return op(*operands, quantization=target)


def _after_rounding(op: Op, target: Quantization) -> Op:
    """`op`, for use after quantizing to `target` and not before it.

    Rounding is monotonic, so a clamp can move after it if its bounds are rounded the same way.
    """
    if not isinstance(op, Clamp):
        return op
    with np.errstate(over="ignore"):
        steps = np.rint(np.array([op.low, op.high], FLOAT32) / np.float32(target.scale))
    return Clamp(*(step * target.scale for step in steps.tolist()))


@on(Convert)
def floats_as_lookup_table(op: Convert, node: Node, uses: Uses) -> Replacement:
    """Replace Dequantize, an elementwise function and Quantize by a bit-exact lookup table."""
    (real,), target = node.inputs, node.output.quantization
    source = None if real.quantization or not is_8_or_16_bit(target) else _only_source(real)
    quantized = source and _quantized_source(source)
    if not source or not quantized or not is_8_or_16_bit(quantized.quantization):
        return None
    if quantized.shape != real.shape:
        return None
    assert quantized.quantization
    reals = dequantize_array(every_value(quantized.dtype), quantized.quantization)
    function = Graph.between([source], [real])

    def stored_results(x: Value) -> Value:
        chain = Graph.between([x], inline(function, [x]))
        return to_stored(with_litert_floats(chain).results[0], target, "reference")

    table = evaluate_function(stored_results, reals).ravel()
    return reinterpreted(look_up(reinterpreted(quantized, None), table), target)


def _only_source(real: Value) -> Value | None:
    """The one dequantized tensor that `real` is an elementwise function of, apart from scalars."""
    sources, pending = set(), [real]
    for _ in range(_MOST_NODES):
        value = pending.pop()
        if _quantized_source(value):
            sources.add(value)
        elif value.node and value.node.op.elementwise and not value.node.is_quantized:
            pending += value.node.inputs
        elif value.data is None or value.data.size != 1:
            return None
        if not pending:
            return sources.pop() if len(sources) == 1 else None
    return None


QDQ_FUSIONS = (sink_dequantize, fuse_dequantized_operands, fuse_quantize)
# These fusions do not change the bits that reference rounding gives for the unfused operators.
EXACT_QDQ_FUSIONS = (sink_dequantize, floats_as_lookup_table)
