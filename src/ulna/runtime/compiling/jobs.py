"""One compilation, described so that this process or a child can do it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ulna.errors import UndecidedError
from ulna.limits import bounded
from ulna.runtime.compiling.graphs import LazyGraph
from ulna.runtime.context import Context
from ulna.runtime.program import Program, SymbolValues

if TYPE_CHECKING:
    from ulna.ir.graph import Graph


class Job(NamedTuple):
    """`graph`, specialized for `values` or with None generic. `key` names it in the cache."""

    graph: LazyGraph
    values: SymbolValues | None
    key: str | None

    def compile(self, context: Context) -> Program | Graph:
        """The program; or, if an operator decomposes into a host operator, the lowered graph."""
        from ulna.runtime.compiling.compiler import compile_program, lower
        from ulna.runtime.compiling.contents import has_host_nodes

        with bounded("compiling the model"):
            lowered = lower(self.graph(), self.values, context)
            if not has_host_nodes(lowered.graph):
                return compile_program(lowered, context)
        if self.values is None:
            raise UndecidedError("an operator decomposes into a host operator")
        return lowered.graph

    def store(self, compiled: Program | Graph, context: Context) -> bool:
        """A backend's failure may not happen again, so what came of one is not cached."""
        is_sound = isinstance(compiled, Program) and not compiled.had_failure
        return is_sound and context.cache.store(self.key, compiled)
