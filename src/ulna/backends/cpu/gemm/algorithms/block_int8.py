"""Block-quantized weights times inputs that are rounded to int8, as language models have them.

One packed copy of the weights serves any number of rows. A row or two decode it in registers, as it
streams from memory. For more rows, each panel is first unpacked to bytes in scratch memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from ulna.backends.codegen.buffers import Buffer
from ulna.backends.codegen.indices import unflatten
from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.gemm.algorithm import GemmAlgorithm
from ulna.backends.cpu.gemm.blocks.decoding import unpacked_layout
from ulna.backends.cpu.gemm.blocks.inputs import InputFormat, QuantizeInputs
from ulna.backends.cpu.gemm.blocks.microkernel import Microkernel, Unpacker
from ulna.backends.cpu.gemm.blocks.packing import (
    PANEL_VECTORS,
    STEP,
    PanelLayout,
    byte_dot,
    made_once,
    panel_layout,
)
from ulna.backends.cpu.gemm.problem import GemmProblem, Int8BlockProblem
from ulna.backends.cpu.irbuilder.function import Variable
from ulna.backends.cpu.irbuilder.lanes import lane
from ulna.backends.cpu.irbuilder.memory import Pointer, stack_memory
from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.kernel import Job, Kernel
from ulna.backends.cpu.kernels.evaluator import VectorEvaluator
from ulna.backends.cpu.kernels.iteration import work_items
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.schedule.base import Schedule
from ulna.backends.cpu.schedule.loop_nest import VectorIndex
from ulna.backends.cpu.schedule.tiled_op import TiledOp
from ulna.ir import dims
from ulna.ir.dims import Dim, bounds, ceil_div, product, static
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT32, UINT8, TensorType
from ulna.ops.movement import padded_to, reshape


@dataclass(frozen=True)
class BlockInt8(GemmAlgorithm):
    layout: PanelLayout
    inputs: InputFormat

    problem_type = Int8BlockProblem

    @classmethod
    def candidates(cls, problem: Int8BlockProblem, machine: Machine) -> Iterator[Self]:
        isa = machine.isa
        layout = panel_layout(problem.format, isa)
        dot = byte_dot(isa) or isa.saturating_dot or isa.integer_dots[-1]
        yield cls(dot, layout, InputFormat.for_weights(layout, isa))

    def cycles(self, problem: GemmProblem, machine: Machine) -> float:
        return 0  # It has no rival for these problems.

    def lower(self, problem: Int8BlockProblem, machine: Machine) -> Value:
        depth, rows = int(problem.depth), product(problem.shape[:-1])
        fields = problem.op_fields(self.dot)
        # With more axes, the kernels would be taken for layers of an image, and chained by rows.
        shape = problem.shape if len(problem.shape) < 4 else (rows, problem.columns)

        def quantize() -> Value:
            row_bytes = depth // self.inputs.run * self.inputs.size + FLOAT32.itemsize
            own: dict[str, Any] = fields | {"shape": (rows, row_bytes), "multiply_adds": 0}
            return QuantizeInputs(**own, format=self.inputs)(padded_to(problem.x, -1, depth))

        x = made_once(problem.x, (self.inputs, self.dot, depth), quantize)
        fields["shape"] = shape
        op = BlockGemm(**fields, algorithm=self)
        result = op(x, self.layout.pack(problem.weights))
        return reshape(result + problem.bias if problem.bias else result, problem.shape)


@dataclass(frozen=True, kw_only=True)
class BlockSchedule(Schedule):
    """A work item is one panel, for one of so many `row_blocks`."""

    row_blocks: Dim
    # The tallest comes first. Each takes as many of a block's remaining rows as it can.
    microkernels: tuple[Microkernel, ...]
    # This makes the panel that the tallest reads, unless that reads the packed one.
    unpacker: Unpacker | None
    prefetch_distance: int


class BlockGemm(TiledOp):
    """The product of `QuantizeInputs`' rows and packed panels."""

    algorithm: BlockInt8

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.shape, FLOAT32)

    def schedule(self, fusion: Fusion, machine: Machine, by_rows: bool) -> BlockSchedule:
        assert fusion.anchor
        (x, weights), core = fusion.anchor.inputs, machine.core
        rows, (panels, panel_bytes) = x.shape[0], static(weights.shape)
        cached_rows = machine.level2_bytes(core.input_block_share) // int(x.shape[1])
        row_blocks = ceil_div(rows, max(cached_rows, core.block_min_rows))
        microkernels = tuple(self._microkernels(machine.isa, rows))
        tallest, layout = microkernels[0], self.algorithm.layout
        steps = panel_bytes // layout.width // layout.format.size * layout.format.length // STEP
        row_cycles = math.ceil(panels * PANEL_VECTORS * steps * core.block_step_cycles)
        return BlockSchedule(
            work_items=row_blocks * panels,
            cycles=rows * row_cycles + int(panels * panel_bytes / core.memory_bytes_per_cycle),
            row_blocks=row_blocks,
            microkernels=microkernels,
            unpacker=None
            if tallest.layout == layout
            else Unpacker(layout, tallest.uses_matrix_dot),
            prefetch_distance=core.block_prefetch_distance,
        )

    def _microkernels(self, isa: Isa, rows: Dim) -> Iterator[Microkernel]:
        """A tall tile, and tiles of two rows and of one, as far as `rows` may need them."""
        layout, inputs = self.algorithm.layout, self.algorithm.inputs
        block_bytes, most = layout.format.size * layout.width, bounds(rows)[1]
        # A tile's sums take half the registers. On Arm, the rows' inputs stay in some of the rest.
        height = isa.registers // (2 * PANEL_VECTORS)
        if isa.multiplies_by_lane:
            height = 4
        elif inputs.span < inputs.run and isa.registers < 32:
            height = 3
        if most >= height:
            is_matrix = isa.matrix_dot is not None
            is_plain = layout.format.codes.bits.shape[1] == 8 and not is_matrix
            read = layout if is_plain else unpacked_layout(layout)
            # The first two tiles each prefetch half of the next panel.
            ahead = block_bytes * read.format.length // layout.format.length // 2
            yield Microkernel(read, inputs, height, ahead, isa.multiplies_by_lane, is_matrix)
        if most >= 2:
            yield Microkernel(layout, inputs, 2, block_bytes, isa.registers >= 32)
        yield Microkernel(layout, inputs, 1, block_bytes, True)

    def job(self, fusion: Fusion, schedule: BlockSchedule, isa: Isa) -> Job:
        generate = _BlockKernel(self, fusion, schedule).generate
        return Job("MatMul", fusion.layers, schedule, generate, self.multiply_adds, "int8")


