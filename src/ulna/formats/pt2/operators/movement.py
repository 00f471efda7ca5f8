"""Views, and the other operators that only move elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ulna.errors import UndecidedError, UnsupportedError
from ulna.formats.pt2.operands import axis_of, converted, with_an_axis
from ulna.formats.pt2.registry import Scalar, Site, operator
from ulna.ir import dims
from ulna.ir.conditions import require
from ulna.ir.dims import Dim, Expr, bounds, ceil_div, product
from ulna.ir.nodes import Value
from ulna.ir.types import INT64
from ulna.ops.contraction import MatMul
from ulna.ops.elementwise import Bitcast, as_value, cast, where
from ulna.ops.indexing import Gather, Scatter, take
from ulna.ops.movement import (
    Pads,
    Reshape,
    Windows,
    broadcast_to,
    check_axis,
    concat,
    expand_dims,
    iota,
    move_axis,
    narrow,
    pad,
    pad_with,
    replaced,
    reshape,
    slice_range,
    squeeze,
    transpose,
)
from ulna.ops.rearrange import Extend, PadMode, Reverse, Tile, split, stack

_PAD_MODES: dict[str, PadMode] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@operator("alias detach contiguous lift_fresh resolve_conj resolve_neg", aliases=True)
@operator("clone lift_fresh_copy detach_copy")
def _identity(site: Site, x: Value) -> Value:
    return x


@operator("view _unsafe_view reshape _reshape_alias", aliases=True)
@operator("view_copy")
def _view(site: Site, x: Value, size: Sequence[Dim], stride: Sequence[Dim] = ()) -> Value:
    if -1 in size and (stated := site.size(size.index(-1))) is not None:
        size = replaced(size, size.index(-1), stated)
    return _unflattened_product(x, tuple(size)) or reshape(x, size)


def _unflattened_product(x: Value, shape: tuple[Dim, ...]) -> Value | None:
    """A product in the `shape` that it had before PyTorch flattened it to `mm` or `bmm`.

    Reshapes round a product would hide it from the passes that fuse layers and find attention.
    """
    if len(shape) <= x.rank or not (made := x.made_by(MatMul)):
        return None
    op, (a, b, *bias) = made
    if b.rank == 2 and a.rank == 2 and shape[-1] == x.shape[-1]:
        return op(_reshaped_source(a, (*shape[:-1], a.shape[-1])), b, *bias)
    if a.rank == b.rank == 3 and shape[-2:] == x.shape[-2:] and a.shape[0] == b.shape[0]:
        return op(*(_reshaped_source(y, shape[:-2] + y.shape[-2:]) for y in (a, b)), *bias)
    return None


def _reshaped_source(x: Value, shape: tuple[Dim, ...]) -> Value:
    made = x.made_by(Reshape)
    return reshape(made[1][0] if made else x, shape)


@operator("view_as reshape_as", aliases=True)
def _view_as(site: Site, x: Value, other: Value) -> Value:
    return reshape(x, other.shape)


@operator("view.dtype", aliases=True)
def _reinterpret(site: Site, x: Value, dtype: Any) -> Value:
    if x.dtype.itemsize != site.dtype.itemsize or "b" in (x.dtype.kind, site.dtype.kind):
        raise UnsupportedError(f"{x.dtype} cannot be viewed as {site.dtype}")
    return Bitcast(site.dtype)(x)


@operator("flatten.using_ints ravel", aliases=True)
def _flatten(site: Site, x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    first, end = axis_of(x, start_dim), axis_of(x, end_dim) + 1
    return reshape(x, (*x.shape[:first], product(x.shape[first:end]), *x.shape[end:]))


@operator("unflatten.int", aliases=True)
def _unflatten(site: Site, x: Value, dim: int, sizes: Sequence[Dim]) -> Value:
    return _view(site, x, replaced(x.shape, check_axis(dim, x.rank), *sizes))


@operator("squeeze squeeze.dim squeeze.dims", aliases=True)
def _squeeze(site: Site, x: Value, dim: Sequence[int] | None = None) -> Value:
    axes = range(x.rank) if dim is None else [axis_of(x, each) for each in dim]
    squeezed = squeeze(x, *(axis for axis in axes if x.shape[axis : axis + 1] == (1,)))
    sizes: Any = [*map(site.size, range(site.rank))]
    # PyTorch also drops an axis whose formula, by its guards, can only give 1.
    is_guarded = site.rank < squeezed.rank and not dims.is_static(x.shape)
    return reshape(x, sizes) if is_guarded and all(n is not None for n in sizes) else squeezed


@operator("unsqueeze", aliases=True)
def _unsqueeze(site: Site, x: Value, dim: int) -> Value:
    return expand_dims(x, dim)


@operator("permute", aliases=True)
@operator("permute_copy")
def _permute(site: Site, x: Value, dims: Sequence[int]) -> Value:
    return transpose(x, dims)


@operator("transpose.int t mT swapaxes swapdims", aliases=True)
def _transpose(site: Site, x: Value, dim0: int = -1, dim1: int = -2) -> Value:
    if x.rank < 2:
        return x
    first, second = check_axis(dim0, x.rank), check_axis(dim1, x.rank)
    return transpose(x, [{first: second, second: first}.get(n, n) for n in range(x.rank)])


@operator("movedim.int movedim.intlist moveaxis.int moveaxis.intlist", aliases=True)
def _move_axes(site: Site, x: Value, source: Sequence[int], destination: Sequence[int]) -> Value:
    require(len(source) == len(destination), "each axis needs a destination")
    moved = {axis_of(x, new): axis_of(x, old) for old, new in zip(source, destination, strict=True)}
    require(len(set(moved.values())) == len(source), "an axis is repeated")
    others = (axis for axis in range(x.rank) if axis not in moved.values())
    return transpose(x, [moved[n] if n in moved else next(others) for n in range(x.rank)])


@operator("numpy_T", aliases=True)
def _reverse_axes(site: Site, x: Value) -> Value:
    return transpose(x, reversed(range(x.rank)))


@operator("expand broadcast_to", aliases=True)
def _expand(site: Site, x: Value, size: Sequence[Dim], implicit: bool = False) -> Value:
    require(len(size) >= x.rank, "it cannot drop an axis")
    old = (1,) * (len(size) - x.rank) + x.shape
    return broadcast_to(x, [n if new == -1 else new for n, new in zip(old, size, strict=True)])


@operator("expand_as", aliases=True)
def _expand_as(site: Site, x: Value, other: Value) -> Value:
    return broadcast_to(x, other.shape)


@operator("repeat")
def _repeat(site: Site, x: Value, repeats: Sequence[Dim]) -> Value:
    return Tile(tuple(repeats))(reshape(x, (1,) * (len(repeats) - x.rank) + x.shape))


@operator("tile")
def _tile(site: Site, x: Value, dims: Sequence[Dim]) -> Value:
    return _repeat(site, x, [*[1] * (x.rank - len(dims)), *dims])


@operator("repeat_interleave.self_int")
def _repeat_interleave(
    site: Site, x: Value, repeats: Dim, dim: int | None = None, output_size: Dim | None = None
) -> Value:
    x = reshape(x, [x.type.size]) if dim is None else with_an_axis(x)
    axis = check_axis(dim or 0, x.rank)
    copies = broadcast_to(expand_dims(x, axis + 1), replaced(x.shape, axis, x.shape[axis], repeats))
    return reshape(copies, replaced(x.shape, axis, x.shape[axis] * repeats))


def position(index: Dim, extent: Dim) -> Dim:
    """An index, with a negative one counted from the end."""
    return index + extent * dims.minimum(dims.maximum(-index, 0), 1)


@operator("select.int", aliases=True)
@operator("select_copy.int")
def _select(site: Site, x: Value, dim: int, index: Dim) -> Value:
    axis = check_axis(dim, x.rank)
    return squeeze(narrow(x, axis, position(index, x.shape[axis]), 1), axis)


@operator("slice.Tensor", aliases=True)
@operator("slice_copy.Tensor")
def _slice(
    site: Site,
    x: Value,
    dim: int = 0,
    start: Dim | None = None,
    end: Dim | None = None,
    step: int = 1,
) -> Value:
    axis = check_axis(dim, x.rank)
    extent = x.shape[axis]
    first, size, step = slice_range(slice(start, end, step), extent)
    # PyTorch often knows that a bound needs no clipping. If its size shows that, the formulas
    # stay short, and the slice's own type rule checks them.
    if isinstance(size, Expr) and (stated := site.size(axis)) is not None:
        unclipped = position(start or 0, extent)
        is_open = end is None or bounds(end)[0] >= 2**62
        stop = extent if end is None or is_open else position(end, extent)
        first = unclipped if stated == ceil_div(stop - unclipped, step) != 0 else first
        size = stated
    return narrow(x, axis, first, size, step)


@operator("narrow", aliases=True)
@operator("narrow_copy")
def _narrow(site: Site, x: Value, dim: int, start: Dim, length: Dim) -> Value:
    return narrow(x, dim, position(start, x.shape[check_axis(dim, x.rank)]), length)


@operator("split_with_sizes split.sizes", aliases=True)
@operator("split_with_sizes_copy unsafe_split_with_sizes")
def _split_with_sizes(site: Site, x: Value, sizes: Sequence[Dim], dim: int = 0) -> Sequence[Value]:
    return split(x, sizes, dim)


@operator("split.Tensor unsafe_split.Tensor", aliases=True)
@operator("split_copy.Tensor")
def _split(site: Site, x: Value, split_size: Dim, dim: int = 0) -> Sequence[Value]:
    extent, count = x.shape[check_axis(dim, x.rank)], site.result_count
    return split(x, [*[split_size] * (count - 1), extent - split_size * (count - 1)], dim)


@operator("chunk", aliases=True)
def _chunk(site: Site, x: Value, chunks: int, dim: int = 0) -> Sequence[Value]:
    require(chunks > 0, "it needs a chunk")
    return _split(site, x, ceil_div(x.shape[check_axis(dim, x.rank)], chunks), dim)


@operator("unbind.int", aliases=True)
@operator("unbind_copy.int")
def _unbind(site: Site, x: Value, dim: int = 0) -> list[Value]:
    return [_select(site, x, dim, n) for n in range(site.result_count)]


@operator("cat concat concatenate")
def _cat(site: Site, tensors: Sequence[Value], dim: int = 0) -> Value:
    require(tensors, "it needs a tensor")
    # An empty vector may stand beside tensors of any shape.
    parts = [cast(x, site.dtype) for x in tensors if x.shape != (0,)]
    return concat(parts, dim) if parts else tensors[0]


@operator("stack")
def _stack(site: Site, tensors: Sequence[Value], dim: int = 0) -> Value:
    return stack([cast(x, site.dtype) for x in tensors], dim)


@operator("flip")
def _flip(site: Site, x: Value, dims: Sequence[int]) -> Value:
    return Reverse(tuple(check_axis(dim, x.rank) for dim in dims))(x) if x.rank and dims else x


@operator("roll")
def _roll(site: Site, x: Value, shifts: Sequence[Dim], dims: Sequence[int] = ()) -> Value:
    rolled = x if dims else reshape(x, [x.type.size])
    require(len(shifts) == max(len(dims), 1), "it needs a shift for each axis")
    for shift, dim in zip(shifts, dims or [0], strict=True):
        if (size := rolled.shape[check_axis(dim, rolled.rank)]) != 0:
            rolled = concat(split(rolled, [size - shift % size, shift % size], dim)[::-1], dim)
    return reshape(rolled, x.shape)


@operator("unfold", aliases=True)
def _unfold(site: Site, x: Value, dimension: int, size: Dim, step: int) -> Value:
    if size == 0:
        raise UnsupportedError("its window is empty")
    axis = axis_of(x, dimension)
    windows = move_axis(Windows(axis, size, step)(with_an_axis(x)), axis + 1, -1)
    return windows if x.rank else squeeze(windows, 0)


def _diagonal_indices(x: Value, offset: int, *pair: int) -> tuple[list[int], Value, Value]:
    """An order of the axes that ends with `pair`, and the diagonal's rows and columns."""
    first, second = (check_axis(dim, x.rank) for dim in pair)
    row, column = max(-offset, 0), max(offset, 0)
    steps = iota(dims.maximum(dims.minimum(x.shape[first] - row, x.shape[second] - column), 0))
    others = (axis for axis in range(x.rank) if axis not in (first, second))
    return [*others, first, second], steps + row, steps + column


