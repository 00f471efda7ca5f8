"""When each buffer of a schedule needs its part of the arena."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.backends.codegen.buffers import Buffer


def lifetimes(
    uses: Sequence[Sequence[Buffer]], loops: Sequence[range] = ()
) -> dict[Buffer, tuple[int, int]]:
    """The first and the last step of each temporary buffer.

    `uses[n]` holds the buffers that step `n` touches, and `loops` the steps that repeat.
    """
    lives: dict[Buffer, tuple[int, int]] = {}
    for step, buffers in enumerate(uses):
        for owner in (buffer.owner for buffer in buffers):
            if owner.is_temporary and not owner.ring:
                lives[owner] = (lives.get(owner, (step,))[0], step)
    around: list[list[range]] = [[] for _ in uses]
    for loop in loops:
        for step in loop:
            around[step].append(loop)
    return {
        buffer: _through_loops(first, last, around[first] + around[last])
        for buffer, (first, last) in lives.items()
    }


def _through_loops(first: int, last: int, loops: Sequence[range]) -> tuple[int, int]:
    """A buffer that is used both inside a loop and outside it lives through all of the loop."""
    for loop in loops:
        if (first in loop) != (last in loop):
            first, last = min(first, loop.start), max(last, loop.stop - 1)
    return first, last
