"""A float 3x3 convolution with a few wide groups, as a Winograd convolution for each group."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from ulna.backends.cpu.gemm.algorithm import GemmAlgorithm
from ulna.backends.cpu.gemm.algorithms.winograd import Winograd
from ulna.backends.cpu.gemm.problem import GemmProblem
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.schedule.base import typical_size
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32
from ulna.ops.movement import concat, narrow

# Each group has kernels of its own, which take time to compile.
_MOST_GROUPS, _LEAST_GROUP_MULTIPLY_ADDS = 8, 4_000_000
# With fewer input channels, copying each group in and out costs as much as Winograd saves.
_LEAST_GROUP_INPUTS = 16


@dataclass(frozen=True)
class GroupedWinograd(GemmAlgorithm):
    winograd: Winograd

    @classmethod
    def candidates(cls, problem: GemmProblem, machine: Machine) -> Iterator[Self]:
        constants = (x.data is not None for x in (problem.weights, problem.bias) if x)
        is_grouped = 1 < problem.groups <= _MOST_GROUPS
        if not (is_grouped and problem.accumulator == FLOAT32 and all(constants)):
            return
        group = _group(problem, 0)
        is_wide = int(group.weights.shape[-1]) >= _LEAST_GROUP_INPUTS
        multiply_adds = math.prod(map(typical_size, (*group.shape, group.depth)))
        if is_wide and multiply_adds >= _LEAST_GROUP_MULTIPLY_ADDS:
            yield from (cls(each.dot, each) for each in Winograd.candidates(group, machine))

    def cycles(self, problem: GemmProblem, machine: Machine) -> float:
        return problem.groups * self.winograd.cycles(_group(problem, 0), machine)

    def lower(self, problem: GemmProblem, machine: Machine) -> Value | None:
        groups = (_group(problem, n) for n in range(problem.groups))
        results = [x for group in groups if (x := self.winograd.lower(group, machine))]
        return concat(results, 3) if len(results) == problem.groups else None


def _group(problem: GemmProblem, number: int) -> GemmProblem:
    inputs, outputs = problem.weights.shape[-1], int(problem.columns)

    def part(value: Value) -> Value:
        assert value.data is not None
        return constant(value.data[number * outputs : (number + 1) * outputs])

    return replace(
        problem,
        x=narrow(problem.x, 3, number * inputs, inputs),
        weights=part(problem.weights),
        bias=problem.bias and part(problem.bias),
        shape=(*problem.shape[:3], outputs),
        groups=1,
    )
