"""The error measure and tolerances that decide whether two engines' outputs agree."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ulna.ir.types import Array, is_integer

# The relative error allowed for each kind of model. "dynamic" is dynamic-range or QOperator.
TOLERANCES = {"float": 0.001, "quantized": 0.05, "dynamic": 0.15}
# The same for a whole float model, by its precision. Deep models magnify each layer's error.
PRECISION_TOLERANCES = {"float32": TOLERANCES["float"], "float16": 0.01, "bfloat16": 0.1}
FORGIVEN_STEPS = 2


class Agreement(NamedTuple):
    error: float
    allowed: float

    @property
    def holds(self) -> bool:
        return self.error <= self.allowed


def differences(actual: Array, expected: Array) -> Array:
    """The absolute difference of each pair. Two NaNs differ by 0; NaN and a number by infinity."""
    wide = np.complex128 if "c" in (actual.dtype.kind, expected.dtype.kind) else np.float64
    a, b = actual.astype(wide), expected.astype(wide)
    with np.errstate(invalid="ignore", over="ignore"):
        apart = np.abs(a - b)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.where(np.isnan(apart), np.inf, apart))


def distance(actual: Array, expected: Array, forgiven: int = FORGIVEN_STEPS) -> float:
    """The L2 error relative to the norm of `expected`; infinite if shapes or dtypes differ.

    For integers, the norm is taken about the median. Integers of up to 16 bits are assumed to be
    quantized values, so the first `forgiven` steps of each element's error are not counted.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    errors = differences(actual, expected)
    if not errors.any():
        return 0.0
    if is_integer(expected.dtype):
        errors = np.maximum(errors - forgiven, 0) if expected.itemsize <= 2 else errors
        norm = max(float(np.linalg.norm(expected - np.median(expected))), 1.0)
    else:
        sizes = differences(expected, np.zeros_like(expected))
        norm = float(np.linalg.norm(sizes[np.isfinite(sizes)]))
    return float(np.linalg.norm(errors)) / norm if norm else math.inf


def agreement(
    actual: Array,
    expected: Array,
    tolerance: float,
    plain: Array | None = None,
    forgiven: int = FORGIVEN_STEPS,
) -> Agreement:
    """The error of one output against another engine's, and the error that is allowed.

    `plain` is that engine's result with its optimizations off. The allowance is `tolerance` plus
    twice the distance between the engine's own two results.
    """
    self_distance = 0.0 if plain is None else distance(plain, expected)
    allowed = tolerance + 2 * self_distance if math.isfinite(self_distance) else tolerance
    return Agreement(distance(actual, expected, forgiven), allowed)


def worst_agreement(
    actual: Iterable[Array],
    expected: Iterable[Array],
    tolerance: float,
    plain: Iterable[Array] | None = None,
) -> Agreement:
    """The agreement of the output whose error is largest compared with its allowance."""
    pairs = list(zip(actual, expected, strict=True))
    plains = [None] * len(pairs) if plain is None else plain
    found = (agreement(*pair, tolerance, x) for pair, x in zip(pairs, plains, strict=True))
    return max(found, key=lambda one: one.error - one.allowed)
