"""An elementwise node moves above reshapes and transposes, to the contraction that feeds it.

There it has the contraction's own shape, and a backend can do it before the result is stored.
"""

from __future__ import annotations

from ulna.ir.dims import Shape, product
from ulna.ir.nodes import Node, Op, Value
from ulna.ir.rewrite import Replacement, Uses
from ulna.ops.movement import Reshape, Transpose, broadcast_to, reshape
from ulna.ops.reshape_groups import reshape_groups
from ulna.passes.layouts import (
    as_part_of,
    in_shapes,
    is_per_tensor,
    pointwise_operands,
    untransposed,
)
from ulna.passes.rules import CONTRACTIONS, match_producer, on, preserves_quantization

# How far back a rewrite looks, which keeps a sweep linear.
_MOST_MOVES = 4
_MOST_NODES = 24
# The most elements that a constant is spread to, so that it can follow a reshape.
_MOST_SPREAD = 1 << 14


@on(Op)
def hoist_elementwise(op: Op, node: Node, uses: Uses) -> Replacement:
    pointwise = pointwise_operands(node)
    if not any(map(_is_moved, pointwise)) or not is_per_tensor(node) or node.output.type.size == 1:
        return None
    # Only the contraction that runs last can take the node in, since it needs all the operands.
    latest, other, moves = -1, -1, list[Node]()
    for value in pointwise:
        path, source = moves_behind(value)
        feeder = contraction_behind(source) if value.shape == node.output.shape else None
        if feeder and (feeder.serial, -len(path)) > (latest, -len(moves)):
            latest, moves = feeder.serial, path
        elif source.node and not feeder:
            other = max(other, source.node.serial)
    if not moves or other > latest:
        return None
    operands = [_before(value, moves) for value in pointwise]
    found = [value for value in operands if value is not None]
    if len(found) < len(operands):
        return None
    shape = moves[-1].inputs[0].shape
    y = in_shapes(node, op, [*found, *node.inputs[len(found) :]], [shape]).output
    for move in reversed(moves):
        y = as_part_of(move, move.op(y), y)
    return y


def _is_moved(value: Value) -> bool:
    node = value.node
    return (
        node is not None
        and isinstance(node.op, Reshape | Transpose)
        and preserves_quantization(node)
    )


def moves_behind(value: Value) -> tuple[list[Node], Value]:
    """The reshapes and transposes that gave `value`, last first, and what they started from."""
    moves: list[Node] = []
    while value.node and _is_moved(value) and len(moves) < _MOST_MOVES:
        moves.append(value.node)
        value = value.node.inputs[0]
    return moves, value


def contraction_behind(value: Value) -> Node | None:
    """The latest contraction from which elementwise nodes of one shape lead to `value`."""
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


def _before(value: Value, moves: list[Node]) -> Value | None:
    """`value` as it broadcasts before `moves`, if that needs no new transpose at run time."""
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
    spread = [size if any(n in g.after for g in varying) else 1 for n, size in enumerate(after)]
    if tuple(spread) != own:
        size = product(spread)
        if not is_constant or not isinstance(size, int) or size > _MOST_SPREAD:
            return None
        value = broadcast_to(value, spread)
    shape = [size if any(n in g.before for g in varying) else 1 for n, size in enumerate(before)]
    return reshape(value, shape[varying[0].before[0] :] if varying else ())
