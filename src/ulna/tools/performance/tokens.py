"""Timing a language model's two phases: reading a prompt, and decoding."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

DECODED_TOKENS = 32


class Decoder(Protocol):
    @property
    def vocabulary_size(self) -> int: ...

    def reset(self) -> None: ...

    def forward(self, tokens: list[int]) -> object: ...


class TokenRates(NamedTuple):
    """In tokens a second."""

    prompt: float
    decoding: float


def time_tokens(decoder: Decoder, prompt_length: int) -> TokenRates:
    """Run a prompt of seeded random tokens, and then `DECODED_TOKENS` more, one at a time."""
    count = prompt_length + DECODED_TOKENS
    tokens = np.random.default_rng(0).integers(decoder.vocabulary_size, size=count).tolist()
    decoder.reset()
    prompt = _seconds(decoder.forward, tokens[:prompt_length])
    steps = [_seconds(decoder.forward, [token]) for token in tokens[prompt_length:]]
    return TokenRates(prompt_length / prompt, 1 / statistics.median(steps))


def median_rates(decoder: Decoder, prompt_length: int, seconds: float) -> TokenRates:
    """The medians of as many rounds as start within `seconds`, after a short one to warm up."""
    time_tokens(decoder, 1)
    end = time.perf_counter() + seconds
    rounds = [time_tokens(decoder, prompt_length)]
    while time.perf_counter() < end:
        rounds.append(time_tokens(decoder, prompt_length))
    return TokenRates(*map(statistics.median, zip(*rounds, strict=True)))


def _seconds(forward: Callable[[list[int]], object], tokens: list[int]) -> float:
    start = time.perf_counter()
    forward(tokens)
    return time.perf_counter() - start
