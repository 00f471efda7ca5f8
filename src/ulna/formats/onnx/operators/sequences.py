"""Sequences and optionals.

They exist only during translation: a sequence is a Python tuple of tensors, and an empty optional
is None. Where the length depends on a run, translation waits for that run, unless the sequence is
one stacked tensor or a `RaggedList`, and the operator can take it as that.
"""

from __future__ import annotations

import math

import numpy as np

from ulna.errors import InputError, ModelError
from ulna.formats.onnx.bodies import check_unrolled, tensors_only
from ulna.formats.onnx.containers import INTERNAL
from ulna.formats.onnx.naming import packed_shapes, unpacked_shapes
from ulna.formats.onnx.node import Item, OnnxNode, TensorList
from ulna.formats.onnx.ragged import RaggedList
from ulna.formats.onnx.registry import operator
from ulna.ir import dims
from ulna.ir.conditions import require
from ulna.ir.dims import ceil_div
from ulna.ir.nodes import Value, constant
from ulna.ir.types import INT64
from ulna.ops.elementwise import as_value
from ulna.ops.indexing import take
from ulna.ops.movement import (
    broadcast_to,
    check_axis,
    concat,
    expand_dims,
    move_axis,
    narrow,
    replaced,
    reshape,
    squeeze,
    vector_of,
)
from ulna.ops.rearrange import split, stack


def _given(node: OnnxNode) -> TensorList:
    item = next(iter(node.items), None)
    if not isinstance(item, TensorList):
        raise ModelError("input 0 must be a sequence")
    return item


def _members(node: OnnxNode, sequence: TensorList) -> tuple[Value, ...]:
    length = node.decided(sequence.length)
    if sequence.ends_in_stack or isinstance(sequence, RaggedList):
        check_unrolled(length)
    return sequence.members(length)


def _sequence(node: OnnxNode) -> tuple[Value, ...]:
    return _members(node, _given(node))


def _position(node: OnnxNode, operand: int, length: int, last: int) -> int:
    """The position that input `operand` gives, from 0 to `last`. Without that input, `last`."""
    position: int = node.number(operand) if node.optional(operand) else last
    require(-length <= position <= last >= 0, f"a sequence of {length} has no position {position}")
    return position + length if position < 0 else position


@operator("SequenceEmpty")
def _empty(node: OnnxNode) -> TensorList:
    node.ignore("dtype")
    return TensorList(())


@operator("SequenceConstruct")
def _construct(node: OnnxNode) -> TensorList:
    return TensorList(tuple(node.inputs))


@operator("SequenceLength")
def _length(node: OnnxNode) -> Value:
    return as_value(_given(node).length, INT64)


@operator("SequenceAt")
def _at(node: OnnxNode) -> Value:
    if isinstance(given := _given(node), RaggedList):
        return given.at(reshape(node.input(1), ()))
    if given.ends_in_stack and len(given.tensors) == 1:
        return take(given.tensors[0], reshape(node.input(1), ()), 0, wraps=True)
    tensors = _sequence(node)
    if node.known(1) is None and len({tensor.type for tensor in tensors}) == 1:
        return take(stack(tensors, 0), reshape(node.input(1), ()), 0, wraps=True)
    return tensors[_position(node, 1, len(tensors), len(tensors) - 1)]


@operator("SequenceInsert")
def _insert(node: OnnxNode) -> TensorList:
    if isinstance(given := _given(node), RaggedList) and not node.optional(2):
        return given.extended(TensorList((node.input(1),)))
    tensors = _sequence(node)
    position = _position(node, 2, len(tensors), len(tensors))
    return TensorList((*tensors[:position], node.input(1), *tensors[position:]))


@operator("SequenceErase")
def _erase(node: OnnxNode) -> TensorList:
    tensors = _sequence(node)
    return TensorList(replaced(tensors, _position(node, 1, len(tensors), len(tensors) - 1)))


