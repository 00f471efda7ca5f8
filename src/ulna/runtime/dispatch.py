"""A model that is one `Dispatch`: once its graph is chosen, it runs as if that were the model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

from ulna.backends.interface import Sizes
from ulna.ir.dims import Symbol
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value
from ulna.ir.types import Array
from ulna.ops.host import Choice, Dispatch
from ulna.runtime.context import Context
from ulna.runtime.executable import HOST, Executable, Settled
from ulna.runtime.runner import Allocate, KernelProfile, Runner, allocate_fresh
from ulna.runtime.sizes import bind_symbols
from ulna.runtime.stages import Cut, HostStep, RunHost, executable


def only_dispatch(cut: Cut, arguments: int) -> HostStep | None:
    """The one step of `cut`, if it is a `Dispatch` from all the arguments to all the results."""
    if len(cut.stages) != 1 or cut.stages[0].writes or len(cut.stages[0].steps) != 1:
        return None
    (step,) = cut.stages[0].steps
    if not all(isinstance(slot, int) for slot in step.reads + cut.results):
        return None
    whole = step.reads == tuple(range(arguments)) and step.writes == cut.results
    return step if whole and isinstance(step.op, Dispatch) else None


class Dispatcher(Executable):
    def __init__(self, step: HostStep, context: Context, key: str | None) -> None:
        assert isinstance(step.op, Dispatch)
        self._step, self._choose, self._context, self._key = step, step.op.choose, context, key
        self._compiled: WeakKeyDictionary[Graph, Executable] = WeakKeyDictionary()
        self._latest: Executable | None = None
        self._has_settings = False

    def _chosen(self, arguments: Sequence[Array]) -> tuple[Choice, Executable, Sizes]:
        choice = self._choose(RunHost(self._context, self._compiled, {}, None), arguments)
        if (code := self._compiled.get(choice.graph)) is None:
            # A copy, since a compilation that held the graph itself would keep it alive for ever.
            graph = dataclasses.replace(choice.graph)
            key = self._key and f"{self._key} {choice.key}"
            code = self._compiled[choice.graph] = executable(graph, self._context, key)
        sizes: dict[Symbol, int] = {}
        for value, array in zip(choice.graph.arguments, arguments, strict=True):
            bind_symbols(value.shape, array.shape, sizes)
        self._latest, self._has_settings = code, choice.settings is not None
        return choice, code, sizes

    def run(
        self,
        arguments: Sequence[Array],
        sizes: Sizes,
        allocate: Allocate = allocate_fresh,
        profile: list[KernelProfile] | None = None,
    ) -> list[Array]:
        _, code, sizes = self._chosen(arguments)
        return code.run(arguments, sizes, allocate, profile)

    def settled(self, arguments: Sequence[Array], sizes: Sizes) -> Settled | None:
        # A choice that looks at more than settings is too costly to make a second time.
        if not self._has_settings:
            return None
        choice, code, sizes = self._chosen(arguments)
        inner = code.settled(arguments, sizes)
        if inner is None or choice.settings is None:
            return None
        return Settled(inner.runner, choice.settings)

    def prepare(self, sizes: Sizes) -> bool:
        """Nothing can be compiled before a run has chosen."""
        return False

    def runners(self) -> Iterator[Runner]:
        return self._latest.runners() if self._latest else iter(())

    def placed(self, arguments: Sequence[Value], backends: dict[Node, str]) -> list[Value]:
        if self._latest:
            return self._latest.placed(arguments, backends)
        node = Node(self._step.op, arguments, self._step.types)
        node.origin, backends[node] = self._step.origin, HOST
        return list(node.outputs)
