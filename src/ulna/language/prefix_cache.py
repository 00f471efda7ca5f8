"""Running a compiled decoder on only those tokens that its KV cache does not hold yet."""

from __future__ import annotations

import numpy as np

from ulna.ir.types import Array
from ulna.runtime.model import Model

# A longer prompt is run in chunks, which bounds the working memory and the wait after Ctrl-C.
CHUNK = 256


class CachedDecoder:
    """`cached` lists the tokens whose keys and values are in `model`'s state."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.cached: list[int] = []

    def logits(self, sequence: list[int], count: int) -> Array:
        """The logits after each of the last `count` tokens of `sequence`. `count` <= `CHUNK`."""
        cached = self.cached
        # Trim `cached` first, so that an interrupted run leaves no overwritten token in it.
        del cached[_common_prefix(cached, sequence[:-count]) :]
        while True:
            left = len(sequence) - len(cached)
            is_last = left <= CHUNK
            length = left if is_last else min(CHUNK, left - count)
            chunk = sequence[len(cached) : len(cached) + length]
            wanted = np.arange(length - count * is_last, length, dtype=np.int32)
            position = np.array(len(cached), np.int32)
            logits = self.model.run(np.array(chunk, np.int32), position, wanted)["logits"]
            cached += chunk
            if is_last:
                return logits


def _common_prefix(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(n for n in range(length) if first[n] != second[n])
