"""Analyses the memory access pattern of a vector's lanes.

Indices are `Dim`s and may contain `LaneVariable`s, which have a known value in each lane. One
address expression thus describes a whole vector access, and the pattern of its offsets selects the
instructions: a plain load, a splat, a few loads and a shuffle, or a gather.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from ulna.backends.codegen.symbols import LaneVariable, atom_varies
from ulna.ir.dims import Atom, Call, Dim, Expr, Monomial, polynomial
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


class Runs(NamedTuple):
    """The contiguous ranges of memory that a vector touches.

    With the ranges laid end to end, lane `n` is the element at `order[n]`.
    """

    starts: Sequence[Dim]
    lengths: Sequence[int]
    order: Sequence[int]


def runs(offset: Dim, gap: int) -> Runs | None:
    """The ranges for an access, spanning holes of up to `gap` elements. None if it must gather."""
    access = analyse(offset)
    if access.pattern is None:
        assert isinstance(offset, Expr)
        return _strided_runs(offset, gap)
    ranges, order = _ranges(access.pattern, gap)
    return Runs([access.start + run.start for run in ranges], [*map(len, ranges)], order)


@cache
def _ranges(pattern: tuple[int, ...], gap: int) -> tuple[list[range], list[int]]:
    offsets = sorted(set(pattern))
    breaks = [n for n in range(1, len(offsets)) if offsets[n] - offsets[n - 1] > gap + 1]
    ends = zip([0, *breaks], [*breaks, len(offsets)], strict=True)
    ranges = [range(offsets[first], offsets[last - 1] + 1) for first, last in ends]
    position = {at: n for n, at in enumerate(at for run in ranges for at in run)}
    return ranges, [position[at] for at in pattern]


def _strided_runs(offset: Expr, gap: int) -> Runs | None:
    """For lanes that are apart by multiples of run-time strides, such as an image's planes."""
    multiples: dict[Monomial, Any] = defaultdict(int)
    shared: Dim = offset.constant
    for monomial, coefficient in offset.terms.items():
        varying = tuple(filter(atom_varies, monomial))
        if not varying:
            shared += Expr({monomial: coefficient}, 0)
        elif all(map(_is_known, varying)):
            stride = tuple(atom for atom in monomial if atom not in varying)
            multiples[stride] = multiples[stride] + _by_lane(Expr({varying: coefficient}, 0))
        else:
            return None
    within = multiples.pop((), 0)
    table = np.stack(list(multiples.values()), axis=1)
    groups, group_of = np.unique(table, axis=0, return_inverse=True)
    if 2 * len(groups) > len(table):
        return None
    # The groups are placed so far apart that no range can span two.
    least, spacing = int(np.min(within)), int(np.ptp(within)) + gap + 2
    pattern = group_of.ravel() * spacing + within - least
    ranges, order = _ranges(tuple(pattern.tolist()), gap)
    bases = [
        shared + polynomial({stride: n for stride, n in zip(multiples, row, strict=True) if n})
        for row in groups.tolist()
    ]
    starts = [bases[run.start // spacing] + run.start % spacing + least for run in ranges]
    return Runs(starts, [*map(len, ranges)], order)
