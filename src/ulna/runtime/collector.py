"""Python's cycle collector, while a model is read or compiled."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Collections of the middle generation for each full one. Python's own number is 10.
_SELDOM = 200


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """A full collection visits the whole graph, and all of the program's own objects, in vain."""
    usual = gc.get_threshold()
    # Of loads that overlap, only the first changes the threshold, and it puts it back.
    if usual[2] >= _SELDOM:
        yield
        return
    gc.set_threshold(*usual[:2], _SELDOM)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
