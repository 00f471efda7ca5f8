"""Replaces a fixed-point rescale by float arithmetic, where every result is provably the same.

Both are non-decreasing step functions of the accumulator. If they agree on each side of every step,
they are equal.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ulna.ir.nodes import Node, Value, constant
from ulna.ir.types import FLOAT32, INT32, Array
from ulna.ops.elementwise import cast, where
from ulna.ops.quantized import Rescale

# The number of neighbouring float32 values on each side of the scale that are tried as the slope.
_NEIGHBOURS = 4


def lower_rescale(node: Node) -> Value | None:
    op = node.op
    if not isinstance(op, Rescale) or op.scheme != "double" or op.dtype.itemsize > 1:
        return None
    a, *scale = node.inputs
    numbers = [value.data for value in scale if value.data is not None and value.data.size == 1]
    if len(numbers) < 2 or a.dtype != INT32 or a.shape != node.output.shape:
        return None
    multiplier, shift = int(numbers[0].item()), -int(numbers[1].item())
    low, high = (bound - op.zero_point for bound in op.range)
    if not (low <= 0 < high and multiplier >= 2**30 and 1 <= shift <= 16):
        return None
    # Ties round away from zero, so negative accumulators need a different offset.
    sides = [(np.arange(1, high + 1), 2**30), (np.arange(low + 1, 1), -(2**30))][: 1 + (low < 0)]
    # The smallest accumulator that gives each output level.
    steps = [-(((2**30 << shift) + nudge - (n << 31 + shift)) // multiplier) for n, nudge in sides]
    nearest = np.float32(multiplier / 2 ** (31 + shift)).view(np.int32)
    for slope in (nearest + np.arange(-_NEIGHBOURS, _NEIGHBOURS + 1, dtype=INT32)).view(FLOAT32):
        found = [_offset(slope, at, levels) for at, (levels, _) in zip(steps, sides, strict=True)]
        offsets = [constant(offset) for offset in found if offset is not None]
        if len(offsets) == len(sides):
            offset = where(a < 0, offsets[1], offsets[0]) if low < 0 else offsets[0]
            return replace(op, scheme="float")(
                cast(a, FLOAT32) * slope + offset, constant(1, FLOAT32)
            )
    return None


def _offset(slope: np.float32, steps: Array, levels: Array) -> np.float32 | None:
    """An offset with which the line rounds to 0 at 0 and first reaches each level at its step."""
    above, below = ((steps - n).astype(FLOAT32) * slope for n in (0, 1))
    offset = np.float32(((levels - 0.5 - above).max() + (levels - 0.5 - below).min()) / 2)
    fits = (np.rint(above + offset) >= levels).all() and (np.rint(below + offset) < levels).all()
    return offset if fits and abs(offset) < 0.5 else None
