"""Choosing a tensor's range for the least error, from a histogram of its elements."""

from __future__ import annotations

import numpy as np

from ulna.ir.nodes import Op
from ulna.ir.types import FLOAT32, INT8, INT16, Array, Quantization
from ulna.passes.quantization.tables import evaluate_function

_BINS = 2048
# Each end of the range is tried at these fractions of the extreme that was seen.
_FRACTIONS = np.geomspace(1 / 64, 1, 49)
# Clipping counts for this many times its squared error. Its errors have one sign and come in
# patches, so they add up in later layers where rounding errors cancel.
_CLIPPING_PENALTY = 8.0
# On unseen inputs, a peak is assumed to reach `highest * (highest / mean) ** caution`, where those
# are the highest and the mean of the samples' peaks.
_CHANNEL_CAUTION, _TENSOR_CAUTION = 1.0, 0.5
# 16 bits have steps to spare, so their range is this much wider than the extremes.
_WIDE_MARGIN = 2.0
_LEAST_SCALE = 1e-12


def int8_for(low: float, high: float) -> Quantization:
    scale = max((high - low) / 255, _LEAST_SCALE) if high > low else 1 / 255
    return Quantization(INT8, scale, np.clip(round(-low / scale) - 128, -128, 127))


def int16_for(low: float, high: float) -> Quantization:
    return Quantization(INT16, max((max(-low, high) or 1) * _WIDE_MARGIN / 32767, _LEAST_SCALE))


class Extremes:
    """Each channel's least and greatest element, and how much its peak varies between samples."""

    def __init__(self) -> None:
        self.low, self.high, self._peak_sums = np.zeros((3, 1), FLOAT32)
        self._tensor_peak_sum, self._count = 0.0, 0

    def add(self, x: Array) -> None:
        """Take in one sample's tensor, whose last axis has the channels."""
        low = high = x if x.size else np.zeros(x.shape[-1], FLOAT32)
        # NumPy reduces long rows much faster than short ones, so take one axis at a time.
        while low.ndim > 1:
            low, high = (low[0], high[0]) if len(low) == 1 else (low.min(0), high.max(0))
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        peaks = np.maximum(-low, high)
        self._peak_sums = self._peak_sums + peaks
        self._tensor_peak_sum += float(peaks.max(initial=0))
        self._count += 1

    @property
    def peaks(self) -> Array:
        return np.asarray(np.maximum(-self.low, self.high))

    def likely_peaks(self) -> Array:
        """The peaks to expect on other inputs. A channel that was always 0 could reach any size.

        A channel that detects something rare may be far larger on an input that has that thing.
        Such a channel's highest peak is many times its mean one.
        """
        with np.errstate(all="ignore"):
            spread = self.peaks * self._count / self._peak_sums
        return np.where(self._peak_sums > 0, self.peaks * spread**_CHANNEL_CAUTION, np.inf)

    def margin(self) -> float:
        """How many times larger the whole tensor may be on other inputs, as in `likely_peaks`."""
        if not self._tensor_peak_sum:
            return 1.0
        spread = float(self.peaks.max()) * self._count / self._tensor_peak_sum
        return float(min(spread**_TENSOR_CAUTION, _WIDE_MARGIN))


class Histogram:
    """Weighted counts of the elements from `low` to `high`, which include zero."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high
        self._width = max((high - low) / (_BINS - 2), _LEAST_SCALE)
        # Zero is at the centre of a bin, since it is common and is never rounded.
        self._zero = round(-low / self._width)
        self._counts = np.zeros(_BINS)

    def add(self, rows: Array, weights: Array) -> None:
        """Count the elements of `rows`, with a weight for each column."""
        bins = (rows * np.float32(1 / self._width) + np.float32(self._zero + 0.5)).astype(np.intp)
        spread = np.broadcast_to(weights, rows.shape).ravel()
        self._counts += np.bincount(bins.clip(0, _BINS - 1).ravel(), spread, _BINS)

    def best_range(self, margin: float, activation: Op | None = None) -> tuple[float, float]:
        """The range with the least squared error, if the elements were `margin` times as large.

        The error is measured after `activation`, if there is one.
        """
        x = (np.arange(_BINS) - self._zero) * self._width * margin
        y = evaluate_function(activation, x.astype(FLOAT32)).astype(float) if activation else x
        if not self._counts.any() or not np.isfinite(y).all():
            return self.low, self.high
        lows, highs = (end * margin * _FRACTIONS for end in (self.low, self.high))

        def clipping(ends: Array, side: int) -> Array:
            is_outside = side * (x - ends[:, None]) > 0
            return np.asarray(
                (is_outside * (y - np.interp(ends, x, y)[:, None]) ** 2) @ self._counts
            )

        # An element's squared rounding error is step^2 / 12, or its own square if that is less.
        order = np.argsort(np.abs(x))
        squares, weights = x[order] ** 2, (self._counts * np.gradient(y, x) ** 2)[order]
        noise = ((highs - lows[:, None]) / 255) ** 2 / 12
        small = np.searchsorted(squares, noise)
        lost, passed = (np.append(0, np.cumsum(each)) for each in (squares * weights, weights))
        rounding = lost[small] + noise * (passed[-1] - passed[small])
        total = rounding + _CLIPPING_PENALTY * (clipping(lows, -1)[:, None] + clipping(highs, 1))
        low, high = np.unravel_index(total.argmin(), total.shape)
        return float(lows[low]), float(highs[high])
