"""Blocked summation, which keeps the error of a long float32 sum within the bound.

A shader compiler may reassociate additions, which would undo Kahan's compensation. But no loop has
more than `LONGEST_LOOP` turns, so adding the blocks' sums plainly is accurate enough.
"""

from __future__ import annotations

from collections.abc import Sequence

from ulna.backends.gpu.wgsl.function import Function
from ulna.ops.error_bound import LONGEST_PLAIN_SUM

_BLOCK = 256


class BlockedSums:
    """Float variables that each take `terms` terms in all. It emits no code for short sums."""

    def __init__(self, k: Function, sums: Sequence[str], zero: str, terms: int) -> None:
        self._k, self._zero = k, zero
        is_long = terms > LONGEST_PLAIN_SUM
        self._totals = {name: k.variable(zero) for name in sums if is_long}
        self._in_block = k.variable("0u") if self._totals else None

    def added(self, terms: int) -> None:
        """Call this after adding so many terms to each sum."""
        k, count = self._k, self._in_block
        if count:
            k.add(f"{count} += {terms}u;")
            with k.when(f"{count} >= {_BLOCK}u"):
                k.add(f"{count} = 0u;")
                for name, total in self._totals.items():
                    k.add(f"{total} += {name}; {name} = {self._zero};")

    def so_far(self, name: str) -> str:
        """The whole of a sum."""
        return self._k.read(f"{self._totals[name]} + {name}" if self._totals else name)

    def finish(self) -> None:
        """Leave the whole sums in their variables."""
        for name, total in self._totals.items():
            self._k.add(f"{name} += {total};")
