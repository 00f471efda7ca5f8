"""The kernel of algorithms that first copy their inputs to scratch memory, in their own layout."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ulna.backends.codegen.buffers import Buffer
from ulna.backends.codegen.indices import Position
from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.gemm.kernel import GemmKernel, RowIndices
from ulna.backends.cpu.gemm.schedule import GemmSchedule, LoopOrder
from ulna.backends.cpu.irbuilder.memory import Pointer
from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.kernel import Kernel
from ulna.ir.dims import Dim
from ulna.ir.types import TensorType


class PackedInputsKernel(GemmKernel, ABC):
    """The copy is `[tile, step, row, input]`, with `depth` inputs in each of the `steps`.

    Each step ends with `spare` more elements for each row, which are the algorithm's to use.
    All taps lie end to end in it, so `accumulate` is called once for a tile. There is one group.
    """

    blocks_own_sums = True

    def __init__(
        self,
        fusion: Fusion,
        schedule: GemmSchedule,
        isa: Isa,
        steps: int,
        depth: int,
        spare: int = 0,
    ) -> None:
        super().__init__(fusion, schedule, isa)
        self.looped_taps = ()
        self._depth, self.step_stride = depth, self.tile_rows * (depth + spare)
        tiles = schedule.block_tiles if schedule.loop_order is LoopOrder.PANELS_OUTER else 1
        layout = TensorType((tiles, steps * self.step_stride), self.op.dot.inputs)
        # A ring that holds all its rows is simply a buffer in each thread's scratch memory.
        self._copy = Buffer(layout, ring=tiles).view

    @abstractmethod
    def pack(self, k: Kernel, rows: RowIndices, tile: Pointer) -> None:
        """Copy the inputs of one tile to `tile`."""

    def begin_tiles(
        self, k: Kernel, outer: Position, first: Dim, end: Dim, panels_done: Dim
    ) -> None:
        with k.when(k.integer(panels_done).equals(0)):
            for tile in k.between(first, end, self.tiles, some=True):
                self.pack(k, self.row_indices(k, outer, tile), self._tile_copy(k, tile - first))

    def tile_inputs(
        self, k: Kernel, rows: Sequence[Position], tap: Position, group: Dim, tile_in_block: Dim
    ) -> list[Pointer]:
        return [self._tile_copy(k, tile_in_block) + row * self._depth for row in range(len(rows))]

    def _tile_copy(self, k: Kernel, tile_in_block: Dim) -> Pointer:
        return k.writing(self._copy) + tile_in_block * self._copy.shape[1]
