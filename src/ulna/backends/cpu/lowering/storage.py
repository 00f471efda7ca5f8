"""Keep each integer tensor in the form that the kernel reading it wants.

A dot-product instruction takes unsigned bytes, signed bytes or 16 bits, so products are given a
`Recenter` of their input. Here that moves up, past whatever only moves elements, and into the
`Rescale` or `Table` that makes them. Other readers get a `Recenter` back, which fuses for free.
"""

from __future__ import annotations

import dataclasses

from ulna.backends.cpu.lowering.tiled import Tiled
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Op, Value, constant, origin
from ulna.ir.rewrite import with_operands
from ulna.ir.types import DType, is_integer, limits
from ulna.ops.elementwise import Cast, Clamp
from ulna.ops.indexing import Gather
from ulna.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose, Windows
from ulna.ops.quantized import Recenter, Rescale, Table
from ulna.ops.reduction import Reduce

Form = tuple[DType, int]


def choose_storage(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Recenter) for node in graph.nodes):
        return graph
    wanted = _wanted_forms(graph)
    new: dict[Value, Value] = {}
    # Several readers that want one form share one conversion.
    converted: dict[tuple[Value, Form], Value] = {}

    def in_form(x: Value, form: Form) -> Value:
        if (x, form) not in converted:
            converted[x, form] = _recenter(x, *form)
        return converted[x, form]

    for node in graph.nodes:
        operands, op = [new.get(value, value) for value in node.inputs], node.op
        form = wanted.get(node.outputs[0])
        with origin(*node.origin):
            if isinstance(op, Recenter):
                new[node.output] = in_form(operands[0], (op.dtype, op.offset))
            elif isinstance(op, Cast) and _widens(node):
                new[node.output] = in_form(operands[0], (op.dtype, 0))
            elif form and (changed := _in_form(op, form)):
                for n in _carried_operands(node, form):
                    operands[n] = in_form(operands[n], form)
                new[node.output] = _recenter(changed(*operands), node.output.dtype, -form[1])
            else:
                made = with_operands(node, operands).outputs
                new.update(zip(node.outputs, made, strict=True))
    return Graph.between(graph.arguments, [new.get(value, value) for value in graph.results])


def _widens(node: Node) -> bool:
    source, target = node.inputs[0].dtype, node.output.dtype
    return is_integer(source) and source.itemsize <= 2 and target.name in ("int32", "float32")


def _wanted_forms(graph: Graph) -> dict[Value, Form]:
    wanted: dict[Value, Form] = {}
    for_products: set[Value] = set()
    for node in reversed(graph.nodes):
        op, result = node.op, node.outputs[0]
        if isinstance(op, Tiled) or (isinstance(op, Pad | Reshape) and result in for_products):
            for_products.add(node.inputs[0])
        if isinstance(op, Recenter) and (result in for_products or result in wanted):
            dtype, offset = wanted.get(result, (op.dtype, 0))
            form, sources = (dtype, offset + op.offset), node.inputs
        elif result in wanted:
            form = wanted[result]
            sources = tuple(node.inputs[n] for n in _carried_operands(node, form))
        else:
            continue
        for source in sources:
            (low, high), (least, greatest) = limits(source.dtype), limits(form[0])
            if least <= low + form[1] and high + form[1] <= greatest:
                wanted[source] = form
    return wanted


def _carried_operands(node: Node, form: Form) -> range:
    """The operands that must change form if the result does."""
    if isinstance(node.op, Rescale) or not _in_form(node.op, form):
        return range(0)
    if isinstance(node.op, Table):
        return range(1, 2)
    return range(len(node.inputs) if isinstance(node.op, Concat) else 1)


def _in_form(op: Op, form: Form) -> Op | None:
    """The operator that gives the same numbers in `form`."""
    dtype, offset = form
    if isinstance(op, Rescale):
        low, high = op.range
        return Rescale(op.scheme, dtype, op.zero_point + offset, (low + offset, high + offset))
    if isinstance(op, Pad):
        return dataclasses.replace(op, value=op.value + offset)
    if isinstance(op, Clamp):
        return Clamp(op.low + offset, op.high + offset)
    moves = isinstance(op, Reshape | Transpose | Slice | Broadcast | Windows | Concat | Gather)
    # Bytes can be looked up in registers, and are widened after.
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
