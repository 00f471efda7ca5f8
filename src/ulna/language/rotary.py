"""The frequencies of rotary position embedding, and the scalings that extend a context."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ulna.ir.conditions import require
from ulna.ir.types import Array
from ulna.limits import check_table


class Rotary(NamedTuple):
    """Each pair's angle for one position, and the `magnitude` that scales the rotated pairs."""

    frequencies: Array
    magnitude: float = 1.0


def unscaled(size: int, base: float) -> Array:
    """The frequencies for rotating the first `size` elements of a head."""
    require(size > 0 and size % 2 == 0, f"a rotary embedding needs an even size, not {size}")
    require(base > 1, f"the rotary base must be above 1, not {base}")
    check_table(size)
    return np.power(base, -np.arange(0, size, 2) / size)


def divided(frequencies: Array, factors: Array | float) -> Array:
    require(bool(np.all(np.greater(factors, 0))), "rotary scaling factors must be positive")
    return np.asarray(frequencies / factors)


def _interpolated(frequencies: Array, factor: float, share: Array) -> Array:
    """Each frequency, moved by its `share` of the way to being divided by `factor`."""
    return np.asarray(frequencies * (1 + np.clip(share, 0, 1) * (1 / factor - 1)))


def llama3(frequencies: Array, factor: float, context: int, low: float, high: float) -> Array:
    """Slow the pairs that turn under `low` times in `context`; keep those above `high` turns."""
    require(high > low, "high_freq_factor must be above low_freq_factor")
    turns = frequencies * context / (2 * math.pi)
    return _interpolated(frequencies, factor, (high - turns) / (high - low))


def yarn(size: int, base: float, factor: float, context: int, fast: float, slow: float) -> Array:
    """As `llama3`, but the ramp is linear in the pair's index, and not in its turns."""
    frequencies = unscaled(size, base)

    def pair_with(turns: float) -> float:
        return size * math.log(context / (turns * 2 * math.pi)) / (2 * math.log(base))

    first, last = max(math.floor(pair_with(fast)), 0), min(math.ceil(pair_with(slow)), size - 1)
    share = (np.arange(size // 2) - first) / max(last - first, 0.001)
    return _interpolated(frequencies, factor, share)


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def longrope_magnitude(factor: float, context: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(context, 2)))
