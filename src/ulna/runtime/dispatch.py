"""A model that is one `Dispatch`: once its graph is chosen, it runs as if that were the model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ulna.backends.interface import Sizes
from ulna.ir.nodes import Node, Value
from ulna.ir.types import Array
from ulna.runtime.context import Context
from ulna.runtime.executable import HOST, Executable, Settled
from ulna.runtime.program import Program
from ulna.runtime.runner import Allocate, KernelProfile, Runner, allocate_fresh
from ulna.runtime.sizes import sizes_from
from ulna.runtime.variants import Variants

if TYPE_CHECKING:
    from ulna.ir.graph import Graph
    from ulna.ops.host import Choice
    from ulna.runtime.stages import HostStep


class _Usual(NamedTuple):
    """What a first run came to, for arguments of these shapes, and with these settings' bytes."""

    shapes: list[tuple[int, ...]]
    settings: dict[int, bytes]
    program: Program

    def fits(self, arguments: Sequence[Array]) -> bool:
        same = (arguments[n].tobytes() == elements for n, elements in self.settings.items())
        return [array.shape for array in arguments] == self.shapes and all(same)


class Dispatcher(Executable):
    """`step` reads the model. Runs like an earlier process's first are served without that."""

    def __init__(self, step: Callable[[], HostStep], context: Context, key: str | None) -> None:
        self._step, self._context, self._key = cache(step), context, key
        self._compiled: WeakKeyDictionary[Graph, Executable] = WeakKeyDictionary()
        self._latest: Executable | None = None
        self._has_settings = False
        self._usual: tuple[_Usual, Runner] | None = None

    def _chosen(self, arguments: Sequence[Array]) -> tuple[Choice, Executable, Sizes]:
        from ulna.ops.host import Dispatch
        from ulna.runtime.hosting import RunHost

        op = self._step().op
        assert isinstance(op, Dispatch)
        host = RunHost(self._context, self._compiled, {}, None)
        choice = op.choose(host, arguments)
        code = host.code_for(choice.graph, self._key and f"{self._key} {choice.key}")
        self._latest, self._has_settings = code, choice.settings is not None
        return choice, code, sizes_from(choice.graph.arguments, arguments)

    def run(
        self,
        arguments: Sequence[Array],
        sizes: Sizes,
        allocate: Allocate = allocate_fresh,
        profile: list[KernelProfile] | None = None,
    ) -> list[Array]:
        is_first = self._latest is None and self._usual is None
        shapes = [array.shape for array in arguments]
        entry = f"{self._key} usually at {shapes}" if is_first and self._key else None
        if usual := self._context.cache.load(entry):
            self._usual = usual, Runner(usual.program, {})
        if self._usual and self._usual[0].fits(arguments):
            return self._usual[1].run(arguments, self._context, allocate, profile)
        choice, code, sizes = self._chosen(arguments)
        results = code.run(arguments, sizes, allocate, profile)
        if entry and choice.settings is not None and (program := _whole_program(code, sizes)):
            settings = {n: arguments[n].tobytes() for n in choice.settings}
            self._context.cache.store(entry, _Usual(shapes, settings, program))
            self._context.cache.store(f"{self._key} lately", entry)
        return results

    def settled(self, arguments: Sequence[Array], sizes: Sizes) -> Settled | None:
        if self._usual and self._usual[0].fits(arguments):
            return Settled(self._usual[1], tuple(self._usual[0].settings))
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
        if self._latest:
            return self._latest.runners()
        if self._usual:
            return iter(self._usual[1:])
        # Before any run, what an earlier process ran stands for all.
        load = self._context.cache.load
        earlier = load(load(self._key and f"{self._key} lately"))
        return iter([Runner(earlier.program, {})] if earlier else ())

    def placed(self, arguments: Sequence[Value], backends: dict[Node, str]) -> list[Value]:
        if self._latest is None and self._usual:
            usual, runner = self._usual
            alike = [np.zeros(*layout) for layout in runner.arguments]
            for n, elements in usual.settings.items():
                alike[n] = np.frombuffer(elements, alike[n].dtype).reshape(alike[n].shape)
            _, code, sizes = self._chosen(alike)
            code.prepare(sizes)
        if self._latest:
            return self._latest.placed(arguments, backends)
        step = self._step()
        node = Node(step.op, arguments, step.types)
        node.origin, backends[node] = step.origin, HOST
        return list(node.outputs)


def _whole_program(code: Executable, sizes: Sizes) -> Program | None:
    """The program that is all of `code` at `sizes`, if there is one and it is worth keeping."""
    runner = code.specialised(sizes) if isinstance(code, Variants) else None
    return runner.program if runner and not runner.program.had_failure else None
