"""The sizes that an exported model takes as arguments, each within a range."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ulna.backends.cpu.irbuilder.function import Function
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.errors import InputError
from ulna.ir.conditions import Condition
from ulna.ir.dims import Dim, Symbol
from ulna.ir.sizes import Evaluator

_MOST_SAMPLES = 4096


@dataclass(frozen=True)
class BoundedSizes:
    """The code is right only for those sizes in the `ranges` that meet the `conditions`."""

    ranges: Mapping[Symbol, range] = field(default_factory=dict)
    conditions: Collection[Condition] = ()

    @cached_property
    def _samples(self) -> list[Evaluator]:
        """All the accepted sizes; or, if they are too many, a spread of them and the largest."""
        each = max(2, int(_MOST_SAMPLES ** (1 / max(len(self.ranges), 1))))
        axes = (_spread(sizes, each) for sizes in self.ranges.values())
        every = (
            Evaluator(dict(zip(self.ranges, x, strict=True))) for x in itertools.product(*axes)
        )
        if accepted := list(filter(self._accepts, every)):
            return accepted
        raise InputError(f"the model cannot run with any of the sizes {dict(self.ranges)}")

    def _accepts(self, sizes: Evaluator) -> bool:
        margins = ((sizes.size(expr), exact) for expr, exact in self.conditions)
        return all(margin == 0 if exact else margin >= 0 for margin, exact in margins)

    def greatest(self, dim: Dim) -> int:
        """The most that `dim` comes to. `check` refuses the rare size that the samples miss."""
        return dim if isinstance(dim, int) else max(sizes.size(dim) for sizes in self._samples)

    def bind(self, k: Function, given: Sequence[Vector]) -> None:
        for symbol, value in zip(self.ranges, given, strict=True):
            k.bind(symbol, value)

    def check(self, k: Function, buffer_sizes: Sequence[Dim], status: int) -> None:
        """Leave `k` with `status` unless its sizes are accepted, and fit the caller's buffers."""
        for symbol, sizes in self.ranges.items():
            value = k.atom(symbol)
            k.leave_if((value < sizes[0]) | (value > sizes[-1]), k.constant(status))
        # A long formula may divide by a size that a shorter one keeps above zero.
        for expr, exact in sorted(self.conditions, key=lambda c: (len(repr(c)), repr(c))):
            margin = k.integer(expr)
            k.leave_if(margin.differs(0) if exact else margin < 0, k.constant(status))
        for size in buffer_sizes:
            if not isinstance(size, int):
                k.leave_if(k.integer(size) > self.greatest(size), k.constant(status))


def _spread(sizes: range, count: int) -> list[int]:
    if len(sizes) <= count:
        return list(sizes)
    evenly = np.linspace(sizes[0], sizes[-1], count - count // 2, dtype=np.int64).tolist()
    return sorted({*evenly, *sizes[-(count // 2) :]})
