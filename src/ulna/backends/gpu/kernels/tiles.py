"""How a contraction is shared among invocations, from a model of its cost."""

from __future__ import annotations

import itertools
import math
from functools import cache
from typing import NamedTuple

from ulna.backends.gpu.kernels.kernel import WORKGROUP
from ulna.backends.gpu.limits import LONGEST_LOOP, Limits

_SHAPES = ((1, 1), (2, 1), (4, 1), (4, 2), (8, 2))
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
# In the cycles of one multiply-add: waiting for a load, issuing one, and finishing four sums.
_LATENCY, _LOAD, _EPILOGUE = 350, 12, 60
# The loads that one turn of a loop may have in flight.
_IN_FLIGHT = 24
# About how much workgroup memory a GPU has for each lane. It limits how many can wait at once.
_BYTES_PER_LANE = 512


class Problem(NamedTuple):
    """`copies` products, whose sums take `turns` of `steps` words at each of `taps`."""

    copies: int
    rows: int
    quads: int
    taps: int
    turns: int
    steps: int


class Tile(NamedTuple):
    """An invocation sums `rows` by `quads` fours of columns, over one of `splits` of the depth.

    A workgroup has `per_group` tiles, `across` to a row. A loop does `unroll` turns as one.
    """

    rows: int
    quads: int
    splits: int
    per_group: int
    across: int
    unroll: int

    def grid(self, p: Problem) -> tuple[int, int, int, int]:
        """The copies, the panels of columns, the blocks of rows, and the tiles across a panel."""
        panels = math.ceil(p.quads / (self.quads * self.across))
        return p.copies, panels, math.ceil(p.rows / self.rows), self.across


@cache
def choose_tile(p: Problem, limits: Limits) -> Tile:
    shapes = _SHAPES[:1] if limits.is_software else _SHAPES
    options = (
        _tile(p, limits, rows, quads, splits)
        for (rows, quads), splits in itertools.product(shapes, _SPLITS)
        if rows <= p.rows and quads <= p.quads and splits <= min(p.turns, limits.invocations)
    )
    fitting = (tile for tile in options if _workgroup_bytes(tile) <= limits.workgroup_bytes)
    return min(fitting, key=lambda tile: (_overrun(p, tile), _cycles(p, tile, limits)))


def _tile(p: Problem, limits: Limits, rows: int, quads: int, splits: int) -> Tile:
    count = min(max(WORKGROUP // splits, 4), limits.invocations // splits)
    columns = math.ceil(p.quads / quads)
    across = math.ceil(columns / math.ceil(columns / min(count, 16)))
    return Tile(rows, quads, splits, count, across, max(_IN_FLIGHT // (rows + quads * p.steps), 1))


def _workgroup_bytes(tile: Tile) -> int:
    return 16 * tile.rows * tile.quads * tile.splits * tile.per_group if tile.splits > 1 else 0


def _overrun(p: Problem, tile: Tile) -> int:
    return max(p.taps * math.ceil(p.turns / tile.splits) - LONGEST_LOOP, 0)


def _cycles(p: Problem, tile: Tile, limits: Limits) -> float:
    """The longest chain of waits in one invocation, and the work of all of them."""
    sums, turns = tile.rows * tile.quads, math.ceil(p.turns / tile.splits)
    turn = 4 * sums * p.steps + _LOAD * (tile.rows + tile.quads * p.steps)
    ending = sums * _EPILOGUE
    if tile.splits > 1:
        ending = math.ceil(sums / tile.splits) * (_EPILOGUE + 4 * tile.splits) + _LOAD * sums
    work = p.taps * (turns * turn + 8 * tile.rows) + ending + 40
    together = 1 if p.turns % tile.splits else math.gcd(turns, math.factorial(tile.unroll))
    waits = p.taps * turns / min(together, tile.unroll) * _LATENCY + 150 * (tile.splits > 1)
    invocations = math.prod(tile.grid(p)) * tile.splits
    needed = invocations / (tile.splits * tile.per_group) * _workgroup_bytes(tile)
    waves = max(needed / (_BYTES_PER_LANE * limits.lanes), 1)
    return waits * waves + work * (1 + invocations / limits.lanes)
