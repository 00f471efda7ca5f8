"""Products whose inputs are first copied to scratch memory, in the inner loop's own form."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from ulna.backends.codegen.buffers import Buffer
from ulna.backends.codegen.indices import Position
from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.irbuilder.memory import Pointer
from ulna.backends.cpu.kernel import Job, Kernel
from ulna.backends.cpu.kernels.contraction.plain import Contraction
from ulna.backends.cpu.kernels.contraction.tiling import Pixels
from ulna.backends.cpu.machine import Machine
from ulna.ir.dims import Dim
from ulna.ir.types import TensorType


class PackedContraction(Contraction, ABC):
    """The copy is `[tile, step, row, input]`, with all taps end to end. It has one group."""

    def __init__(
        self, fusion: Fusion, machine: Machine, by_rows: bool, steps: int, depth: int
    ) -> None:
        super().__init__(fusion, machine, by_rows)
        self.looped_taps, self.terms = (), 0
        self._depth, self.stride = depth, self.rows * depth
        tiles = self.block_tiles if self.by_panels() else 1
        layout = TensorType((tiles, steps * self.stride), self.op.dot.inputs)
        self._copy = Buffer(layout, ring=tiles).view

    @abstractmethod
    def pack(self, k: Kernel, pixel: Pixels, tile: Pointer) -> None:
        """Copy the inputs of one tile, whose rows are at `pixel(row)`."""

    def job(self) -> Job:
        return replace(super().job(), overlap=0.5 * self.by_panels())

    def begin_tiles(self, k: Kernel, outer: Position, first: Dim, last: Dim, earlier: Dim) -> None:
        with k.when(k.integer(earlier).equals(0)):
            for tile in k.between(first, last, self.tiles, some=True):
                self.pack(k, self.tile_pixels(k, outer, tile), self._tile_copy(k, tile - first))

    def tile_inputs(
        self, k: Kernel, pixels: Sequence[Position], tap: Position, group: Dim, turn: Dim
    ) -> list[Pointer]:
        return [self._tile_copy(k, turn) + row * self._depth for row in range(self.rows)]

    def _tile_copy(self, k: Kernel, turn: Dim) -> Pointer:
        return k.writing(self._copy) + turn * self._copy.shape[1]
