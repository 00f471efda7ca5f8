"""Liveness analysis: the range of statements during which each buffer needs its arena memory."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.backends.codegen.buffers import Buffer


def lifetimes(
    uses: Sequence[Sequence[Buffer]], loops: Sequence[range] = ()
) -> dict[Buffer, tuple[int, int]]:
    """The numbers of the first and the last statement that need each temporary buffer.

    `uses[n]` holds the buffers that statement `n` touches. `loops` holds the range of statements in
    each loop.
    """
    lives: dict[Buffer, tuple[int, int]] = {}
    for statement, buffers in enumerate(uses):
        for owner in (buffer.owner for buffer in buffers):
            if owner.is_temporary and not owner.ring:
                lives[owner] = (lives.get(owner, (statement,))[0], statement)
    around: list[list[range]] = [[] for _ in uses]
    for loop in loops:
        for statement in loop:
            around[statement].append(loop)
    return {
        buffer: _through_loops(first, last, around[first] + around[last])
        for buffer, (first, last) in lives.items()
    }


def _through_loops(first: int, last: int, loops: Sequence[range]) -> tuple[int, int]:
    """A buffer that is used both inside and outside a loop is live throughout that loop."""
    for loop in loops:
        if (first in loop) != (last in loop):
            first, last = min(first, loop.start), max(last, loop.stop - 1)
    return first, last
