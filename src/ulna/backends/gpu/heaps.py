"""Where a program's buffers lie: in a few device buffers, none larger than can be bound."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ulna.backends.codegen.lifetimes import lifetimes
from ulna.backends.codegen.places import Buffer
from ulna.errors import UnsupportedError
from ulna.ir.types import Array
from ulna.memory.plan import Block, aligned, plan


@dataclass
class Heap:
    """Working memory; or, with `constants` by their offsets, weights."""

    size: int = 0
    constants: dict[int, Array] = field(default_factory=dict)


class Heaps:
    """`uses[n]` holds the buffers that step `n` touches. `spots` has each one's heap and offset."""

    def __init__(self, uses: Sequence[Sequence[Buffer]], largest: int) -> None:
        self.heaps: list[Heap] = []
        self.spots: dict[Buffer, tuple[int, int]] = {}
        self._largest = largest
        buffers = dict.fromkeys(buffer for step in uses for buffer in step)
        for buffer in buffers:
            if reason := too_large(int(buffer.type.nbytes), largest):
                raise UnsupportedError(reason)
        lives = lifetimes(uses)
        self._plan({b: Block(max(int(b.type.nbytes), 1), *life) for b, life in lives.items()})
        placed: dict[int, tuple[int, int]] = {}
        for buffer in buffers:
            if (data := buffer.data) is not None:
                self.spots[buffer] = placed[id(data)] = placed.get(id(data)) or self._append(data)

    def _plan(self, blocks: Mapping[Buffer, Block]) -> None:
        planned = plan(list(blocks.values()))
        if planned.size > self._largest:
            for start in (0, 1):
                self._plan(dict(list(blocks.items())[start::2]))
            return
        for buffer, offset in zip(blocks, planned.offsets, strict=True):
            self.spots[buffer] = len(self.heaps), int(offset)
        self.heaps.append(Heap(int(planned.size)))

    def _append(self, data: Array) -> tuple[int, int]:
        size = int(aligned(max(data.nbytes, 1)))
        if not self.heaps[-1].constants or self.heaps[-1].size + size > self._largest:
            self.heaps.append(Heap())
        heap, offset = self.heaps[-1], self.heaps[-1].size
        heap.constants[offset], heap.size = data, offset + size
        return len(self.heaps) - 1, offset


def too_large(size: int, largest: int) -> str | None:
    if aligned(size) <= largest:
        return None
    return f"the GPU has too little memory for a tensor of {size} bytes; it binds at most {largest}"
