"""Lowers `If`, `While` and `Scan` to statements.

Loop-carried values are kept in the buffers of the loop's results from the first iteration on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ulna.backends.codegen.buffers import Buffer, BufferView
from ulna.backends.codegen.statements import Branch, ForLoop, Fusion, Statement, WhileLoop
from ulna.backends.codegen.symbols import IndexVariable
from ulna.ir.dims import Dim
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value
from ulna.ir.types import TensorType
from ulna.ops.control import If, Scan, While

Fuser = Callable[[Graph, Sequence[BufferView], Sequence[BufferView]], list[Statement]]


def carried_count(node: Node) -> int:
    if isinstance(node.op, If):
        return 0
    return node.op.carries if isinstance(node.op, Scan) else len(node.outputs)


def lower(
    node: Node, operands: list[BufferView], results: list[BufferView], fuse: Fuser
) -> list[Statement]:
    """The statements that run `node`. `operands` leaves out the loop-carried ones."""
    op = node.op
    if isinstance(op, If):
        flag, *arguments = operands
        return [Branch(flag, *(fuse(g, arguments, results) for g in (op.then, op.otherwise)))]
    assert isinstance(op, While | Scan)
    count = carried_count(node)
    current = results[:count]
    following = [Buffer(value.type).view for value in node.outputs[:count]]
    advance = [
        _copy(new, old) for new, old in zip(following, current, strict=True) if 0 not in new.shape
    ]
    if isinstance(op, While):
        flag = Buffer(op.condition.results[0].type).view
        test = fuse(op.condition, current + operands, [flag])
        return [WhileLoop(test, flag, fuse(op.body, current + operands, following) + advance)]
    counter = IndexVariable(f"step{node.serial}", op.length).expr
    scanned = [_element(view, counter) for view in operands[: op.scanned]]
    stacked = [_element(view, counter) for view in results[count:]]
    body = fuse(op.body, current + scanned + operands[op.scanned :], following + stacked)
    return [ForLoop(counter, op.length, body + advance)]


def _copy(source: BufferView, destination: BufferView) -> Statement:
    value = Value(source.buffer.type)
    return Fusion(value, destination, {value: source})


def _element(view: BufferView, position: Dim) -> BufferView:
    type = TensorType(view.shape[1:], view.buffer.type.dtype)
    return Buffer(type, within=(view.buffer, view.start + position * type.size)).view
