"""Running a program at one set of sizes."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ulna.backends.interface import Call, KernelTime, Sizes
from ulna.ir.nodes import Layer
from ulna.ir.types import Array, DType
from ulna.limits import MEMORY_BYTES, check_tensor
from ulna.memory import handles
from ulna.memory.handles import HOST, Edge, FactoryRegistry, HostHandle, TensorHandle
from ulna.memory.manager import Arena
from ulna.memory.plan import aligned
from ulna.runtime.context import Context
from ulna.runtime.program import Program, Step
from ulna.runtime.sizes import evaluator

CALLER = FactoryRegistry.CALLER
# An arena forgets its bound calls when it has this many.
_BOUND_CALLS = 256
# Orders the uses of code, to tell the latest and the stalest.
ticks = itertools.count(1)

# Gives the array for the result at a position.
Allocate: TypeAlias = Callable[[int, tuple[int, ...], DType], Array]


def allocate_fresh(position: int, shape: tuple[int, ...], dtype: DType) -> Array:
    return np.empty(shape, dtype)


class KernelProfile(NamedTuple):
    """One kernel as it was really fused, and how many `threads` it ran on.

    `multiply_adds` is what its layers define, as `ulna inspect` counts. Its algorithm did
    `executed_multiply_adds`, for `gemm_layers`, on operands of the dtype `numbers`.
    """

    backend: str
    name: str
    layers: tuple[Layer, ...]
    seconds: float
    multiply_adds: int = 0
    numbers: str = "float32"
    threads: int = 1
    gemm_layers: tuple[Layer, ...] = ()
    executed_multiply_adds: int = 0

    @staticmethod
    def of(backend: str, kernel: KernelTime) -> KernelProfile:
        kernel = kernel._replace(gemm_layers=kernel.gemm_layers or kernel.layers)
        return KernelProfile(backend, *kernel, kernel.multiply_adds)


class MemoryUse(NamedTuple):
    """Bytes: a run's working memory, the most of it that is live at once, and the constants."""

    arena: int
    live: int
    constants: int


class Runner:
    """`layouts` has each slot's shape and dtype. The arena starts with the slots between steps."""

    def __init__(self, program: Program, sizes: Sizes) -> None:
        self.program, self.sizes, self.used = program, sizes, 0
        numbers = evaluator(sizes)
        self.layouts = [(numbers.shape(type.shape), type.dtype) for type in program.types]
        self.ends = program.argument_count + program.result_count
        self.arguments = self.layouts[: program.argument_count]
        self.results = self.layouts[program.argument_count : self.ends]
        self.offsets = numbers.shape(program.between.offsets)
        self.scratch = int(aligned(numbers.size(program.between.size)))
        needs = (step.workload.arena_bytes(sizes) for step in program.steps)
        self.arena_bytes = self.scratch + max(needs)
        outputs = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.results)
        MEMORY_BYTES.check(self.arena_bytes + outputs, "a run needs")
        for shape, dtype in self.layouts:
            check_tensor(shape, dtype.itemsize)

    def call(self, arrays: tuple[Array, ...], context: Context) -> None:
        """Run on the arguments and then the results, which are plain and fit `layouts`."""
        idle, self.used = context.memory.idle, next(ticks)
        try:
            arena = idle.pop()
        except IndexError:
            arena = context.memory.take(self.arena_bytes)
        call = arena.calls.get(self) or self._bind(arena, context)
        status = call(arrays)
        idle.append(arena)
        if status:
            raise self.program.steps[0].workload.error(status)

    def run(
        self,
        arguments: Sequence[Array],
        context: Context,
        allocate: Allocate,
        profile: list[KernelProfile] | None,
    ) -> list[Array]:
        if allocate is allocate_fresh:
            results = [*itertools.starmap(np.empty, self.results)]
        else:
            results = [allocate(n, *layout) for n, layout in enumerate(self.results)]
        if profile is None:
            self.call((*arguments, *results), context)
        else:
            arena = context.memory.take(self.arena_bytes)
            _Sequence(self, arena.memory, context, profile)((*arguments, *results))
            context.memory.idle.append(arena)
            self.used = next(ticks)
        return results

    def _bind(self, arena: Arena, context: Context) -> Call:
        context.memory.enlarge(arena, self.arena_bytes)
        if len(arena.calls) >= _BOUND_CALLS:
            arena.calls = {}
        call = self._direct_call(arena.memory, context) or _Sequence(self, arena.memory, context)
        arena.calls[self] = call
        return call

    def _direct_call(self, memory: Array, context: Context) -> Call | None:
        step, *more = self.program.steps
        if more or context.factories[step.backend] is not HOST:
            return None
        return step.workload.bind(memory[: self.arena_bytes], self.sizes)

    def memory_use(self) -> MemoryUse:
        live = max(step.workload.live_bytes(self.sizes) for step in self.program.steps)
        between = int(self.program.between.at(self.sizes).peak)
        return MemoryUse(self.arena_bytes, live + between, self.program.constant_bytes)

    def edges(self, factories: FactoryRegistry) -> Iterator[Edge]:
        producers = dict.fromkeys(range(self.program.argument_count), CALLER)
        for step in self.program.steps:
            for slot in step.reads:
                # A result lies in the caller's memory, whoever wrote it.
                owner = CALLER if slot < self.ends else producers[slot]
                strategy = factories.strategy(owner, step.backend)
                yield Edge(self._describe(slot), producers[slot], step.backend, strategy)
            for slot in step.writes:
                producers[slot] = step.backend
                if slot < self.ends:
                    strategy = factories.strategy(CALLER, step.backend)
                    yield Edge(self._describe(slot), step.backend, CALLER, strategy)

    def _describe(self, slot: int) -> str:
        shape, dtype = self.layouts[slot]
        return f"{dtype}{list(shape)}"


