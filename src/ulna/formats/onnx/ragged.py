"""A sequence whose length and shapes only a run knows, as two tensors that a loop can carry."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ulna.errors import InputError, UndecidedError
from ulna.formats.onnx.node import Item, TensorList
from ulna.ir.dims import Dim, fresh_symbol, product
from ulna.ir.nodes import Value, constant
from ulna.ir.types import INT64, Array, TensorType
from ulna.ops.elementwise import as_value, where
from ulna.ops.host import Host, HostOp, define_sizes
from ulna.ops.indexing import take
from ulna.ops.movement import broadcast_to, check_axis, concat, iota, reshape, vector_of
from ulna.ops.reduction import reduce


@dataclass(frozen=True)
class RaggedList(TensorList):
    """`tensors` are all the members' elements in one vector, and a matrix of their shapes.

    `row` has the sizes that all members share, and None for the others.
    """

    row: tuple[int | None, ...] = ()

    @staticmethod
    def empty_like(sequence: Item) -> RaggedList:
        """An empty list for members like the last of `sequence`."""
        if not isinstance(sequence, TensorList) or not sequence.tensors:
            raise UndecidedError("the type of a sequence's tensors is not known")
        if isinstance(sequence, RaggedList):
            dtype, row = sequence.tensors[0].dtype, sequence.row
        else:
            dtype, sizes = sequence.tensors[-1].dtype, sequence.tensors[-1].shape
            row = tuple(n if isinstance(n, int) else None for n in sizes[sequence.ends_in_stack :])
        shapes = constant(np.empty((0, len(row)), INT64))
        return RaggedList((constant(np.empty(0, dtype)), shapes), row=row)

    @property
    def length(self) -> Dim:
        return self.tensors[1].shape[0]

    def members(self, length: int) -> tuple[Value, ...]:
        return tuple(self.at(constant(n, INT64)) for n in range(length))

    def extended(self, others: TensorList) -> RaggedList:
        """This sequence followed by `others`, which must have its element type and rank."""
        (elements, shapes), row = self.tensors, self.row
        parts: Sequence[tuple[Value, Value, Sequence[Dim | None]]]
        if isinstance(others, RaggedList):
            parts = [(others.tensors[0], others.tensors[1], others.row)]
        else:
            stacks = [x[None] for x in others.tensors]
            stacks[-1:] = others.tensors[-1:] if others.ends_in_stack else stacks[-1:]
            parts = [
                (x, broadcast_to(vector_of(x.shape[1:]), (x.shape[0], x.rank - 1)), x.shape[1:])
                for x in stacks
            ]
        for more, their_shapes, sizes in parts:
            if (more.dtype, len(sizes)) != (elements.dtype, len(row)):
                raise UndecidedError("a sequence holds tensors of different ranks or types")
            elements = concat([elements, reshape(more, [more.type.size])], 0)
            shapes = concat([shapes, their_shapes], 0)
            row = tuple(a if a == b else None for a, b in zip(row, sizes, strict=True))
        return RaggedList((elements, shapes), row=row)

    def at(self, position: Value) -> Value:
        elements, shapes = self.tensors
        numbers = iota(self.length, INT64)
        position = take(numbers, position, 0, wraps=True)
        counts = reduce("mul", shapes, [1], keep=False) if self.row else as_value(1, INT64)
        start = reduce("add", where(numbers < position, counts, 0), keep=False)
        found = define_sizes(take(shapes, position, 0)) if None in self.row else ()
        shape = [found[n] if size is None else size for n, size in enumerate(self.row)]
        return reshape(take(elements, iota(product(shape), INT64) + start, 0), shape)

    def concatenated(self, axis: int, adds_axis: bool) -> Value:
        axis = check_axis(axis, len(self.row) + adds_axis)
        sizes = [*self.row[:axis], None, *self.row[axis + (not adds_axis) :]]
        shape = tuple(fresh_symbol() if size is None else size for size in sizes)
        return ConcatRagged(axis, TensorType(shape, self.tensors[0].dtype))(*self.tensors)


class ConcatRagged(HostOp):
    """Join the members of a `RaggedList` along `axis`, which is new if `result` has one more."""

    axis: int
    result: TensorType

    def infer(self, *operands: TensorType) -> TensorType:
        return self.result

    def run(self, host: Host, *operands: Array) -> Sequence[Array]:
        elements, shapes = operands
        parts = np.split(elements, shapes.prod(1).cumsum()[:-1])
        join = np.stack if self.result.rank > shapes.shape[1] else np.concatenate
        try:
            return [join([x.reshape(n) for x, n in zip(parts, shapes, strict=True)], self.axis)]
        except ValueError:
            found = np.unique(shapes, axis=0).tolist()
            raise InputError(f"cannot join a sequence with the shapes {found}") from None
