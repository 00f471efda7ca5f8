"""Buffers and views of them. A view maps indices to offsets, so most data movement is free."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

from ulna.backends.codegen.indices import (
    Position,
    flatten,
    index_complexity,
    recombine,
    result_index,
    source_index,
)
from ulna.ir.dims import Dim, Shape, product
from ulna.ir.nodes import Node
from ulna.ir.types import Array, TensorType
from ulna.ops.movement import Reshape, Slice, Transpose


@dataclass(frozen=True, eq=False)
class Buffer:
    """The memory of a tensor. By default it is a temporary in the arena.

    With `slot`, it is that input or output of the caller. With `data`, it is a constant. With
    `within`, it is a part of another buffer, from the given element on. With `ring`, it is a ring
    buffer in a thread's scratch memory that holds only that many rows at a time.
    """

    type: TensorType
    slot: int | None = None
    data: Array | None = None
    within: tuple[Buffer, Dim] | None = None
    ring: int | None = None

    @property
    def is_temporary(self) -> bool:
        return self.slot is None and self.data is None and self.within is None

    @property
    def row_bytes(self) -> Dim:
        return product(as_images(self.type.shape)[2:]) * self.type.dtype.itemsize

    @property
    def owner(self) -> Buffer:
        return self.within[0].owner if self.within else self

    @property
    def view(self) -> BufferView:
        return BufferView(self, self.type.shape, lambda index: index, Contiguity.DENSE, 0)


class Contiguity(IntEnum):
    """How much of a tensor is laid out in row-major order without gaps."""

    ANY = 0
    ROWS = 1  # The last axis is contiguous.
    DENSE = 2


@dataclass(frozen=True, eq=False)
class BufferView:
    """A tensor of `shape` whose elements are stored in `buffer`.

    `locate` maps an index of the view to an index of the buffer. A dense view begins at element
    `start` of the buffer.
    """

    buffer: Buffer
    shape: Shape
    locate: Callable[[Position], Position]
    order: Contiguity
    start: Dim = 0
    index_complexity: int = 0

    @property
    def origin(self) -> Dim:
        """The element of the buffer whose address a kernel is given."""
        return self.start if self.order == Contiguity.DENSE and not self.buffer.ring else 0

    def offset(self, index: Position) -> Dim:
        """The distance in elements from `origin` to the element at `index`."""
        shape, ring = self.buffer.type.shape, self.buffer.ring
        if ring:
            (_, row, *rest), inner = as_images(self.locate(index), 0), as_images(shape)[2:]
            return row % ring * product(inner) + recombine(flatten(rest, inner))
        if self.order == Contiguity.DENSE:
            return recombine(flatten(index, self.shape))
        return recombine(flatten(self.locate(index), shape))

    def _derived(
        self,
        shape: Shape,
        to_parent: Callable[[Position], Position],
        order: Contiguity,
        shift: Dim,
        added_complexity: int,
    ) -> BufferView:
        locate, start, total = (
            self.locate,
            self.start + shift,
            self.index_complexity + added_complexity,
        )
        return BufferView(
            self.buffer, shape, lambda index: locate(to_parent(index)), order, start, total
        )

    def box(self, corner: Position, shape: Shape) -> BufferView:
        """The view of the sub-tensor of `shape` that begins at index `corner`."""
        order = min(
            self.order,
            Contiguity.DENSE if _is_contiguous_part(shape, self.shape) else Contiguity.ROWS,
        )

        def to_parent(index: Position) -> Position:
            return tuple(a + n for a, n in zip(corner, index, strict=True))

        return self._derived(shape, to_parent, order, flatten(corner, self.shape), 1)

    def through(self, node: Node) -> BufferView:
        """Given this view of the operand of the `View` operator `node`, the view of its result."""
        shift = flatten(node.op.starts, self.shape) if isinstance(node.op, Slice) else 0
        order = contiguity_after(node, self.order, self.shape, node.output.shape)
        return self._derived(
            node.output.shape, partial(source_index, node), order, shift, index_complexity(node)
        )

    def behind(self, node: Node) -> BufferView:
        """Given this view of the result of a `Reshape` or `Transpose`, the view of its operand."""
        shape = node.inputs[0].shape
        order = contiguity_after(node, self.order, self.shape, shape)
        return self._derived(shape, partial(result_index, node), order, 0, index_complexity(node))


def as_images(shape: Shape, first: Dim = 1) -> Shape:
    """A shape, or with `first=0` an index, as `[image, row, ...]`. A matrix counts as one image."""
    return (first, *shape) if len(shape) == 2 else shape


def contiguity_after(node: Node, order: Contiguity, before: Shape, after: Shape) -> Contiguity:
    """How much of the contiguity `order` survives the `View` operator `node`."""
    op = node.op
    if isinstance(op, Reshape):
        splits_last = before and after and after[-1] != 0 and before[-1] % after[-1] == 0
        return order if order == Contiguity.DENSE or splits_last else Contiguity.ANY
    if isinstance(op, Transpose):
        return min(order, Contiguity.ROWS if op.order[-1] == len(before) - 1 else Contiguity.ANY)
    if isinstance(op, Slice):
        steps = [step if size != 1 else 1 for step, size in zip(op.steps, after, strict=True)]
        if set(steps) <= {1} and _is_contiguous_part(after, before):
            return order
        return min(order, Contiguity.ROWS if steps[-1] == 1 else Contiguity.ANY)
    keeps_last = before[-1:] == after[-1:] and getattr(op, "axis", None) != len(before) - 1
    return min(order, Contiguity.ROWS if keeps_last else Contiguity.ANY)


def _is_contiguous_part(part: Shape, whole: Shape) -> bool:
    """Whether a sub-tensor of shape `part` is contiguous within a dense tensor of shape `whole`."""
    cut = [axis for axis, (a, b) in enumerate(zip(part, whole, strict=True)) if a != b]
    return not cut or product(part[: cut[-1]]) == 1