class _Sequence:
    """A call that runs the steps one by one, and brings each its tensors.

    Its arena holds it, so it must not hold the context, which holds the arena.
    """

    def __init__(
        self,
        runner: Runner,
        memory: Array,
        context: Context,
        profile: list[KernelProfile] | None = None,
    ) -> None:
        self._runner, self._profile = runner, profile
        self._factories, self._counts = context.factories, context.counts
        self._between: dict[int, tuple[str, TensorHandle]] = {}
        self._staging: dict[tuple[int, str], TensorHandle] = {}
        self._calls: list[Call | None] = []
        for step in runner.program.steps:
            for slot in (slot for slot in step.writes if slot >= runner.ends):
                self._between[slot] = step.backend, self._place(slot, step.backend, memory)
            room = memory[runner.scratch :][: step.workload.arena_bytes(runner.sizes)]
            self._calls.append(step.workload.bind(room, runner.sizes))

    def _place(self, slot: int, backend: str, memory: Array) -> TensorHandle:
        shape, dtype = self._runner.layouts[slot]
        if self._factories[backend] is not HOST:
            return self._factories[backend].create(shape, dtype)
        return HostHandle(
            np.ndarray(shape, dtype, memory, self._runner.offsets[slot - self._runner.ends])
        )

    def __call__(self, arrays: tuple[Array, ...]) -> int:
        homes = self._between | {n: (CALLER, HostHandle(x)) for n, x in enumerate(arrays)}
        copied: set[TensorHandle] = set()
        for step, call in zip(self._runner.program.steps, self._calls, strict=True):
            tensors, to_deliver = [], []
            for position, slot in enumerate(step.reads + step.writes):
                owner, home = homes[slot]
                handle = self._factories.share(home, owner, step.backend)
                if handle is None:
                    handle = self._stand_in(slot, step.backend)
                    if position >= len(step.reads):
                        to_deliver.append((handle, home))
                    elif handle not in copied:
                        self._copy(home, handle)
                    copied.add(handle)
                tensors.append(handle.tensor)
            self._execute(step, call, tensors)
            for handle, home in to_deliver:
                self._copy(handle, home)
        return 0

    def _stand_in(self, slot: int, backend: str) -> TensorHandle:
        factory = self._factories[backend]
        if (slot, factory.name) not in self._staging:
            self._staging[slot, factory.name] = factory.create(*self._runner.layouts[slot])
        return self._staging[slot, factory.name]

    def _copy(self, source: TensorHandle, target: TensorHandle) -> None:
        handles.copy(source, target)
        self._counts.add("copies")

    def _execute(self, step: Step, call: Call | None, tensors: list[Array]) -> None:
        workload, sizes = step.workload, self._runner.sizes
        arguments, results = tensors[: len(step.reads)], tensors[len(step.reads) :]
        started = time.perf_counter()
        kernels = None if self._profile is None else workload.profile(arguments, results, sizes)
        if kernels is None:
            if call is None:
                workload.run(arguments, results, sizes)
            elif status := call(tuple(tensors)):
                raise workload.error(status)
            kernels = [KernelTime("workload", step.layers, time.perf_counter() - started)]
        if self._profile is not None:
            self._profile += [KernelProfile.of(step.backend, kernel) for kernel in kernels]
