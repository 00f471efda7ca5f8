"""Turning tokens' bytes into a stream of text."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator, Sequence

from ulna.errors import ContextFullError


def stream_text(pieces: Iterable[bytes], stops: Sequence[str]) -> Iterator[str]:
    """Whole characters, up to the first of `stops`. Text that may begin one is held back."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    held = ""
    try:
        for piece in pieces:
            held += decoder.decode(piece)
            if found := [held.index(stop) for stop in stops if stop in held]:
                yield from filter(None, [held[: min(found)]])
                return
            ready = _before_partial_stop(held, stops)
            text, held = held[:ready], held[ready:]
            if text:
                yield text
    except ContextFullError:
        yield from filter(None, [held])
        raise
    # The bytes of a character that was cut off are dropped.
    yield from filter(None, [held])


def _before_partial_stop(text: str, stops: Sequence[str]) -> int:
    starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
    return next(starts, len(text))
