"""The operators that have tiled kernels, and the cost model that sizes their tiles."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from ulna.backends.codegen.anchor import Anchor
from ulna.backends.codegen.buffers import Contiguity
from ulna.backends.cpu.irbuilder.target import Dot, Isa
from ulna.ir.dims import Dim, Expr, Shape, ceil_div, substitute, symbols_of
from ulna.ir.nodes import Value
from ulna.ir.types import TensorType
from ulna.ops.movement import padded_to, reshape

# What a size that is only known at run time is taken to be, where costs are compared.
_TYPICAL = 48


def typical_size(size: Dim) -> int:
    if not isinstance(size, Expr):
        return size
    return max(1, int(substitute(size, dict.fromkeys(symbols_of([size]), _TYPICAL))))


class Tiled(Anchor):
    """A sum of products over a window of an input that is already padded.

    Operands: the input, the packed weights and the packed bias. A matrix product has no window.
    """

    shape: Shape
    dot: Dot
    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    multiply_adds: Dim

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.shape, self.dot.accumulator)


class Contract(Tiled):
    """Weights are `[*batch, panel, tap, step, column, dot.depth]`; the bias `[panel, column]`.

    Each tap reads `run` consecutive inputs: one group's channels or, with `joins_row`, those of a
    whole row of the window. If the run is no multiple of the depth, its last step overlaps.
    """

    groups: int
    run: Dim
    joins_row: bool
    panel: int

    def operand_contiguity(self, position: int) -> Contiguity:
        return Contiguity.DENSE if self.joins_row else super().operand_contiguity(position)


class Depthwise(Tiled):
    """A vector holds `block` channels of each of `pixels` pixels.

    Weights are `[block, tap group, lane, dot.depth]` and the bias `[block, lane]`, with lanes in
    the order that interleaving leaves them.
    """

    block: int
    pixels: int


def tile_rows(
    isa: Isa, dot: Dot, vectors: int, pixels: Dim, depth: int, most: int = 14
) -> tuple[float, int]:
    """The cycles that a panel of `vectors` takes for all `pixels`, and the tile height for it."""
    varies = isinstance(pixels, Expr)
    # Strides leave almost nothing of a typical size, but real inputs are that much larger.
    count = max(typical_size(pixels), _TYPICAL * varies)
    return _tile_rows(isa, dot, vectors, count, depth, most, varies)


@cache
def _tile_rows(
    isa: Isa, dot: Dot, vectors: int, pixels: int, depth: int, most: int, varies: bool
) -> tuple[float, int]:
    by_lane = isa.multiplies_by_lane and dot.rows == 1

    def fits(rows: int) -> bool:
        inputs = rows if by_lane else 1
        weights = vectors * dot.rows if rows > 1 else 1
        return rows * vectors + weights + inputs + dot.temporaries <= isa.registers

    def cycles(rows: int) -> float:
        loads = vectors * dot.rows + rows / (4 if by_lane else dot.rows)
        step = max(rows * vectors * dot.cycles, loads / 2, dot.latency) + loads / 8
        tiles = pixels / rows + 0.5 if varies else math.ceil(pixels / rows)
        return tiles * (step * math.ceil(depth / dot.depth) + rows * vectors * 1.5 + 10)

    heights = range(dot.rows, min(pixels, most) + 1, dot.rows)
    return min(
        ((cycles(rows), rows) for rows in heights if fits(rows)), default=(math.inf, dot.rows)
    )


def panel_vectors(isa: Isa, dot: Dot, columns: int, pixels: Dim, depth: int) -> int:
    """How many vectors wide the panels of weights should be."""
    needed = math.ceil(columns / isa.lanes(dot.accumulator))

    def cycles(vectors: int) -> float:
        panels, rest = divmod(needed, vectors)
        cost, _ = tile_rows(isa, dot, vectors, pixels, depth)
        # A narrower last panel is more code to compile, and keeps the others' height.
        return cost * (panels + (rest / vectors + 0.15 if rest else 0))

    return min(range(1, min(needed, 8) + 1), key=cycles)


def in_panels(x: Value, axis: int, panel: int) -> Value:
    """`[group, column]` at `axis` as `[panel, column]`. No panel spans two groups."""
    groups, columns = x.shape[axis : axis + 2]
    panels = ceil_div(columns, panel)
    x = padded_to(x, axis + 1, panels * panel)
    return reshape(x, (*x.shape[:axis], groups * panels, panel, *x.shape[axis + 2 :]))


def tap_groups(window: tuple[int, ...], depth: int) -> list[list[tuple[int, int]]]:
    """The window's taps, as (row, column), in groups that one dot product takes.

    Groups run down columns where they can, so neighbouring outputs share their interleaving. A
    group may reach past the last column; such taps have no weight.
    """
    height, width = window
    groups = []
    for top in range(0, height, depth):
        rows = range(top, min(top + depth, height))
        across = depth // len(rows)
        for left in range(0, width, across):
            groups.append([(row, left + n) for n in range(across) for row in rows])
    return groups


@cache
def zip_order(lanes: int, itemsize: int, high: bool) -> tuple[int, ...]:
    """The shuffle that alternates two vectors' low or high halves, within each 16 bytes."""
    places = np.arange(2 * lanes).reshape(2, -1, 2, 8 // itemsize)[:, :, int(high)]
    return tuple(places.transpose(1, 2, 0).ravel().tolist())


def interleaved_order(isa: Isa, dot: Dot) -> list[int]:
    """For each lane of the totals, end to end, the input lane that interleaving puts there."""
    lanes = np.arange(isa.lanes(dot.accumulator) * dot.depth)
    if dot.depth == 1:
        return list(lanes.tolist())
    return list(lanes.reshape(-1, dot.depth, 4).swapaxes(0, 1).ravel().tolist())
