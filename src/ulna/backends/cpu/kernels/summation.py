"""Blocked summation, which keeps the error of a float32 sum from growing with its length.

Terms are added in registers a block at a time. Each block's sum is then added to a running total on
the stack. The rounding error of that addition starts the next block, as in Kahan summation.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ulna.backends.cpu.irbuilder.function import Function, Variable
from ulna.backends.cpu.irbuilder.memory import stack_memory
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.ir import dims
from ulna.ir.dims import Dim, Expr, bounds, ceil_div
from ulna.ir.types import BOOL, FLOAT32
from ulna.ops.error_bound import LONGEST_PLAIN_SUM

PRODUCT_BLOCK = LONGEST_PLAIN_SUM
# Normalizations subtract a mean from values of similar size, which magnifies its error. So
# reductions use shorter blocks.
REDUCTION_BLOCK = 256


class BlockedSums:
    """Blocks the accumulators `sums`: each gets `terms` terms, at most `block` between flushes.

    It emits no code for sums that are short, or are not float32.
    """

    def __init__(self, k: Function, sums: Sequence[Variable], terms: Dim, block: int) -> None:
        self._k, self._sums, self._block = k, sums, block
        self._lanes = sums[0].value.lanes
        self._is_active = sums[0].value.dtype == FLOAT32 and bounds(terms)[1] > block
        if self._is_active:
            self._in_block = Variable(k.constant(0))
            # The totals are not cleared beforehand, so a sum that turns out short costs no more.
            self._has_totals = Variable(k.constant(False, BOOL))
            self._totals = stack_memory(k, FLOAT32, len(sums) * self._lanes)

    def _total(self, n: int) -> Vector:
        return self._totals.vector(n * self._lanes, self._lanes).where(self._has_totals.get(), 0)

    def make_room(self, terms: Dim) -> None:
        """Call this before adding `terms` more terms, at most a block. It flushes if needed."""
        if not self._is_active:
            return
        k, count = self._k, self._in_block
        count.set(count.get() + k.integer(terms))
        with k.when(count.get() > self._block):
            count.set(k.integer(terms))
            for n, partial in enumerate(self._sums):
                before = self._total(n)
                after = before + partial.get()
                self._totals.put(n * self._lanes, after)
                lost = partial.get() - (after - before)
                # An infinite total has no rounding error to carry, and must not turn into NaN.
                partial.set(lost.where(lost.apply("fabs") < math.inf, 0))
            self._has_totals.set(k.constant(True, BOOL))

    def loop(self, count: Dim, terms_each: int = 1) -> Iterator[Dim]:
        """The indices below `count`, for a loop whose body adds `terms_each` terms to every sum."""
        k, most = self._k, max(self._block // terms_each, 1)
        if not self._is_active or bounds(count)[1] <= most:
            # Reserve one extra iteration, for the few terms that the caller may add after the loop.
            self.make_room((count + 1) * terms_each)
            yield from k.loop(count)
            return
        size = most if isinstance(count, Expr) else math.ceil(count / math.ceil(count / most))
        for block in k.loop(ceil_div(count, size)):
            length = size if count % size == 0 else dims.minimum(count - block * size, size)
            self.make_room(length * terms_each)
            for n in k.between(0, length, size, some=True):
                yield block * size + n

    def so_far(self, n: int) -> Vector:
        """The current value of sum `n`, including the blocks already flushed."""
        partial = self._sums[n].get()
        return self._total(n) + partial if self._is_active else partial

    def finish(self) -> None:
        """Leave the whole sums in the accumulators."""
        if self._is_active:
            with self._k.when(self._has_totals.get()):
                for n, partial in enumerate(self._sums):
                    partial.set(self._totals.vector(n * self._lanes, self._lanes) + partial.get())
