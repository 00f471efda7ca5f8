"""Seeded random inputs, for running a model without real data."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.ir.types import BOOL, Array, DType, is_integer, limits

STANDARD_DEVIATION = 0.3


def noise(shape: Sequence[int], dtype: DType, random: np.random.Generator) -> Array:
    """Floats are normal, and integers of up to 16 bits uniform over their type.

    Wider integers are mostly indices or masks, for which only 0 and 1 are sure to be valid.
    """
    if dtype == BOOL or is_integer(dtype):
        low, high = limits(dtype) if dtype.itemsize <= 2 else (0, 1)
        return np.asarray(random.integers(low, high, shape, dtype, endpoint=True))
    return np.asarray(random.normal(0, STANDARD_DEVIATION, shape)).astype(dtype)
