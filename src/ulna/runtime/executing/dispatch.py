"""Running a `Dispatch`, whose graph is translated from the file only when a run has its operands.

Most choices depend only on the operands' shapes and on selectors: small operands, such as a sample
rate. Such a choice is remembered, also in the cache, so a later process need not parse the file.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from ulna.errors import UnsupportedError
from ulna.ir.dims import Symbol
from ulna.ir.sizes import bind_symbols
from ulna.ir.types import Array, DType
from ulna.runtime.compiling.graphs import DerivedGraph, HeldGraph, LazyGraph, building
from ulna.runtime.context import Context
from ulna.runtime.executing.executable import Direct, Executable, Unit
from ulna.runtime.program import Outline

if TYPE_CHECKING:
    from ulna.ir.graph import Graph
    from ulna.ops.host import Dispatch, Host

MakeExecutable: TypeAlias = Callable[[Unit, Context], Executable]

MOST_GRAPHS, MOST_SHAPES = 32, 4096


class _Decision(NamedTuple):
    """Operands of these `layouts`, with these bytes at the positions of `selectors`, get a graph.

    `selectors` is None if the choice looked at more than that, and so must be made in each run.
    """

    layouts: tuple[tuple[tuple[int, ...], DType], ...]
    selectors: dict[int, bytes] | None
    graph_key: str
    outline: Outline

    def holds_for(self, operands: Sequence[Array]) -> bool:
        selectors = self.selectors
        return selectors is not None and all(
            operands[n].tobytes() == selectors[n] for n in selectors
        )


class _Chosen(NamedTuple):
    decision: _Decision
    code: Executable
    sizes: dict[Symbol, int]


class Dispatcher:
    """For the step numbered `step` in the host program of `unit`."""

    def __init__(self, unit: Unit, step: int, context: Context, make: MakeExecutable) -> None:
        self._unit, self._step, self._context, self._make = unit, step, context, make
        # Once the operator has been needed, its graph is kept, so that the file is parsed once.
        self._graph: Graph | None = None
        self._code: dict[str, tuple[Outline, Executable]] = {}
        self._by_shapes: dict[object, _Chosen] = {}
        self._latest: _Chosen | None = None

    def keep_graph_if_built(self) -> None:
        self._graph = self._graph or self._unit.graph.if_built()

    def operator(self) -> Dispatch:
        self._graph = self._graph or self._unit.graph()
        return _operator(self._graph, self._step)

    def choose(self, host: Host, operands: Sequence[Array]) -> tuple[Executable, dict[Symbol, int]]:
        """The code for `operands`, and the sizes that they give its symbols."""
        shapes = tuple([array.shape for array in operands])
        chosen = self._by_shapes.get(shapes)
        if chosen is None or not chosen.decision.holds_for(operands):
            decide = partial(self._decide, host, operands)
            # Choosing again among known graphs is part of a run, and too frequent to shield.
            chosen = building(decide) if chosen is None or self._graph is None else decide()
            if len(self._by_shapes) >= MOST_SHAPES:
                self._by_shapes.clear()
            self._by_shapes[shapes] = chosen
        self._latest = chosen
        return chosen.code, chosen.sizes

    def direct(self, operands: Sequence[Array]) -> Direct | None:
        chosen = self._by_shapes.get(tuple([array.shape for array in operands]))
        if chosen is None or not chosen.decision.holds_for(operands):
            return None
        inner = chosen.code.direct(operands, chosen.sizes)
        return inner and Direct(inner.entry, (*(chosen.decision.selectors or ()), *inner.selectors))

    def latest(self) -> Executable | None:
        """The code of the latest run. Before any, that of an earlier process stands for it."""
        if self._latest is None and (decision := self._context.cache.load(self._key("latest"))):
            self._latest = self._adopt(decision, None)
        return self._latest.code if self._latest else None

    def _key(self, detail: object) -> str | None:
        return self._unit.subkey(f"step {self._step} {detail}")

    def _decide(self, host: Host, operands: Sequence[Array]) -> _Chosen:
        cache, layouts = self._context.cache, tuple((x.shape, x.dtype) for x in operands)
        decision: _Decision | None = None if self._graph else cache.load(self._key(layouts))
        if decision and decision.holds_for(operands):
            return self._adopt(decision, None)
        from ulna.runtime.compiling.host_partition import outline

        choice = self.operator().choose(host, operands)
        positions, known = choice.settings, self._code.get(choice.key)
        selectors = None if positions is None else {n: operands[n].tobytes() for n in positions}
        decision = _Decision(
            layouts, selectors, choice.key, known[0] if known else outline(choice.graph)
        )
        if known is None and selectors is not None:
            for key in (self._key(layouts), self._key("latest")):
                cache.store(key, decision)
        return self._adopt(decision, choice.graph)

    def _adopt(self, decision: _Decision, built: Graph | None) -> _Chosen:
        if (known := self._code.get(decision.graph_key)) is None:
            graph: LazyGraph
            if built and (decision.selectors is None or self._unit.graph.file is None):
                graph = HeldGraph(built)
            else:
                graph = derived = DerivedGraph(
                    self._unit.graph, _chosen_graph, self._step, decision
                )
                derived.built = built
            unit = Unit(graph, decision.outline, self._key(decision.graph_key))
            known = decision.outline, self._make(unit, self._context)
            if len(self._code) >= MOST_GRAPHS:
                self._code, self._by_shapes = dict([*self._code.items()][1:]), {}
                self._context.fast_paths.clear()
            self._code[decision.graph_key] = known
        sizes = bind_symbols(known[0].argument_shapes, [shape for shape, _ in decision.layouts])
        return _Chosen(decision, known[1], sizes)


def _operator(graph: Graph, step: int) -> Dispatch:
    from ulna.runtime.compiling.host_partition import partition_at_host_nodes

    return partition_at_host_nodes(graph).dispatches[step]


def _chosen_graph(graph: Graph, step: int, decision: _Decision) -> Graph:
    """Make a remembered choice again. It reads only shapes and selectors, so it needs no host."""
    operands = [np.broadcast_to(np.zeros((), dtype), shape) for shape, dtype in decision.layouts]
    for n, elements in (decision.selectors or {}).items():
        operands[n] = np.frombuffer(elements, operands[n].dtype).reshape(operands[n].shape)
    choice = _operator(graph, step).choose(None, operands)  # type: ignore[arg-type]
    # Code for another graph must not be stored under this one's key.
    if choice.key != decision.graph_key:
        raise UnsupportedError("the model's structure differs from the cache's; clear the cache")
    return choice.graph
