"""A product by an instruction that sums two pixels by two columns, as Arm's `smmla` does."""

from __future__ import annotations

import math

import numpy as np

from ulna.backends.codegen.indices import flatten
from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.irbuilder.function import Variable
from ulna.backends.cpu.irbuilder.memory import Pointer
from ulna.backends.cpu.irbuilder.vector import concat
from ulna.backends.cpu.kernel import Kernel
from ulna.backends.cpu.kernels.contraction.packed import PackedContraction
from ulna.backends.cpu.kernels.contraction.plain import Sums, Tap, blocked_sums
from ulna.backends.cpu.kernels.contraction.tiling import Pixels
from ulna.backends.cpu.kernels.evaluator import nested
from ulna.backends.cpu.lowering.tiled import Contract
from ulna.backends.cpu.machine import Machine
from ulna.ir.dims import Dim, product

# In two squares of sums: each lane's column, and each pixel's lanes.
_COLUMNS, _ROWS = (0, 1, 0, 1, 2, 3, 2, 3), ((0, 1, 4, 5), (2, 3, 6, 7))


class SquareContraction(PackedContraction):
    def __init__(self, fusion: Fusion, machine: Machine, by_rows: bool) -> None:
        assert fusion.anchor and isinstance(fusion.anchor.op, Contract)
        self.steps = int(product(fusion.anchor.inputs[1].shape[-4:-2]))
        super().__init__(fusion, machine, by_rows, self.steps, fusion.anchor.op.dot.depth)

    def pack(self, k: Kernel, pixel: Pixels, tile: Pointer) -> None:
        dot, run = self.op.dot, int(self.op.run)
        word = np.dtype(f"i{dot.depth * dot.inputs.itemsize}")
        steps = math.ceil(run / dot.depth)

        def copy(pair: list[Pointer], at: Dim, count: int, to: Pointer) -> None:
            upper, lower = (x.vector(at, count, word) for x in pair)
            for n in range(count):
                to.put(n * self.stride, upper.shuffle((n, count + n), lower).bits_as(dot.inputs))

        for tap in nested(k, self.taps):
            for number in k.loop(self.rows // 2):
                pixels = (pixel(2 * number + n) for n in (0, 1))
                pair = [k.reading(self.x) + self.input_offset(each, tap) for each in pixels]
                to = tile + (flatten(tap, self.taps) * steps * self.stride + 2 * number * dot.depth)
                doubles = run // dot.depth // 2
                for n in k.loop(doubles):
                    copy(pair, 2 * n * dot.depth, 2, to + 2 * n * self.stride)
                for step in range(2 * doubles, steps):
                    copy(pair, min(step * dot.depth, run - dot.depth), 1, to + step * self.stride)

    def accumulate(self, k: Kernel, sums: Sums, tap: Tap) -> None:
        squares = [[Variable(total.get().shuffle(_COLUMNS)) for total in row] for row in sums[::2]]
        blocked = blocked_sums(k, squares, self.steps)
        for step in blocked.loop(self.steps):
            self.fetch_ahead(tap, step, 1)
            self._step(squares, tap, step)
        blocked.finish()
        for m, row in enumerate(sums):
            for total, square in zip(row, squares[m // 2], strict=True):
                total.set(square.get().shuffle(_ROWS[m % 2]))

    def _step(self, squares: Sums, tap: Tap, step: Dim) -> None:
        # LLVM would make loads of two registers, which take more of the front end than two loads.
        dot, weights = self.op.dot, tap.weights.for_rereading() + step * self.step_size
        size = 2 * dot.depth
        halves = [
            weights.vector(n * size, size).to(dot.weights) for n in range(2 * len(squares[0]))
        ]
        for row, x in zip(squares, tap.inputs[::2], strict=True):
            inputs = x.for_rereading().vector(step * self.stride, size)
            for v, total in enumerate(row):
                column = concat(halves[2 * v : 2 * v + 2])
                total.set(self.isa.pinned(dot.add(total.get(), inputs, column)))
