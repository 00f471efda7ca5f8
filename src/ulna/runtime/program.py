"""A compiled graph: workloads in order, which pass tensors through numbered slots."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ulna.backends.interface import Workload
from ulna.ir.conditions import Condition
from ulna.ir.dims import Symbol
from ulna.ir.nodes import Layer
from ulna.ir.types import TensorType
from ulna.memory.plan import Plan


@dataclass(eq=False)
class Step:
    workload: Workload
    backend: str
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    layers: tuple[Layer, ...]

    def __del__(self) -> None:
        # Whatever is running the workload holds its step, so this cannot come too early.
        self.workload.close()


class Assignment(NamedTuple):
    """The least preferred backend that runs part of a layer, and why those before it do not."""

    backend: str
    reason: str | None


class Program(NamedTuple):
    """The slots are the arguments, the results, and then the tensors between steps.

    `between` plans the memory of those last. The program is right for any values of `symbols`
    that satisfy `conditions`. `assignments` goes by the index of a layer. `seconds` is how long it
    took to compile.
    """

    steps: tuple[Step, ...]
    types: tuple[TensorType, ...]
    argument_count: int
    result_count: int
    between: Plan
    symbols: tuple[Symbol, ...]
    conditions: tuple[Condition, ...]
    assignments: Mapping[int, Assignment]
    constant_bytes: int
    seconds: float
    had_failure: bool

    @property
    def held_bytes(self) -> int:
        """About how much memory keeping it takes."""
        known = [size for step in self.steps if (size := step.workload.held_bytes) is not None]
        return sum(known) + (self.constant_bytes if len(known) < len(self.steps) else 0)
