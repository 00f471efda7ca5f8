"""Layers that reshape, slice, concatenate and index tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal, Unpack

from numpy.typing import DTypeLike

from ulna.builder.core import BuilderBase, LayerOptions, layer
from ulna.builder.operands import TensorLike, make_constant, operand, operands
from ulna.ir.conditions import require
from ulna.ir.dims import Dim, Shape, is_static
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, INT32
from ulna.limits import RANK
from ulna.ops import movement, rearrange
from ulna.ops.elementwise import Select, as_value, equal
from ulna.ops.indexing import Gather, Scatter, take
from ulna.ops.known import known, sizes_in
from ulna.ops.movement import as_dims, check_axis
from ulna.ops.reduction import reduce, sorted_axes

Sizes = Value | Iterable[Dim]


def _sizes(shape: Sizes) -> Shape:
    return sizes_in(shape) if isinstance(shape, Value) else as_dims(shape)


def _coordinates(indices: TensorLike) -> list[Value]:
    """Split GatherND-style indices along their last axis, into one tensor for each coordinate."""
    value = operand(indices)
    require(value.rank, "the indices need an axis of coordinates")
    RANK.check(int(value.shape[-1]), "the indices address")
    return [value[..., n] for n in range(int(value.shape[-1]))]


class Movement(BuilderBase):
    @layer
    def reshape(self, x: Value, shape: Sizes, **_: Unpack[LayerOptions]) -> Value:
        """One size may be -1. Sizes may be taken from any value's `shape`."""
        return movement.reshape(x, _sizes(shape))

    @layer
    def transpose(self, x: Value, order: Iterable[int], **_: Unpack[LayerOptions]) -> Value:
        """Axis `n` of the result is axis `order[n]` of `x`."""
        return movement.transpose(x, order)

    @layer
    def broadcast_to(self, x: TensorLike, shape: Sizes, **_: Unpack[LayerOptions]) -> Value:
        return movement.broadcast_to(operand(x), _sizes(shape))

    @layer
    def full(
        self, shape: Sizes, value: float, dtype: DTypeLike = FLOAT32, **_: Unpack[LayerOptions]
    ) -> Value:
        return movement.broadcast_to(make_constant(value, dtype), _sizes(shape))

    @layer
    def shape(self, x: Value, **_: Unpack[LayerOptions]) -> Value:
        """The sizes of `x`, as an int32 vector."""
        if is_static(x.shape):
            return constant(x.shape, INT32)  # type: ignore[arg-type]
        return rearrange.stack([as_value(size, INT32) for size in x.shape], 0)

    @layer
    def rank(self, x: Value, **_: Unpack[LayerOptions]) -> Value:
        return constant(x.rank, INT32)

    @layer
    def slice(self, x: Value, key: Any, **_: Unpack[LayerOptions]) -> Value:
        """`x[key]` as one layer. Write the key as `numpy.s_[:, 1:7:2, ..., None]`."""
        return x[key]

    @layer
    def concat(self, parts: Sequence[TensorLike], axis: int, **_: Unpack[LayerOptions]) -> Value:
        require(parts, "there is nothing to join")
        return movement.concat(operands(*parts), axis)

    @layer
    def stack(self, parts: Sequence[TensorLike], axis: int = 0, **_: Unpack[LayerOptions]) -> Value:
        return rearrange.stack(operands(*parts), axis)

    @layer
    def split(
        self, x: Value, sizes: int | Iterable[Dim], axis: int, **_: Unpack[LayerOptions]
    ) -> tuple[Value, ...]:
        """Split into parts of `sizes`, of which one may be -1. An integer means equal parts."""
        return rearrange.split(x, sizes, axis)

    @layer
    def split_views(
        self,
        x: Value,
        origins: Iterable[Iterable[Dim]],
        sizes: Iterable[Iterable[Dim]],
        **_: Unpack[LayerOptions],
    ) -> tuple[Value, ...]:
        """Slices of `x`, each given by an origin and a size on every axis. They may overlap."""
        op = rearrange.SplitViews(tuple(map(as_dims, origins)), tuple(map(as_dims, sizes)))
        return op.apply([x]).outputs

    @layer
    def join_views(
        self,
        parts: Sequence[TensorLike],
        origins: Iterable[Iterable[Dim]],
        **_: Unpack[LayerOptions],
    ) -> Value:
        """Copy each part to its origin in the result. No gap may remain; later parts overwrite."""
        return rearrange.JoinViews(tuple(map(as_dims, origins)))(*operands(*parts))

    @layer
    def pad(
        self,
        x: Value,
        pads: Iterable[Iterable[Dim]],
        mode: Literal["constant"] | rearrange.PadMode = "constant",
        value: float = 0,
        **_: Unpack[LayerOptions],
    ) -> Value:
        """As `numpy.pad`, with a (before, after) pair for each axis.

        `value` is a real number, not a stored integer, even if `x` is quantized.
        """
        pairs = tuple(map(as_dims, pads))
        require(all(len(pair) == 2 for pair in pairs), "expected a pair of pads for each axis")
        if mode == "constant":
            return movement.pad(x, pairs, value)
        return rearrange.Extend(tuple((a, b) for a, b in pairs), mode)(x)

    @layer
    def tile(self, x: Value, multiples: Sizes, **_: Unpack[LayerOptions]) -> Value:
        return rearrange.Tile(_sizes(multiples))(x)

    @layer
    def reverse(self, x: Value, axes: TensorLike, **_: Unpack[LayerOptions]) -> Value:
        chosen = operand(axes)
        numbers = known(chosen)
        if numbers is not None:
            return rearrange.Reverse(sorted_axes(numbers.ravel().tolist(), x.rank))(x)
        for axis in range(x.rank):
            named = reduce("max", equal(chosen, axis) | equal(chosen, axis - x.rank), keep=False)
            x = Select()(named, rearrange.Reverse((axis,))(x), x, quantization=x.quantization)
        return x

    @layer
    def channel_shuffle(
        self, x: Value, groups: int, axis: int = -1, **_: Unpack[LayerOptions]
    ) -> Value:
        return rearrange.ChannelShuffle(groups, check_axis(axis, x.rank))(x)

    @layer
    def gather(
        self, x: TensorLike, indices: TensorLike, axis: int = 0, **_: Unpack[LayerOptions]
    ) -> Value:
        """As `numpy.take`. A negative index counts from the end."""
        return take(operand(x), operand(indices), axis, wraps=True)

    @layer
    def gather_nd(self, x: TensorLike, indices: TensorLike, **_: Unpack[LayerOptions]) -> Value:
        """The last axis of `indices` holds coordinates on the first axes of `x`."""
        return Gather(wraps=True)(operand(x), *_coordinates(indices))

    @layer
    def scatter_nd(
        self,
        x: TensorLike,
        indices: TensorLike,
        updates: TensorLike,
        combine: Literal["set", "add", "sub", "mul", "min", "max"] = "set",
        **_: Unpack[LayerOptions],
    ) -> Value:
        """A copy of `x` with `updates` applied in order. `indices` are as in `gather_nd`."""
        return Scatter(0, combine, wraps=True)(*operands(x, updates), *_coordinates(indices))
