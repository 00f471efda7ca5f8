"""Data-movement operators that decompose into those of `movement`. Images are channels-last."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from ulna.ir import dims
from ulna.ir.conditions import require, require_at_most, require_equal
from ulna.ir.dims import Dim, Shape
from ulna.ir.nodes import Op, Value
from ulna.ir.types import INT32
from ulna.limits import OPERANDS
from ulna.ops.elementwise import minimum, where
from ulna.ops.indexing import Gather, along_axis, take
from ulna.ops.movement import (
    Pads,
    Slice,
    as_dims,
    broadcast_to,
    check_axis,
    concat,
    expand_dims,
    iota,
    narrow,
    pad,
    replaced,
    reshape,
    transpose,
)

PadMode = Literal["reflect", "symmetric", "edge", "wrap"]


class Rearrangement(Op):
    copies_elements = True


class Stack(Rearrangement):
    """Stack operands of the same shape along a new `axis`."""

    axis: int

    def decompose(self, *parts: Value) -> Value:
        require(parts, "it needs an operand")
        return concat([expand_dims(part, self.axis) for part in parts], self.axis)


class Split(Rearrangement):
    """Cut `axis` into one result for each of `sizes`."""

    axis: int
    sizes: Shape

    def decompose(self, x: Value) -> list[Value]:
        require(self.sizes, "it needs a size")
        extent = x.shape[check_axis(self.axis, x.rank)]
        require_equal(sum(self.sizes), extent, "the sizes must add up to the axis")
        starts = itertools.accumulate(self.sizes, initial=0)
        return [narrow(x, self.axis, *span) for span in zip(starts, self.sizes, strict=False)]


class SplitViews(Rearrangement):
    """Arm NN's Splitter: one slice of `x` for each origin and size.

    The slices may overlap, and need not cover `x`.
    """

    origins: tuple[Shape, ...]
    sizes: tuple[Shape, ...]

    def decompose(self, x: Value) -> list[Value]:
        require(0 < len(self.origins) == len(self.sizes), "each view needs an origin and a size")
        boxes = zip(self.origins, self.sizes, strict=True)
        return [Slice(origin, size, (1,) * x.rank)(x) for origin, size in boxes]


class JoinViews(Rearrangement):
    """Arm NN's Concat: place each operand at its origin in the result.

    The operands must leave no gap. Where they overlap, the last one wins.
    """

    origins: tuple[Shape, ...]

    def decompose(self, *parts: Value) -> Value:
        require(0 < len(parts) == len(self.origins), "each operand needs an origin")
        require(len({*map(len, self.origins), *(p.rank for p in parts)}) == 1, "the ranks differ")
        require(len({part.dtype for part in parts}) == 1, "the operands must have one dtype")
        for start in itertools.chain(*self.origins):
            require_at_most(0, start, "an origin is negative")
        views = list(zip(self.origins, parts, strict=True))
        ends = [[a + n for a, n in zip(origin, p.shape, strict=True)] for origin, p in views]
        return _join_views(views, [dims.maximum(*axis) for axis in zip(*ends, strict=True)], 0)


def _join_views(views: Sequence[tuple[Shape, Value]], shape: Sequence[Dim], axis: int) -> Value:
    """Cut `axis` at every edge of a view, and fill each slab from the views that span it."""
    require(views, "the views leave a gap")
    if axis == len(shape):
        return views[-1][1]
    edges = {0, shape[axis]}
    edges.update(origin[axis] + size for origin, part in views for size in (0, part.shape[axis]))
    cuts = sorted(edges, key=lambda edge: sum(_at_most(other, edge) for other in edges))
    slabs = []
    for start, end in itertools.pairwise(cuts if len(cuts) > 1 else (0, 0)):
        spanning = [
            (origin, narrow(part, axis, start - origin[axis], end - start))
            for origin, part in views
            if _at_most(origin[axis], start) and _at_most(end, origin[axis] + part.shape[axis])
        ]
        slabs.append(_join_views(spanning, shape, axis + 1))
    return concat(slabs, axis)


def _at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` for every value of the symbols."""
    return dims.provably_below(a, b + 1)


class Tile(Rearrangement):
    """`numpy.tile`: repeat the whole of `x` `multiples[n]` times along each axis `n`."""

    multiples: Shape

    def decompose(self, x: Value) -> Value:
        require(len(self.multiples) == x.rank, "it needs a multiple for each axis")
        for multiple in self.multiples:
            require_at_most(0, multiple, "a multiple is negative")
        pairs = list(zip(self.multiples, x.shape, strict=True))
        copies = broadcast_to(expand_dims(x, *range(0, 2 * x.rank, 2)), itertools.chain(*pairs))
        return reshape(copies, [multiple * size for multiple, size in pairs])


