"""What a tiled kernel does with its sums."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from ulna.backends.codegen.indices import Position, unbroadcast
from ulna.backends.codegen.steps import Task
from ulna.backends.cpu.kernels.expression import Expression, operations
from ulna.backends.cpu.kernels.kernel import Kernel
from ulna.backends.cpu.kernels.sweep import Spot
from ulna.backends.cpu.vocabulary.memory import stack_memory
from ulna.backends.cpu.vocabulary.vector import Vector, join
from ulna.ir.dims import Dim
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT32
from ulna.ops.quantized import Table

MOST_ROWS = 14


def is_long(task: Task) -> bool:
    return operations(task) > 12


def finish_tile(
    k: Kernel, task: Task, sums: Iterable[Vector], spots: Callable[[Dim], Spot]
) -> None:
    """Run the epilogue on each of `sums`, at the spot for its number."""
    if not is_long(task):
        for n, total in enumerate(sums):
            Expression(k, task, spots(n), total).store()
        return
    # A long one is a loop, which leaves it all the registers and is compiled only once.
    tile = None
    for rows, total in enumerate(sums, 1):
        lanes, vector = total.lanes, k.isa.lanes(FLOAT32)
        tile = tile or stack_memory(k, total.dtype, MOST_ROWS * lanes)
        tile.put((rows - 1) * lanes, total)
    assert tile and rows <= MOST_ROWS

    def finish(first: Dim, count: int) -> None:
        parts = [Expression(k, task, spots(first + n)) for n in range(count)]
        _Abreast(parts, tile.vector(first * lanes, count * lanes)).store()

    together = 1 if lanes % vector else max(1, min(4 * vector // lanes, rows))
    whole, rest = divmod(rows, together)
    for number in k.loop(whole):
        finish(number * together, together)
    if rest:
        finish(whole * together, rest)


class _Abreast(Expression):
    """Several spots as one long vector, whose chains of instructions a core can then overlap."""

    def __init__(self, parts: Sequence[Expression], anchor: Vector) -> None:
        first = parts[0]
        super().__init__(first.k, first.task, first.spot, anchor)
        self._parts = parts

    def at(self, value: Value, index: Position) -> Vector:
        node = value.node if value in self.task.fused else None
        in_step = node and (
            node.op.elementwise or isinstance(node.op, Table) or node is self.task.anchor
        )
        if in_step and value.shape == self.task.value.shape:
            return super().at(value, index)
        vectors = [
            part.at(value, unbroadcast(part.spot.index, value.shape)) for part in self._parts
        ]
        if all(vector.lanes == 1 and vector.name == vectors[0].name for vector in vectors):
            return vectors[0]
        return join([vector.spread(self.spot.lanes) for vector in vectors])

    def put(self, result: Vector) -> None:
        for part, piece in zip(self._parts, result.split(self.spot.lanes), strict=True):
            part.put(piece)
