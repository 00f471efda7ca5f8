"""TOSA has no complex numbers, but what makes them and takes them apart can work on the parts."""

from __future__ import annotations

from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value
from ulna.ir.rewrite import Replacement, Uses, rewrite
from ulna.ir.types import FLOAT32, FLOAT64
from ulna.ops.elementwise import Bitcast, Cast, unary
from ulna.ops.movement import Reshape, Slice, Transpose
from ulna.passes.rules import applied


def without_complex_numbers(graph: Graph) -> Graph:
    """Undo what `ulna.ops.complex` spells out, where parts are joined only to be parted again."""

    def rule(node: Node, uses: Uses) -> Replacement:
        if node.op == Bitcast(FLOAT32):
            return _part(node.inputs[0])
        return _magnitude(node.inputs[0]) if node.op == Cast(FLOAT32) else None

    return rewrite(graph, rule)


def _before(value: Value | None, kind: type[Cast | Bitcast]) -> Value | None:
    made = value.made_by(kind) if value else None
    return made[1][0] if made else None


def _part(half: Value) -> Value | None:
    if (bits := _before(half, Cast)) is None:
        return None
    shifted = applied(bits, "shift_right")
    z = _before(shifted[0] if shifted else bits, Bitcast)
    return _given_part(z, bool(shifted)) if z and z.dtype.kind == "c" else None


def _given_part(z: Value, imaginary: bool) -> Value | None:
    if z.node and isinstance(z.node.op, Reshape | Slice | Transpose):
        part = _given_part(z.node.inputs[0], imaginary)
        return z.node.op(part) if part else None
    bits = _before(z, Bitcast)
    halves = applied(bits, "or") if bits else None
    high = applied(halves[1], "shift_left") if halves else None
    if not (halves and high):
        return None
    return _before(_before(high[0] if imaginary else halves[0], Cast), Bitcast)


def _magnitude(wide: Value) -> Value | None:
    root = applied(wide, "sqrt") if wide.dtype == FLOAT64 else None
    squares = [applied(term, "mul") for term in applied(root[0], "add") or ()] if root else []
    parts = [_before(pair[0], Cast) for pair in squares if pair and pair[0] is pair[1]]
    match [part for part in parts if part and part.dtype == FLOAT32]:
        case [real, imaginary]:
            return unary("sqrt", real * real + imaginary * imaginary)
    return None