@operator("diagonal", aliases=True)
def _diagonal(site: Site, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    order, *indices = _diagonal_indices(x, offset, dim1, dim2)
    return Gather(x.rank - 2)(transpose(x, order), *indices)


@operator("diagonal_scatter")
def _diagonal_scatter(
    site: Site, x: Value, source: Value, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Value:
    order, *indices = _diagonal_indices(x, offset, dim1, dim2)
    written = Scatter(x.rank - 2)(transpose(x, order), cast(source, x.dtype), *indices)
    return transpose(written, map(order.index, range(x.rank)))


@operator("tril triu")
def _triangle(site: Site, x: Value, diagonal: Dim = 0) -> Value:
    require(x.rank >= 2, "it needs two axes")
    above = iota(x.shape[-1]) - iota(x.shape[-2], INT64, 1)
    return where(above <= diagonal if site.operator == "tril" else above >= diagonal, x, 0)


def memory_order(shape: Sequence[Dim], strides: Sequence[Dim]) -> list[int] | None:
    """The axes from outermost to innermost, or None if these strides leave gaps or overlap."""
    left = [axis for axis, size in enumerate(shape) if size != 1]
    order: list[int] = []
    while left:
        step = product(shape[axis] for axis in order)
        if not (fitting := [axis for axis in left if strides[axis] == step]):
            return None
        order.insert(0, fitting[-1])
        left.remove(fitting[-1])
    return [axis for axis, size in enumerate(shape) if size == 1] + order


@operator("as_strided", aliases=True)
@operator("as_strided_copy")
def _as_strided(
    site: Site,
    x: Value,
    size: Sequence[Dim],
    stride: Sequence[Dim],
    storage_offset: Dim | None = None,
) -> Value:
    old_strides, old_offset = site.operand_layout()
    require(len(size) == len(stride) and len(old_strides) == x.rank, "each axis needs a stride")
    start: Dim = 0
    if storage_offset is not None:
        if old_offset is None:
            raise UndecidedError("its operand's storage offset is not known")
        start = storage_offset - old_offset
    end = start + 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    order = memory_order(x.shape, old_strides)
    if order is None or bounds(start)[0] < 0 or bounds(x.type.size - end)[1] < 0:
        raise UnsupportedError("it may read memory that is not its operand's")
    flat = reshape(transpose(x, order), [x.type.size])
    if (new_order := memory_order(size, stride)) is not None:
        laid_out = reshape(narrow(flat, 0, start, product(size)), [size[n] for n in new_order])
        return transpose(laid_out, map(new_order.index, range(len(size))))
    if 0 not in size and all(step == 0 or bounds(step)[0] > 0 for step in stride):
        return _strided_view(narrow(flat, 0, start, end - start), size, stride)
    places = as_value(start, INT64)
    for axis, step in enumerate(stride):
        places = places + iota(size[axis], INT64, len(size) - 1 - axis) * step
    return take(flat, places, 0)


def _strided_view(flat: Value, size: Sequence[Dim], stride: Sequence[Dim]) -> Value:
    """Windows within windows, which a kernel reads in place. `flat` ends with the last element."""
    axes = [axis for axis, n in enumerate(size) if n != 1 and stride[axis] != 0]
    if dims.is_static(stride):
        axes.sort(key=lambda axis: -int(stride[axis]))
    view = flat
    for n, axis in enumerate(axes):
        inner = axes[n + 1 :]
        span = 1 + sum((size[each] - 1) * stride[each] for each in inner)
        view = narrow(Windows(n, span, stride[axis])(view), n, 0, size[axis])
    view = transpose(squeeze(view, len(axes)), map(axes.index, sorted(axes)))
    return broadcast_to(reshape(view, [n if a in axes else 1 for a, n in enumerate(size)]), size)


def _cropped(x: Value, listed: Sequence[Dim]) -> tuple[Value, Pads]:
    """Apply the negative pads, and give the others by axis. PyTorch lists the last axis first."""
    require(len(listed) % 2 == 0 and len(listed) <= 2 * x.rank, "the pads do not fit the axes")
    pairs = [*zip(listed[::2], listed[1::2], strict=True), *[(0, 0)] * (x.rank - len(listed) // 2)]
    pads = []
    for axis, (before, after) in enumerate(reversed(pairs)):
        head, tail = dims.maximum(-before, 0), dims.maximum(-after, 0)
        if bounds(x.shape[axis] - head - tail)[1] < 0:
            raise UnsupportedError("it crops more than the axis has")
        x = narrow(x, axis, head, x.shape[axis] - head - tail)
        pads.append((dims.maximum(before, 0), dims.maximum(after, 0)))
    return x, tuple(pads)


@operator("constant_pad_nd")
def _constant_pad(site: Site, x: Value, listed: Sequence[Dim], value: Scalar = 0) -> Value:
    filling = converted(value, x.dtype)
    if filling.data is None:
        return pad_with(*_cropped(x, listed), filling)
    return pad(*_cropped(x, listed), filling.data.item())


@operator("pad")
def _pad(
    site: Site, x: Value, listed: Sequence[Dim], mode: str = "constant", value: Scalar | None = None
) -> Value:
    if mode == "constant":
        return _constant_pad(site, x, listed, 0 if value is None else value)
    require(mode in _PAD_MODES, "the mode is unknown")
    if mode == "circular":
        x, pads = _cropped(x, listed)
        return Extend(pads, "wrap")(x)
    # These margins are taken from the whole axis, even if its other end is cropped.
    _, pads = _cropped(x, [dims.maximum(n, 0) for n in listed])
    return _cropped(Extend(pads, _PAD_MODES[mode])(x), [dims.minimum(n, 0) for n in listed])[0]


@operator("reflection_pad1d reflection_pad2d reflection_pad3d")
@operator("replication_pad1d replication_pad2d replication_pad3d")
def _edge_pad(site: Site, x: Value, padding: Sequence[Dim]) -> Value:
    return _pad(site, x, padding, "reflect" if "reflection" in site.operator else "replicate")
