"""A product in Winograd's paired form. Rows are scaled as they are packed.

After a row's last step is one with its term for each pair, and the scale that its results need.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

from ulna.backends.codegen.indices import Position, flatten
from ulna.backends.codegen.steps import Task
from ulna.backends.cpu.kernels.contraction.mending import mend
from ulna.backends.cpu.kernels.contraction.packed import PackedContraction
from ulna.backends.cpu.kernels.contraction.plain import Sums, Tap
from ulna.backends.cpu.kernels.contraction.tiling import Pixels
from ulna.backends.cpu.kernels.expression import nested
from ulna.backends.cpu.kernels.kernel import Kernel
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.prepare.paired import DEPTH, VECTORS
from ulna.backends.cpu.vocabulary.function import Variable
from ulna.backends.cpu.vocabulary.memory import Pointer
from ulna.backends.cpu.vocabulary.vector import Vector, join
from ulna.ir.dims import Dim, product
from ulna.ir.types import FLOAT32, INT32

# A float's exponent, and the lowest bit of it.
_EXPONENT, _DOUBLING = 0xFF << 23, 1 << 23


class PairedContraction(PackedContraction):
    needs_all_registers = True

    def __init__(self, task: Task, machine: Machine, by_rows: bool) -> None:
        assert task.anchor
        self.steps = int(product(task.anchor.inputs[1].shape[-4:-2])) // DEPTH
        super().__init__(task, machine, by_rows, self.steps + 1, DEPTH)
        self.end = self.steps * self.stride

    def by_panels(self) -> bool:
        return True

    def least_block(self) -> int:
        # Each thread scales every block that it works on.
        return max(40 // self.machine.threads, 10)

    def pack(self, k: Kernel, pixel: Pixels, tile: Pointer) -> None:
        for row in k.loop(self.rows):
            self._scale(k, pixel(row), tile + row * DEPTH)

    def _pieces(self, k: Kernel, pixel: Position) -> Iterator[tuple[Dim, int, Vector]]:
        """A pixel's inputs times their own scales: the first step, how many, and a full vector."""
        run, width = int(self.op.run), 4 * self.lanes
        for tap in nested(k, self.taps):
            x, start = (
                k.reading(self.x) + self.input_offset(pixel, tap),
                flatten(tap, self.taps) * run,
            )
            whole = ((n * width, width) for n in k.loop(run // width))
            for at, lanes in chain(
                whole, [(run - run % width, run % width)] if run % width else []
            ):
                inputs = x.vector(at, lanes) * k.reading(self.others[0]).vector(start + at, lanes)
                zeros = [k.constant(0, FLOAT32, width - lanes)] if lanes < width else []
                yield (start + at) // DEPTH, lanes // DEPTH, join([inputs, *zeros])

    def _scale(self, k: Kernel, pixel: Position, row: Pointer) -> None:
        """Bring a row's largest input to between four and eight, and sum its terms."""
        width = 4 * self.lanes
        largest = Variable(k.constant(0, INT32, width))
        for _, _, inputs in self._pieces(k, pixel):
            largest.set(largest.get().at_least(inputs.bits_as(INT32) & _EXPONENT))
        exponent = _folded(largest.get(), 1, Vector.at_least)
        bounded = exponent.at_least(3 * _DOUBLING)
        factor = (_EXPONENT - (bounded - _DOUBLING)).bits_as(FLOAT32)
        terms = Variable(k.constant(0, FLOAT32, width))
        for first, count, inputs in self._pieces(k, pixel):
            scaled = inputs * factor
            for n, step in enumerate(scaled.split(DEPTH)[:count]):
                row.put((first + n) * self.stride, step)
            terms.set(scaled.fma(scaled.pick(n ^ 1 for n in range(width)), terms.get()))
        row.put(self.end, _folded(terms.get(), DEPTH, Vector.__add__).pick((0, 2)))
        undoing = (bounded - 2 * _DOUBLING).where(exponent > 0, 0)
        row.put(self.end + VECTORS, undoing.bits_as(FLOAT32))

    def accumulate(self, k: Kernel, sums: Sums, tap: Tap) -> None:
        unroll = 1 if self.steps % 2 else 2
        for turn in k.loop(self.steps // unroll):
            self.fetch_ahead(tap, turn, unroll * DEPTH)
            for n in range(unroll):
                self._step(sums, tap, turn * unroll + n)
        for row, x in zip(sums, tap.inputs, strict=True):
            for pair, total in enumerate(row):
                total.set(total.get() - x.vector(self.end + pair))
        terms = [x.vector(self.end) + x.vector(self.end + 1) for x in tap.inputs]
        inputs, weights = partial(self._input, tap), partial(self._weights, tap, 0)
        mend(k, sums, terms, self.steps * DEPTH, inputs, weights)
        scales, bias = (k.reading(p) + p.offset((tap.panel, 0)) for p in self.others[1:])
        for row, x in zip(sums, tap.inputs, strict=True):
            for v, total in enumerate(row):
                scale, start = (p.vector(v * self.lanes, self.lanes) for p in (scales, bias))
                total.set(total.get().fma(scale * x.vector(self.end + VECTORS), start))

    def _step(self, sums: Sums, tap: Tap, step: Dim) -> None:
        """Only in this order do sixteen registers hold it all."""
        pinned, vectors = self.isa.pinned, range(len(sums[0]))
        for pair in range(VECTORS):
            w0, w1 = ([self._weights(tap, step, 2 * pair + n, v) for v in vectors] for n in (0, 1))
            for row, x in zip(sums, tap.inputs, strict=True):
                inputs = x.for_rereading() + (step * self.stride + 2 * pair)
                x0, x1 = (inputs.vector(n).spread(self.lanes) for n in (0, 1))
                for v in (v for v in vectors if v != pair):
                    row[v].set(pinned(x1.fma(w1[v], x0.fma(w0[v], row[v].get()))))
                if pair in vectors:
                    a, b = pinned(pinned(x0) + w1[pair]), pinned(pinned(x1) + w0[pair])
                    row[pair].set(pinned(a.fma(b, pinned(row[pair].get()))))

    def _weights(self, tap: Tap, step: Dim, number: Dim, vector: int) -> Vector:
        first = (step * DEPTH + number) * self.op.panel + vector * self.lanes
        return tap.weights.vector(first, self.lanes)

    def _input(self, tap: Tap, row: int, number: Dim) -> Vector:
        return tap.inputs[row].vector(number // DEPTH * self.stride + number % DEPTH)


def _folded(x: Vector, lanes: int, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    while x.lanes > lanes:
        x = combine(*x.split(x.lanes // 2))
    return x
