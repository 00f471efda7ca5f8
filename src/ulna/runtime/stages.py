"""A graph with host operators, cut into the stages that run between them."""

from __future__ import annotations

import dataclasses
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ulna.backends.interface import Sizes
from ulna.errors import InputError, ModelError
from ulna.ir.dims import Expr, Symbol, as_atom, substitute, symbols_of
from ulna.ir.graph import Graph, sort_nodes
from ulna.ir.nodes import Node, Value
from ulna.ir.rewrite import map_parameters
from ulna.ir.types import Array
from ulna.memory.external import as_plain
from ulna.ops.host import HostOp
from ulna.runtime.conditions import all_nodes, bodies, has_host_nodes, mentioned, symbols_in
from ulna.runtime.context import Context
from ulna.runtime.executable import Executable
from ulna.runtime.partition import subgraph
from ulna.runtime.runner import Allocate, KernelProfile, Runner, allocate_fresh
from ulna.runtime.sizes import bind_symbols, evaluator
from ulna.runtime.variants import Variants

HOST = "host"


def executable(graph: Graph, context: Context, key: str | None) -> Executable:
    if has_host_nodes(graph):
        return Stages(graph, context, key)
    return Variants(lambda: graph, symbols_in(graph), context, key)


class _Stage(NamedTuple):
    """Compiled code, if any is needed, and then the host nodes that were waiting for it."""

    code: Executable | None
    reads: Sequence[Value]
    writes: Sequence[Value]
    host_nodes: Sequence[Node]


class Stages(Executable):
    """A node runs in the last stage that it can, so that most of the graph is fused as one."""

    def __init__(self, graph: Graph, context: Context, key: str | None) -> None:
        self._graph, self._context = graph, context
        self._inner: WeakKeyDictionary[Graph, Executable] = WeakKeyDictionary()
        self._stages: list[_Stage] = []
        stage_of = _stage_numbers(graph)
        nodes: dict[int, list[Node]] = defaultdict(list)
        wanted: dict[int, dict[Value, None]] = defaultdict(dict)
        for node, number in stage_of.items():
            nodes[number].append(node)
        # What comes from constants alone is made again by each stage that reads it, and folded.
        derived = _derived_from_constants(graph)
        for value, by_code, number in _uses(graph, stage_of):
            if value.node and not isinstance(value.node.op, HostOp):
                made_in = stage_of[value.node]
                if not by_code or (made_in < number and value.node not in derived):
                    wanted[made_in][value] = None
        given = set(graph.arguments)
        for number in sorted(nodes):
            hosts = [node for node in nodes[number] if isinstance(node.op, HostOp)]
            self._stages.append(
                self._stage(list(wanted[number]), given, hosts, key and f"{key} stage {number}")
            )
            given.update(value for value in wanted[number] if value.node not in derived)
            given.update(value for node in hosts for value in node.outputs)

    def _stage(
        self, writes: list[Value], given: set[Value], hosts: list[Node], key: str | None
    ) -> _Stage:
        operands = (value for node in sort_nodes(writes, given) for value in node.inputs)
        reads = [value for value in dict.fromkeys(operands) if value in given]
        code = executable(subgraph(reads, writes), self._context, key) if writes else None
        return _Stage(code, reads, writes, hosts)

    def run(
        self,
        arguments: Sequence[Array],
        sizes: Sizes,
        allocate: Allocate = allocate_fresh,
        profile: list[KernelProfile] | None = None,
    ) -> list[Array]:
        arrays = dict(zip(self._graph.arguments, arguments, strict=True))
        host = _Host(self._context, self._inner, dict(sizes), profile)
        positions = {value: n for n, value in enumerate(self._graph.results)}
        results: dict[int, Array] = {}
        for code, reads, writes, host_nodes in self._stages:

            def place(n: int, *layout: Any, writes: Sequence[Value] = writes) -> Array:
                if (position := positions.get(writes[n])) is None:
                    return np.empty(*layout)
                results[position] = allocate(position, *layout)
                return results[position]

            if code:
                made = code.run([arrays[value] for value in reads], host.sizes, place, profile)
                arrays.update(zip(writes, made, strict=True))
            for node in host_nodes:
                operands = [arrays[v] if v.data is None else v.data for v in node.inputs]
                arrays.update(zip(node.outputs, host.execute(node, operands), strict=True))
        for n, value in enumerate(self._graph.results):
            if n not in results:
                array = arrays[value] if value.data is None else value.data
                results[n] = allocate(n, array.shape, array.dtype)
                results[n][...] = array
        return [results[n] for n in range(len(results))]

    def prepare(self, sizes: Sizes) -> None:
        for stage in self._stages:
            if stage.code:
                stage.code.prepare(sizes)

    def runners(self) -> Iterator[Runner]:
        codes = [*(stage.code for stage in self._stages), *self._inner.values()]
        return (runner for code in codes if code for runner in code.runners())

    def placed(self, arguments: Sequence[Value], backends: dict[Node, str]) -> list[Value]:
        new = dict(zip(self._graph.arguments, arguments, strict=True))
        for code, reads, writes, host_nodes in self._stages:
            if code:
                made = code.placed([new[value] for value in reads], backends)
                new.update(zip(writes, made, strict=True))
            for node in host_nodes:
                operands = [new.get(value, value) for value in node.inputs]
                copy = Node(node.op, operands, [value.type for value in node.outputs])
                copy.origin, backends[copy] = node.origin, HOST
                new.update(zip(node.outputs, copy.outputs, strict=True))
        return [new.get(value, value) for value in self._graph.results]


