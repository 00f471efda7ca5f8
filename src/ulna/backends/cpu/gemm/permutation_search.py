"""Permutes 8-bit weights so that their products can be summed in 16 bits, whatever the inputs.

Such a sum cannot saturate if its positive weights add up to at most 128, and its negative ones to
at least -128. So each lane reads a window of 16 inputs in its own order, chosen to put weights of
opposite signs in the same sum. Any excess that still does not fit is applied by an extra step (one
more dot-product instruction) on the same window.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ulna.ir.types import Array

# A byte shuffle reaches this many inputs, and one permutation serves this many columns.
WINDOW, COLUMNS = 16, 2
_LIMIT = 128
_MOST_SWAPS = 8
# Processing this many windows at a time keeps the working arrays in the cache.
_WINDOWS_PER_BATCH = 256


class PermutedSteps(NamedTuple):
    """For each step: its window, its `[lane, slot]` permutation, and each slot's weights.

    A slot is one input of a lane's dot product. Each half of a lane's slots is one 16-bit sum.
    """

    windows: Array
    permutations: Array
    weights: Array


def arrange(weights: Array, depth: int, used: int = WINDOW) -> PermutedSteps:
    """Split int16 `[window, lane, input, column]` weights into steps of `depth` slots.

    The steps' weights add up to the given ones. Only the last `used` inputs have weights.
    """
    made = []
    for first in range(0, len(weights), _WINDOWS_PER_BATCH):
        for steps in _rounds(weights[first : first + _WINDOWS_PER_BATCH], depth, used):
            made.append(steps._replace(windows=steps.windows + first))
    return PermutedSteps(*map(np.concatenate, zip(*made, strict=True)))


def extra_steps(weights: Array, depth: int) -> float:
    """An estimate of the extra steps per window that `arrange` needs to avoid saturation."""
    loads = _loads(np.ascontiguousarray(weights).view(np.int32)[..., 0]).sum(axis=-1)
    fullest = loads.view(np.int16).max(axis=-1) / (2 * _LIMIT)
    return float(np.maximum(np.ceil(fullest - 0.92 * WINDOW / depth), 0).mean())


def _rounds(weights: Array, depth: int, used: int) -> Iterator[PermutedSteps]:
    """The first round covers every input. Later ones take the largest remaining weights."""
    left, numbers, slots = weights, np.arange(len(weights)), -(-used // depth) * depth
    inputs = np.broadcast_to(np.arange(WINDOW - slots, WINDOW), (*weights.shape[:2], slots))
    while True:
        # An input's two weights move as one word.
        words = np.ascontiguousarray(left).view(np.int32).reshape(-1, WINDOW)
        starts = np.arange(0, words.size, WINDOW)[:, None]
        permutations = inputs.reshape(-1, slots).astype(np.uint8)
        wanted = words.take(permutations + starts)
        crowded = _balance(wanted, permutations, depth // 2)
        taken = wanted.copy()
        taken[crowded] = _fitting(wanted[crowded], depth // 2)
        shape = (len(numbers), weights.shape[1], slots // depth, depth)
        yield PermutedSteps(
            np.repeat(numbers, slots // depth),
            _by_step(permutations.reshape(shape)),
            _columns(_by_step(taken.reshape(shape))).astype(np.int8),
        )
        if left is weights and not crowded.size:
            return
        rest = words.copy()
        rest.put(permutations + starts, (_columns(wanted) - _columns(taken)).view(np.int32))
        unfinished = rest.reshape(len(numbers), -1).any(axis=1)
        if not unfinished.any():
            return
        left, numbers = _columns(rest).reshape(left.shape)[unfinished], numbers[unfinished]
        sizes = np.abs(left)
        slots, inputs = depth, np.argsort(-(sizes[..., 0] + sizes[..., 1]), kind="stable")
        inputs = inputs[..., np.arange(depth).reshape(-1, 2).T.ravel()]


def _columns(words: Array) -> Array:
    return words[..., None].view(np.int16)


def _by_step(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3])


def _loads(words: Array) -> Array:
    """The positive and negative parts of both columns' weights, as four 16-bit fields of a word."""
    both = words.view(np.int16)
    positive, negative = (np.maximum(x, 0).view(np.uint32) for x in (both, -both))
    return negative.astype(np.uint64) << 32 | positive


def _excess(loads: Array) -> Array:
    """The total by which each word's four fields exceed the limit, plus a constant."""
    capped = np.maximum(loads.view(np.int16), _LIMIT).view(np.uint64)
    capped *= 0x0001_0001_0001_0001
    capped >>= 48
    return capped


def _balance(words: Array, permutations: Array, size: int) -> Array:
    """Greedily swap inputs between sums of `size`, in place. Returns the rows still too large.

    Rows are the last axis of the working arrays, because NumPy is fastest along that axis.
    """
    rows, slots = np.arange(len(words)), words.shape[1]
    loads: Array = _loads(np.ascontiguousarray(words.T)).reshape(-1, size, len(words))
    is_over = np.zeros(len(words), bool)
    for _ in range(_MOST_SWAPS):
        sums = loads.sum(axis=1)
        excess = _excess(sums)
        most, worst = _greatest(excess)
        is_over[rows] = most > 4 * _LIMIT
        if not (kept := np.flatnonzero(is_over[rows])).size:
            break
        loads, sums, excess = (x.take(kept, axis=-1) for x in (loads, sums, excess))
        rows, most, worst, each = rows[kept], most[kept], worst[kept], np.arange(len(kept))
        # Every swap of one of the worst sum's inputs with any other, as [ours, sum, theirs, row].
        gained = loads - np.ascontiguousarray(loads[worst, :, each].T)[:, None, None]
        after = _excess(gained + sums[worst, each]) + _excess(sums[:, None] - gained)
        best, swap = _greatest(((excess + 2**20)[:, None] - after).reshape(-1, len(rows)))
        each = each[best + most > 2**20]
        rows, loads = rows[each], loads.take(each, axis=-1).reshape(slots, -1)
        ours, theirs = worst[each] * size + swap[each] // slots, swap[each] % slots
        for x, at in ((words, rows), (permutations, rows), (loads.T, np.arange(len(rows)))):
            x[at, ours], x[at, theirs] = x[at, theirs], x[at, ours]
        loads = loads.reshape(slots // size, size, -1)
    # A single weight of 128 is within the limit, but does not fit in int8.
    is_over[np.flatnonzero(words.view(np.int16) == _LIMIT) // (COLUMNS * slots)] = True
    return np.flatnonzero(is_over)


def _greatest(x: Array) -> tuple[Array, Array]:
    """The maximum along the first axis, and its index. `argmax` is slow on a short axis."""
    found = (x << 8 | np.arange(len(x), dtype=np.uint64)[:, None]).max(axis=0).view(np.int64)
    return found >> 8, found & 255


def _fitting(words: Array, size: int) -> Array:
    """As much of each sum's weights as is within the limits."""
    weights = np.minimum(_columns(words), _LIMIT - 1).reshape(-1, size, COLUMNS)
    positive, negative = (
        np.diff(np.minimum(np.maximum(x, 0).cumsum(axis=1), _LIMIT), axis=1, prepend=0)
        for x in (weights, -weights)
    )
    fitting: Array = (positive - negative).astype(np.int16)
    return fitting.view(np.int32).reshape(words.shape)
