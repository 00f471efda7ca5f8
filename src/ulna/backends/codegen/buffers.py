"""Where tensors live. A place is a way to address a buffer, so many views need no copy."""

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
    """Memory in the arena, unless it is one of the caller's `slot`s, `data`, or `within` another.

    A buffer with a `ring` holds only that many rows at a time, in a thread's scratch.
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
    """How much of a tensor is in the usual order in memory."""

    ANY = 0
    ROWS = 1  # The last axis is contiguous.
    DENSE = 2


@dataclass(frozen=True, eq=False)
class BufferView:
    """`locate` gives an element's position in the buffer. A dense place begins at `start`."""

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
        """In elements, from `origin`."""
        shape, ring = self.buffer.type.shape, self.buffer.ring
        if ring:
            (_, row, *rest), inner = as_images(self.locate(index), 0), as_images(shape)[2:]
            return row % ring * product(inner) + recombine(flatten(rest, inner))
        if self.order == Contiguity.DENSE:
            return recombine(flatten(index, self.shape))
        return recombine(flatten(self.locate(index), shape))

    def _seen(
        self,
        shape: Shape,
        move: Callable[[Position], Position],
        order: Contiguity,
        shift: Dim,
        more: int,
    ) -> BufferView:
        locate, start, total = self.locate, self.start + shift, self.index_complexity + more
        return BufferView(
            self.buffer, shape, lambda index: locate(move(index)), order, start, total
        )

    def box(self, corner: Position, shape: Shape) -> BufferView:
        """The place of a part that begins at `corner`."""
        order = min(
            self.order, Contiguity.DENSE if _is_stretch(shape, self.shape) else Contiguity.ROWS
        )

        def move(index: Position) -> Position:
            return tuple(a + n for a, n in zip(corner, index, strict=True))

        return self._seen(shape, move, order, flatten(corner, self.shape), 1)

    def through(self, node: Node) -> BufferView:
        """The place of a view's result, if this is the place of its operand."""
        shift = flatten(node.op.starts, self.shape) if isinstance(node.op, Slice) else 0
        order = contiguity_after(node, self.order, self.shape, node.output.shape)
        return self._seen(
            node.output.shape, partial(source_index, node), order, shift, index_complexity(node)
        )

    def behind(self, node: Node) -> BufferView:
        """The place of the operand of a `Reshape` or `Transpose`, if this is that of its result."""
        shape = node.inputs[0].shape
        order = contiguity_after(node, self.order, self.shape, shape)
        return self._seen(shape, partial(result_index, node), order, 0, index_complexity(node))


def as_images(shape: Shape, first: Dim = 1) -> Shape:
    """A shape, or with `first=0` an index, as `[image, row, ...]`. A matrix is one image."""
    return (first, *shape) if len(shape) == 2 else shape


def contiguity_after(node: Node, order: Contiguity, before: Shape, after: Shape) -> Contiguity:
    """What is left of `order` on the other side of a view."""
    op = node.op
    if isinstance(op, Reshape):
        splits_last = before and after and after[-1] != 0 and before[-1] % after[-1] == 0
        return order if order == Contiguity.DENSE or splits_last else Contiguity.ANY
    if isinstance(op, Transpose):
        return min(order, Contiguity.ROWS if op.order[-1] == len(before) - 1 else Contiguity.ANY)
    if isinstance(op, Slice):
        steps = [step if size != 1 else 1 for step, size in zip(op.steps, after, strict=True)]
        if set(steps) <= {1} and _is_stretch(after, before):
            return order
        return min(order, Contiguity.ROWS if steps[-1] == 1 else Contiguity.ANY)
    keeps_last = before[-1:] == after[-1:] and getattr(op, "axis", None) != len(before) - 1
    return min(order, Contiguity.ROWS if keeps_last else Contiguity.ANY)


def _is_stretch(part: Shape, whole: Shape) -> bool:
    """Whether a box of shape `part` is one stretch of a dense `whole`."""
    cut = [axis for axis, (a, b) in enumerate(zip(part, whole, strict=True)) if a != b]
    return not cut or product(part[: cut[-1]]) == 1