class _BlockKernel:
    def __init__(self, op: BlockGemm, fusion: Fusion, schedule: BlockSchedule) -> None:
        assert fusion.anchor
        self.op, self.fusion, self.schedule = op, fusion, schedule
        self.x, self.weights = (fusion.views[value] for value in fusion.anchor.inputs)
        self.layout, self.tallest = op.algorithm.layout, schedule.microkernels[0]
        self.rows, self.row_bytes = self.x.shape
        self.panels, self.panel_bytes = static(self.weights.shape)
        self.blocks = self.panel_bytes // (self.layout.width * self.layout.format.size)

    def generate(self, k: Kernel, begin: Dim, end: Dim) -> None:
        schedule, height = self.schedule, self.tallest.rows
        totals = stack_memory(k, FLOAT32, height * self.layout.width)
        tiles = ceil_div(self.rows, height)
        for item in work_items(k, begin, end, schedule.work_items):
            block, panel = unflatten(item, (schedule.row_blocks, self.panels))
            first, last = (
                dims.minimum(tiles * n // schedule.row_blocks * height, self.rows)
                for n in (block, block + 1)
            )
            packed = k.reading(self.weights) + panel * self.panel_bytes
            for_tallest = self._unpack(k, packed, last - first) if schedule.unpacker else packed
            done = Variable(k.integer(first))
            with k.repeat() as again:
                row = k.index(done.get(), self.rows)
                count = self._multiply(k, row, first, last, (packed, for_tallest), totals)
                self._finish(k, row, count, panel, totals)
                done.set(done.get() + k.integer(count))
                again.append(done.get() < k.integer(last))

    def _blocks_of(self, microkernel: Microkernel) -> int:
        return self.blocks * self.layout.format.length // microkernel.layout.format.length

    def _unpack(self, k: Kernel, packed: Pointer, rows: Dim) -> Pointer:
        assert self.schedule.unpacker
        size = self._blocks_of(self.tallest) * self.tallest.layout.format.size * self.layout.width
        unpacked = k.writing(Buffer(TensorType((1, size), UINT8), ring=1).view)
        with k.when(k.integer(rows) >= self.tallest.rows):
            upcoming = packed.at(self.schedule.prefetch_distance)
            unpack = self.schedule.unpacker(k.module)
            k.call(unpack, packed.address, self.blocks, unpacked.address, upcoming)
        return unpacked

    def _multiply(
        self,
        k: Kernel,
        row: Dim,
        first: Dim,
        last: Dim,
        panels: tuple[Pointer, Pointer],
        totals: Pointer,
    ) -> Dim:
        """Run the tallest microkernel that fits from `row` to `last`, and return its height."""
        packed, for_tallest = panels
        left, height = k.integer(last - row), k.constant(1)
        for each in reversed(self.schedule.microkernels[:-1]):
            height = k.constant(each.rows).where(left >= each.rows, height)
        inputs = k.reading(self.x).at(self.x.offset((row, 0)))
        for each in self.schedule.microkernels:
            panel, upcoming = packed, packed + self.schedule.prefetch_distance
            if each is self.tallest and each.rows > 2:
                half = dims.minimum(row - first, 1) * (self.panel_bytes // 2)
                panel, upcoming = for_tallest, packed + self.panel_bytes + half
            with k.when(height.equals(each.rows)):
                arguments = (inputs, self.row_bytes, panel.address, self._blocks_of(each))
                k.call(each(k.module), *arguments, totals.address, upcoming.address)
        return k.index(height, self.tallest.rows + 1, low=1)

    def _finish(self, k: Kernel, first: Dim, count: Dim, panel: Dim, totals: Pointer) -> None:
        """Scale each row of a tile by its unit, and run the epilogue."""
        width, shape = self.layout.width, self.op.shape
        for columns in self._widths(k, panel):
            for n in k.loop(count):
                row = k.index(k.integer(first + n), self.rows)
                at = self.x.offset((row, self.row_bytes - FLOAT32.itemsize))
                sums = totals.vector(n * width, columns) * k.reading(self.x).vector(at, 1, FLOAT32)
                index = (*unflatten(row, shape[:-1]), panel * width + lane(range(columns)))
                VectorEvaluator(k, self.fusion, VectorIndex(index, columns), sums).store()

    def _widths(self, k: Kernel, panel: Dim) -> Iterator[int]:
        """Each number of columns that `panel` may have, under the condition that it does."""
        whole, rest = divmod(int(self.op.shape[-1]), self.layout.width)
        is_whole = k.integer(panel) < whole
        for columns, condition in ((self.layout.width * bool(whole), is_whole), (rest, ~is_whole)):
            if columns:
                with k.when(condition):
                    yield columns
