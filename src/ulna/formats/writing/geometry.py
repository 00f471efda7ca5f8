"""Whether two ways to describe a window's padding, or a resize, mean the same."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.ir import dims
from ulna.ir.dims import Dim, Shape, is_static
from ulna.ir.types import Array
from ulna.ops.known import known_numbers
from ulna.ops.movement import Pads
from ulna.ops.resize import REPEATING, Resize

# Source positions that differ by less than this part of a pixel differ only by rounding.
_SAME_POSITION = 1e-4


def reached_pads(
    pads: Pads, sizes: Shape, kernel: Shape, strides: Sequence[int], dilations: Sequence[int]
) -> Pads:
    """`pads`, without the trailing padding that no window reaches."""
    reached: list[tuple[Dim, Dim]] = []
    for (before, after), size, taps, stride, dilation in zip(
        pads, sizes, kernel, strides, dilations, strict=True
    ):
        unused = (size + before + after - (taps - 1) * dilation - 1) % stride
        is_known = is_static((after, unused))
        reached.append((before, dims.maximum(after - unused, 0) if is_known else after))
    return tuple(reached)


def resized_axes(op: Resize, shape: Shape) -> list[int]:
    return sorted(axis for n, axis in enumerate(op.axes) if op.changes(n, shape[axis]))


def resamples_alike(op: Resize, other: Resize, shape: Shape) -> bool:
    """Whether two resizes by one method, to the same sizes, read the same places of `shape`."""
    if op.antialias or op.excludes_outside or op.convention == "tf_crop_and_resize":
        return False
    for axis in resized_axes(op, shape):
        n, m, extent = op.axes.index(axis), other.axes.index(axis), shape[axis]
        if is_static((extent, op.sizes[n])):
            gaps = np.abs(_places(op, n, int(extent)) - _places(other, m, int(extent)))
            is_alike = bool(np.all(gaps <= _SAME_POSITION))
        else:
            is_alike = _are_equivalent(op, other, n, extent)
        if not is_alike:
            return False
    return True


def _places(op: Resize, n: int, extent: int) -> Array:
    places = op.nearest(n, extent) if op.method == "nearest" else op.coordinates(n, extent)
    found = known_numbers(places, "a resize's position")
    return found if op.method == "cubic" else np.clip(found, 0, extent - 1)


def _are_equivalent(op: Resize, other: Resize, n: int, extent: Dim) -> bool:
    """For a dynamic axis, where only the conventions can be compared."""
    factor = dims.FUNCTIONS["floordiv"](op.sizes[n], extent)
    is_whole = isinstance(factor, int) and op.sizes[n] == extent * factor
    if op.scales and not other.scales and not (is_whole and op.scales[n] == factor):
        return False
    if op.method != "nearest":
        is_centred = is_whole and op.convention == "pytorch_half_pixel"
        return other.convention == ("half_pixel" if is_centred else op.convention)
    pairs = {(each.convention, each.rounding) for each in (op, other)}
    return len(pairs) == 1 or (is_whole and pairs <= REPEATING)
