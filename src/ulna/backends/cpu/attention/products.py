"""The tiled kernel's two products, in float32 or in 16-bit integers.

Both multiply an element that is splat from the staged keys or values by a vector for all of a
tile's queries. So `queries`, `scores` and `records` have a row of `width` lanes for each column or
key.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ulna.backends.cpu.attention.operands import Row, Statistic, padded, thread_scratch
from ulna.backends.cpu.attention.problem import AttentionProblem
from ulna.backends.cpu.attention.schedule import TileSchedule
from ulna.backends.cpu.irbuilder.function import Variable
from ulna.backends.cpu.irbuilder.memory import Pointer
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.backends.cpu.kernel import Kernel
from ulna.ir.dims import Dim, ceil_div
from ulna.ir.types import FLOAT32, INT16, INT32


class Tile(NamedTuple):
    """A tile of queries for one head: its first row, scaled queries and records."""

    row: Row
    queries: Pointer
    records: Pointer


class BlockWeights(NamedTuple):
    """For each query: the sum and the largest of a block's weights, and its records' rescaling."""

    total: Vector
    largest: Vector
    rescale: Vector


class FloatProducts:
    """The float32 products. `TileKernel` first copies (stages) a block into `keys` and `values`.

    `score` fills `scores`, and the kernel turns those into the weights that `sum_values` takes.
    """

    def __init__(self, k: Kernel, problem: AttentionProblem, schedule: TileSchedule) -> None:
        self.k, self.problem, self.schedule, self.dot = k, problem, schedule, schedule.dot
        self.lanes = k.isa.lanes(FLOAT32)
        self.width = schedule.vectors * self.lanes
        self.key_size, self.value_size = (
            padded(n, k.isa) for n in (problem.size, problem.value_size)
        )
        self.keys = thread_scratch(k, schedule.block_keys * self.key_size)
        self.values = thread_scratch(k, schedule.block_keys * self.value_size)
        self.scores = thread_scratch(k, schedule.block_keys * self.width)
        # The microkernel needs every register, so what its epilogue needs waits here.
        self.rescale, self.unit = (thread_scratch(k, self.width) for _ in range(2))

    def statistic(self, records: Pointer, which: Statistic) -> Pointer:
        return records + (self.value_size + which) * self.width

    def prepare_queries(self, tile: Tile) -> None:
        """Called once for each tile, when its queries and their `NORM` are in place."""

    def prepare_block(self, rows: Dim, key_magnitude: Vector, value_magnitude: Vector) -> None:
        """Called once for each block, after its keys and values are staged as `rows` rows."""

    def score(self, tile: Tile, first: Dim, end: Dim) -> None:
        k, rows, unroll = self.k, self.schedule.rows, self.schedule.unroll
        steps, stride = math.ceil(self.problem.size / self.dot.depth), self.key_size

        def add_steps(keys: Pointer, step: Dim, count: int) -> None:
            for n in range(count):
                elements = (self._element(keys, m * stride + step, n, count) for m in range(rows))
                self._multiply(sums, elements, queries + (step + n) * self.width)

        tiles = self.schedule.block_keys // rows
        for number in k.between(first // rows, ceil_div(end, rows), tiles, some=True):
            sums, queries = self._zero_sums(rows), self._stepped(tile.queries)
            keys = self._stepped(self.keys + number * rows * stride)
            for turn in k.loop(steps // unroll):
                add_steps(keys, turn * unroll, unroll)
            add_steps(keys, steps - steps % unroll, steps % unroll)
            for v, column in enumerate(zip(*sums, strict=True)):
                for m, total in enumerate(self._as_floats(column, v)):
                    self.scores.put((number * rows + m) * self.width + v * self.lanes, total)

    def sum_values(self, tile: Tile, first: Dim, end: Dim, weights: BlockWeights) -> None:
        """Rescale the records' weighted sums, and add those of the keys from `first` to `end`."""
        k, size, lanes, depth = self.k, self.problem.value_size, self.lanes, self.dot.depth
        self.rescale.put(0, weights.rescale)
        # Register tiles of nearly equal heights leave no last one too short to hide the latency.
        tiles, done = math.ceil(size / self.schedule.rows), 0
        for rows, repeats in Counter((size + n) // tiles for n in range(tiles)).items():
            for n in k.loop(repeats):
                first_column, sums = done + n * rows, self._zero_sums(rows)
                values, scores = map(self._stepped, (self.values + first_column, self.scores))
                for step in k.between(first // depth, ceil_div(end, depth), None, some=True):
                    start = step * self.value_size
                    elements = (self._element(values, start, m, rows) for m in range(rows))
                    self._multiply(sums, elements, scores + step * self.width)
                for v, column in enumerate(zip(*sums, strict=True)):
                    rescale = self.rescale.vector(v * lanes, lanes)
                    for m, total in enumerate(self._as_floats(column, v)):
                        place = tile.records + ((first_column + m) * self.width + v * lanes)
                        place.put(0, place.vector(0, lanes).fma(rescale, total))
            done += rows * repeats

    def _as_floats(self, sums: tuple[Variable, ...], vector: int) -> list[Vector]:
        """The real numbers that the sums for one `vector` of the queries stand for."""
        return [total.get() for total in sums]

    def _stepped(self, memory: Pointer) -> Pointer:
        """A pointer to 32-bit words, each of which is what one step takes of one operand."""
        return memory.as_type(self.dot.accumulator).for_stepping()

    def _zero_sums(self, rows: int) -> list[list[Variable]]:
        self.k.isa.free_registers(self.k)
        zeros = self.k.constant(0, self.dot.accumulator, self.lanes)
        return [[Variable(zeros) for _ in range(self.schedule.vectors)] for _ in range(rows)]

    def _element(self, memory: Pointer, start: Dim, n: int, count: int) -> Vector:
        """Word `n` of `count` consecutive ones, in every lane."""
        if self.k.isa.multiplies_by_lane and count == self.lanes:
            return memory.for_sharing().vector(start, count).shuffle([n] * self.lanes)
        return memory.vector(start + n).splat(self.lanes)

    def _multiply(
        self, sums: list[list[Variable]], elements: Iterator[Vector], by_query: Pointer
    ) -> None:
        """The microkernel's step: add each row's element times the vectors of all the queries."""
        dot, lanes = self.dot, self.lanes
        vectors = [by_query.vector(v * lanes, lanes) for v in range(len(sums[0]))]
        for row, element in zip(sums, elements, strict=True):
            for total, vector in zip(row, vectors, strict=True):
                total.set(
                    dot.add(total.get(), element.bits_as(dot.inputs), vector.bits_as(dot.weights))
                )


# A block's keys, and its values, are scaled so that the largest magnitude is this.
_BLOCK_RANGE = 2.0**14
# A query's elements, and its weights, are scaled so that their magnitudes sum to at most this. The
# sum of the products then fits an int32, with room for every factor to be rounded up.
_ROW_RANGE = 0.98 * 2.0**17
_LARGEST_INT16 = 32767.0
# No unit is smaller, so that its inverse is finite.
_SMALLEST_UNIT = 1e-30


class Int16Products(FloatProducts):
    """Each operand is converted in place to int16, in pairs along the summed axis.

    A unit is a quantization scale: the real number that the integer 1 stands for. An infinity or
    a NaN makes its unit not finite, and so all the results that share that unit NaN.
    """

    def prepare_queries(self, tile: Tile) -> None:
        k, width = self.k, self.width
        largest = Variable(k.constant(0, FLOAT32, width))
        for n in k.loop(self.problem.size):
            largest.set(largest.get().at_least(tile.queries.vector(n * width, width).apply("fabs")))
        norm = self.statistic(tile.records, Statistic.NORM).vector(0, width)
        unit = _row_unit(norm, largest.get())
        self.statistic(tile.records, Statistic.UNIT).put(0, unit)
        self._pair_rows(tile.queries, width, k.loop(self.key_size // 2), 1 / unit)

    def prepare_block(self, rows: Dim, key_magnitude: Vector, value_magnitude: Vector) -> None:
        k, lanes = self.k, self.lanes
        self.key_unit, self.value_unit = (
            (magnitude * (1 / _BLOCK_RANGE)).at_least(_SMALLEST_UNIT)
            for magnitude in (key_magnitude, value_magnitude)
        )
        for n in k.loop(rows):
            key = self.keys + n * self.key_size
            # Each vector is narrowed into memory that has already been read.
            for v in k.loop(self.key_size // lanes, unroll=8):
                integers = k.isa.round_to_int32(key.vector(v * lanes, lanes) * (1 / self.key_unit))
                key.as_type(INT16).put(v * lanes, k.isa.narrow(integers, INT16))
        self._pair_rows(self.values, self.value_size, k.loop(rows // 2), 1 / self.value_unit)

    def score(self, tile: Tile, first: Dim, end: Dim) -> None:
        unit = self.statistic(tile.records, Statistic.UNIT).vector(0, self.width)
        self.unit.put(0, unit * self.key_unit)
        super().score(tile, first, end)

    def sum_values(self, tile: Tile, first: Dim, end: Dim, weights: BlockWeights) -> None:
        k, unit = self.k, _row_unit(weights.total, weights.largest)
        self.unit.put(0, unit * self.value_unit)
        with k.when(k.integer(end % 2) > 0):
            self.scores.put(end * self.width, k.constant(0, FLOAT32, self.width))
        pairs = k.between(first // 2, ceil_div(end, 2), None, some=True)
        self._pair_rows(self.scores, self.width, pairs, 1 / unit)
        super().sum_values(tile, first, end, weights)

    def _as_floats(self, sums: tuple[Variable, ...], vector: int) -> list[Vector]:
        unit = self.unit.vector(vector * self.lanes, self.lanes)
        return [total.get().to(FLOAT32) * unit for total in sums]

    def _pair_rows(self, rows: Pointer, size: int, pairs: Iterator[Dim], factor: Vector) -> None:
        """Make row `n` hold rows `2n` and `2n + 1` as integers, side by side in each word."""
        k, lanes = self.k, self.lanes
        factors = factor.split(lanes) if factor.lanes > 1 else None
        for n in pairs:
            for v in k.loop(size // lanes, unroll=8):
                own = factors[int(v)] if factors else factor
                low, high = (
                    k.isa.round_to_int32(rows.vector((2 * n + m) * size + v * lanes, lanes) * own)
                    for m in (0, 1)
                )
                rows.as_type(INT32).put(n * size + v * lanes, low & 0xFFFF | high << 16)


def _row_unit(total: Vector, largest: Vector) -> Vector:
    unit = (total * (1 / _ROW_RANGE)).at_least(largest * (1.001 / _LARGEST_INT16))
    return unit.at_least(_SMALLEST_UNIT)
