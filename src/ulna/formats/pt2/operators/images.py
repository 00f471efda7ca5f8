"""Pooling, resampling and shuffling. An image is channels-first, and may lack its batch axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.pt2.operands import per_axis
from ulna.formats.pt2.registry import Site, operator
from ulna.ir import dims
from ulna.ir.conditions import require
from ulna.ir.dims import Dim, product
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT32, FLOAT64, INT64, is_float
from ulna.ops.elementwise import as_value, binary, cast, minimum, unary, where, widen
from ulna.ops.indexing import take
from ulna.ops.known import sizes_in
from ulna.ops.movement import channels_first, channels_last, iota, reshape, transpose
from ulna.ops.pooling import Pool, argmax_pixels
from ulna.ops.rearrange import ChannelShuffle, DepthToSpace, SpaceToDepth
from ulna.ops.reduction import reduce
from ulna.ops.resize import Convention, Method, Resize, clipped_index
from ulna.ops.sampling import GridSample, OverlapAdd, PaddingMode

_SAMPLING_METHODS: tuple[Method, ...] = ("linear", "nearest", "cubic")
_PADDING_MODES: tuple[PaddingMode, ...] = ("zeros", "border", "reflection")


def _spatial_rank(site: Site) -> int:
    """The 2 of `max_pool2d` or `im2col`."""
    return int(next(letter for letter in site.operator if letter.isdigit()))


def _as_image(site: Site, x: Value) -> tuple[Value, Callable[[Value], Value]]:
    """`x` channels-last with a batch, and the function that undoes this for a result."""
    rank = _spatial_rank(site)
    require(x.rank in (rank + 1, rank + 2), f"it needs {rank} spatial axes")
    if x.rank == rank + 2:
        return channels_last(x), channels_first
    return channels_last(x[None]), lambda result: channels_first(result)[0]


def _pool(
    site: Site,
    function: str,
    geometry: Sequence[Sequence[int]],
    rounds_up: bool,
    counts_padding: bool = False,
) -> Pool:
    kernel, stride, padding, dilation = geometry
    window, strides, margins, dilations = (
        per_axis(each, _spatial_rank(site))
        for each in (kernel, stride or kernel, padding, dilation)
    )
    require(min(window + strides + dilations) > 0 <= min(margins), "the window is not valid")
    pads = tuple((margin, margin) for margin in margins)
    return Pool(function, window, strides, pads, dilations, bool(counts_padding), bool(rounds_up))


@operator("max_pool1d max_pool2d max_pool3d")
@operator("max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(
    site: Site,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[Value]:
    image, restore = _as_image(site, x)
    pool = _pool(site, "max", (kernel_size, stride, padding, dilation), ceil_mode)
    maxima = pool(image)
    places = [argmax_pixels(pool, image, maxima)] if site.wants(1) else []
    return [restore(result) for result in (maxima, *places)]


@operator("avg_pool1d avg_pool2d avg_pool3d")
def _average_pool(
    site: Site,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    image, restore = _as_image(site, x)
    geometry = kernel_size, stride, padding, [1]
    if divisor_override is not None:
        return restore(_pool(site, "add", geometry, ceil_mode)(widen(image)) / divisor_override)
    return restore(_pool(site, "average", geometry, ceil_mode, count_include_pad)(image))


@operator("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
@operator("_adaptive_avg_pool2d _adaptive_avg_pool3d")
@operator("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_pool(site: Site, x: Value, output_size: Sequence[int]) -> Value:
    image, restore = _as_image(site, x)
    counts, extents = per_axis(output_size, image.rank - 2), image.shape[1:-1]
    is_max = "max" in site.operator
    if set(counts) == {1}:
        return restore(reduce("max" if is_max else "mean", image, range(1, image.rank - 1)))
    if all(count > 0 and n % count == 0 for n, count in zip(extents, counts, strict=True)):
        window = tuple(n // count for n, count in zip(extents, counts, strict=True))
        if dims.is_static(window):
            rest = ((0, 0),) * len(window), (1,) * len(window)
            pool = Pool("max" if is_max else "average", window, dims.static(window), *rest)
            return restore(pool(image))
    for axis, count in enumerate(counts, 1):
        image = _uneven_bins(widen(image), axis, count, is_max)
    return restore(image)


def _uneven_bins(x: Value, axis: int, count: int, is_max: bool) -> Value:
    """Bin `i` of an axis of `n` spans `floor(i * n / count)` to `ceil((i + 1) * n / count)`."""
    extent, divisor, later = x.shape[axis], max(count, 1), x.rank - 1 - axis
    bins = iota(count, INT64, 1)
    starts, ends = bins * extent // divisor, ((bins + 1) * extent + divisor - 1) // divisor
    places = starts + iota(dims.ceil_div(extent, divisor) + 1)
    windows = take(x, minimum(places, ends - 1), axis)
    if is_max:
        return reduce("max", windows, [axis + 1], keep=False)
    inside = reshape(places < ends, places.shape + (1,) * later)
    totals = reduce("add", where(inside, windows, 0), [axis + 1], keep=False)
    return totals / cast(reshape(ends - starts, (count,) + (1,) * later), x.dtype)


def _resized(
    site: Site,
    x: Value,
    output_size: Sequence[Dim] | None,
    align_corners: bool,
    scales: Sequence[float | None],
) -> Value:
    image, restore = _as_image(site, x)
    rank = image.rank - 2
    scales = [*scales, *[None] * rank][:rank]
    require(all(s is None or 0 < s < 2**31 for s in scales), "a scale is out of range")
    sizes = [*(output_size or map(site.size, range(x.rank - rank, x.rank)))]
    require(len(sizes) == rank, f"it needs {rank} sizes")
    extents, axes = image.shape[1:-1], tuple(range(1, rank + 1))
    known = tuple(
        _scaled_size(extent, scale) if size is None else size
        for size, extent, scale in zip(sizes, extents, scales, strict=True)
    )
    # A scale that is just the ratio of the sizes need not be given.
    stated = [
        None if scale is None or _is_ratio(scale, size, extent) else scale
        for scale, size, extent in zip(scales, known, extents, strict=True)
    ]
    # PyTorch copies an axis whose size stays the same, whatever the scale, except in plain bicubic.
    copies_axes = not site.operator.endswith("bicubic2d")
    if not any(stated) or align_corners:
        return restore(_resize(site, axes, known, align_corners, None)(image))
    for axis, size, scale in zip(axes, known, stated, strict=True):
        if scale and "nearest" in site.operator:
            # PyTorch rounds the inverse of the scale only once, which decides ties.
            steps = iota(size, FLOAT32) + (0.5 if "exact" in site.operator else 0)
            places = unary("floor", steps * np.float32(1 / scale))
            image = take(image, clipped_index(places, image.shape[axis]), axis)
        elif size != image.shape[axis] or not copies_axes:
            resized = _resize(site, (axis,), (size,), False, (scale,) if scale else None)(image)
            may_keep_size = scale and 1 < scale < 2 and copies_axes
            if may_keep_size and not dims.is_static([size - image.shape[axis]]):
                copied = take(image, minimum(iota(size), image.shape[axis] - 1), axis)
                resized = where(as_value(size - image.shape[axis], INT64) > 0, resized, copied)
            image = resized
    return restore(image)


def _scaled_size(extent: Dim, scale: float | None) -> Dim:
    """As in PyTorch, the product is rounded to a float64 and then down."""
    if scale is None:
        raise ModelError("it needs a size or a scale")
    return sizes_in(cast(as_value(extent, FLOAT64) * scale, INT64), 0)[0]


def _is_ratio(scale: float, size: Dim, extent: Dim) -> bool:
    top, bottom = float(scale).as_integer_ratio()
    return size * bottom == extent * top


def _resize(
    site: Site,
    axes: tuple[int, ...],
    sizes: tuple[Dim, ...],
    align_corners: bool,
    scales: tuple[float, ...] | None,
) -> Resize:
    if "nearest" in site.operator:
        is_exact = "exact" in site.operator
        return Resize(axes, sizes, "nearest", "tf_half_pixel_for_nn" if is_exact else "asymmetric")
    if not is_float(site.dtype):
        raise UnsupportedError("PyTorch interpolates integers in a fixed-point form of its own")
    if site.dtype == FLOAT64:
        raise UnsupportedError("Ulna's positions are float32, which is too coarse for float64")
    method: Method = "cubic" if "cubic" in site.operator else "linear"
    convention: Convention = "align_corners" if align_corners else "half_pixel"
    resize = Resize(axes, sizes, method, convention, scales=scales)
    if not site.operator.endswith("_aa"):
        return resize
    if align_corners:
        raise UnsupportedError("PyTorch does not align corners when it antialiases")
    # These are Pillow's filters.
    return replace(resize, antialias=True, excludes_outside=True, cubic_coefficient=-0.5)


_NEAREST = [
    f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"
]
_INTERPOLATING = [f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d")]
_INTERPOLATING += ["upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]


@operator(" ".join(_NEAREST))
def _nearest(site: Site, x: Value, output_size: Sequence[Dim], *scales: float | None) -> Value:
    return _resized(site, x, output_size, False, scales)


@operator(" ".join(f"{name}.vec" for name in _NEAREST))
def _nearest_by_list(
    site: Site, x: Value, output_size: Sequence[Dim] | None, scale_factors: Sequence[float] | None
) -> Value:
    return _resized(site, x, output_size, False, scale_factors or ())


@operator(" ".join(_INTERPOLATING))
def _interpolate(
    site: Site, x: Value, output_size: Sequence[Dim], align_corners: bool, *scales: float | None
) -> Value:
    return _resized(site, x, output_size, align_corners, scales)


@operator(" ".join(f"{name}.vec" for name in _INTERPOLATING))
def _interpolate_by_list(
    site: Site,
    x: Value,
    output_size: Sequence[Dim] | None,
    align_corners: bool,
    scale_factors: Sequence[float] | None,
) -> Value:
    return _resized(site, x, output_size, align_corners, scale_factors or ())


@operator("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(
    site: Site, x: Value, grid: Value, method: int, padding_mode: int, align_corners: bool
) -> Value:
    require(0 <= method < 3 and 0 <= padding_mode < 3, "a mode is unknown")
    sampling, outside = _SAMPLING_METHODS[method], _PADDING_MODES[padding_mode]
    if (sampling, outside) == ("nearest", "reflection") and not align_corners:
        # PyTorch reflects a point before it rounds it, which decides ties.
        phase = binary("mod", widen(grid) + 1, 4)
        grid, outside = minimum(phase, 4 - phase) - 1, "border"
    op = GridSample(sampling, outside, bool(align_corners))
    return channels_first(op(channels_last(x), grid))


@operator("pixel_shuffle pixel_unshuffle")
def _pixel_shuffle(site: Site, x: Value, factor: int) -> Value:
    require(x.rank >= 3 and factor > 0, "it needs three axes and a positive factor")
    batch = x.shape[:-3]
    op = (DepthToSpace if site.operator == "pixel_shuffle" else SpaceToDepth)(factor, True)
    image = channels_first(op(channels_last(reshape(x, (product(batch), *x.shape[-3:])))))
    return reshape(image, batch + image.shape[1:])


@operator("channel_shuffle native_channel_shuffle")
def _channel_shuffle(site: Site, x: Value, groups: int) -> Value:
    require(groups > 0, "it needs a group")
    return ChannelShuffle(groups, 1)(x)


@operator("im2col")
def _im2col(
    site: Site,
    x: Value,
    kernel_size: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Value:
    image, _ = _as_image(site, x)
    windows = _pool(site, "add", (kernel_size, stride, padding, dilation), False).windows(image, 0)
    patches = transpose(windows, (0, 5, 2, 4, 1, 3))
    return reshape(
        patches, (*x.shape[:-3], product(patches.shape[1:4]), product(patches.shape[4:]))
    )


@operator("col2im")
def _col2im(
    site: Site,
    x: Value,
    output_size: Sequence[Dim],
    kernel_size: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Value:
    require(x.rank in (2, 3) and len(output_size) == 2, "it makes images with two axes")
    window, dilations, margins, strides = (
        per_axis(each, 2) for each in (kernel_size, dilation, padding, stride)
    )
    require(min(window) > 0, "the window is empty")
    *batch, rows, count = x.shape
    taps = math.prod(window)
    pads = tuple((margin, margin) for margin in margins)
    op = OverlapAdd(tuple(output_size), window, strides, pads, dilations)
    image = op(reshape(x, (product(batch), rows // taps, taps, count)))
    return image if batch else image[0]
