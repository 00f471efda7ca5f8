"""Prompt-lookup drafting: guessing that text which has begun to repeat will go on repeating."""

from __future__ import annotations

from itertools import cycle, islice

_NGRAM = 3
_SHORTEST, _LONGEST = 1, 7


class PromptLookup:
    """Drafts for one growing sequence. After a draft is accepted in full, the next is longer."""

    def __init__(self) -> None:
        # Where the tokens after each n-gram's latest occurrence start.
        self._continuations: dict[tuple[int, ...], int] = {}
        self._indexed = _NGRAM
        self._length = _SHORTEST

    def draft(self, sequence: list[int]) -> list[int]:
        for end in range(self._indexed, len(sequence)):
            self._continuations[tuple(sequence[end - _NGRAM : end])] = end
        self._indexed = max(self._indexed, len(sequence))
        start = self._continuations.get(tuple(sequence[-_NGRAM:]), len(sequence))
        # If the match is near the end of the sequence, its continuation is repeated.
        return list(islice(cycle(sequence[start : start + self._length]), self._length))

    def learn(self, was_right: bool) -> None:
        self._length = min(2 * self._length + 1, _LONGEST) if was_right else _SHORTEST
