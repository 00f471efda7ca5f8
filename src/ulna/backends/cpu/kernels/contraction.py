"""Convolution and matrix product: a tile of pixels by a panel of columns, summed in registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import reduce
from typing import NamedTuple

import numpy as np

from ulna.backends.codegen.indices import Position, flatten, unbroadcast, unflatten
from ulna.backends.codegen.steps import Task, any_index
from ulna.backends.cpu.kernels.epilogue import finish_tile, has_long_epilogue
from ulna.backends.cpu.kernels.expression import nested, operations
from ulna.backends.cpu.kernels.kernel import Job, Kernel, units
from ulna.backends.cpu.kernels.sweep import Spot, first_lanes
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.prepare.tiled import Contract, tile_rows, typical
from ulna.backends.cpu.vocabulary.function import Variable
from ulna.backends.cpu.vocabulary.lanes import lane
from ulna.backends.cpu.vocabulary.memory import Pointer, stack_memory
from ulna.backends.cpu.vocabulary.vector import Vector, join
from ulna.ir import dims
from ulna.ir.dims import Dim, Expr, ceil_div, product
from ulna.ir.types import is_float

_LINE = 64
# With rows unknown, so many tiles fetch the next panel. Short texts are the ones that wait for it.
_FEW_TILES = 8
Sums = list[list[Variable]]


class Tap(NamedTuple):
    """What a tile reads for one tap. `ahead` is its share of the next panel's weights."""

    panel: Dim
    number: Dim
    inputs: Sequence[Pointer]
    weights: Pointer
    ahead: Pointer | None


