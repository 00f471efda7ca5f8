"""Stores each integer tensor in the type that the kernel reading it needs.

A dot-product instruction takes unsigned bytes, signed bytes or 16-bit integers, so each GEMM's
input is converted by a `Recenter`. This pass hoists that conversion above operators that only move
elements, and folds it into the `Rescale` or `Table` that produces them. Other readers get the
inverse `Recenter`, which costs nothing once fused.
"""

from __future__ import annotations

import dataclasses

from ulna.backends.cpu.schedule.tiled_op import TiledOp
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Op, Value, constant, origin
from ulna.ir.rewrite import with_operands
from ulna.ir.types import DType, is_integer, limits
from ulna.ops.elementwise import Cast, Clamp
from ulna.ops.indexing import Gather
from ulna.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose, Windows
from ulna.ops.quantized import Recenter, Rescale, Table
from ulna.ops.reduction import Reduce

# The type that a tensor is stored as, and what is added to its numbers to fit that type.
Encoding = tuple[DType, int]


def choose_storage_types(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Recenter) for node in graph.nodes):
        return graph
    wanted = _wanted_encodings(graph)
    new: dict[Value, Value] = {}
    # Several readers that want one encoding share one conversion.
    converted: dict[tuple[Value, Encoding], Value] = {}

    def encoded(x: Value, encoding: Encoding) -> Value:
        if (x, encoding) not in converted:
            converted[x, encoding] = _recenter(x, *encoding)
        return converted[x, encoding]

    for node in graph.nodes:
        operands, op = [new.get(value, value) for value in node.inputs], node.op
        encoding = wanted.get(node.outputs[0])
        with origin(*node.origin):
            if isinstance(op, Recenter):
                new[node.output] = encoded(operands[0], (op.dtype, op.offset))
            elif isinstance(op, Cast) and _widens(node):
                new[node.output] = encoded(operands[0], (op.dtype, 0))
            elif encoding and (changed := _with_encoding(op, encoding)):
                for n in _carried_operands(node, encoding):
                    operands[n] = encoded(operands[n], encoding)
                new[node.output] = _recenter(changed(*operands), node.output.dtype, -encoding[1])
            else:
                made = with_operands(node, operands).outputs
                new.update(zip(node.outputs, made, strict=True))
    return Graph.between(graph.arguments, [new.get(value, value) for value in graph.results])


def _widens(node: Node) -> bool:
    source, target = node.inputs[0].dtype, node.output.dtype
    return is_integer(source) and source.itemsize <= 2 and target.name in ("int32", "float32")


def _wanted_encodings(graph: Graph) -> dict[Value, Encoding]:
    wanted: dict[Value, Encoding] = {}
    gemm_inputs: set[Value] = set()
    for node in reversed(graph.nodes):
        op, result = node.op, node.outputs[0]
        if isinstance(op, TiledOp) or (isinstance(op, Pad | Reshape) and result in gemm_inputs):
            gemm_inputs.add(node.inputs[0])
        if isinstance(op, Recenter) and (result in gemm_inputs or result in wanted):
            dtype, offset = wanted.get(result, (op.dtype, 0))
            encoding, sources = (dtype, offset + op.offset), node.inputs
        elif result in wanted:
            encoding = wanted[result]
            sources = tuple(node.inputs[n] for n in _carried_operands(node, encoding))
        else:
            continue
        for source in sources:
            (low, high), (least, greatest) = limits(source.dtype), limits(encoding[0])
            if least <= low + encoding[1] and high + encoding[1] <= greatest:
                wanted[source] = encoding
    return wanted


def _carried_operands(node: Node, encoding: Encoding) -> range:
    """The operands that must change encoding if the result does."""
    if isinstance(node.op, Rescale) or not _with_encoding(node.op, encoding):
        return range(0)
    if isinstance(node.op, Table):
        return range(1, 2)
    return range(len(node.inputs) if isinstance(node.op, Concat) else 1)


def _with_encoding(op: Op, encoding: Encoding) -> Op | None:
    """The operator that gives the same numbers in `encoding`."""
    dtype, offset = encoding
    if isinstance(op, Rescale):
        low, high = op.range
        return Rescale(op.scheme, dtype, op.zero_point + offset, (low + offset, high + offset))
    if isinstance(op, Pad):
        return dataclasses.replace(op, value=op.value + offset)
    if isinstance(op, Clamp):
        return Clamp(op.low + offset, op.high + offset)
    moves = isinstance(op, Reshape | Transpose | Slice | Broadcast | Windows | Concat | Gather)
    # Only a table of bytes can be looked up in registers, so wider encodings are applied
    # afterwards.
    looks_up = isinstance(op, Table) and dtype.itemsize == 1
    if moves or looks_up or (isinstance(op, Reduce) and op.function in ("min", "max")):
        return op
    return None


def _recenter(x: Value, dtype: DType, offset: int) -> Value:
    if earlier := x.made_by(Recenter):
        x, offset = earlier[1][0], offset + earlier[0].offset
    if (x.dtype, offset) == (dtype, 0):
        return x
    op = Recenter(dtype, offset)
    return op(x) if x.data is None else constant(op.evaluate(x.data), dtype)
