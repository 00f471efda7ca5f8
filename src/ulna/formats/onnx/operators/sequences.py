"""Sequences and optionals.

They exist only during translation: a sequence is a Python tuple of tensors, and an empty optional
is None. Where the length depends on a run, translation waits for that run.
"""

from __future__ import annotations

import math

import numpy as np

from ulna.errors import InputError, ModelError
from ulna.formats.onnx.bodies import check_unrolled, tensors_only
from ulna.formats.onnx.containers import INTERNAL
from ulna.formats.onnx.naming import packed_shapes, unpacked_shapes
from ulna.formats.onnx.node import Item, OnnxNode, TensorList
from ulna.formats.onnx.registry import operator
from ulna.ir import dims
from ulna.ir.conditions import require
from ulna.ir.dims import ceil_div
from ulna.ir.nodes import Value, constant
from ulna.ir.types import INT64
from ulna.ops.indexing import take
from ulna.ops.movement import check_axis, concat, narrow, replaced, reshape, squeeze, vector_of
from ulna.ops.rearrange import split, stack


def _sequence(node: OnnxNode) -> tuple[Value, ...]:
    item = next(iter(node.items), None)
    if not isinstance(item, TensorList):
        raise ModelError("input 0 must be a sequence")
    return item.tensors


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
    return constant(len(_sequence(node)), INT64)


@operator("SequenceAt")
def _at(node: OnnxNode) -> Value:
    tensors = _sequence(node)
    if node.known(1) is None and len({tensor.type for tensor in tensors}) == 1:
        return take(stack(tensors, 0), reshape(node.input(1), ()), 0, wraps=True)
    return tensors[_position(node, 1, len(tensors), len(tensors) - 1)]


@operator("SequenceInsert")
def _insert(node: OnnxNode) -> TensorList:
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
    count = node.decided(ceil_div(extent, size))
    check_unrolled(count)
    sizes = [size] * (count - 1) + [extent - size * (count - 1) if given else 1]
    parts = [narrow(x, axis, n * size, sizes[n]) for n in range(count)]
    return TensorList(tuple(part if given or keeps else squeeze(part, axis) for part in parts))


@operator("ConcatFromSequence")
def _concat_from_sequence(node: OnnxNode) -> Value:
    tensors = _sequence(node)
    require(tensors, "the sequence is empty")
    return (stack if node.flag("new_axis") else concat)(tensors, node.integer("axis"))


@operator("SequenceMap")
def _map(node: OnnxNode) -> list[TensorList]:
    body, length = node.graph("body"), len(_sequence(node))
    columns = [
        item.tensors if isinstance(item, TensorList) else (item,) * length for item in node.items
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
    tensors = item.tensors if isinstance(item, TensorList) else (item,)
    if not tensors:
        return [nothing, constant([], INT64)]
    elements = concat([reshape(x, [x.type.size]) for x in tensors], 0)
    return [elements, vector_of(packed_shapes([x.shape for x in tensors]))]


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
