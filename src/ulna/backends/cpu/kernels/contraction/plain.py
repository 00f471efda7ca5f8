"""Convolution and matrix product: a tile of pixels by a panel of columns, summed in registers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from ulna.backends.codegen.indices import Position, flatten, unbroadcast, unflatten
from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.irbuilder.function import Variable
from ulna.backends.cpu.irbuilder.lanes import lane
from ulna.backends.cpu.irbuilder.memory import Pointer, stack_memory
from ulna.backends.cpu.irbuilder.vector import Vector, concat
from ulna.backends.cpu.kernel import Job, Kernel, units
from ulna.backends.cpu.kernels.contraction.tiling import Pixels, Tiling
from ulna.backends.cpu.kernels.epilogue import finish_tile, has_long_epilogue
from ulna.backends.cpu.kernels.evaluator import nested, operations
from ulna.backends.cpu.kernels.summation import PRODUCT_BLOCK, BlockedSums
from ulna.backends.cpu.kernels.sweep import VectorIndex, first_lanes
from ulna.backends.cpu.lowering.tiled import typical_size
from ulna.backends.cpu.machine import Machine
from ulna.ir import dims
from ulna.ir.dims import Dim, Expr, product
from ulna.ir.types import is_float

_LINE = 64
Sums = list[list[Variable]]


class Tap(NamedTuple):
    """What a tile reads for one tap. `ahead` is its share of the next panel's weights."""

    panel: Dim
    number: Dim
    inputs: Sequence[Pointer]
    weights: Pointer
    ahead: Pointer | None
    blocked: BlockedSums


class Contraction(Tiling):
    """The loops, the epilogue, and the usual `accumulate`, which other kinds of product replace."""

    needs_all_registers = False

    def __init__(self, fusion: Fusion, machine: Machine, by_rows: bool) -> None:
        super().__init__(fusion, machine, by_rows)
        self.step_size = int(product(self.weights.shape[-2:]))
        self.looped_taps = self.taps
        # Kinds of product that have accumulators of their own also block their own sums.
        self.terms = self.op.run * math.prod(self.taps)

    def job(self) -> Job:
        op, by_panels = self.op, self.by_panels()
        inner = (self.blocks, op.groups * self.panels) if by_panels else (self.tiles,)
        space = (*self.outer, *inner)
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

        panels = typical_size(op.groups * self.columns) / op.panel
        each = self.cycles * panels / typical_size(product(op.shape))
        each += operations(self.fusion) / self.lanes / 3
        cycles = product(op.shape) * math.ceil(64 * each) // 64 + self.weight_bytes // 32
        name = f"Conv {op.window[0]}x{op.window[1]}" if op.window else "MatMul"
        numbers = op.dot.accumulator.name if is_float(op.dot.accumulator) else "int8"
        return Job(name, self.fusion.layers, count, cycles, generate, op.multiply_adds, numbers)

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

    def _tile(
        self,
        k: Kernel,
        pixel: Pixels,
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
        blocked = blocked_sums(k, sums, self.terms)
        for tap in nested(k, self.looped_taps):
            number, ahead = flatten(tap, self.looped_taps), None
            own = weights + number * tap_size
            if turn is not None and self.streams and self.turns > 1:
                share = panel_size + turn * tap_size // self.turns
                ahead = (own + share).for_stepping()
            inputs = [x.for_stepping() for x in self.tile_inputs(k, pixels, tap, group, turn or 0)]
            reads = Tap(numbered, number, inputs, own.for_stepping(), ahead, blocked)
            self.accumulate(k, sums, reads)
        blocked.finish()
        totals = [[total.get() for total in row] for row in sums]
        self._finish(k, pixel, group * self.columns + panel * op.panel, width, totals)

    def _finish(
        self, k: Kernel, pixel: Pixels, column: Dim, width: Dim, totals: list[list[Vector]]
    ) -> None:
        op, lanes, vectors, done = self.op, self.lanes, len(totals[0]), 0
        # Sums that wait in registers through a long epilogue get spilled in the products' loop.
        waiting = None
        if vectors not in (1, 2, 4) and has_long_epilogue(self.fusion):
            waiting = stack_memory(k, op.dot.accumulator, len(totals) * vectors * lanes)
            for n, total in enumerate(total for row in totals for total in row):
                waiting.put(n * lanes, total)
        # The epilogue takes runs of vectors that narrow into whole ones.
        while done < vectors:
            count = min(4, 1 << (vectors - done).bit_length() - 1)
            run = [
                waiting.vector((m * vectors + done) * lanes, count * lanes)
                if waiting and done
                else concat(row[done : done + count])
                for m, row in enumerate(totals)
            ]
            self._finish_run(k, pixel, column + done * lanes, width - done * lanes, run)
            done += count

    def _finish_run(
        self,
        k: Kernel,
        pixel: Pixels,
        column: Dim,
        width: Dim,
        sums: list[Vector],
    ) -> None:
        lanes = sums[0].lanes if isinstance(width, Expr) else min(sums[0].lanes, width)
        mask = first_lanes(k, width, lanes) if isinstance(width, Expr) else None
        totals, columns = (total.first(lanes) for total in sums), column + lane(range(lanes))
        finish_tile(
            k,
            self.fusion,
            len(sums),
            totals,
            lambda row: VectorIndex((*pixel(row), columns), lanes, mask),
        )

    def accumulate(self, k: Kernel, sums: Sums, tap: Tap) -> None:
        """Add one tap's products to the sums, which stay in registers."""
        depth, run = self.op.dot.depth, self.op.run
        steps = run // depth
        together = 4 if self.isa.multiplies_by_lane else 1
        unroll = together if together > 1 else _unrolling(steps, len(sums) * len(sums[0]))
        for step in tap.blocked.loop(steps // unroll, unroll * depth):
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
                spread = x.vector(at, count, word).shuffle([n] * lanes).bits_as(dot.inputs)
                for total, column in zip(row, columns, strict=True):
                    total.set(dot.add(total.get(), spread, column))


def blocked_sums(k: Kernel, sums: Sums, terms: Dim) -> BlockedSums:
    return BlockedSums(k, [total for row in sums for total in row], terms, PRODUCT_BLOCK)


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
