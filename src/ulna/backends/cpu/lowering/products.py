"""Convolutions and matrix products as tiled operators.

Packing is spelled out in ordinary operators, so constant folding does it at load time for stored
weights, and generated code does it for weights that a run computes.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from ulna.backends.cpu.irbuilder.target import Dot, Isa, plain_dot
from ulna.backends.cpu.lowering.paired import paired_product
from ulna.backends.cpu.lowering.product import Product, span, stored
from ulna.backends.cpu.lowering.routed import Layout, choose_routed_dot, routed_product
from ulna.backends.cpu.lowering.tiled import (
    Contract,
    Depthwise,
    in_panels,
    interleaved_order,
    panel_vectors,
    tap_groups,
    typical_size,
)
from ulna.backends.cpu.lowering.winograd import lower_winograd
from ulna.backends.cpu.machine import Machine
from ulna.ir.dims import Expr, ceil_div, is_static, static
from ulna.ir.nodes import Node, Value, constant
from ulna.ir.types import FLOAT32, INT8, INT16, INT32, DType, is_float, limits
from ulna.limits import check_table
from ulna.ops.contraction import Conv, MatMul
from ulna.ops.elementwise import cast
from ulna.ops.indexing import take
from ulna.ops.movement import (
    Windows,
    broadcast_to,
    concat,
    full,
    move_axis,
    narrow,
    pad,
    padded_to,
    reshape,
    transpose,
)
from ulna.ops.quantized import Recenter
from ulna.ops.reduction import reduce


def lower_products(node: Node, machine: Machine) -> Value | None:
    op = node.op
    if not isinstance(op, Conv | MatMul):
        return None
    (x, weights, *bias), result = node.inputs, node.output
    if x.type.size == 0 or result.type.size == 0:
        return full(result.shape, bias[0] if bias else 0, result.dtype)
    zeros = (op.input_zero, op.weight_zero)
    p = Product(x, weights, bias[0] if bias else None, result.shape, result.dtype, *zeros)
    if isinstance(op, MatMul):
        p = replace(p, weights=move_axis(weights, -1, -2))
        return paired_product(p, machine) or _lower(p, machine.isa)
    geometry = {name: getattr(op, name) for name in ("strides", "dilations", "pads", "groups")}
    p = replace(p, window=static(weights.shape[1:-1]), **geometry)
    if op.direct and is_float(p.total):
        return _lower(p, machine.isa)
    by_tiles = lower_winograd(p, machine, partial(_tiled, isa=machine.isa))
    return by_tiles or paired_product(p, machine) or _lower(p, machine.isa)


def _lower(p: Product, isa: Isa) -> Value:
    if is_float(p.total) and _is_narrow(p, isa.lanes(p.total)):
        return _as_reduction(p)
    if p.total == FLOAT32 and (dot := _if_suited(isa.bfloat16_dot(), p)):
        x, w = cast(p.x, dot.inputs), cast(p.weights, dot.weights)
        return _tiled(replace(p, x=x, weights=w), dot, isa)
    if is_float(p.total):
        return _tiled(p, isa.float_dot(p.total), isa)
    inputs, weights = span(p.x, p.input_zero), span(p.weights, p.weight_zero)
    if routed := choose_routed_dot(p, isa):
        return _routed(p, *routed)
    faster = [_if_suited(isa.matrix_dot, p)]
    if isa.saturating_dot and _cannot_saturate(p):
        faster.append(isa.saturating_dot)
    for dot in (*filter(None, faster), *isa.integer_dots) if p.total == INT32 else ():
        shift, excess = _shift_into(inputs, dot.inputs), _shift_into(weights, dot.weights)
        # Weights that only fit when shifted cost a second sum for each group.
        if shift is not None and excess is not None and (excess == 0 or p.groups == 1):
            return _integer(p, dot, shift, excess, isa)
    x, w = cast(p.x, p.total) - p.input_zero, cast(p.weights, p.total) - p.weight_zero
    return _tiled(replace(p, x=x, weights=w, input_zero=0, weight_zero=0), plain_dot(p.total), isa)


def _is_narrow(p: Product, lanes: int) -> bool:
    """Whether vectors are better filled along the sums than with the few columns."""
    columns = p.shape[-1]
    is_deep = typical_size(p.weights.shape[-1]) >= lanes and typical_size(p.depth) >= 4 * lanes
    return p.groups == 1 and is_deep and not isinstance(columns, Expr) and 4 * columns <= lanes


def _as_reduction(p: Product) -> Value:
    if p.window:
        x = p.padded
        for axis, geometry in zip(
            (1, 3), zip(p.window, p.strides, p.dilations, strict=True), strict=True
        ):
            x = Windows(axis, *geometry)(x)
        terms = transpose(x, (0, 1, 3, 2, 4, 5))[:, :, :, None] * p.weights
    else:
        terms = p.x[..., None, :] * p.weights[..., None, :, :]
    total = reduce("add", terms, range(len(p.shape), terms.rank), keep=False)
    return total + p.bias if p.bias else total


def _if_suited(dot: Dot | None, p: Product) -> Dot | None:
    """A product that is deeper or taller than the usual one, if `p` can fill it."""
    if dot is None or p.is_depthwise or typical_size(p.weights.shape[-1]) < 2 * dot.depth:
        return None
    if dot.rows > 1 and (p.groups > 1 or isinstance(p.run, Expr)):
        return None
    return dot if isinstance(p.pixels, Expr) or p.pixels >= dot.rows else None


def _cannot_saturate(p: Product) -> bool:
    weights = stored(p.weights)
    if weights is None or weights.itemsize > 1 or weights.shape[-1] % 4:
        return False
    centred = weights.astype(np.int16) - p.weight_zero
    pairs = centred[..., ::2] + centred[..., 1::2]
    return bool(
        min(pairs.min(), centred.min()) >= -128 and max(pairs.max(), centred.max() + 1) <= 128
    )


def _shift_into(span: tuple[int, int], dtype: DType) -> int | None:
    """The least that must be added to numbers in `span` for `dtype` to hold them."""
    (low, high), (least, greatest) = span, limits(dtype)
    if high - low > greatest - least:
        return None
    return int(max(least - low, 0) + min(greatest - high, 0))


def _recentred(x: Value, dtype: DType, offset: int) -> Value:
    return x if (x.dtype, offset) == (dtype, 0) else Recenter(dtype, offset)(x)


def _integer(p: Product, dot: Dot, shift: int, excess: int, isa: Isa) -> Value:
    """With x' = x + shift and w' = w + excess, x.w is x'.w' - shift * sum(w') - excess * sum(x)."""
    held = dot.inputs
    if p.is_depthwise and p.x.dtype.itemsize == 1:
        # It widens as it loads, so its input can stay as its neighbours like it.
        held = isa.integer_dots[0].inputs
        shift = _shift_into(span(p.x, p.input_zero), held) or 0
    x = _recentred(p.x, held, shift - p.input_zero)
    low, high = span(p.weights, p.weight_zero)
    # These are widened as they are loaded.
    small = p.waits_for_weights and low + excess >= -128 and high + excess <= 127
    w = _recentred(p.weights, INT8 if small else dot.weights, excess - p.weight_zero)
    bias, extra = p.bias, []
    if shift:
        sums = _column_sums(replace(p, weights=w)) * -shift
        if sums.rank == 1:
            bias = sums if bias is None else bias + sums
        else:
            extra.append(sums[..., None, :])
    shifted = replace(p, x=x, weights=w, bias=bias, input_zero=shift, weight_zero=0)
    if excess:
        shifted = replace(shifted, x=shifted.padded, pads=())
        extra.append(_row_sums(shifted, dot, isa) * -excess)
    return sum(extra, _tiled(shifted, dot, isa))


def _routed(p: Product, dot: Dot, layout: Layout) -> Value:
    shift = -span(p.x, p.input_zero)[0]
    sums = _column_sums(replace(p, weights=cast(p.weights, INT16) - p.weight_zero))
    bias = reshape(sums, [-1]) * -shift + (p.bias or 0)
    x = _recentred(p.x, dot.inputs, shift - p.input_zero)
    return routed_product(replace(p, x=x, input_zero=shift), dot, layout, bias)


def _column_sums(p: Product) -> Value:
    summed = range(1, p.weights.rank) if p.window else [-1]
    return reduce("add", cast(p.weights, INT32), summed, keep=False)


def _row_sums(p: Product, dot: Dot, isa: Isa) -> Value:
    """The sum of the centred inputs that each pixel is made from."""
    centring = full((1,), p.depth * -p.input_zero, INT32)
    rows = (*(p.shape if p.window else p.x.shape)[:-1], 1)
    if rows[:-1] == p.x.shape[:-1] and typical_size(p.depth) >= 4 * isa.lanes(INT32):
        return reduce("add", Recenter(INT32)(p.x), [-1]) + centring
    ones = full((1, *p.window, p.weights.shape[-1]), 1, p.weights.dtype)
    return _tiled(replace(p, weights=ones, bias=centring, shape=rows), dot, isa)


def _tiled(p: Product, dot: Dot, isa: Isa) -> Value:
    bias = p.bias or full(p.shape[-1:], 0, p.total)
    if p.is_depthwise and is_static(p.shape[-1:]):
        block, pixels = _depthwise_vector(p, isa.lanes(dot.accumulator) * dot.depth)
        op = Depthwise(*p.tiling(dot), block, pixels)
        return op(_repeat_channels(p), *_pack_depthwise(op, p.weights, bias, isa))
    x, w = p.padded, p.weights
    if dot.depth > 1 and (isinstance(p.run, Expr) or p.run < dot.depth):
        x, w = _whole_steps(x, p.groups, dot.depth), _whole_steps(w, 1, dot.depth)
    run, joins_row = replace(p, weights=w).run, p.joins_row
    batch, columns = (() if p.window else w.shape[:-2]), p.shape[-1] // p.groups
    taps = math.prod(p.window) // (p.window[1] if joins_row else 1)
    vectors = panel_vectors(isa, dot, typical_size(columns), p.pixels, typical_size(p.depth))
    panel = vectors * isa.lanes(dot.accumulator)
    w = _in_steps(reshape(w, (*batch, p.groups, columns, taps, run)), dot.depth)
    w = move_axis(in_panels(w, len(batch), panel), -4, -2)
    bias = in_panels(reshape(bias, (p.groups, columns)), 0, panel)
    return Contract(*p.tiling(dot), p.groups, run, joins_row, panel)(x, w, bias)


def _whole_steps(x: Value, groups: int, depth: int) -> Value:
    """`x` with zeros after each group's channels, up to a multiple of `depth`."""
    channels = x.shape[-1] // groups
    size = ceil_div(channels, depth) * depth
    grouped = padded_to(reshape(x, (*x.shape[:-1], groups, channels)), -1, size)
    return reshape(grouped, (*x.shape[:-1], groups * size))


def _in_steps(w: Value, depth: int) -> Value:
    run = w.shape[-1]
    if rest := int(run % depth):
        last = pad(narrow(w, -1, run - rest, rest), [(0, 0)] * (w.rank - 1) + [(depth - rest, 0)])
        w = concat([narrow(w, -1, 0, run - rest), last], -1)
    return reshape(w, (*w.shape[:-1], w.shape[-1] // depth, depth))


def _depthwise_vector(p: Product, lanes: int) -> tuple[int, int]:
    """How many channels, of how many pixels, fill a vector best."""
    channels, width = int(p.shape[-1]), p.shape[2]
    most_pixels = 1 if isinstance(width, Expr) else width

    def cost(block: int) -> float:
        pixels = min(lanes // block, most_pixels)
        return math.ceil(channels / block) / pixels * (1 + 0.2 * (pixels - 1) * (block < channels))

    block = min((min(channels, max(lanes // n, 1)) for n in (1, 2, 4)), key=cost)
    return block, min(lanes // block, most_pixels)


def _repeat_channels(p: Product) -> Value:
    """The padded input, with each channel once for every output channel that it feeds."""
    x, channels = p.x, p.shape[-1]
    if channels != p.groups:
        repeated = broadcast_to(x[..., None], (*x.shape, channels // p.groups))
        x = reshape(repeated, (*x.shape[:-1], channels))
    # Pixels that are a multiple of four cache lines apart would crowd into a few of its sets.
    spare = 64 // x.dtype.itemsize if int(channels) * x.dtype.itemsize % 256 == 0 else 0
    pads = ((0, 0), *p.pads, (0, spare * (int(channels) >= 256 and p.pads != ((0, 0),) * 2)))
    return pad(x, pads, p.input_zero)


def _pack_depthwise(op: Depthwise, weights: Value, bias: Value, isa: Isa) -> tuple[Value, Value]:
    channels, (height, width), depth = int(op.shape[-1]), op.window, op.dot.depth
    check_table(channels // op.block, len(order := interleaved_order(isa, op.dot)))
    starts = np.minimum(np.arange(0, channels, op.block), channels - op.block)
    by_lane = constant(starts[:, None] + np.array(order) % op.block)
    no_tap = height * width
    slots = [
        [row * width + column if column < width else no_tap for row, column in group]
        + [no_tap] * (depth - len(group))
        for group in tap_groups(op.window, depth)
    ]
    taps = padded_to(reshape(weights, (channels, no_tap)), 1, no_tap + 1)
    packed = take(take(taps, constant(slots), 1), by_lane, 0)
    return transpose(packed, (0, 2, 1, 3)), take(bias, by_lane, 0)
