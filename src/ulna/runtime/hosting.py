"""Running one host operator. A model whose only cuts are for sizes never imports this."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

from ulna.errors import InputError, ModelError
from ulna.ir.dims import Expr, Symbol, as_atom, substitute
from ulna.ir.graph import Graph
from ulna.ir.rewrite import map_parameters
from ulna.ir.types import Array
from ulna.memory.external import as_plain
from ulna.ops.host import Dispatch
from ulna.runtime.context import Context
from ulna.runtime.executable import HOST, Executable
from ulna.runtime.runner import KernelProfile
from ulna.runtime.sizes import bind_symbols, define, evaluator, sizes_from
from ulna.runtime.stages import HostStep, executable


@dataclasses.dataclass
class RunHost:
    """What host operators are offered during one run."""

    context: Context
    compiled: WeakKeyDictionary[Graph, Executable]
    sizes: dict[Symbol, int]
    profile: list[KernelProfile] | None

    def run(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        arrays = list(map(as_plain, arguments))
        sizes = self.sizes | sizes_from(graph.arguments, arrays)
        return self.code_for(graph).run(arrays, sizes, profile=self.profile)

    def code_for(self, graph: Graph, key: str | None = None) -> Executable:
        if (code := self.compiled.get(graph)) is None:
            # A copy, since a compilation that held `graph` itself would keep it alive for ever.
            code = self.compiled[graph] = executable(dataclasses.replace(graph), self.context, key)
        return code

    def define(self, symbol: Expr, size: int) -> None:
        atom = as_atom(symbol)
        assert isinstance(atom, Symbol)
        define(atom, int(size), self.sizes)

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
