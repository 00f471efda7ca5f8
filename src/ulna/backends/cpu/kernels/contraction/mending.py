"""The right infinities, for products whose sums are rearranged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from ulna.backends.cpu.kernels.contraction.plain import Sums
from ulna.backends.cpu.kernels.kernel import Kernel
from ulna.backends.cpu.vocabulary.vector import Vector
from ulna.ir.dims import Dim


def mend(
    k: Kernel,
    sums: Sums,
    witnesses: Sequence[Vector],
    count: Dim,
    inputs: Callable[[int, Dim], Vector],
    weights: Callable[[Dim, int], Vector],
) -> None:
    """Sum again, from plain products, each row whose witness shows an input that is not finite.

    None of its results is finite then, but a rearranged sum would give NaN for an infinity.
    """
    suspect = reduce(Vector.__add__, witnesses)
    with k.when((suspect - suspect).differs(0)):
        failed = [(witness - witness).differs(0) for witness in witnesses]
        for row, has_failed in zip(sums, failed, strict=True):
            for total in row:
                total.set(total.get().where(~has_failed, 0))
        for n in k.loop(count):
            for m, row in enumerate(sums):
                for v, total in enumerate(row):
                    total.set(weights(n, v).fma(inputs(m, n).where(failed[m], 0), total.get()))
