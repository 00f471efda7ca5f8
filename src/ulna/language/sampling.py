"""Choosing the next token from its logits."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from ulna.errors import InputError, ModelError
from ulna.ir.types import Array

_CHUNK = 256
# The reciprocal of this temperature still fits in float32.
_MIN_TEMPERATURE = 1e-30


def check_count(name: str, value: Any, least: int) -> None:
    """Check an optional whole number."""
    is_count = isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least
    if value is not None and not is_count:
        raise InputError(f"{name}: expected a whole number from {least} up, but got {value!r}")


def _check_real(name: str, value: Any, most: float) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) <= most and math.isfinite(value)):
        expected = "from 0 up" if most == math.inf else f"from 0 to {most}"
        raise InputError(f"{name}: expected a number {expected}, but got {value!r}")


class Sampler:
    """Applies the temperature, top-k, top-p and min-p in that order, as transformers does."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float, min_p: float, seed: int | None
    ) -> None:
        _check_real("temperature", temperature, math.inf)
        _check_real("top_p", top_p, 1)
        _check_real("min_p", min_p, 1)
        check_count("top_k", top_k, 0)
        check_count("seed", seed, 0)
        self.temperature, self.top_k, self.top_p, self.min_p = temperature, top_k, top_p, min_p
        self._random = np.random.default_rng(seed) if temperature else None

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise ModelError("the model's logits are not finite, so its weights may be damaged")
        if self._random is None:
            return best
        tokens = None
        if self.top_k and self.top_k < len(logits):
            tokens = _largest(logits, self.top_k)
        # The likeliest token has a weight of 1.
        with np.errstate(over="ignore"):
            weights = (logits if tokens is None else logits[tokens]) - logits[best]
            weights *= 1 / min(max(self.temperature, _MIN_TEMPERATURE), 1 / _MIN_TEMPERATURE)
            np.exp(weights, out=weights)
        if self.top_p < 1:
            kept = _nucleus(weights, self.top_p)
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
        if self.min_p:
            weights *= weights >= self.min_p
        # A running sum over a whole vocabulary is slow, so a chunk is drawn first.
        starts = np.arange(0, len(weights), _CHUNK)
        start = starts[_draw(np.add.reduceat(weights, starts), self._random)]
        choice = start + _draw(weights[start : start + _CHUNK], self._random)
        return int(choice if tokens is None else tokens[choice])


def _draw(weights: Array, random: np.random.Generator) -> int:
    totals = np.cumsum(weights, dtype=float)
    return int(np.searchsorted(totals, random.random() * totals[-1], "right"))


def _largest(logits: Array, count: int) -> Array:
    """The indices of the `count` largest, in order of index."""
    (found,) = np.nonzero(logits >= np.partition(logits, -count)[-count])
    # There are more only if several are tied.
    return np.sort(found[np.argsort(-logits[found], kind="stable")[:count]])


def _nucleus(weights: Array, share: float) -> Array:
    """The indices of the fewest largest `weights` that have `share` of their sum."""
    total = float(weights.sum())
    # Smaller weights cannot add up to the rest, so they need not be sorted.
    (large,) = np.nonzero(weights >= min((1 - share) * total / len(weights), 1))
    order = large[np.argsort(-weights[large], kind="stable")]
    return order[: np.searchsorted(np.cumsum(weights[order], dtype=float), share * total) + 1]
