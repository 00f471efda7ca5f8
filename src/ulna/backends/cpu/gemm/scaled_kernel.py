"""The kernel of a `ScaledAlgorithm`. It scales and narrows each row of inputs as it packs it."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ulna.backends.codegen.indices import Position, unbroadcast, unflatten
from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.gemm.kernel import RowIndices, Sums, Tap
from ulna.backends.cpu.gemm.packed_inputs import PackedInputsKernel
from ulna.backends.cpu.gemm.scaled import HEADROOM, ScaledAlgorithm
from ulna.backends.cpu.gemm.schedule import GemmSchedule
from ulna.backends.cpu.irbuilder.function import Variable
from ulna.backends.cpu.irbuilder.memory import Pointer, stack_memory
from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.irbuilder.vector import Vector, concat, sum_lanes
from ulna.backends.cpu.kernel import Kernel
from ulna.ir.dims import Dim, minimum
from ulna.ir.types import FLOAT32, FLOAT64, INT64

# Every lane of a sum of squares starts from this, so that a row of zeros has a finite scale.
_LEAST_SQUARE = 2.0**-120
# After its inputs, a packed block has this many 16-bit slots for each row, to hold the row scales.
_SCALE_SLOTS = 16


class _Run(NamedTuple):
    """Consecutive inputs of a block."""

    tap: Position
    # Where it starts in the tap, and in the packed block.
    start: Dim
    packed_start: Dim
    # How many of its first inputs overlap the previous run.
    repeated: Dim


class ScaledKernel(PackedInputsKernel):
    """A step of the packed inputs is a block. Each row's float32 scale follows the block's rows."""

    needs_all_registers = True

    def __init__(self, fusion: Fusion, schedule: GemmSchedule, isa: Isa) -> None:
        assert isinstance(schedule.algorithm, ScaledAlgorithm)
        self.algorithm, self.cut = schedule.algorithm, schedule.algorithm.depth_blocks
        super().__init__(fusion, schedule, isa, self.cut.blocks, self.cut.block_depth, _SCALE_SLOTS)
        self.input_scales, self.column_scales = self.extra_operands
        # A row's scale is its norm times this.
        self._unit = 1 / (self.algorithm.input_norm * self.algorithm.weight_norm * HEADROOM)

    @abstractmethod
    def narrowed(self, inputs: Vector, factor: Vector, is_whole: bool) -> Vector:
        """`inputs * factor` in 16 bits. A whole vector of a run is in the `packed_order`."""

    def packed_place(self, n: Dim) -> Dim:
        """Where `narrowed` puts input `n` of a run."""
        return n

    @abstractmethod
    def block_sums(
        self, k: Kernel, tap: Tap, block: Dim, inputs: Pointer, vectors: int
    ) -> list[list[Vector]]:
        """The microkernel: one block's sums, converted to float32, by row and vector of columns."""

    def _row_scales(self, block: Pointer) -> Pointer:
        return (block + self.tile_rows * self.cut.block_depth).as_type(FLOAT32)

    def _runs(self, k: Kernel, block: Dim) -> Iterator[_Run]:
        cut = self.cut
        for number in k.loop(cut.runs):
            *tap, part = unflatten(block * cut.runs + number, (*self.op.taps, cut.cuts))
            start = part * cut.run
            if cut.cuts * cut.run > int(self.op.tap_depth):
                start = minimum(start, self.op.tap_depth - cut.run)
            yield _Run(tuple(tap), start, number * cut.stride, part * cut.run - start)

    def _inputs(self, k: Kernel, row: Position, run: _Run) -> Pointer:
        return k.reading(self.x) + (self.op.input_offset(self.x, row, run.tap) + run.start)

    def pack(self, k: Kernel, rows: RowIndices, tile: Pointer) -> None:
        indices = [rows(row) for row in range(self.tile_rows)]
        batch = unbroadcast(indices[0][:-1], self.input_scales.shape[:-2])
        for block in k.loop(self.cut.blocks):
            packed = tile + block * self.step_stride
            scales = k.reading(self.input_scales) + self.input_scales.offset((*batch, block, 0))
            norms = self._norms(k, indices, block, scales)
            # A splat from memory costs less than one from a lane of a register.
            row_scales = self._row_scales(packed)
            row_scales.put(0, self.algorithm.input_norm / norms)
            factors = [row_scales.vector(row) for row in range(len(indices))]
            row_scales.put(0, norms * self._unit)
            width = self.isa.lanes(self.op.dot.inputs)
            for at, vectors, is_whole in self._balanced_inputs(k, indices, block, scales, width):
                for row, (inputs, factor) in enumerate(zip(vectors, factors, strict=True)):
                    narrow = self.narrowed(inputs, factor, is_whole)
                    packed.put(row * self.cut.block_depth + at, narrow)
            with k.when((~(norms < math.inf)).any()):
                for n in k.loop(self.tile_rows):
                    with k.when(~(row_scales.vector(n) < math.inf)):
                        own = packed + n * self.cut.block_depth
                        row_scales.put(n, self._pack_extreme_row(k, rows(n), block, scales, own))

    def _balanced_inputs(
        self, k: Kernel, rows: Sequence[Position], block: Dim, scales: Pointer, width: int
    ) -> Iterator[tuple[Dim, list[Vector], bool]]:
        """Offsets in the packed block, each with up to `width` scaled inputs of every row."""
        cut = self.cut
        for run in self._runs(k, block):
            sources = [self._inputs(k, row, run).for_stepping() for row in rows]
            own = (scales + run.packed_start).for_stepping()
            for n in k.loop(cut.run // width):
                scale = own.vector(n * width, width)
                inputs = [x.vector(n * width, width) * scale for x in sources]
                yield run.packed_start + n * width, inputs, True
            if rest := cut.run % width:
                at = cut.run - rest
                inputs = [x.vector(at, rest) * own.vector(at, rest) for x in sources]
                yield run.packed_start + at, [_padded(x, cut.stride - at) for x in inputs], False

    def _norms(self, k: Kernel, rows: Sequence[Position], block: Dim, scales: Pointer) -> Vector:
        """Lane `n` has the norm of row `n`. The last row fills the lanes up to a power of two."""
        sums = [Variable(k.constant(_LEAST_SQUARE, FLOAT32, self.lanes)) for _ in rows]
        for _, vectors, _ in self._balanced_inputs(k, rows, block, scales, self.lanes):
            for total, inputs in zip(sums, vectors, strict=True):
                whole_vectors = _padded(inputs, -inputs.lanes % self.lanes + inputs.lanes)
                for part in whole_vectors.split(self.lanes):
                    total.set(part.fma(part, total.get()))
        count = 1 << (len(rows) - 1).bit_length()
        return sum_lanes([sums[min(n, len(rows) - 1)].get() for n in range(count)]).apply("sqrt")

    def _pack_extreme_row(
        self, k: Kernel, row: Position, block: Dim, scales: Pointer, packed: Pointer
    ) -> Vector:
        """Pack a row whose sum of squares is not finite in float32, and give its scale.

        A lone infinity is packed as its sign among zeros, with an infinite scale, so each result
        gets the right sign. With several, or with a NaN, all the row's results are NaN.
        """

        def elements() -> Iterator[tuple[Dim, Vector]]:
            for run in self._runs(k, block):
                for n in k.loop(self.cut.run):
                    x = self._inputs(k, row, run).vector(n) * scales.vector(run.packed_start + n)
                    at = run.packed_start + self.packed_place(n)
                    yield at, x.where(k.integer(n) >= k.integer(run.repeated), 0)

        squares, infinities = Variable(k.constant(0, FLOAT64)), Variable(k.constant(0))
        for _, x in elements():
            squares.set(x.to(FLOAT64).fma(x.to(FLOAT64), squares.get()))
            infinities.set(infinities.get() + x.apply("fabs").equals(math.inf).to(INT64))
        norm = squares.get().apply("sqrt")
        factor = (self.algorithm.input_norm / norm).to(FLOAT32)
        for at, x in elements():
            scaled = (x * factor).where(x.apply("fabs") < math.inf, x.like(1).apply("copysign", x))
            packed.put(at, self.narrowed(scaled.splat(self.lanes), x.like(1), False).first(1))
        return (norm * self._unit).to(FLOAT32).where(infinities.get() < 2, math.nan)

    def accumulate(self, k: Kernel, sums: Sums, tap: Tap) -> None:
        lanes, vectors, blocks = self.lanes, len(sums[0]), self.cut.blocks
        # The microkernel needs every register, so the sums of earlier blocks wait on the stack.
        earlier = stack_memory(k, FLOAT32, len(sums) * vectors * lanes) if blocks > 1 else None
        for n in range(len(sums) * vectors):
            if earlier:
                earlier.put(n * lanes, k.constant(0, FLOAT32, lanes))
        for block in k.loop(blocks):
            inputs = tap.inputs[0] + block * self.step_stride
            for m, own in enumerate(self.block_sums(k, tap, block, inputs, vectors)):
                scale = self._row_scales(inputs).vector(m)
                for v, total in enumerate(own):
                    if earlier:
                        at = (m * vectors + v) * lanes
                        earlier.put(at, total.fma(scale, earlier.vector(at, lanes)))
                    else:
                        sums[m][v].set(total * scale)
        scales = k.writing(self.column_scales) + self.column_scales.offset(
            (*tap.batch, tap.panel, 0)
        )
        bias = k.writing(self.bias) + self.bias.offset((tap.panel, 0))
        for v in range(vectors):
            scale, start = scales.vector(v * lanes, lanes), bias.vector(v * lanes, lanes)
            for m, row in enumerate(sums):
                total = (
                    earlier.vector((m * vectors + v) * lanes, lanes) if earlier else row[v].get()
                )
                row[v].set(total.fma(scale, start))


def _padded(x: Vector, lanes: int) -> Vector:
    """`x` with zeros after it, up to `lanes` lanes."""
    return concat([x, x.k.constant(0, x.dtype, lanes - x.lanes)]) if lanes > x.lanes else x
