"""The direct GEMM: each step multiplies a splat of one row's inputs by a vector of weights.

It takes every problem, so the other algorithms must beat it. A convolution needs no im2col, since
the kernel reads each tap where it lies. The microkernel is `GemmKernel.accumulate`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.gemm.algorithm import PanelAlgorithm
from ulna.backends.cpu.gemm.kernel import GemmKernel
from ulna.backends.cpu.gemm.operands import usual_dot, with_converted_operands
from ulna.backends.cpu.gemm.panels import packed_gemm
from ulna.backends.cpu.gemm.problem import GemmProblem
from ulna.backends.cpu.gemm.schedule import GemmSchedule, rank_candidates
from ulna.backends.cpu.irbuilder.target import Dot, Isa
from ulna.backends.cpu.kernel import Job
from ulna.backends.cpu.machine import Machine
from ulna.ir.dims import is_static
from ulna.ir.nodes import Value


@dataclass(frozen=True)
class Direct(PanelAlgorithm):
    @classmethod
    def candidates(cls, problem: GemmProblem, machine: Machine) -> Iterator[Self]:
        # With one channel to a group, a panel would be almost empty. `Depthwise` takes those.
        if not (problem.is_depthwise and is_static(problem.shape[-1:])):
            yield from cls.each_width(problem, machine, usual_dot(problem, machine.isa))

    @classmethod
    def multiply(cls, problem: GemmProblem, machine: Machine, dot: Dot) -> Value:
        """The fastest such GEMM for a problem whose operands already have the types of `dot`."""
        best, *_ = rank_candidates(partial(cls.each_width, problem, dot=dot), problem, machine)
        return packed_gemm(problem, best, machine)

    def lower(self, problem: GemmProblem, machine: Machine) -> Value:
        def multiply(converted: GemmProblem) -> Value:
            if converted.shape == problem.shape:
                return packed_gemm(converted, self, machine)
            # This is the single column that sums each row's inputs.
            return self.multiply(converted, machine, self.dot)

        return with_converted_operands(problem, self.dot, machine, multiply)

    def job(self, fusion: Fusion, schedule: GemmSchedule, isa: Isa) -> Job:
        return GemmKernel(fusion, schedule, isa).job()
