"""Which axes of a reshape's input correspond to which axes of its output."""

from __future__ import annotations

import itertools
import operator
from functools import lru_cache
from typing import NamedTuple

from ulna.ir.dims import Shape, product


class ReshapeGroup(NamedTuple):
    """Axes of the input, and axes of the output, that hold the same elements."""

    before: list[int]
    after: list[int]


@lru_cache(4096)
def matching_axes(before: Shape, after: Shape) -> tuple[tuple[slice, slice], ...]:
    """Cut both shapes into the shortest runs of axes that hold the same elements.

    Every axis is in one run. From (6, 4) to (2, 3, 4), axis 0 matches axes 0 and 1.
    """
    ends_a, ends_b = (
        {size: axis for axis, size in enumerate(itertools.accumulate(s, operator.mul, initial=1))}
        for s in (before, after)
    )
    shared = ((ends_a[size], ends_b[size]) for size in ends_a if size in ends_b)
    cuts = [(0, 0), *shared, (len(before), len(after))]
    return tuple((slice(i, j), slice(m, n)) for (i, m), (j, n) in itertools.pairwise(cuts))


def reshape_groups(before: Shape, after: Shape) -> list[ReshapeGroup] | None:
    """`matching_axes` without the axes of size 1.

    None if the tensor is empty, or if the two symbolic sizes cannot be shown to be equal.
    """
    if 0 in before or product(before) != product(after):
        return None
    groups = (
        ReshapeGroup(_without_unit_axes(before, a), _without_unit_axes(after, b))
        for a, b in matching_axes(before, after)
    )
    return [group for group in groups if group.before]


def _without_unit_axes(shape: Shape, run: slice) -> list[int]:
    return [axis for axis in range(len(shape))[run] if shape[axis] != 1]
