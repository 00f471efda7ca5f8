"""The graphs that a model compiles. They are read again when needed, so that weights are freed."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from ulna.errors import InputError
from ulna.limits import bounded
from ulna.runtime.collector import collecting_seldom
from ulna.runtime.context import Context
from ulna.runtime.identity import file_digest
from ulna.runtime.signature import Signature, StateInfo
from ulna.runtime.sources import Source

if TYPE_CHECKING:
    from ulna.ir.graph import Graph
    from ulna.runtime.stages import Cut, HostStep
    from ulna.runtime.variants import Outline

# Nodes and their values refer to each other, so only the collector frees a graph. For this many
# bytes of weights, that is worth asking for.
_WORTH_COLLECTING = 4 << 20


class Graphs:
    """What has been read is kept until `forget`.

    `external` is what the files beside the model must still be, for it to be read again.
    """

    def __init__(self, source: Source, context: Context) -> None:
        self._source, self._context = source, context
        self._whole: Graph | None = None
        self._parts: list[Graph] = []
        self.external: Mapping[str, str | None] = {}

    def whole(self) -> Graph:
        from ulna.runtime.selection import select

        if (graph := self._whole) is None:
            if not self.have_external(self.external):
                raise InputError(f"{list(self.external)} changed since the model was loaded")
            with collecting_seldom(), bounded("reading the model"):
                graph = self._whole = select(self._source.read(), self._context.settings)
        return graph

    def part(self, stage: int) -> Graph:
        from ulna.runtime.cutting import cut

        parts = self._parts = self._parts or cut(self.whole())[1]
        return parts[stage]

    def dispatch_step(self) -> HostStep:
        from ulna.runtime.cutting import cut, only_dispatch

        graph = self.whole()
        step = only_dispatch(cut(graph)[0], len(graph.inputs))
        assert step is not None
        return step

    def describe(self) -> Signature:
        from ulna.runtime.contents import has_host_nodes
        from ulna.runtime.cutting import cut, only_dispatch, outline
        from ulna.runtime.diagnostics import inputs_by_layer

        graph = self.whole()
        structure: Outline | Cut | None
        if has_host_nodes(graph):
            stages, self._parts = cut(graph)
            structure = None if only_dispatch(stages, len(graph.inputs)) else stages
        else:
            structure = outline(graph)
        return Signature(
            {name: value.type for name, value in graph.inputs.items()},
            {name: value.type for name, value in graph.outputs.items()},
            # A copy, since the array may be a view that keeps the whole file in memory.
            tuple(StateInfo(s.name, s.current.type, s.initial.copy()) for s in graph.states),
            graph.layers,
            graph.default_shapes,
            graph.metadata,
            structure,
            self._digests(graph.metadata.get("external_files", ())),
            inputs_by_layer(graph),
        )

    def forget(self) -> None:
        graph = self._whole
        # A graph that another reading might not give again has to stay.
        if graph and self._source.can_be_read_again and graph.cacheable:
            weights = sum(value.data.nbytes for value in graph.readers if value.data is not None)
            self._whole, self._parts, graph = None, [], None
            if weights >= _WORTH_COLLECTING:
                gc.collect()

    def have_external(self, digests: Mapping[str, str | None]) -> bool:
        return self._digests(digests) == digests

    def _digests(self, names: Iterable[str]) -> dict[str, str | None]:
        """Those of files that are named from the model's folder."""
        path, cache = self._source.path, self._context.cache
        return {name: file_digest(path.parent / name, cache) if path else None for name in names}
