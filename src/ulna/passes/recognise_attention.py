"""Recognize attention that is written out as `softmax(query @ key.T * scale + mask) @ value`."""

from ulna.ir.nodes import Node, Value
from ulna.ir.rewrite import Replacement, Uses
from ulna.ir.types import FLOAT32
from ulna.ops.attention import Attention
from ulna.ops.contraction import MatMul
from ulna.ops.elementwise import Compare, Select
from ulna.ops.movement import transpose
from ulna.ops.normalization import Softmax
from ulna.passes.rules import applied, both_orders, match_producer, match_scaling, on, splat_value


@on(MatMul)
def recognise_attention(op: MatMul, node: Node, uses: Uses) -> Replacement:
    operands = _factors(node.output)
    if not operands:
        return None
    guarded, value = operands
    weights = _without_nan_guard(guarded)
    softmax = match_producer(weights, Softmax)
    if not softmax or softmax[0] != Softmax(3):
        return None
    scores = softmax[1]
    candidates = [(scores, []), *((a, [b]) for a, b in both_orders(applied(scores, "add")))]
    for unmasked, masks in candidates:
        products, scale = match_scaling(unmasked) or (unmasked, 1.0)
        pair = _factors(products)
        alone = all(map(uses.once, (guarded, scores, unmasked, products)))
        if pair and alone and products.shape == scores.shape:
            # In the written-out formula, a query whose keys are all masked gives NaN.
            attention = Attention(
                scale, zero_masked_rows=False, zero_nan_weights=weights is not guarded
            )
            return attention(pair[0], transpose(pair[1], (0, 1, 3, 2)), value, *masks)
    return None


def _without_nan_guard(weights: Value) -> Value:
    """The `x` of `where(x != x, 0, x)`, as PyTorch exports it, or else `weights`."""
    if choice := weights.made_by(Select):
        condition, chosen, x = choice[1]
        is_nan = condition.made_by(Compare) == (Compare("not_equal"), (x, x))
        if is_nan and splat_value(chosen) == 0 and x.type == weights.type:
            return x
    return weights


def _factors(value: Value) -> tuple[Value, Value] | None:
    """The operands of a plain float product of two tensors that have the same batch and heads."""
    node = value.node
    if not node or node.op != MatMul() or len(node.inputs) != 2 or node.is_quantized:
        return None
    a, b = node.inputs
    fits = a.dtype == FLOAT32 and a.rank == b.rank == 4 and a.shape[:2] == b.shape[:2]
    return (a, b) if fits else None
