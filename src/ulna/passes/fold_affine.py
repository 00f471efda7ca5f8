"""Constant factors and offsets move into the weights and bias of a float contraction.

These change the order of roundings, so they run only before quantization is lowered.
"""

import numpy as np

from ulna.ir.nodes import Node, Op, Value, constant
from ulna.ir.rewrite import Replacement, Uses, with_operands
from ulna.ir.types import FLOAT32, FLOAT64, Array
from ulna.ops.contraction import MatMul
from ulna.ops.elementwise import Binary
from ulna.ops.normalization import BatchNormalize
from ulna.passes.hoist_elementwise import moves_behind
from ulna.passes.rules import CONTRACTIONS, either_way, numbers, on, scaled


@on(BatchNormalize)
def open_batch_norm(op: BatchNormalize, node: Node, uses: Uses) -> Replacement:
    """With constant statistics it is a factor and an offset."""
    if node.is_quantized or any(value.data is None for value in node.inputs[1:]):
        return None
    return op.decompose(*node.inputs)


@on(Binary)
def fold_into_weights(op: Binary, node: Node, uses: Uses) -> Replacement:
    """`contraction(x) * c`, or with `/`, `+` or `-`, where `c` varies only with the channel."""
    if op.function not in ("mul", "div", "add", "sub"):
        return None
    for y, other in either_way(node.inputs)[: 2 if op.function in ("mul", "add") else 1]:
        inner = y.node
        if not inner or not _is_float_contraction(inner) or not uses.once(y):
            continue
        vector = _per_channel(other, y)
        if vector is None or y.type != node.output.type:
            continue
        weights, *bias = inner.inputs[1:]
        if op.function in ("mul", "div"):
            trailing = 0 if isinstance(inner.op, MatMul) else weights.rank - 1
            column = vector.reshape((-1,) + (1,) * trailing)
            new = [_combined(op, weights, column), *(_combined(op, b, vector) for b in bias)]
        else:
            new = [weights, _combined(op, bias[0] if bias else constant(0, y.dtype), vector)]
        operands = [value for value in new if value is not None]
        if len(operands) == len(new):
            return with_operands(inner, [inner.inputs[0], *operands]).output
    return None


@on(*CONTRACTIONS)
def fold_input_scale(op: Op, node: Node, uses: Uses) -> Replacement:
    """`contraction(x * c)`, or with `/`, where `c` is one number."""
    x, weights, *bias = node.inputs
    found = scaled(x)
    if not found or not uses.once(x) or not _is_float_contraction(node):
        return None
    new = _combined(Binary("mul"), weights, np.array(found[1]).astype(x.dtype))
    return None if new is None else op(found[0], new, *bias)


@on(Binary)
def scale_an_operand(op: Binary, node: Node, uses: Uses) -> Replacement:
    """`(a @ b) * c` as `(a * c) @ b`, where weights behind `a`, a query say, will take `c` in."""
    found = scaled(node.output)
    made = found and found[0].made_by(MatMul)
    if not found or not made or not uses.once(found[0]) or len(made[1]) > 2:
        return None
    a, b = made[1]
    moves, source = moves_behind(a)
    feeder = source.node
    if not feeder or not _is_float_contraction(feeder):
        return None
    alone = uses.once(source) and all(uses.once(move.output) for move in moves)
    stored = all(value.data is not None for value in feeder.inputs[1:])
    return made[0](a * found[1], b) if alone and stored else None


def _is_float_contraction(node: Node) -> bool:
    if not isinstance(node.op, CONTRACTIONS) or node.is_quantized:
        return False
    has_zeros = node.op.input_zero or node.op.weight_zero
    return node.output.dtype in (FLOAT32, FLOAT64) and not has_zeros


def _per_channel(value: Value, result: Value) -> Array | None:
    """A constant's entry for each position on the last axis of `result`, if that is all it has."""
    data, channels = numbers(value), result.shape[-1]
    if data is None or not isinstance(channels, int) or any(n != 1 for n in data.shape[:-1]):
        return None
    if data.size not in (1, channels) or not np.isfinite(data).all():
        return None
    return np.broadcast_to(data.reshape(-1), (channels,))


def _combined(op: Binary, value: Value, other: Array) -> Value | None:
    """The constant `op(value, other)`, unless it is not finite."""
    if value.data is None:
        return None
    with np.errstate(all="ignore"):
        data = op.evaluate(value.data, other)
    return constant(data) if np.isfinite(data).all() else None
