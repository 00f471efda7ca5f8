"""Analyses the memory access pattern of a vector's lanes.

Indices are `Dim`s and may contain `LaneVariable`s, which have a known value in each lane. One
address expression thus describes a whole vector access, and the pattern of its offsets selects the
instructions: a plain load, a splat, a few loads and a shuffle, or a gather.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from ulna.backends.codegen.symbols import LaneVariable, atom_varies
from ulna.ir.dims import Atom, Call, Dim, Expr, polynomial
from ulna.ir.types import Array

_serial = itertools.count()


@cache
def lane(values: Sequence[int]) -> Dim:
    """The index that is `values[n]` in lane `n`."""
    if len(set(values)) == 1:
        return values[0]
    return LaneVariable(f"lane{next(_serial):06}", max(values) + 1, tuple(values)).expr


class Access(NamedTuple):
    """Lane `n` accesses element `start + pattern[n]`. With no pattern, `start` differs by lane."""

    start: Dim
    pattern: tuple[int, ...] | None

    @property
    def is_uniform(self) -> bool:
        return self.pattern == (0,)

    @property
    def is_contiguous(self) -> bool:
        return self.pattern is not None and self.pattern == tuple(range(len(self.pattern)))


def _is_known(atom: Atom) -> bool:
    return all(isinstance(symbol, LaneVariable) and symbol.values for symbol in atom.symbols)


def analyse(offset: Dim) -> Access:
    if not isinstance(offset, Expr):
        return Access(offset, (0,))
    shared, own = {}, {}
    for monomial, coefficient in offset.terms.items():
        if not any(map(atom_varies, monomial)):
            shared[monomial] = coefficient
        elif all(map(_is_known, monomial)):
            own[monomial] = coefficient
        else:
            return Access(offset, None)
    if not own:
        return Access(offset, (0,))
    least, pattern = _pattern(Expr(own, 0))
    return Access(polynomial(shared, offset.constant + least), pattern)


@cache
def _pattern(dim: Expr) -> tuple[int, tuple[int, ...]]:
    offsets = _by_lane(dim)
    least = int(offsets.min())
    return least, tuple((offsets - least).tolist()) if offsets.max() > least else (0,)


_UFUNCS = {"floordiv": np.floor_divide, "mod": np.mod, "min": np.minimum, "max": np.maximum}


def _by_lane(dim: Dim) -> Any:
    def value(atom: Atom) -> Array:
        if isinstance(atom, Call):
            return np.asarray(reduce(_UFUNCS[atom.function], map(_by_lane, atom.arguments)))
        assert isinstance(atom, LaneVariable)
        return np.array(atom.values)

    if not isinstance(dim, Expr):
        return dim
    terms = (reduce(np.multiply, map(value, m)) * c for m, c in dim.terms.items())
    return sum(terms, dim.constant)


@cache
def runs(pattern: tuple[int, ...], gap: int) -> tuple[range, ...]:
    """The contiguous ranges that cover `pattern`, spanning holes of up to `gap` elements."""
    offsets = sorted(set(pattern))
    breaks = [n for n in range(1, len(offsets)) if offsets[n] - offsets[n - 1] > gap + 1]
    ends = zip([0, *breaks], [*breaks, len(offsets)], strict=True)
    return tuple(range(offsets[first], offsets[last - 1] + 1) for first, last in ends)
