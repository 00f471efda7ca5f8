"""Bilinear resizing: in float32 for uint8, and otherwise in fixed point with 10 fractional bits."""

from __future__ import annotations

from ulna.ir import dims
from ulna.ir.dims import Dim
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT32, INT32, INT64, UINT8
from ulna.ops.elementwise import cast, maximum, minimum, unary
from ulna.ops.indexing import take
from ulna.ops.movement import iota, reshape
from ulna.ops.resize import Resize
from ulna.passes.quantization.reference.fixed_point import shift_right
from ulna.passes.quantization.site import Lowered, Site


def _within(index: Value, extent: Dim) -> Value:
    return minimum(maximum(cast(index, INT32), 0), extent - 1)


def _along(weights: Value, axis: int, rank: int) -> Value:
    return reshape(weights, weights.shape + (1,) * (rank - 1 - axis))


def bilinear_in_floats(op: Resize, x: Value) -> Value:
    """The four weighted neighbours, added in LiteRT's order."""
    taps = []
    for n, axis in enumerate(op.axes):
        position = op.coordinates(n, x.shape[axis])
        lower, upper = (_within(unary(way, position), x.shape[axis]) for way in ("floor", "ceil"))
        fraction = _along(position - cast(lower, FLOAT32), axis, x.rank)
        taps.append([(lower, 1 - fraction), (upper, fraction)])
    first, *others = (
        cast(take(take(x, column, op.axes[1]), row, op.axes[0]), FLOAT32) * down * across
        for column, across in taps[1]
        for row, down in taps[0]
    )
    return sum(others, first)


def fixed_point_grid(op: Resize, n: int, extent: Dim) -> tuple[Dim, Dim]:
    """The step between the input coordinates of `op.axes[n]`, and the first one, in 1024ths."""
    ends = int(op.convention == "align_corners")
    gaps = dims.maximum(op.sizes[n] - ends, 1)
    step = (1024 * (extent - ends) + gaps // 2) // gaps
    return step, step // 2 - 512 if op.convention == "half_pixel" else 0


def _interpolate(op: Resize, x: Value, n: int) -> Value:
    """Interpolate along `op.axes[n]`. The result is scaled by 1024."""
    axis, extent = op.axes[n], x.shape[op.axes[n]]
    step, first = fixed_point_grid(op, n, extent)
    position = iota(op.sizes[n], INT32) * step + first
    lower, upper = _within(position >> 10, extent), _within((position + 1023) >> 10, extent)
    fraction = _along(cast(position - (lower << 10), x.dtype), axis, x.rank)
    return take(x, lower, axis) * (1024 - fraction) + take(x, upper, axis) * fraction


def is_bilinear(op: Resize) -> bool:
    """Whether `op` is one that LiteRT's RESIZE_BILINEAR can express."""
    plain = op == Resize(op.axes, op.sizes, "linear", op.convention, op.rounding)
    conventions = ("asymmetric", "half_pixel", "align_corners")
    return plain and len(op.axes) == 2 and op.convention in conventions


def bilinear(site: Site[Resize]) -> Lowered:
    (x,), op = site.operands, site.op
    if not (site.is_8_or_16_bit and is_bilinear(op) and x.quantization == site.target):
        return None
    if x.value.dtype == UINT8:
        return cast(bilinear_in_floats(op, x.value) + 0.5, UINT8)
    wide = cast(x.value, INT32 if x.value.dtype.itemsize == 1 else INT64)
    return cast(shift_right(_interpolate(op, _interpolate(op, wide, 1), 0), 20), x.value.dtype)
