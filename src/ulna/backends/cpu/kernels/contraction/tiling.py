"""How a product is cut into tiles of pixels and panels of columns, and in which order they meet."""

from __future__ import annotations

import math
from collections.abc import Callable

from ulna.backends.codegen.indices import Position, unbroadcast, unflatten
from ulna.backends.codegen.statements import Fusion, any_index
from ulna.backends.cpu.kernel import Kernel
from ulna.backends.cpu.lowering.tiled import Contract, tile_rows, typical_size
from ulna.backends.cpu.machine import Machine
from ulna.ir import dims
from ulna.ir.dims import Dim, Expr, ceil_div, product

# With rows unknown, so many tiles fetch the next panel. Short texts are the ones that wait for it.
_FEW_TILES = 8
# The pixel of each row of a tile.
Pixels = Callable[[Dim], Position]


class Tiling:
    """The result's axes are `[*outer, *pixel, column]`. Tiles run along the pixel axes, as one."""

    def __init__(self, fusion: Fusion, machine: Machine, by_rows: bool) -> None:
        assert fusion.anchor and isinstance(fusion.anchor.op, Contract)
        self.fusion, self.op, self.isa, self.machine = (
            fusion,
            fusion.anchor.op,
            machine.isa,
            machine,
        )
        places = (fusion.views[value] for value in fusion.anchor.inputs)
        self.x, self.weights, self.bias, *self.others = places
        op = self.op
        self.lanes = self.isa.lanes(op.dot.accumulator)
        self.columns = op.shape[-1] // op.groups
        self.panels = ceil_div(self.columns, op.panel)
        self.taps = (op.window[0], 1 if op.joins_row else op.window[1]) if op.window else ()
        self.depth = typical_size(op.run) * math.prod(self.taps)
        self.by_rows = by_rows
        self.cycles, split, self.rows = min(map(self._tiling, self._splits()))
        self.outer, self.pixel_shape = op.shape[:split], op.shape[split:-1]
        self.pixels = product(self.pixel_shape)
        self.tiles = ceil_div(self.pixels, self.rows)
        self.weight_bytes = typical_size(fusion.anchor.inputs[1].type.nbytes)
        # As many tiles as stay in the cache pass by each panel, which is read once for them.
        tile_bytes = self.rows * typical_size(op.run) * op.dot.inputs.itemsize
        most = max(machine.caches.level2 // 2 // tile_bytes, self.least_block())
        self.blocks = ceil_div(self.tiles, most)
        self.block_tiles = most if isinstance(self.tiles, Expr) else min(most, self.tiles)
        self.turns = math.ceil(typical_size(self.tiles) / typical_size(self.blocks))
        if isinstance(self.tiles, Expr) and not op.window:
            self.turns = min(self.turns, _FEW_TILES)
        # Weights that few tiles use are met only once, on their way from memory.
        self.streams = self.weight_bytes > machine.caches.level2 // 8 and self.turns <= 48

    def least_block(self) -> int:
        """So many tiles repay reading the weights again, even if they do not stay in the cache."""
        return 16

    def _splits(self) -> range:
        """Where the pixel axes may begin: after any on which the weights differ."""
        rank, batch = len(self.op.shape), self.weights.shape[:-5]
        varying = [rank - 2 - len(batch) + axis for axis, size in enumerate(batch) if size != 1]
        return range(max([2 if self.by_rows else 0, *(axis + 1 for axis in varying)]), rank - 1)

    def _tiling(self, split: int) -> tuple[float, int, int]:
        """The cost of tiles that run along the axes from `split`, and their height."""
        outer, pixel_shape = self.op.shape[:split], self.op.shape[split:-1]
        pixels = product(pixel_shape)
        (first,) = any_index("pixel", (pixels,))
        element_sets = [
            (*any_index("outer", outer), *unflatten(first + n, pixel_shape)) for n in (0, 1)
        ]
        scattered = [
            isinstance(offset(element_sets[1]) - offset(element_sets[0]), Expr) and pixels != 1
            for offset in (self.input_offset, lambda pixel: self.fusion.view.offset((*pixel, 0)))
        ]
        # Rows that are not evenly spaced need an address register each.
        is_uneven = (scattered[0] or isinstance(pixels, Expr)) and self.op.dot.rows == 1
        most = 8 if is_uneven else 14
        cycles, rows = tile_rows(
            self.isa, self.op.dot, self.op.panel // self.lanes, pixels, self.depth, most
        )
        return (
            typical_size(product(outer)) * (cycles + typical_size(pixels) * 1.5 * sum(scattered)),
            split,
            rows,
        )

    def by_panels(self) -> bool:
        """Whether a block of tiles passes by each panel, or every panel by each tile."""
        level2 = self.machine.caches.level2
        matrix_bytes = self.weight_bytes // typical_size(product(self.weights.shape[:-5]))
        few_tiles = typical_size(product(self.outer) * self.tiles) < 4 * (self.machine.threads - 1)
        is_cached = matrix_bytes <= level2 // 4 and not (
            self.streams and typical_size(self.tiles) <= 32
        )
        return not is_cached or (few_tiles and not self.by_rows)

    def tile_pixels(self, k: Kernel, outer: Position, tile: Dim) -> Pixels:
        """The last tile overlaps the one before, or repeats a pixel, so all are of one height."""
        first, pixels = tile * self.rows, self.pixels
        if not isinstance(pixels, Expr) and pixels % self.rows:
            first = k.index(k.integer(first).at_most(pixels - self.rows), pixels - self.rows + 1)

        def pixel(row: Dim) -> Position:
            place = (
                dims.minimum(first + row, pixels - 1) if isinstance(pixels, Expr) else first + row
            )
            return (*outer, *unflatten(place, self.pixel_shape))

        return pixel

    def input_offset(self, pixel: Position, tap: Position = (0, 0), group: Dim = 0) -> Dim:
        op = self.op
        if not op.window:
            return self.x.offset((*unbroadcast(pixel, self.x.shape[:-1]), 0))
        places = zip(pixel[1:], op.strides, tap, op.dilations, strict=True)
        at = (position * stride + n * dilation for position, stride, n, dilation in places)
        return self.x.offset((pixel[0], *at, group * (self.x.shape[-1] // op.groups)))
