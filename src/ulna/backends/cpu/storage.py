"""Assigns each buffer an offset: in the arena, in each thread's scratch, or among the weights."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ulna.backends.codegen.buffers import Buffer
from ulna.backends.codegen.lifetimes import lifetimes
from ulna.ir.dims import Dim, maximum
from ulna.ir.types import Array
from ulna.limits import MEMORY_BYTES
from ulna.memory.plan import ALIGNMENT, Block, aligned, plan
from ulna.memory.spill import spilled

# A constant of at least this size gets its own block, which other compilations of the model share.
_OWN_BLOCK_BYTES = 4096


@dataclass
class WeightPool:
    """One block of constants for several compilations. Equal contents are stored once."""

    nbytes: int = 0
    _entries: dict[bytes, tuple[int, Array]] = field(default_factory=dict)

    def offset_of(self, data: Array) -> int:
        content = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        if (key := hashlib.sha256(content.data).digest()) not in self._entries:
            self._entries[key] = self.nbytes, content
            self.nbytes += int(aligned(content.size))
        return self._entries[key][0]

    def copy(self) -> WeightPool:
        return WeightPool(self.nbytes, dict(self._entries))

    def block(self) -> Array:
        return _joined([content for _, content in self._entries.values()])


class Storage:
    """The memory plan of a compiled graph.

    `uses[n]` holds the buffers that statement `n` touches, and `loops` the range of statements in
    each loop.

    A constant is at `offsets[buffer]` in weight block `blocks[buffer]`. Block 0 pools the small
    constants. Every other block is a single constant. With a `pool`, all constants go there.
    """

    def __init__(
        self,
        uses: Sequence[Sequence[Buffer]],
        loops: Sequence[range],
        threads: int,
        pool: WeightPool | None,
    ) -> None:
        self.offsets: dict[Buffer, Dim] = {}
        self.scratch_bytes: Dim = 0
        self.blocks: dict[Buffer, int] = {}
        self._pool = pool
        self._locations: dict[int, tuple[int, int]] = {}
        self._contents: list[list[Array]] = [[]]
        self._pooled_bytes = 0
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
        """Weights are laid out in order of use, so that the hardware prefetches them."""
        if id(data) not in self._locations:
            if self._pool:
                self._locations[id(data)] = 0, self._pool.offset_of(data)
            elif data.nbytes < _OWN_BLOCK_BYTES:
                self._locations[id(data)] = 0, self._pooled_bytes
                self._contents[0].append(data)
                self._pooled_bytes += int(aligned(data.nbytes))
            else:
                self._locations[id(data)] = len(self._contents), 0
                self._contents.append([data])
        self.blocks[buffer], self.offsets[buffer] = self._locations[id(data)]

    def weights(self) -> tuple[Array, ...]:
        """The bytes of each block."""
        total = sum(data.nbytes for block in self._contents for data in block)
        MEMORY_BYTES.check(total, "the constants need")
        return tuple(_joined(block) for block in self._contents)


def _joined(constants: Sequence[Array]) -> Array:
    """The bytes of `constants`, each padded to the alignment. A single one may not need a copy."""
    parts = [np.ascontiguousarray(data).reshape(-1).view(np.uint8) for data in constants]
    if len(parts) == 1 and parts[0].size % ALIGNMENT == 0:
        return parts[0] if np.may_share_memory(parts[0], constants[0]) else spilled(parts[0])
    zeros = np.zeros(ALIGNMENT, np.uint8)
    padded = [piece for part in parts for piece in (part, zeros[: -part.size % ALIGNMENT])]
    return spilled(np.concatenate([zeros[:0], *padded]))