class Reverse(Rearrangement):
    axes: tuple[int, ...]

    def decompose(self, x: Value) -> Value:
        for axis in {check_axis(axis, x.rank) for axis in self.axes}:
            x = narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
        return x


def _divide_exactly(size: Dim, parts: int, what: str) -> Dim:
    """`size / parts`, which must be a whole number."""
    require(parts > 0, f"{what} cannot be cut into {parts} parts")
    require_equal(size % parts, 0, f"{what} ({size}) must leave no remainder by {parts}")
    return size // parts


class DepthToSpace(Rearrangement):
    """Each pixel of `[batch, height, width, channels]` becomes a square of `block` by `block`.

    Its channels are read as `[row, column, channel]` (ONNX's DCR), or with `channel_major` as
    `[channel, row, column]` (CRD).
    """

    block: int
    channel_major: bool = False

    def decompose(self, x: Value) -> Value:
        require(x.rank == 4 and self.block > 0, "it needs four axes and a positive block")
        (batch, height, width, channels), block = x.shape, self.block
        depth = _divide_exactly(channels, block * block, "the channels")
        cut: Shape = (depth, block, block) if self.channel_major else (block, block, depth)
        order = (0, 1, 4, 2, 5, 3) if self.channel_major else (0, 1, 3, 2, 4, 5)
        interleaved = transpose(reshape(x, (batch, height, width, *cut)), order)
        return reshape(interleaved, (batch, height * block, width * block, depth))


class SpaceToDepth(Rearrangement):
    """The inverse of `DepthToSpace`."""

    block: int
    channel_major: bool = False

    def decompose(self, x: Value) -> Value:
        require(x.rank == 4, "it needs four axes")
        batch, depth, block = x.shape[0], x.shape[3], self.block
        rows, columns = (_divide_exactly(size, block, "the image's size") for size in x.shape[1:3])
        order = (0, 1, 3, 5, 2, 4) if self.channel_major else (0, 1, 3, 2, 4, 5)
        squares = transpose(reshape(x, (batch, rows, block, columns, block, depth)), order)
        return reshape(squares, (batch, rows, columns, block * block * depth))


class BatchToSpace(Rearrangement):
    """Read axis 0 as `[*blocks, batch]`, and interleave the blocks into the spatial axes."""

    blocks: tuple[int, ...]

    def decompose(self, x: Value) -> Value:
        count = _check_blocks(self.blocks, x)
        batch = _divide_exactly(x.shape[0], math.prod(self.blocks), "the batch")
        cut = reshape(x, (*self.blocks, batch, *x.shape[1:]))
        pairs = itertools.chain(*((count + 1 + n, n) for n in range(count)))
        interleaved = transpose(cut, (count, *pairs, *range(2 * count + 1, cut.rank)))
        fine = [size * block for size, block in zip(x.shape[1:], self.blocks, strict=False)]
        return reshape(interleaved, (batch, *fine, *x.shape[count + 1 :]))


class SpaceToBatch(Rearrangement):
    """The inverse of `BatchToSpace`."""

    blocks: tuple[int, ...]

    def decompose(self, x: Value) -> Value:
        count = _check_blocks(self.blocks, x)
        spatial = zip(x.shape[1:], self.blocks, strict=False)
        coarse = [_divide_exactly(size, block, "a spatial size") for size, block in spatial]
        batch, rest = x.shape[0], x.shape[count + 1 :]
        cut = reshape(x, (batch, *itertools.chain(*zip(coarse, self.blocks, strict=True)), *rest))
        end = 2 * count + 1
        deinterleaved = transpose(
            cut, (*range(2, end, 2), 0, *range(1, end, 2), *range(end, cut.rank))
        )
        return reshape(deinterleaved, (batch * math.prod(self.blocks), *coarse, *rest))


def _check_blocks(blocks: tuple[int, ...], x: Value) -> int:
    require(len(blocks) < x.rank, f"{len(blocks)} blocks need a batch and as many axes")
    require(min(blocks, default=1) > 0, f"the blocks {blocks} must be positive")
    return len(blocks)


class ChannelShuffle(Rearrangement):
    """Read `axis` as `[groups, size]`, and transpose it to `[size, groups]`."""

    groups: int
    axis: int

    def decompose(self, x: Value) -> Value:
        axis = check_axis(self.axis, x.rank)
        size = _divide_exactly(x.shape[axis], self.groups, "the channels")
        cut = reshape(x, replaced(x.shape, axis, self.groups, size))
        order = (*range(axis), axis + 1, axis, *range(axis + 2, cut.rank))
        return reshape(transpose(cut, order), x.shape)


