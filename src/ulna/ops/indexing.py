"""Primitives that index with tensors. An index that is out of range raises an `InputError`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ulna.errors import IndexRangeError
from ulna.ir.conditions import require, require_at_most, require_equal
from ulna.ir.dims import Dim, Shape
from ulna.ir.nodes import Op, Value
from ulna.ir.types import INT64, Array, TensorType, is_float, is_integer
from ulna.ops.elementwise import BINARY, broadcast_shapes, widened
from ulna.ops.error_bound import LONGEST_PLAIN_SUM
from ulna.ops.movement import Broadcast, broadcast_to, check_axis, iota, replaced, reshape


def _indexed_shape(x: TensorType, axis: int, indices: Sequence[TensorType]) -> Shape:
    require(indices and 0 <= axis <= x.rank - len(indices), "the indexed axes are out of range")
    require(all(is_integer(index.dtype) for index in indices), "indices must be integers")
    middle = broadcast_shapes(*(index.shape for index in indices))
    return x.shape[:axis] + middle + x.shape[axis + len(indices) :]


def _checked(x: Array, axis: int, indices: Sequence[Array], wraps: bool) -> tuple[Any, ...]:
    for index, extent in zip(np.broadcast_arrays(*indices), x.shape[axis:], strict=False):
        outside = (index >= extent) | (index < (-extent if wraps else 0))
        if outside.any():
            raise IndexRangeError(int(index[outside][0]), extent)
    return (slice(None),) * axis + tuple(index.astype(np.int64) for index in indices)


class Gather(Op):
    """NumPy's advanced indexing, `x[:, ..., i, j, ...]`, starting at `axis`.

    The operands after `x` are index tensors for consecutive axes, and are broadcast together. With
    `wraps`, a negative index counts from the end.
    """

    axis: int = 0
    wraps: bool = False
    copies_elements = True

    def infer(self, x: TensorType, *indices: TensorType) -> TensorType:
        return x.with_shape(_indexed_shape(x, self.axis, indices))

    def evaluate(self, x: Array, *indices: Array) -> Any:
        return x[(*_checked(x, self.axis, indices, self.wraps), ...)]


class Scatter(Op):
    """A copy of `x` with `updates` written, in order, at the positions that `Gather` would read.

    `combine` is "set", or the name of a binary function of the old element and the update.
    """

    axis: int = 0
    combine: str = "set"
    wraps: bool = False

    def infer(self, x: TensorType, updates: TensorType, *indices: TensorType) -> TensorType:
        shape = _indexed_shape(x, self.axis, indices)
        require(self.combine in ("set", "add", "sub", "mul", "min", "max"), "unknown combination")
        require(self.combine == "set" or BINARY[self.combine][1](x.dtype), "it cannot combine them")
        require((updates.dtype, updates.rank) == (x.dtype, len(shape)), f"updates must be {shape}")
        for size, expected in zip(updates.shape, shape, strict=True):
            require_equal(size, expected, "the updates do not fit the indices")
        return x

    def evaluate(self, x: Array, updates: Array, *indices: Array) -> Array:
        # Every update may be added to the same element.
        is_sum = self.combine in ("add", "sub") and is_float(x.dtype)
        is_long = is_sum and np.broadcast(*indices).size > LONGEST_PLAIN_SUM
        result = x.astype(np.float64 if is_long else x.dtype)
        updates, positions = (
            updates.astype(result.dtype),
            _checked(x, self.axis, indices, self.wraps),
        )
        if self.combine == "set":
            result[positions] = updates
        else:
            BINARY[self.combine][0].at(result, positions, updates)  # type: ignore[attr-defined]
        return result


class ArgSort(Op):
    """The first `count` indices of a stable sort along the last axis. NaN is the greatest value."""

    count: Dim
    descending: bool = False

    def infer(self, x: TensorType) -> TensorType:
        require(x.rank and BINARY["max"][1](x.dtype), "it needs an axis of ordered numbers")
        require_at_most(0, self.count, "the count is negative")
        require_at_most(self.count, x.shape[-1], "the count is more than the axis holds")
        require_at_most(x.shape[-1], 2**31 - 1, "it can sort at most 2^31 - 1 elements")
        return TensorType((*x.shape[:-1], self.count), INT64)

    def evaluate(self, x: Array) -> Any:
        if self.descending:
            order = x.shape[-1] - 1 - np.argsort(widened(x)[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(widened(x), kind="stable")
        return order[..., : int(self.count)]


def take(x: Value, indices: Value, axis: int, wraps: bool = False) -> Value:
    return Gather(check_axis(axis, x.rank), wraps)(x, indices)


def along_axis(indices: Value, axis: int) -> tuple[Value, ...]:
    """`Gather`'s indices for `take_along_axis`: `indices` on `axis`, an iota on the others."""
    rank = indices.rank
    positions = [iota(size, INT64, rank - 1 - n) for n, size in enumerate(indices.shape)]
    return replaced(positions, check_axis(axis, rank), indices)


def rows_along_axis(x: Value, indices: Value, axis: int) -> tuple[Value, ...]:
    """As `along_axis`, without the last axes of `x` if `indices` only repeats along all of them.

    A `Scatter` then writes whole rows. Graph networks add up their messages in this way.
    """
    axis = check_axis(axis, indices.rank)
    if (repeated := indices.made_by(Broadcast)) and x.rank == indices.rank:
        (source,), kept = repeated[1], x.rank
        shape = (1,) * (x.rank - source.rank) + source.shape
        for n in range(x.rank - 1, axis, -1):
            if shape[n] != 1 or indices.shape[n] != x.shape[n]:
                break
            kept = n
        indices = broadcast_to(reshape(source, shape[:kept]), indices.shape[:kept])
    return along_axis(indices, axis)


def take_along_axis(x: Value, indices: Value, axis: int, wraps: bool = False) -> Value:
    return Gather(0, wraps)(x, *along_axis(indices, axis))


def coordinates(indices: Value, rank: int) -> list[Value]:
    """Split GatherND's `indices` along their last axis, into one tensor for each indexed axis.

    `rank` is that of the tensor that they index.
    """
    require(indices.rank, "the indices need an axis")
    count = int(indices.shape[-1])
    require(count <= rank, f"{count} coordinates cannot index {rank} axes")
    return [indices[..., n] for n in range(count)]