def _symbols(node: Node) -> frozenset[Symbol]:
    inner = (inner for body in bodies(node) for inner in all_nodes(body))
    return symbols_of(dim for each in (node, *inner) for dim in mentioned(each))


def _stage_numbers(graph: Graph) -> dict[Node, int]:
    """A host node runs after the earliest stage that it can, and any other node in the latest."""
    definer: dict[Symbol, Node | None] = dict.fromkeys(
        symbols_of(dim for value in graph.arguments for dim in value.shape)
    )
    earliest: dict[Node, int] = {}
    for node in graph.nodes:
        is_host, symbols = isinstance(node.op, HostOp), _symbols(node)
        sources = [value.node for value in node.inputs] + [definer.get(s) for s in symbols]
        # Host nodes follow one another within a stage, but code waits for the next.
        earliest[node] = max(
            (earliest[s] + (isinstance(s.op, HostOp) and not is_host) for s in sources if s),
            default=0,
        )
        if is_host:
            definer.update({symbol: node for symbol in symbols if symbol not in definer})
    last = max(number + isinstance(node.op, HostOp) for node, number in earliest.items())
    latest: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        readers = (reader for value in node.outputs for reader in graph.readers.get(value, ()))
        needed = min((latest[reader] for reader in readers), default=last)
        latest[node] = earliest[node] if isinstance(node.op, HostOp) else needed
    return {node: latest[node] for node in graph.nodes}


def _uses(graph: Graph, stage_of: Mapping[Node, int]) -> Iterator[tuple[Value, bool, int]]:
    """Each reading of a value: whether it is by compiled code, and in which stage."""
    for node in graph.nodes:
        for value in node.inputs:
            yield value, not isinstance(node.op, HostOp), stage_of[node]
    for value in graph.results:
        yield value, False, 0


def _derived_from_constants(graph: Graph) -> set[Node]:
    derived: set[Node] = set()
    for node in graph.nodes:
        fixed = all(value.data is not None or value.node in derived for value in node.inputs)
        if fixed and not isinstance(node.op, HostOp):
            derived.add(node)
    return derived


@dataclasses.dataclass
class _Host:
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

    def execute(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        started, timed = time.perf_counter(), len(self.profile or ())
        op = map_parameters(node.op, Expr, lambda dim: substitute(dim, self.sizes))
        if not all(condition.holds(self.sizes) for condition in node.conditions):
            raise InputError(f"{_title(node)} cannot run on {[list(x.shape) for x in operands]}")
        results = list(map(as_plain, op.run(self, *map(_frozen, operands))))
        for value, array in zip(node.outputs, results, strict=False):
            bind_symbols(value.shape, array.shape, self.sizes)
        self._check(node, results)
        if self.profile is not None:
            nested = sum(kernel.seconds for kernel in self.profile[timed:])
            seconds = time.perf_counter() - started - nested
            self.profile.append(KernelProfile(HOST, op.name, node.origin, seconds))
        return results

    def _check(self, node: Node, results: Sequence[Array]) -> None:
        given = [(array.dtype, array.shape) for array in results]
        with suppress(KeyError):
            numbers = evaluator(self.sizes)
            if given == [(value.dtype, numbers.shape(value.shape)) for value in node.outputs]:
                return
        expected = [str(value.type.stored) for value in node.outputs]
        gave = [f"{dtype}{list(shape)}" for dtype, shape in given]
        raise ModelError(f"{_title(node)} should give {expected}, but gave {gave}")


def _frozen(array: Array) -> Array:
    """A view through which a user's function cannot change the caller's input or a weight."""
    view = array.view()
    view.flags.writeable = False
    return view


def _title(node: Node) -> str:
    return f"the layer {node.origin[-1].name!r}" if node.origin else node.op.name
