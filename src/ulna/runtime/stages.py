"""Running a graph that has host operators: compiled code and host steps by turns."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from ulna.backends.interface import Sizes
from ulna.ir.conditions import Condition
from ulna.ir.dims import Symbol
from ulna.ir.nodes import Layer, Node, Value, constant
from ulna.ir.types import Array, DType, TensorType
from ulna.runtime.context import Context
from ulna.runtime.executable import HOST, Executable
from ulna.runtime.runner import Allocate, KernelProfile, Runner, allocate_fresh
from ulna.runtime.sizes import define
from ulna.runtime.variants import Outline, Variants

if TYPE_CHECKING:
    from ulna.ir.graph import Graph
    from ulna.ops.host import HostOp

# A slot, or a constant. The arguments are in the first slots.
Operand: TypeAlias = "int | Array"


class HostStep(NamedTuple):
    op: HostOp
    reads: tuple[Operand, ...]
    writes: tuple[int, ...]
    types: tuple[TensorType, ...]
    conditions: tuple[Condition, ...]
    origin: tuple[Layer, ...]

    @property
    def title(self) -> str:
        return f"the layer {self.origin[-1].name!r}" if self.origin else self.op.name


class SizesStep(NamedTuple):
    """A `DefineSizes`. Most cuts are, and in this form they need no operator to be loaded."""

    symbols: tuple[Symbol, ...]
    reads: tuple[Operand, ...]
    writes: tuple[int, ...]
    types: tuple[TensorType, ...]
    origin: tuple[Layer, ...]

    @property
    def op(self) -> HostOp:
        from ulna.ops.host import DefineSizes

        return DefineSizes(tuple(symbol.expr for symbol in self.symbols))


class Stage(NamedTuple):
    """Compiled code, if it `writes` anything, and then the host steps that waited for it."""

    outline: Outline
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    steps: tuple[HostStep | SizesStep, ...]


class Cut(NamedTuple):
    """It refers to no node, so it keeps no weights alive, and can be cached."""

    stages: tuple[Stage, ...]
    results: tuple[Operand, ...]


def executable(graph: Graph, context: Context, key: str | None) -> Executable:
    """What runs a graph that stays in memory."""
    from ulna.runtime.contents import has_host_nodes
    from ulna.runtime.cutting import cut, outline

    if has_host_nodes(graph):
        stages, parts = cut(graph)
        return Stages(stages, parts.__getitem__, context, key)
    return Variants(lambda: graph, outline(graph), context, key)


class Stages(Executable):
    """`part` gives the graph of a stage, when it must be compiled."""

    def __init__(
        self, cut: Cut, part: Callable[[int], Graph], context: Context, key: str | None
    ) -> None:
        self._cut, self._context = cut, context
        self._inner: WeakKeyDictionary[Graph, Executable] = WeakKeyDictionary()
        self._code = {
            n: Variants(partial(part, n), stage.outline, context, key and f"{key} stage {n}")
            for n, stage in enumerate(cut.stages)
            if stage.writes
        }
        computed = {slot for stage in cut.stages for slot in stage.writes}
        # The results that code writes, by slot. The others are copied at the end.
        self._positions = {
            slot: n
            for n, slot in enumerate(cut.results)
            if isinstance(slot, int) and slot in computed
        }

    def run(
        self,
        arguments: Sequence[Array],
        sizes: Sizes,
        allocate: Allocate = allocate_fresh,
        profile: list[KernelProfile] | None = None,
    ) -> list[Array]:
        arrays, sizes = dict(enumerate(arguments)), {**sizes}
        for number, (_, reads, writes, steps) in enumerate(self._cut.stages):
            if writes:
                is_fresh = allocate is allocate_fresh
                place = allocate if is_fresh else partial(self._place, allocate, writes)
                made = self._code[number].run(
                    [*map(arrays.__getitem__, reads)], sizes, place, profile
                )
                for n, slot in enumerate(writes):
                    arrays[slot] = made[n]
            for step in steps:
                if isinstance(step, SizesStep):
                    _define_sizes(step, arrays, sizes, profile)
                else:
                    self._execute(step, arrays, sizes, profile)
        results = []
        for n, operand in enumerate(self._cut.results):
            result = array = _fetch(arrays, operand)
            if not isinstance(operand, int) or self._positions.get(operand) != n:
                result = allocate(n, array.shape, array.dtype)
                result[...] = array
            results.append(result)
        return results

    def _place(
        self,
        allocate: Allocate,
        writes: Sequence[int],
        n: int,
        shape: tuple[int, ...],
        dtype: DType,
    ) -> Array:
        position = self._positions.get(writes[n])
        return np.empty(shape, dtype) if position is None else allocate(position, shape, dtype)

    def _execute(
        self,
        step: HostStep,
        arrays: dict[int, Array],
        sizes: dict[Symbol, int],
        profile: list[KernelProfile] | None,
    ) -> None:
        from ulna.runtime.hosting import RunHost

        host = RunHost(self._context, self._inner, sizes, profile)
        made = host.execute(step, [_fetch(arrays, operand) for operand in step.reads])
        arrays.update(zip(step.writes, made, strict=True))

    def prepare(self, sizes: Sizes) -> bool:
        prepared = [code.prepare(sizes) for code in self._code.values()]
        return all(prepared)

    def runners(self) -> Iterator[Runner]:
        codes = [*self._code.values(), *self._inner.values()]
        return (runner for code in codes for runner in code.runners())

    def placed(self, arguments: Sequence[Value], backends: dict[Node, str]) -> list[Value]:
        values = dict(enumerate(arguments))

        def fetch(operands: Sequence[Operand]) -> list[Value]:
            return [values[each] if isinstance(each, int) else constant(each) for each in operands]

        for number, (_, reads, writes, steps) in enumerate(self._cut.stages):
            if writes:
                made = self._code[number].placed(fetch(reads), backends)
                values.update(zip(writes, made, strict=True))
            for step in steps:
                node = Node(step.op, fetch(step.reads), [type.stored for type in step.types])
                node.origin, backends[node] = step.origin, HOST
                values.update(zip(step.writes, node.outputs, strict=True))
        return fetch(self._cut.results)


def _fetch(arrays: dict[int, Array], operand: Operand) -> Array:
    return arrays[operand] if isinstance(operand, int) else operand


def _define_sizes(
    step: SizesStep,
    arrays: dict[int, Array],
    sizes: dict[Symbol, int],
    profile: list[KernelProfile] | None,
) -> None:
    started = time.perf_counter()
    numbers = arrays[step.writes[0]] = _fetch(arrays, step.reads[0])
    for n, symbol in enumerate(step.symbols):
        define(symbol, numbers.item(n), sizes)
    if profile is not None:
        seconds = time.perf_counter() - started
        profile.append(KernelProfile(HOST, "DefineSizes", step.origin, seconds))