@operator("SplitToSequence")
def _split_to_sequence(node: OnnxNode) -> TensorList:
    x, keeps = node.input(0), node.flag("keepdims", True)
    axis, given = check_axis(node.integer("axis", 0), x.rank), node.optional(1)
    if given and given.rank:
        return TensorList(split(x, node.sizes(1), axis))
    size, extent = node.size(1, 1) if given else 1, x.shape[axis]
    require(dims.bounds(size)[1] > 0, f"it cannot make parts of size {size}")
    if size == 1 and not isinstance(extent, int):
        rows = move_axis(x, axis, 0)
        return TensorList((expand_dims(rows, axis + 1) if given or keeps else rows,), True)
    count = node.decided(ceil_div(extent, size))
    check_unrolled(count)
    sizes = [size] * (count - 1) + [extent - size * (count - 1) if given else 1]
    parts = [narrow(x, axis, n * size, sizes[n]) for n in range(count)]
    return TensorList(tuple(part if given or keeps else squeeze(part, axis) for part in parts))


@operator("ConcatFromSequence")
def _concat_from_sequence(node: OnnxNode) -> Value:
    sequence, adds_axis, axis = _given(node), node.flag("new_axis"), node.integer("axis")
    require(sequence.length != 0, "the sequence is empty")
    if isinstance(sequence, RaggedList):
        return sequence.concatenated(axis, adds_axis)
    if not sequence.ends_in_stack:
        return (stack if adds_axis else concat)(sequence.tensors, axis)
    *earlier, rows = sequence.tensors
    axis = check_axis(axis, rows.rank - 1 + adds_axis)
    rows = move_axis(rows, 0, axis)
    if adds_axis:
        return concat([*(expand_dims(x, axis) for x in earlier), rows], axis)
    merged = (*rows.shape[:axis], rows.shape[axis] * rows.shape[axis + 1], *rows.shape[axis + 2 :])
    return concat([*earlier, reshape(rows, merged)], axis)


@operator("SequenceMap")
def _map(node: OnnxNode) -> list[TensorList]:
    body, length = node.graph("body"), len(_sequence(node))
    columns = [
        _members(node, item) if isinstance(item, TensorList) else (item,) * length
        for item in node.items
    ]
    require({len(column) for column in columns} == {length}, "the sequences differ in length")
    rows = [tensors_only(node.scope.inline(body, row)) for row in zip(*columns, strict=True)]
    return [TensorList(tuple(row[n] for row in rows)) for n in range(len(body.output))]


@operator("Optional")
def _optional(node: OnnxNode) -> Item:
    node.ignore("type")
    return next(iter(node.items), None)


@operator("OptionalHasElement")
def _has_element(node: OnnxNode) -> Value:
    return constant(any(node.items))


@operator("OptionalGetElement")
def _get_element(node: OnnxNode) -> Item:
    require(any(node.items), "the optional is empty")
    return node.items[0]


@operator("PackSequence", domain=INTERNAL)
def _pack(node: OnnxNode) -> list[Value]:
    """A sequence or an optional as two vectors. `containers` describes them."""
    item, nothing = node.items[0], constant(np.empty(0, node.dtype("dtype")))
    if item is None:
        return [nothing, constant(packed_shapes(None), INT64)]
    if isinstance(item, RaggedList):
        ranks = broadcast_to(constant(len(item.row), INT64), (item.length, 1))
        rows = concat([ranks, item.tensors[1]], 1)
        return [item.tensors[0], reshape(rows, [rows.type.size])]
    tensors = item.tensors if isinstance(item, TensorList) else (item,)
    if not tensors:
        return [nothing, constant([], INT64)]
    elements = concat([reshape(x, [x.type.size]) for x in tensors], 0)
    if not (isinstance(item, TensorList) and item.ends_in_stack):
        return [elements, vector_of(packed_shapes([x.shape for x in tensors]))]
    earlier, (count, *row) = [x.shape for x in tensors[:-1]], tensors[-1].shape
    repeated = broadcast_to(vector_of(packed_shapes([row])), (count, 1 + len(row)))
    shapes = [vector_of(packed_shapes(earlier)), reshape(repeated, [repeated.type.size])]
    return [elements, concat(shapes, 0)]


@operator("UnpackSequence", domain=INTERNAL)
def _unpack(node: OnnxNode) -> Item:
    shapes = unpacked_shapes(node.constant(1).tolist())
    sizes = [math.prod(shape) for shape in shapes or ()]
    if (given := node.decided(node.input(0).type.size)) != sum(sizes):
        raise InputError(f"the shapes {shapes} need {sum(sizes)} elements, but there are {given}")
    if not shapes:
        return None if shapes is None else TensorList(())
    parts = split(reshape(node.input(0), [sum(sizes)]), sizes, 0)
    return TensorList(tuple(map(reshape, parts, shapes)))
