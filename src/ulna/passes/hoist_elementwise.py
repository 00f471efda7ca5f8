"""Move an elementwise node above reshapes and transposes, next to the contraction that feeds it.

There it has the same shape as the convolution or matrix product, so a backend can fuse it into that
kernel's epilogue.
"""

from __future__ import annotations

from ulna.ir.dims import Shape, product
from ulna.ir.nodes import Node, Op, Value
from ulna.ir.rewrite import Replacement, Uses
from ulna.ops.movement import Reshape, Transpose, broadcast_to, reshape
from ulna.ops.reshape_groups import reshape_groups
from ulna.passes.layouts import (
    is_per_tensor,
    pointwise_operands,
    untransposed,
    with_layout,
    with_origin_of,
)
from ulna.passes.rules import CONTRACTIONS, match_producer, on, preserves_quantization

# Limits on how far back the rewrite looks, which keep a sweep's time linear.
_MOST_MOVES = 4
_MOST_NODES = 24
# The most elements that a constant may be broadcast to, so that it can move above a reshape.
_MOST_BROADCAST = 1 << 14


@on(Op)
def hoist_elementwise(op: Op, node: Node, uses: Uses) -> Replacement:
    pointwise = pointwise_operands(node)
    if not any(map(_is_moved, pointwise)) or not is_per_tensor(node) or node.output.type.size == 1:
        return None
    # The node needs all its operands, so it can only fuse with the contraction that runs last.
    latest, other, moves = -1, -1, list[Node]()
    for value in pointwise:
        path, source = movement_chain(value)
        producer = producing_contraction(source) if value.shape == node.output.shape else None
        if producer and (producer.serial, -len(path)) > (latest, -len(moves)):
            latest, moves = producer.serial, path
        elif source.node and not producer:
            other = max(other, source.node.serial)
    if not moves or other > latest:
        return None
    operands = [_in_earlier_layout(value, moves) for value in pointwise]
    found = [value for value in operands if value is not None]
    if len(found) < len(operands):
        return None
    shape = moves[-1].inputs[0].shape
    y = with_layout(node, op, [*found, *node.inputs[len(found) :]], [shape]).output
    for move in reversed(moves):
        y = with_origin_of(move, move.op(y), y)
    return y


def _is_moved(value: Value) -> bool:
    node = value.node
    return (
        node is not None
        and isinstance(node.op, Reshape | Transpose)
        and preserves_quantization(node)
    )


def movement_chain(value: Value) -> tuple[list[Node], Value]:
    """The reshapes and transposes that lead to `value`, last first, and the input of that chain."""
    moves: list[Node] = []
    while value.node and _is_moved(value) and len(moves) < _MOST_MOVES:
        moves.append(value.node)
        value = value.node.inputs[0]
    return moves, value


def producing_contraction(value: Value) -> Node | None:
    """The last contraction that reaches `value` through elementwise nodes of the same shape."""
    found, pending = None, [value]
    for _ in range(_MOST_NODES):
        if not pending:
            break
        node = pending.pop(0).node
        if node and isinstance(node.op, CONTRACTIONS):
            found = node if found is None or node.serial > found.serial else found
        elif node:
            pending += [v for v in pointwise_operands(node) if v.node and v.shape == value.shape]
    return found


def _in_earlier_layout(value: Value, moves: list[Node]) -> Value | None:
    """`value` in the layout before `moves`, or None if that needs a run-time transpose."""
    if value.type.size == 1:
        return reshape(value, ())
    is_constant, start = value.data is not None, Node.next_serial()
    for move in moves:
        made = match_producer(value, type(move.op))
        if made and made[0] == move.op and made[1].shape == move.inputs[0].shape:
            value = made[1]
        elif isinstance(move.op, Transpose):
            value = untransposed(value, move.op.order)
            is_new = value.node is not None and value.node.serial > start
            if is_new and not is_constant and value.made_by(Transpose):
                return None
        elif found := _unreshaped(value, move.inputs[0].shape, move.output.shape, is_constant):
            value = found
        else:
            return None
    return value


def _unreshaped(value: Value, before: Shape, after: Shape, is_constant: bool) -> Value | None:
    groups = reshape_groups(before, after)
    if groups is None:
        return None
    own = (1,) * (len(after) - value.rank) + value.shape
    varying = [group for group in groups if any(own[axis] != 1 for axis in group.after)]
    broadcast_shape = [
        size if any(n in g.after for g in varying) else 1 for n, size in enumerate(after)
    ]
    if tuple(broadcast_shape) != own:
        size = product(broadcast_shape)
        if not is_constant or not isinstance(size, int) or size > _MOST_BROADCAST:
            return None
        value = broadcast_to(value, broadcast_shape)
    shape = [size if any(n in g.before for g in varying) else 1 for n, size in enumerate(before)]
    return reshape(value, shape[varying[0].before[0] :] if varying else ())