class Contraction:
    """The result's axes are `[*outer, *pixel, column]`. Tiles run along the pixel axes, as one."""

    needs_all_registers = False

    def __init__(self, task: Task, machine: Machine, by_rows: bool) -> None:
        assert task.anchor and isinstance(task.anchor.op, Contract)
        self.task, self.op, self.isa, self.machine = task, task.anchor.op, machine.isa, machine
        places = (task.places[value] for value in task.anchor.inputs)
        self.x, self.weights, self.bias, *self.others = places
        self.step_size = int(product(self.weights.shape[-2:]))
        op = self.op
        self.lanes = self.isa.lanes(op.dot.total)
        self.columns = op.shape[-1] // op.groups
        self.panels = ceil_div(self.columns, op.panel)
        self.taps = (op.window[0], 1 if op.joins_row else op.window[1]) if op.window else ()
        self.looped_taps = self.taps
        self.depth = typical(op.run) * math.prod(self.taps)
        self.by_rows = by_rows
        self.cycles, split, self.rows = min(map(self._tiling, self._splits()))
        self.outer, self.pixel_shape = op.shape[:split], op.shape[split:-1]
        self.pixels = product(self.pixel_shape)
        self.tiles = ceil_div(self.pixels, self.rows)
        self.weight_bytes = typical(task.anchor.inputs[1].type.nbytes)
        # As many tiles as stay in the cache pass by each panel, which is read once for them.
        tile_bytes = self.rows * typical(op.run) * op.dot.inputs.itemsize
        most = max(machine.caches.level2 // 2 // tile_bytes, self.least_block())
        self.blocks = ceil_div(self.tiles, most)
        self.block_tiles = most if isinstance(self.tiles, Expr) else min(most, self.tiles)
        self.turns = math.ceil(typical(self.tiles) / typical(self.blocks))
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
        spots = [(*any_index("outer", outer), *unflatten(first + n, pixel_shape)) for n in (0, 1)]
        scattered = [
            isinstance(offset(spots[1]) - offset(spots[0]), Expr) and pixels != 1
            for offset in (self.input_offset, lambda pixel: self.task.place.offset((*pixel, 0)))
        ]
        # Rows that are not evenly spaced need an address register each.
        is_uneven = (scattered[0] or isinstance(pixels, Expr)) and self.op.dot.rows == 1
        most = 8 if is_uneven else 14
        cycles, rows = tile_rows(
            self.isa, self.op.dot, self.op.panel // self.lanes, pixels, self.depth, most
        )
        return (
            typical(product(outer)) * (cycles + typical(pixels) * 1.5 * sum(scattered)),
            split,
            rows,
        )

    def by_panels(self) -> bool:
        """Whether a block of tiles passes by each panel, or every panel by each tile."""
        level2 = self.machine.caches.level2
        matrix_bytes = self.weight_bytes // typical(product(self.weights.shape[:-5]))
        few_tiles = typical(product(self.outer) * self.tiles) < 4 * (self.machine.threads - 1)
        is_cached = matrix_bytes <= level2 // 4 and not (self.streams and typical(self.tiles) <= 32)
        return not is_cached or (few_tiles and not self.by_rows)

    def job(self) -> Job:
        op, by_panels = self.op, self.by_panels()
        space = (
            *self.outer,
            *((self.blocks, op.groups * self.panels) if by_panels else [self.tiles]),
        )
        shared = 2 if self.by_rows else len(space)
        count = product(space[:shared])

        def generate(k: Kernel, begin: Dim, end: Dim) -> None:
            for unit in units(k, begin, end, count):
                for rest in nested(k, space[shared:]):
                    position = (*unflatten(unit, space[:shared]), *rest)
                    for kernel in self._by_height(k):
                        if by_panels:
                            kernel._one_panel(k, position, unit - begin)
                        else:
                            kernel._one_tile(k, position)

        panels = typical(op.groups * self.columns) / op.panel
        each = self.cycles * panels / typical(product(op.shape))
        each += operations(self.task) / self.lanes / 3
        cycles = product(op.shape) * math.ceil(64 * each) // 64 + self.weight_bytes // 32
        name = f"Conv {op.window[0]}x{op.window[1]}" if op.window else "MatMul"
        numbers = op.dot.total.name if is_float(op.dot.total) else "int8"
        return Job(name, self.task.layers, count, cycles, generate, op.multiply_adds, numbers)

    def _by_height(self, k: Kernel) -> Iterator[Contraction]:
        """One row, such as a language model's new token, is not worth a whole tile."""
        if self.op.window or not isinstance(self.pixels, Expr) or self.rows == self.op.dot.rows:
            yield self
            return
        low = copy(self)
        low.rows, low.streams = self.op.dot.rows, False
        is_low = k.integer(self.pixels) <= low.rows
        for kernel, condition in ((low, is_low), (self, ~is_low)):
            with k.when(condition):
                yield kernel

    def _one_tile(self, k: Kernel, position: Position) -> None:
        """Every panel in turn, for a tile whose inputs stay in the nearest cache."""
        self.begin_tiles(k, position[:-1], position[-1], position[-1] + 1, 0)
        pixel = self.tile_pixels(k, position[:-1], position[-1])
        whole, rest = self.columns // self.op.panel, self.columns % self.op.panel
        for group in k.loop(self.op.groups):
            for panel in k.loop(whole):
                self._tile(k, pixel, group, panel, self.op.panel)
            for _ in k.loop(dims.minimum(rest, 1)):
                self._tile(k, pixel, group, whole, rest)

    def _one_panel(self, k: Kernel, position: Position, earlier: Dim) -> None:
        """A block of tiles in turn, for one panel. This call has done so many `earlier` units."""
        tiles, blocks, (block, numbered) = self.tiles, self.blocks, position[-2:]
        whole, rest = self.columns // self.op.panel, self.columns % self.op.panel
        group, panel = unflatten(numbered, (self.op.groups, self.panels))
        first, last = tiles * block // blocks, tiles * (block + 1) // blocks
        earlier = numbered if self.by_rows else dims.minimum(numbered, earlier)
        self.begin_tiles(k, position[:-2], first, last, earlier)
        for width in _widths(k, panel, whole, self.op.panel, rest):
            for tile in k.loop(tiles) if blocks == 1 else k.between(first, last, tiles):
                pixel = self.tile_pixels(k, position[:-2], tile)
                self._tile(k, pixel, group, panel, width, tile - first)

    def begin_tiles(self, k: Kernel, outer: Position, first: Dim, last: Dim, earlier: Dim) -> None:
        """Get some tiles ready. This call has taken them past so many `earlier` panels."""

    def tile_inputs(
        self, k: Kernel, pixels: Sequence[Position], tap: Position, group: Dim, turn: Dim
    ) -> list[Pointer]:
        return [k.reading(self.x) + self.input_offset(pixel, tap, group) for pixel in pixels]

    def tile_pixels(self, k: Kernel, outer: Position, tile: Dim) -> Callable[[Dim], Position]:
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

    def _tile(
        self,
        k: Kernel,
        pixel: Callable[[Dim], Position],
        group: Dim,
        panel: Dim,
        width: Dim,
        turn: Dim | None = None,
    ) -> None:
        """`turn` is the tile's number in a block. Each fetches its share of the next panel."""
        op, lanes = self.op, self.lanes
        pixels = [pixel(row) for row in range(self.rows)]
        vectors = op.panel // lanes if isinstance(width, Expr) else math.ceil(width / lanes)
        numbered = group * self.panels + panel
        if self.needs_all_registers:
            self.isa.free_registers(k)
        bias = k.writing(self.bias) + self.bias.offset((numbered, 0))
        start = [bias.vector(n * lanes, lanes) for n in range(vectors)]
        sums = [[Variable(total) for total in start] for _ in pixels]
        batch = unbroadcast(pixels[0][:-1], self.weights.shape[:-5])
        weights = k.reading(self.weights) + self.weights.offset((*batch, numbered, 0, 0, 0, 0))
        panel_size = product(self.weights.shape[-4:])
        tap_size = panel_size // math.prod(self.looped_taps)
        for tap in nested(k, self.looped_taps):
            number, ahead = flatten(tap, self.looped_taps), None
            own = weights + number * tap_size
            if turn is not None and self.streams and self.turns > 1:
                share = panel_size + turn * tap_size // self.turns
                ahead = (own + share).for_stepping()
            inputs = [x.for_stepping() for x in self.tile_inputs(k, pixels, tap, group, turn or 0)]
            self.accumulate(k, sums, Tap(numbered, number, inputs, own.for_stepping(), ahead))
        totals = [[total.get() for total in row] for row in sums]
        done, column = 0, group * self.columns + panel * op.panel
        # Sums that wait in registers through a long epilogue get spilled in the products' loop.
        waiting = None
        if vectors not in (1, 2, 4) and has_long_epilogue(self.task):
            waiting = stack_memory(k, op.dot.total, len(totals) * vectors * lanes)
            for n, total in enumerate(total for row in totals for total in row):
                waiting.put(n * lanes, total)
        # The epilogue takes runs of vectors that narrow into whole ones.
        while done < vectors:
            count = min(4, 1 << (vectors - done).bit_length() - 1)
            run = [
                waiting.vector((m * vectors + done) * lanes, count * lanes)
                if waiting and done
                else join(row[done : done + count])
                for m, row in enumerate(totals)
            ]
            self._finish(k, pixel, column + done * lanes, width - done * lanes, run)
            done += count

    def accumulate(self, k: Kernel, sums: Sums, tap: Tap) -> None:
        """Add one tap's products to the sums, which stay in registers."""
        depth, run = self.op.dot.depth, self.op.run
        steps = run // depth
        together = 4 if self.isa.multiplies_by_lane else 1
        unroll = together if together > 1 else _unrolling(steps, len(sums) * len(sums[0]))
        for step in k.loop(steps // unroll):
            self.fetch_ahead(tap, step, unroll)
            for first in range(0, unroll, together):
                at = step * unroll + first
                self._steps(sums, tap, at * depth, at, together)
        for step in k.loop(steps % unroll, unroll=3):
            at = steps // unroll * unroll + step
            self._steps(sums, tap, at * depth, at, 1)
        if run % depth != 0:
            self._steps(sums, tap, run - depth, steps, 1)

    def fetch_ahead(self, tap: Tap, turn: Dim, steps: int) -> None:
        """For one turn of a loop that takes so many `steps` at a time."""
        if tap.ahead:
            share = math.ceil(steps * self.step_size / self.turns)
            for offset in range(0, share, _LINE // tap.ahead.dtype.itemsize):
                tap.ahead.prefetch(turn * share + offset)

    def _steps(self, sums: Sums, tap: Tap, at: Dim, step: Dim, count: int) -> None:
        dot, lanes, size = self.op.dot, self.lanes, self.lanes * self.op.dot.depth
        word = dot.inputs if dot.depth == 1 else np.dtype(f"i{dot.depth * dot.inputs.itemsize}")
        for n in range(count):
            columns = [
                tap.weights.vector((step + n) * self.step_size + v * size, size).to(dot.weights)
                for v in range(len(sums[0]))
            ]
            for row, x in zip(sums, tap.inputs, strict=True):
                spread = x.vector(at, count, word).pick([n] * lanes).bits_as(dot.inputs)
                for total, column in zip(row, columns, strict=True):
                    total.set(dot.add(total.get(), spread, column))

    def _finish(
        self,
        k: Kernel,
        pixel: Callable[[Dim], Position],
        column: Dim,
        width: Dim,
        sums: list[Vector],
    ) -> None:
        lanes = sums[0].lanes if isinstance(width, Expr) else min(sums[0].lanes, width)
        mask = first_lanes(k, width, lanes) if isinstance(width, Expr) else None
        totals, columns = (total.first(lanes) for total in sums), column + lane(range(lanes))
        finish_tile(
            k, self.task, len(sums), totals, lambda row: Spot((*pixel(row), columns), lanes, mask)
        )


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


def _widths(k: Kernel, panel: Dim, whole: Dim, full: int, rest: Dim) -> Iterator[Dim]:
    """The width of `panel`: each that it may have, under the condition that it does."""
    if rest == 0 or whole == 0:
        yield full if rest == 0 else rest
        return
    is_whole = k.integer(panel) < k.integer(whole)
    with k.when(is_whole):
        yield full
    with k.when(~is_whole):
        yield rest


def _unrolling(steps: Dim, sums: int) -> int:
    """Enough steps to a turn that the loop's own instructions do not count."""
    if isinstance(steps, Expr):
        return 1
    if steps * sums <= 32:
        return steps
    return next((n for n in (4, 3, 2) if steps % n == 0 and n * sums <= 16), 1)
