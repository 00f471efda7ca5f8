"""The microkernels for block-quantized weights. Each is a function that all layers share.

A column is a lane and each step of a row's inputs is broadcast, so nothing is summed across lanes.
Every tile gives a row the same bits: a run's integer sum is exact, and runs are added in order.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ulna.backends.cpu.gemm.blocks.decoding import PanelBlock, run_length, unpacked_layout
from ulna.backends.cpu.gemm.blocks.inputs import InputFormat
from ulna.backends.cpu.gemm.blocks.packing import PANEL_VECTORS, STEP, PanelLayout, byte_dot
from ulna.backends.cpu.irbuilder.function import Function, Variable
from ulna.backends.cpu.irbuilder.instructions import Address
from ulna.backends.cpu.irbuilder.memory import Pointer
from ulna.backends.cpu.irbuilder.module import Module
from ulna.backends.cpu.irbuilder.vector import Vector, concat
from ulna.ir.dims import Dim
from ulna.ir.types import FLOAT32, INT8, INT16, INT32, INT64, UINT8, DType

_CACHE_LINE = 64
_VECTORS = range(PANEL_VECTORS)
# A row's number, and a value for each of its vectors of columns.
RowSums = tuple[int, list[Vector]]


@dataclass(frozen=True)
class Microkernel:
    """`multiply(inputs, row_bytes, panel, blocks, totals, upcoming)`, for a tile of `rows`.

    It writes float32 `[row, column]` to `totals`, in each row's units. For each block, it
    prefetches the next `prefetched_bytes` from `upcoming` on.
    """

    layout: PanelLayout
    inputs: InputFormat
    rows: int
    prefetched_bytes: int
    # Otherwise they stay in `totals`, which leaves the registers to the integer sums.
    totals_in_registers: bool
    # Whether it takes two rows at a time, with the instruction set's `matrix_dot`.
    uses_matrix_dot: bool = False

    def __call__(self, module: Module) -> Address:
        if self not in module.helpers:
            k = Function(module.isa, "pipipp")
            _Tile(k, self).generate()
            module.helpers[self] = module.add(f"multiply{self.rows}", k)
        return module.helpers[self]


@dataclass(frozen=True)
class Unpacker:
    """`unpack(panel, blocks, unpacked, upcoming)` decodes a panel once, for many rows to use."""

    layout: PanelLayout
    for_matrix_dot: bool

    def __call__(self, module: Module) -> Address:
        if self not in module.helpers:
            module.helpers[self] = module.add(
                "unpack", self._generate(Function(module.isa, "pipp"))
            )
        return module.helpers[self]

    def _generate(self, k: Function) -> Function:
        layout, run = self.layout, run_length(self.layout)
        panel, target, upcoming = (_stepped(k, n) for n in (0, 2, 3))
        size, runs = layout.format.size * layout.width, layout.format.length // run
        unpacked_size = unpacked_layout(layout).format.size * layout.width
        for number in k.loop(k.index(k.parameters[1], low=1)):
            block = PanelBlock(layout, panel + number * size)
            _prefetch(upcoming + number * size, 0, size)
            for n in range(runs):
                to = target + (number * runs + n) * unpacked_size
                for position in range(0, run, 2 * STEP):
                    steps = [block.codes(n * run + position + first) for first in (0, STEP)]
                    parts = _by_pairs(*steps) if self.for_matrix_dot else [*steps[0], *steps[1]]
                    _put(to + position * layout.width, parts)
                _put(to + run * layout.width, block.scale(n * run) + block.offset(n * run))
        return k


def _stepped(k: Function, parameter: int) -> Pointer:
    return Pointer(k, k.parameters[parameter], UINT8).for_stepping()


def _put(target: Pointer, vectors: list[Vector]) -> None:
    for n, vector in enumerate(vectors):
        target.put(n * vector.lanes * vector.dtype.itemsize, vector.bits_as(UINT8))


def _by_pairs(first: list[Vector], second: list[Vector]) -> list[Vector]:
    """Two steps of codes, as a matrix instruction takes them: eight for each of two columns."""
    return [
        a.bits_as(INT32).shuffle(order, b.bits_as(INT32))
        for a, b in zip(first, second, strict=True)
        for order in ((0, 4, 1, 5), (2, 6, 3, 7))
    ]


def _prefetch(memory: Pointer, start: int, end: int) -> None:
    for offset in range(start + -start % _CACHE_LINE, end, _CACHE_LINE):
        memory.prefetch(offset)


class _Tile:
    def __init__(self, k: Function, plan: Microkernel) -> None:
        self.k, self.plan, self.isa, self.inputs = k, plan, k.isa, plan.inputs
        self.lanes = k.isa.lanes(INT32)
        self.results = Pointer(k, k.parameters[4], FLOAT32)
        self.zeros = k.constant(0, FLOAT32, self.lanes)
        self.totals = {(m, v): Variable(self.zeros) for m in range(plan.rows) for v in _VECTORS}

    def generate(self) -> None:
        k, plan, layout, run = self.k, self.plan, self.plan.layout, self.inputs.run
        row_bytes, blocks = (k.index(k.parameters[n], low=1) for n in (1, 3))
        first_row = Pointer(k, k.parameters[0], UINT8, unchanging=True)
        rows = [(first_row + m * row_bytes).for_stepping() for m in range(plan.rows)]
        runs, ahead = layout.format.length // run, plan.prefetched_bytes
        if not plan.totals_in_registers:
            self._store_totals()
        for number in k.loop(blocks):
            memory = _stepped(k, 2) + number * (layout.format.size * layout.width)
            block = PanelBlock(layout, memory)
            for n in range(runs):
                _prefetch(_stepped(k, 5) + number * ahead, *(ahead * i // runs for i in (n, n + 1)))
                records = [row + (number * runs + n) * self.inputs.size for row in rows]
                self._add_run(block, n * run, records)
        if plan.totals_in_registers:
            self._store_totals()

    def _store_totals(self) -> None:
        for (m, v), total in self.totals.items():
            self.results.put(self._total_at(m, v), total.get())

    def _total_at(self, row: int, vector: int) -> Dim:
        return (row * PANEL_VECTORS + vector) * self.lanes

    def _add_run(self, block: PanelBlock, start: int, records: list[Pointer]) -> None:
        if self.inputs.lane_limit:
            by_row = list(self._sums_through_int16(block, start, records))
        elif self.plan.uses_matrix_dot:
            by_row = list(self._sums_by_matrix_dot(block, start, records))
        else:
            by_row = list(self._sums_by_dot(block, start, records))
        scales, offsets = block.scale(start), block.offset(start)
        for m, sums in by_row:
            for v, integer in enumerate(sums):
                product, at = integer.to(FLOAT32), self._total_at(m, v)
                if not self.inputs.lane_limit:
                    product *= self._word(records[m], self.inputs.run, FLOAT32)
                in_register = self.plan.totals_in_registers
                total = (
                    self.totals[m, v].get() if in_register else self.results.vector(at, self.lanes)
                )
                total = product.fma(scales[v], total)
                if offsets:
                    total = self._word(records[m], self.inputs.sum_at, FLOAT32).fma(
                        offsets[v], total
                    )
                if in_register:
                    self.totals[m, v].set(self.isa.pinned(total))
                else:
                    self.results.put(at, total)

    def _word(self, record: Pointer, offset: int, dtype: DType) -> Vector:
        """32 bits of a record, in every lane."""
        word = record.vector(offset, 1, FLOAT32 if dtype == FLOAT32 else INT32)
        return word.splat(self.lanes).bits_as(dtype)

    def _step(self, record: Pointer, position: int) -> Vector:
        """A step of a row's inputs, in every lane."""
        if not self.isa.multiplies_by_lane:
            return self._word(record, position, INT8)
        four_steps = record.vector(position // 16 * 16, 4, INT32)
        return four_steps.shuffle([position // STEP % 4] * self.lanes).bits_as(INT8)

    def _correction(self, record: Pointer) -> Vector:
        if not self.inputs.zero:
            return self.k.constant(0, INT32, self.lanes)
        return self._word(record, self.inputs.correction_at, INT32)

    def _sums_by_dot(
        self, block: PanelBlock, start: int, records: list[Pointer]
    ) -> Iterator[RowSums]:
        dot, pinned = byte_dot(self.isa), self.isa.pinned
        assert dot
        sums = [[self._correction(record) for _ in _VECTORS] for record in records]
        for position in range(0, self.inputs.run, STEP):
            columns = block.codes(start + position)
            for row, record in zip(sums, records, strict=True):
                x = self._step(record, position)
                for v, codes in enumerate(columns):
                    # On x86 the first factor is the unsigned one, which the codes are.
                    factors = (codes, x) if dot.inputs == UINT8 else (x, codes)
                    row[v] = pinned(dot.add(row[v], *factors))
        return enumerate(sums)

    def _sums_by_matrix_dot(
        self, block: PanelBlock, start: int, records: list[Pointer]
    ) -> Iterator[RowSums]:
        """Each accumulator is 2x2 blocks of rows by columns. The panel is `_by_pairs`."""
        dot, pinned = self.isa.matrix_dot, self.isa.pinned
        assert dot
        pairs = list(zip(records[::2], records[1::2], strict=True))
        starts = (
            self._correction(a).shuffle((0, 1, 4, 5) * 2, self._correction(b)) for a, b in pairs
        )
        sums = [[each for _ in _VECTORS] for each in starts]
        for position in range(0, self.inputs.run, 2 * STEP):
            columns = [concat(block.codes(start + position + n)) for n in (0, STEP)]
            for squares, pair in zip(sums, pairs, strict=True):
                upper, lower = (x.vector(position // 16 * 16, 2, INT64) for x in pair)
                x = upper.shuffle(np.array([0, 2]) + position // 8 % 2, lower).bits_as(INT8)
                for v, codes in enumerate(columns):
                    squares[v] = pinned(dot.add(squares[v], x, codes))
        orders = ((0, 1, 4, 5), (2, 3, 6, 7))
        return enumerate(
            [x.shuffle(order) for x in squares] for squares in sums for order in orders
        )

    def _sums_through_int16(
        self, block: PanelBlock, start: int, records: list[Pointer]
    ) -> Iterator[RowSums]:
        """A span's products are summed in int16, and widened as they get their multipliers."""
        isa, run, span = self.isa, self.inputs.run, self.inputs.span
        # A short span's codes are all loaded at once, so that its int16 sums need no accumulators.
        batch = span if span < run else STEP
        narrow: dict[tuple[int, int], Vector] = {}
        wide: dict[tuple[int, int], Vector] = {}
        for first in range(0, run, batch):
            steps = {n: block.codes(start + n) for n in range(first, first + batch, STEP)}
            for m, record in enumerate(records):
                inputs = {n: self._step(record, n) for n in steps}
                for v in _VECTORS:
                    terms = [isa.multiply_byte_pairs(steps[n][v], inputs[n]) for n in steps]
                    pairs = reduce(Vector.__add__, terms)
                    pairs = narrow[m, v] + pairs if first % span else pairs
                    if (first + batch) % span:
                        narrow[m, v] = isa.pinned(pairs)
                        continue
                    words = isa.multiply_pairs(
                        pairs, self._word(record, run + first // span * 4, INT16)
                    )
                    if first >= span or self.inputs.zero:
                        words += wide[m, v] if first >= span else self._correction(record)
                    wide[m, v] = isa.pinned(words)
        return ((m, [wide[m, v] for v in _VECTORS]) for m in range(len(records)))
