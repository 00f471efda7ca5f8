"""Dequantize, an operator, and Quantize become the operator on quantized tensors.

Dequantizing moves down, past operators that only pick elements. Quantizing then looks up, past
those and past clamps, for an operator whose operands are all dequantized.
"""

from __future__ import annotations

import numpy as np

from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Op, Value
from ulna.ir.rewrite import Replacement, Uses, inline
from ulna.ir.types import FLOAT32, Quantization, dequantize_array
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
from ulna.passes.rules import CONTRACTIONS, on

# How many clamps and movements quantizing looks past.
_MOST_PASSED = 32


def _encoded(value: Value) -> Value | None:
    """The quantized tensor that `value` is the real numbers of."""
    source = value.made_by(Convert)
    return source[1][0] if source and source[1][0].quantization and not value.quantization else None


def _only_picks(op: Op) -> bool:
    if isinstance(op, Pool):
        return op.function == "max"
    if isinstance(op, Pad):
        return op.value == 0
    return isinstance(op, Concat | Gather | Rearrangement | Reshape | Slice | Transpose)


@on(Concat, Gather, Pad, Pool, Rearrangement, Reshape, Slice, Transpose)
def sink_dequantize(op: Op, node: Node, uses: Uses) -> Replacement:
    first = _encoded(node.inputs[0])
    if not first or node.is_quantized or not _only_picks(op):
        return None
    operands = [_encoded(value) or value for value in node.inputs]
    reals = [value for value in operands if value.type.real.dtype == FLOAT32]
    if any(value.quantization != first.quantization for value in reals):
        return None
    if isinstance(op, Pool) and first.quantization and first.quantization.axis is not None:
        return None
    results = op.apply(operands).outputs
    return [dequantize(value) for value in results] if results[0].quantization else None


@on(*CONTRACTIONS)
def multiply_integers(op: Op, node: Node, uses: Uses) -> Replacement:
    """A product of two quantized tensors is worth doing on integers even for a float result."""
    if node.is_quantized or not all(map(_encoded, node.inputs[:2])):
        return None
    return op(*(_encoded(value) or value for value in node.inputs))


@on(Convert)
def fuse_quantize(op: Convert, node: Node, uses: Uses) -> Replacement:
    (real,), target = node.inputs, node.output.quantization
    if target is None or target.axis is not None or not target.scale or real.quantization:
        return None
    return _computed_as(real, target, uses, _MOST_PASSED)


def _computed_as(real: Value, target: Quantization, uses: Uses, depth: int) -> Value | None:
    """`real` quantized to `target` with no float tensor on the way, if that can be done."""
    if encoded := _encoded(real):
        is_same = encoded.quantization == target
        return encoded if is_same else Convert(through_floats=True)(encoded, quantization=target)
    node = real.node
    if not node or not uses.once(real) or len(node.outputs) > 1 or node.op.takes_quantized_types:
        return None
    if isinstance(node.op, Clamp | Reshape | Transpose) and not node.is_quantized:
        inner = _computed_as(node.inputs[0], target, uses, depth - 1) if depth else None
        return inner and _on_grid(node.op, target)(inner)
    operands = [_encoded(value) or value for value in node.inputs]
    reals = [v for v in operands if v.type.real.dtype == FLOAT32 and v.data is None]
    if not reals or not all(value.quantization for value in reals):
        return None
    op = Binary(node.op.function, through_floats=True) if isinstance(node.op, Binary) else node.op
    return op(*operands, quantization=target)


def _on_grid(op: Op, target: Quantization) -> Op:
    """Rounding keeps order, so a clamp can follow it, with its bounds rounded the same way."""
    if not isinstance(op, Clamp):
        return op
    with np.errstate(over="ignore"):
        steps = np.rint(np.array([op.low, op.high], FLOAT32) / np.float32(target.scale))
    return Clamp(*(step * target.scale for step in steps.tolist()))


@on(Convert)
def tabulate_floats(op: Convert, node: Node, uses: Uses) -> Replacement:
    """A float function of one dequantized tensor, quantized again, becomes a table of its bits."""
    (real,), target = node.inputs, node.output.quantization
    source = None if real.quantization or not is_8_or_16_bit(target) else _only_source(real)
    encoded = source and _encoded(source)
    if not source or not encoded or not is_8_or_16_bit(encoded.quantization):
        return None
    if encoded.shape != real.shape:
        return None
    assert encoded.quantization
    reals = dequantize_array(every_value(encoded.dtype), encoded.quantization)
    function = Graph.between([source], [real])

    def stored_results(x: Value) -> Value:
        chain = Graph.between([x], inline(function, [x]))
        return to_stored(with_litert_floats(chain).results[0], target, "reference")

    table = evaluate_function(stored_results, reals).ravel()
    return reinterpreted(look_up(reinterpreted(encoded, None), table), target)


def _only_source(real: Value) -> Value | None:
    """The dequantized tensor from which elementwise nodes and scalars alone compute `real`."""
    sources, pending = set(), [real]
    for _ in range(_MOST_PASSED):
        value = pending.pop()
        if _encoded(value):
            sources.add(value)
        elif value.node and value.node.op.elementwise and not value.node.is_quantized:
            pending += value.node.inputs
        elif value.data is None or value.data.size != 1:
            return None
        if not pending:
            return sources.pop() if len(sources) == 1 else None
    return None


QDQ_FUSIONS = (sink_dequantize, multiply_integers, fuse_quantize)
# These keep the bits that reference rounding gives the float operators as they are written.
EXACT_QDQ_FUSIONS = (sink_dequantize, tabulate_floats)
