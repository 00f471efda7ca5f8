"""Float layers as products of 16-bit integers, for `precision="float16"` on x86.

`vpmaddwd` and `vpdpwssd` multiply twice as many operands as a float32 instruction, and sum them
exactly. The only error is that of rounding the operands to integers. It is 1e-5 of the norm of a
row's terms, times the square root of a block's depth.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.gemm.kernel import Tap
from ulna.backends.cpu.gemm.problem import GemmProblem
from ulna.backends.cpu.gemm.scaled import ScaledAlgorithm
from ulna.backends.cpu.gemm.scaled_kernel import ScaledKernel
from ulna.backends.cpu.gemm.schedule import GemmSchedule
from ulna.backends.cpu.irbuilder.function import Variable
from ulna.backends.cpu.irbuilder.memory import Pointer
from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.backends.cpu.kernel import Job, Kernel
from ulna.backends.cpu.machine import Machine
from ulna.ir.dims import Dim
from ulna.ir.types import FLOAT32, INT16, INT32, Array


@dataclass(frozen=True)
class ScaledInt16(ScaledAlgorithm):
    # Rounding cannot take the product of these to 2^31. A row's norm also bounds its elements,
    # which saves looking for the largest.
    input_norm, weight_norm = 32760, 65400
    # The error is then 2.3e-4.
    max_block_depth = 512
    depth_step = 2

    @classmethod
    def candidates(cls, problem: GemmProblem, machine: Machine) -> Iterator[Self]:
        if (dot := machine.isa.float16_dot) and dot.inputs == INT16:
            yield from super().candidates(problem, machine)

    @staticmethod
    def widening_cycles(machine: Machine) -> float:
        return machine.core.int32_widening_cycles

    def unrolling(self, machine: Machine, taps: int, tap_depth: Dim, accumulators: int) -> int:
        steps = self.depth_blocks.block_depth // self.dot.depth
        return next(n for n in (4, 3, 2, 1) if steps % n == 0)

    def rounded(self, weights: Array) -> Array:
        integers: Array = np.rint(weights).astype(INT16)
        # A weight that became zero would turn an infinite input into NaN.
        vanished = np.nonzero(integers == 0)
        integers[vanished] = np.sign(weights[vanished])
        return integers

    def job(self, fusion: Fusion, schedule: GemmSchedule, isa: Isa) -> Job:
        return _Int16Kernel(fusion, schedule, isa).job()


class _Int16Kernel(ScaledKernel):
    def narrowed(self, inputs: Vector) -> Vector:
        return self.isa.narrow(self.isa.round_to_int32(inputs), INT16)

    def block_sums(
        self, k: Kernel, tap: Tap, block: Dim, inputs: Pointer, vectors: int
    ) -> list[list[Vector]]:
        dot, lanes, depth = self.op.dot, self.lanes, self.cut.block_depth
        steps, size = depth // dot.depth, lanes * dot.depth
        weights = (tap.weights + block * steps * self.step_size).for_stepping()
        inputs = inputs.for_stepping()
        sums = [[Variable(k.constant(0, INT32, lanes)) for _ in range(vectors)] for _ in tap.inputs]
        for turn in k.loop(steps // tap.unroll):
            self.prefetch(tap, block * (steps // tap.unroll) + turn, tap.unroll)
            for step in (turn * tap.unroll + n for n in range(tap.unroll)):
                columns = [
                    weights.vector(step * self.step_size + v * size, size) for v in range(vectors)
                ]
                for m, row in enumerate(sums):
                    pair = inputs.vector(m * depth + step * dot.depth, 1, INT32)
                    pairs = pair.splat(lanes).bits_as(INT16)
                    totals = [dot.add(t.get(), pairs, w) for t, w in zip(row, columns, strict=True)]
                    for total, value in zip(row, totals, strict=True):
                        # LLVM would reassociate the additions of several steps, and spill.
                        total.set(self.isa.pinned(value))
        return [[total.get().to(FLOAT32) for total in row] for row in sums]
