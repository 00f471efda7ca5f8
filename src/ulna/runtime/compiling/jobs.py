"""One compilation, described so that this process or a child can do it."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING, NamedTuple

from ulna.errors import UndecidedError
from ulna.limits import bounded
from ulna.runtime.compiling.graphs import (
    LazyGraph,
    ModelGraph,
    reclaim_memory,
    release_graphs,
    weight_bytes,
)
from ulna.runtime.context import Context
from ulna.runtime.program import Program, SymbolValues

if TYPE_CHECKING:
    from ulna.ir.graph import Graph

# From this many bytes of weights on, the packed ones wait on disk until the compilation ends.
SPILLED_FROM = 64 << 20
# Packing seldom makes weights more than this many times as large.
_GREATEST_GROWTH = 16


class Job(NamedTuple):
    """`graph`, specialized for `values` or with None generic. `key` names it in the cache."""

    graph: LazyGraph
    values: SymbolValues | None
    key: str | None

    def compile(self, context: Context) -> Program | Graph:
        """The program; or, if an operator decomposes into a host operator, the lowered graph."""
        from ulna.memory.spill import spilling
        from ulna.runtime.compiling.compiler import compile_program, lower
        from ulna.runtime.compiling.contents import has_host_nodes

        with bounded("compiling the model"):
            lowered = lower(self.graph(), self.values, context)
            if not has_host_nodes(lowered.graph):
                size = weight_bytes(lowered.graph)
                folder = context.cache.folder if self.key and size >= SPILLED_FROM else None
                with spilling(folder, size * _GREATEST_GROWTH) if folder else nullcontext():
                    return compile_program(lowered, context)
        if self.values is None:
            raise UndecidedError("an operator decomposes into a host operator")
        return lowered.graph

    def store(self, compiled: Program | Graph, context: Context) -> bool:
        """A backend's failure may not happen again, so what came of one is not cached."""
        # A whole model's graph has no other part that is still to be compiled.
        if isinstance(self.graph, ModelGraph) and release_graphs():
            reclaim_memory()
        is_sound = isinstance(compiled, Program) and not compiled.had_failure
        return is_sound and context.cache.store(self.key, compiled)
