"""Running a graph that has host operators: compiled code and host steps by turns."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from ulna.backends.interface import Sizes
from ulna.errors import InputError, ModelError
from ulna.ir.conditions import Condition
from ulna.ir.dims import Expr, Symbol, as_atom, substitute
from ulna.ir.graph import Graph
from ulna.ir.nodes import Layer, Node, Value, constant
from ulna.ir.rewrite import map_parameters
from ulna.ir.types import Array, DType, TensorType
from ulna.memory.external import as_plain
from ulna.ops.host import Dispatch, HostOp
from ulna.runtime.context import Context
from ulna.runtime.executable import HOST, Executable
from ulna.runtime.runner import Allocate, KernelProfile, Runner, allocate_fresh
from ulna.runtime.sizes import bind_symbols, evaluator
from ulna.runtime.variants import Outline, Variants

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


class Stage(NamedTuple):
    """Compiled code, if it `writes` anything, and then the host steps that waited for it."""

    outline: Outline
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    steps: tuple[HostStep, ...]


class Cut(NamedTuple):
    """It refers to no node, so it keeps no weights alive, and can be cached."""

    stages: tuple[Stage, ...]
    results: tuple[Operand, ...]


def executable(graph: Graph, context: Context, key: str | None) -> Executable:
    """What runs a graph that stays in memory."""
    from ulna.runtime.conditions import has_host_nodes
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
        self._positions = {slot: n for n, slot in enumerate(cut.results) if isinstance(slot, int)}

    def run(
        self,
        arguments: Sequence[Array],
        sizes: Sizes,
        allocate: Allocate = allocate_fresh,
        profile: list[KernelProfile] | None = None,
    ) -> list[Array]:
        arrays = dict(enumerate(arguments))
        host = RunHost(self._context, self._inner, dict(sizes), profile)
        results: dict[int, Array] = {}

        def fetch(operand: Operand) -> Array:
            return arrays[operand] if isinstance(operand, int) else operand

        def place(writes: Sequence[int], n: int, shape: tuple[int, ...], dtype: DType) -> Array:
            if (position := self._positions.get(writes[n])) is None:
                return np.empty(shape, dtype)
            results[position] = allocate(position, shape, dtype)
            return results[position]

        for number, (_, reads, writes, steps) in enumerate(self._cut.stages):
            if writes:
                given = [arrays[slot] for slot in reads]
                made = self._code[number].run(given, host.sizes, partial(place, writes), profile)
                arrays.update(zip(writes, made, strict=True))
            for step in steps:
                made = host.execute(step, list(map(fetch, step.reads)))
                arrays.update(zip(step.writes, made, strict=True))
        for n, array in enumerate(map(fetch, self._cut.results)):
            if n not in results:
                results[n] = allocate(n, array.shape, array.dtype)
                results[n][...] = array
        return [results[n] for n in range(len(results))]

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


@dataclasses.dataclass
class RunHost:
    """What host operators are offered during one run."""

    context: Context
    compiled: WeakKeyDictionary[Graph, Executable]
    sizes: dict[Symbol, int]
    profile: list[KernelProfile] | None

    def run(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        if (code := self.compiled.get(graph)) is None:
            # A copy, since a compilation that held `graph` itself would keep it alive for ever.
            code = self.compiled[graph] = executable(dataclasses.replace(graph), self.context, None)
        arrays = list(map(as_plain, arguments))
        sizes: dict[Symbol, int] = {}
        for value, array in zip(graph.arguments, arrays, strict=True):
            bind_symbols(value.shape, array.shape, sizes)
        return code.run(arrays, self.sizes | sizes, profile=self.profile)

    def define(self, symbol: Expr, size: int) -> None:
        atom = as_atom(symbol)
        assert isinstance(atom, Symbol)
        if size < atom.low:
            raise InputError(f"a size that comes from data must be {atom.low} or more, not {size}")
        self.sizes[atom] = int(size)

    def execute(self, step: HostStep, operands: Sequence[Array]) -> list[Array]:
        started, timed = time.perf_counter(), len(self.profile or ())
        if not all(condition.holds(self.sizes) for condition in step.conditions):
            raise InputError(f"{step.title} cannot run on {[list(x.shape) for x in operands]}")
        op = step.op
        if self.sizes:
            op = map_parameters(op, Expr, lambda dim: substitute(dim, self.sizes))
        results = list(map(as_plain, op.run(self, *map(_frozen, operands))))
        for type, array in zip(step.types, results, strict=False):
            bind_symbols(type.shape, array.shape, self.sizes)
        if not isinstance(op, Dispatch):
            self._check(step, results)
        if self.profile is not None:
            nested = sum(kernel.seconds for kernel in self.profile[timed:])
            seconds = time.perf_counter() - started - nested
            self.profile.append(KernelProfile(HOST, op.name, step.origin, seconds))
        return results

    def _check(self, step: HostStep, results: Sequence[Array]) -> None:
        given = [(array.dtype, array.shape) for array in results]
        with suppress(KeyError):
            numbers = evaluator(self.sizes)
            if given == [(type.dtype, numbers.shape(type.shape)) for type in step.types]:
                return
        expected = [str(type.stored) for type in step.types]
        gave = [f"{dtype}{list(shape)}" for dtype, shape in given]
        raise ModelError(f"{step.title} should give {expected}, but gave {gave}")


def _frozen(array: Array) -> Array:
    """A view through which a user's function cannot change the caller's input or a weight."""
    view = array.view()
    view.flags.writeable = False
    return view
