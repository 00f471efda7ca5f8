"""Pooling, and MaxUnpool."""

from __future__ import annotations

from dataclasses import replace

from ulna.errors import UnsupportedError
from ulna.formats.onnx.layout import auto_pad, window_geometry
from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.registry import operator
from ulna.ir import dims
from ulna.ir.conditions import require
from ulna.ir.dims import product
from ulna.ir.nodes import Value
from ulna.ir.types import INT64
from ulna.ops.accumulation import norm, norm_root, norm_term
from ulna.ops.elementwise import cast, widen
from ulna.ops.indexing import Scatter
from ulna.ops.movement import channels_first, channels_last, full, iota, pad, reshape
from ulna.ops.pooling import Pool, argmax_pixels
from ulna.ops.reduction import reduce


def _pool(node: OnnxNode, function: str, x: Value) -> Pool:
    kernel = node.integers("kernel_shape")
    # SAME padding already gives a window for every stride, so ceil_mode has nothing to add.
    rounds_up = node.flag("ceil_mode") and not auto_pad(node).startswith("SAME")
    geometry = window_geometry(node, x.shape[1:-1], kernel)
    return Pool(function, kernel, *geometry, rounds_up=rounds_up)


def _with_one_window(node: OnnxNode, pool: Pool, x: Value) -> Pool:
    """Pad an axis that is shorter than the window by less than a stride, so that one window fits.

    ONNX Runtime and ONNX's shape inference count one window there: they divide toward zero.
    """
    if pool.rounds_up or auto_pad(node).startswith("SAME"):
        return pool
    pads = []
    for size, taps, stride, (before, after), dilation in zip(
        x.shape[1:-1], pool.window, pool.strides, pool.pads, pool.dilations, strict=True
    ):
        padded, span = size + before + after, (taps - 1) * dilation + 1
        if stride > 1 and span > before + after + 1:
            # `reach` is the span, unless the axis is short by a stride or more.
            may_be_shorter = span - stride > before + after
            reach = dims.minimum(span, (padded - span + stride) * span) if may_be_shorter else span
            after += dims.maximum(padded, reach) - padded
        pads.append((before, after))
    return replace(pool, pads=tuple(pads))


@operator("AveragePool")
def _average_pool(node: OnnxNode) -> Value:
    return average_pool(node, node.input(0))


def average_pool(node: OnnxNode, x: Value, counts_overhang: bool = False) -> Value:
    """With `counts_overhang`, count_include_pad also counts what a window has beyond the pads."""
    x = channels_last(x)
    stated = replace(_pool(node, "average", x), counts_padding=node.flag("count_include_pad"))
    pool = _with_one_window(node, stated, x)
    # Before opset 19, ONNX Runtime also counts the overhang of a window on a short axis.
    counts_overhang |= node.opset < 19 and not pool.rounds_up
    if pool.counts_padding and max(pool.dilations, default=1) > 1 and _overhangs(stated, x):
        # Without dilation, PyTorch settles it: what hangs over is not counted.
        raise UnsupportedError(
            "ONNX and ONNX Runtime disagree on the divisor of a dilated window that ceil_mode "
            "hangs over the padding; put the extra padding in pads"
        )
    if pool.counts_padding and counts_overhang:
        pool = replace(pool, pads=pool.full_pads(x.shape), rounds_up=False)
    elif pool.counts_padding and pool.pads != stated.pads:
        x = pad(x, ((0, 0), *stated.pads, (0, 0)))
        ends = zip(pool.pads, stated.pads, strict=True)
        overhang = tuple((0, after - given) for (_, after), (_, given) in ends)
        pool = replace(pool, pads=overhang, counts_padding=False)
    return channels_first(pool(x))


def _overhangs(pool: Pool, x: Value) -> bool:
    ends = zip(pool.full_pads(x.shape), pool.pads, strict=True)
    return any(reached > given for (_, reached), (_, given) in ends)


@operator("LpPool")
def _lp_pool(node: OnnxNode) -> Value:
    x, order = channels_last(node.input(0)), node.integer("p", 2)
    total = _with_one_window(node, _pool(node, "add", x), x)(norm_term(widen(x), order))
    return channels_first(cast(norm_root(total, order), x.dtype))


@operator("MaxPool")
def _max_pool(node: OnnxNode) -> list[Value]:
    x, column_major = channels_last(node.input(0)), node.flag("storage_order")
    pool = _with_one_window(node, _pool(node, "max", x), x)
    results = [maxima := pool(x)]
    if node.wants(1):
        results.append(_flat_indices(x, argmax_pixels(pool, x, maxima), column_major))
    return [channels_first(result) for result in results]


def _flat_indices(x: Value, pixel: Value, column_major: bool) -> Value:
    """Convert pixel indices to MaxPool's indices, into the flattened channels-first input."""
    batch, *sizes, channels = x.shape
    if column_major:
        first, *others = (
            pixel // product(sizes[n + 1 :]) % size * product(sizes[:n])
            for n, size in enumerate(sizes)
        )
        pixel = sum(others, first)
    planes = iota(batch, INT64, x.rank - 1) * channels + iota(channels, INT64)
    return planes * product(sizes) + cast(pixel, INT64)


@operator("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(node: OnnxNode) -> Value:
    x = node.input(0)
    axes = tuple(range(2, x.rank))
    if node.operator == "GlobalLpPool":
        return norm(x, node.integer("p", 2), axes)
    return reduce("max" if node.operator == "GlobalMaxPool" else "mean", x, axes)


@operator("MaxUnpool")
def _max_unpool(node: OnnxNode) -> Value:
    x, indices, kernel = node.input(0), node.input(1), node.integers("kernel_shape")
    strides, pads, _ = window_geometry(node, x.shape[2:], kernel)
    sizes = (
        (size - 1) * stride + taps - sum(pair)
        for size, stride, taps, pair in zip(x.shape[2:], strides, kernel, pads, strict=True)
    )
    shape = (*x.shape[:2], *sizes) if node.optional(2) is None else node.sizes(2)
    require(len(shape) == x.rank, f"the output's shape needs {x.rank} sizes")
    return reshape(Scatter()(full([product(shape)], 0, x.dtype), x, indices), shape)
