"""The graphs that a model compiles. They are read again when needed, so that weights are freed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from ulna.errors import InputError
from ulna.runtime.context import Context
from ulna.runtime.identity import file_digest
from ulna.runtime.signature import Signature, StateInfo
from ulna.runtime.sources import Source

if TYPE_CHECKING:
    from ulna.ir.graph import Graph
    from ulna.runtime.stages import Cut
    from ulna.runtime.variants import Outline


class Graphs:
    """`external` is what the files beside the model must still be, to be read again."""

    def __init__(self, source: Source, context: Context) -> None:
        self._source, self._context = source, context
        self._whole: Graph | None = None
        self._parts: list[Graph] = []
        self.external: Mapping[str, str | None] = {}

    def whole(self) -> Graph:
        from ulna.runtime.selection import select

        if (graph := self._whole) is not None:
            return graph
        if not self.have_external(self.external):
            raise InputError(f"{list(self.external)} changed since the model was loaded")
        return select(self._source.read(), self._context.settings)

    def part(self, stage: int) -> Graph:
        from ulna.runtime.cutting import cut

        return (self._parts or cut(self.whole())[1])[stage]

    def describe(self) -> Signature:
        """Read the model, and keep it until `forget`."""
        from ulna.runtime.conditions import has_host_nodes
        from ulna.runtime.cutting import cut, outline

        graph = self._whole = self.whole()
        structure: Outline | Cut
        structure, self._parts = cut(graph) if has_host_nodes(graph) else (outline(graph), [])
        return Signature(
            {name: value.type for name, value in graph.inputs.items()},
            {name: value.type for name, value in graph.outputs.items()},
            # A copy, since the array may be a view that keeps the whole file in memory.
            tuple(StateInfo(s.name, s.current.type, s.initial.copy()) for s in graph.states),
            graph.layers,
            graph.default_shapes,
            {name: item for name, item in graph.metadata.items() if not callable(item)},
            structure,
            self._digests(graph.metadata.get("external_files", ())),
        )

    def forget(self) -> None:
        if self._source.can_be_read_again:
            self._whole, self._parts = None, []

    def have_external(self, digests: Mapping[str, str | None]) -> bool:
        return self._digests(digests) == digests

    def _digests(self, names: Iterable[str]) -> dict[str, str | None]:
        """Those of files that are named from the model's folder."""
        path, cache = self._source.path, self._context.cache
        return {name: file_digest(path.parent / name, cache) if path else None for name in names}