class Extend(Rearrangement):
    """Reflect, symmetric, edge or wrap padding, as in `numpy.pad`. Pads may exceed the axis."""

    pads: Pads
    mode: PadMode

    def decompose(self, x: Value) -> Value:
        require(self.mode in get_args(PadMode), f"the mode must be in {get_args(PadMode)}")
        require(len(self.pads) == x.rank, "it needs a pair of pads for each axis")
        for axis, (before, after) in enumerate(self.pads):
            if (before, after) == (0, 0):
                continue
            require_at_most(0, dims.minimum(before, after), "a pad is negative")
            require_at_most(1, x.shape[axis], "an empty axis has nothing to pad with")
            longest = dims.maximum(before, after) + (self.mode == "reflect")
            if self.mode == "edge" or _at_most(longest, x.shape[axis]):
                head, tail = self._margins(x, axis, before, after)
            else:
                size = x.shape[axis]
                margins = iota(before, INT32) - before, iota(after, INT32) + size
                head, tail = (take(x, self._sources(margin, size), axis) for margin in margins)
            x = concat([p for p in (head, x, tail) if p.shape[axis] != 0], axis)
        return x

    def _margins(self, x: Value, axis: int, before: Dim, after: Dim) -> tuple[Value, Value]:
        size = x.shape[axis]
        if self.mode == "edge":
            head, tail = (
                broadcast_to(narrow(x, axis, start, 1), replaced(x.shape, axis, length))
                for start, length in ((0, before), (size - 1, after))
            )
            return head, tail
        if self.mode == "wrap":
            return narrow(x, axis, size - before, before), narrow(x, axis, 0, after)
        skip = int(self.mode == "reflect")
        head = narrow(x, axis, before - 1 + skip, before, -1)
        return head, narrow(x, axis, size - 1 - skip, after, -1)

    def _sources(self, positions: Value, size: Dim) -> Value:
        """For `positions` outside an axis of `size`, the indices of the elements to copy there."""
        if self.mode == "wrap":
            return positions % size
        period = dims.maximum(2 * size - 2, 1) if self.mode == "reflect" else 2 * size
        phase = positions % period
        return minimum(phase, period - int(self.mode == "symmetric") - phase)


def stack(parts: Sequence[Value], axis: int) -> Value:
    require(parts, "there is nothing to stack")
    return Stack(check_axis(axis, parts[0].rank + 1))(*parts)


def split(x: Value, sizes: int | Iterable[Dim], axis: int) -> tuple[Value, ...]:
    """Split into parts of `sizes`, of which one may be -1, or into that many equal parts."""
    axis = check_axis(axis, x.rank)
    if isinstance(sizes, int):
        OPERANDS.check(sizes, "a split gives")
        sizes = [_divide_exactly(x.shape[axis], sizes, f"axis {axis}")] * sizes
    parts = as_dims(sizes)
    if -1 in parts:
        parts = replaced(parts, parts.index(-1), x.shape[axis] - sum(parts) - 1)
    return Split(axis, parts).apply([x]).outputs


def batch_to_space(x: Value, blocks: Iterable[int], crops: Iterable[Iterable[Dim]]) -> Value:
    """`BatchToSpace`, followed by cropping each spatial axis by its (before, after) `crops`."""
    op, pairs = BatchToSpace(tuple(map(int, blocks))), list(map(as_dims, crops))
    require(len(pairs) == len(op.blocks), "it needs a pair of crops for each block")
    x = op(x)
    for axis, (before, after) in enumerate(pairs, 1):
        x = narrow(x, axis, before, x.shape[axis] - before - after)
    return x


def space_to_batch(x: Value, blocks: Iterable[int], pads: Iterable[Iterable[Dim]]) -> Value:
    """Zero-pad each spatial axis by its (before, after) `pads`, and apply `SpaceToBatch`."""
    op, pairs = SpaceToBatch(tuple(map(int, blocks))), list(pads)
    require(len(pairs) == len(op.blocks), "it needs a pair of pads for each block")
    return op(pad(x, [(0, 0), *pairs, *[(0, 0)] * (x.rank - 1 - len(pairs))]))


def reverse_sequences(x: Value, lengths: Value, time: int, batch: int) -> Value:
    """`x` with the first `lengths[n]` steps of each sequence `n` in the opposite order."""
    time, batch = check_axis(time, x.rank), check_axis(batch, x.rank)
    require(time != batch and lengths.rank == 1, "it needs two axes, and a vector of lengths")
    require_equal(lengths.shape[0], x.shape[batch], "each sequence needs a length")
    last = max(time, batch)
    steps = iota(x.shape[time], lengths.dtype, last - time)
    ends = expand_dims(lengths, *range(1, last - batch + 1))
    sources = broadcast_to(where(steps < ends, ends - 1 - steps, steps), x.shape[: last + 1])
    return Gather()(x, *along_axis(sources, time))
