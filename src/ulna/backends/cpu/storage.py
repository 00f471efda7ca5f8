"""Offsets for a program's buffers: in the arena, in each thread's scratch, or among the weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.backends.codegen.lifetimes import lifetimes
from ulna.backends.codegen.places import Buffer
from ulna.ir.dims import Dim, maximum
from ulna.ir.types import Array
from ulna.limits import MEMORY_BYTES
from ulna.memory.plan import ALIGNMENT, Block, aligned, plan


class Storage:
    """`uses[n]` holds the buffers that step `n` touches, and `loops` the steps that repeat."""

    def __init__(
        self, uses: Sequence[Sequence[Buffer]], loops: Sequence[range], threads: int
    ) -> None:
        self.offsets: dict[Buffer, Dim] = {}
        self.scratch_bytes: Dim = 0
        self._constants: dict[int, tuple[int, Array]] = {}
        self._weight_bytes = 0
        for buffers in uses:
            owners = list(dict.fromkeys(buffer.owner for buffer in buffers))
            self._place_rings([buffer for buffer in owners if buffer.ring])
            for buffer in owners:
                if buffer.data is not None:
                    self._place_constant(buffer, buffer.data)
        lives = lifetimes(uses, loops)
        self.plan = plan([Block(buffer.type.nbytes, *life) for buffer, life in lives.items()])
        self.offsets.update(zip(lives, self.plan.offsets, strict=True))
        self.scratch_start = self.plan.size
        self.arena_bytes = self.plan.size + self.scratch_bytes * threads
        self.live_bytes = self.plan.peak + self.scratch_bytes * threads

    def _place_rings(self, rings: Sequence[Buffer]) -> None:
        end: Dim = 0
        for buffer in rings:
            self.offsets[buffer] = end
            end += aligned(buffer.row_bytes * (buffer.ring or 0))
        self.scratch_bytes = maximum(self.scratch_bytes, end)

    def _place_constant(self, buffer: Buffer, data: Array) -> None:
        """Weights lie in the order in which they are used, which the hardware prefetches."""
        if id(data) not in self._constants:
            self._constants[id(data)] = (self._weight_bytes, data)
            self._weight_bytes += int(aligned(data.nbytes))
        self.offsets[buffer], _ = self._constants[id(data)]

    def weights(self) -> Array:
        MEMORY_BYTES.check(self._weight_bytes, "the constants need")
        memory = np.zeros(self._weight_bytes + ALIGNMENT, np.uint8)
        memory = memory[-memory.ctypes.data % ALIGNMENT :][: self._weight_bytes]
        for offset, data in self._constants.values():
            memory[offset : offset + data.nbytes].view(data.dtype).reshape(data.shape)[...] = data
        return memory
