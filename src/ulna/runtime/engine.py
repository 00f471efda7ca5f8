"""The part of a model that its clones share: the signature, and the code."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from ulna.backends.interface import Sizes
from ulna.ir.dims import Symbol, is_static
from ulna.ir.nodes import Layer, Value
from ulna.ir.types import Array, TensorType
from ulna.runtime.arguments import SizesClashError, checked_sizes
from ulna.runtime.context import Context
from ulna.runtime.executable import HOST, Executable
from ulna.runtime.graphs import Graphs
from ulna.runtime.identity import build_key
from ulna.runtime.program import Assignment
from ulna.runtime.runner import Runner
from ulna.runtime.settings import Settings
from ulna.runtime.signature import Signature
from ulna.runtime.sizes import bind_symbols
from ulna.runtime.sources import ApartSource, Source
from ulna.runtime.variants import Outline, Variants

if TYPE_CHECKING:
    from ulna.ir.graph import Graph
    from ulna.ir.nodes import Node

_REMEMBERED_SHAPES = 256
ONLY_EXPECTED = "only expected: the model's structure is not known before a run"


class Placement(NamedTuple):
    """Where a layer of the file runs. `reason` is why the preferred backends declined it."""

    name: str
    operator: str
    backend: str
    reason: str | None


class PlacedGraph(NamedTuple):
    """The graph as the backends got it. A node that the runtime runs itself is on "host"."""

    graph: Graph
    backends: Mapping[Node, str]


class Exposed(NamedTuple):
    """Code that gives each output of each layer, and then the graph's own results."""

    code: Executable
    tensors: list[tuple[Layer, int, TensorType]]


class _ApartSizes(dict[Symbol, int]):
    """Sizes in the symbols of `Engine.apart`."""


class Engine:
    def __init__(self, source: Source, settings: Settings, context: Context | None = None) -> None:
        self.source, self.context = source, context or Context(settings)
        self.graphs = graphs = Graphs(source, self.context)
        self._sizes: dict[tuple[tuple[int, ...], ...], dict[Symbol, int]] = {}
        cache = self.context.cache
        build = build_key(self.context) if cache.folder else None
        digest = build and source.digest(cache)
        key = digest and f"{digest} {build}"
        signature: Signature | None = cache.load(key)
        if signature is None or not graphs.have_external(signature.external):
            signature = graphs.describe()
            key = key if graphs.whole().cacheable else None
            cache.store(key, signature)
        self.signature, graphs.external = signature, signature.external
        self.code = self._executable(key and f"{key} {signature.external}")
        # If not all could be compiled, the first run is about to need the graph.
        if self.code.prepare(self._default_sizes()):
            graphs.forget()

    def _executable(self, key: str | None) -> Executable:
        structure = self.signature.structure
        if isinstance(structure, Outline):
            return Variants(self.graphs.whole, structure, self.context, key)
        if structure is None:
            from ulna.runtime.dispatch import Dispatcher

            return Dispatcher(self.graphs.dispatch_step, self.context, key)
        from ulna.runtime.stages import Stages

        return Stages(structure, self.graphs.part, self.context, key)

    def _default_sizes(self) -> dict[Symbol, int]:
        sizes: dict[Symbol, int] = {}
        for name, type in self.signature.inputs.items():
            default = self.signature.default_shapes.get(name, ())
            # Converters store 1 for a length or an image's side that they were not told.
            later = zip(type.shape[1:], default[1:], strict=False)
            if not any(size == 1 and not isinstance(dim, int) for dim, size in later):
                bind_symbols(type.shape, default, sizes)
        return sizes

    def sizes(self, inputs: Sequence[Array]) -> Sizes:
        """The values that the inputs' shapes give the symbols; an error if they do not fit."""
        shapes = tuple([array.shape for array in inputs])
        if (sizes := self._sizes.get(shapes)) is None:
            # A vector stands for an input that may have any rank.
            unranked = self.signature.metadata.get("unranked_inputs", ())
            named = zip(self.signature.inputs, inputs, strict=True)
            arrays = [array.reshape(-1) if name in unranked else array for name, array in named]
            try:
                sizes = checked_sizes(self.signature.inputs, arrays)
            except SizesClashError:
                if self.signature.metadata.get("format") != "onnx":
                    raise
                sizes = _ApartSizes(self.apart.sizes(inputs))
            if len(self._sizes) >= _REMEMBERED_SHAPES:
                self._sizes.clear()
            self._sizes[shapes] = sizes
        return sizes

    def with_state(self, sizes: Sizes, state: Sequence[Array]) -> Sizes:
        """`sizes`, and those of any state that changes its shape."""
        if not self.state_varies:
            return sizes
        more = {**sizes}
        for info, array in zip(self.signature.states, state, strict=True):
            bind_symbols(info.type.shape, array.shape, more)
        return more

    @cached_property
    def state_varies(self) -> bool:
        return not all(is_static(state.type.shape) for state in self.signature.states)

    @cached_property
    def apart(self) -> Engine:
        """The same model, for inputs whose axes differ in size though the file names them alike."""
        return Engine(ApartSource(self.source), self.context.settings, self.context)

    def serving(self, sizes: Sizes) -> Engine:
        """The engine whose code runs at what `sizes` gave."""
        return self.apart if isinstance(sizes, _ApartSizes) else self

    def runners(self) -> list[Runner]:
        runners = list(self.code.runners())
        self.graphs.forget()
        return runners

    def placement(self) -> list[Placement]:
        """A layer that left no node of its own is where the nearest layer before it is."""
        found: dict[int, Assignment] = {}
        for runner in self.runners():
            for index, assignment in runner.program.assignments.items():
                both = (found.get(index, assignment), assignment)
                found[index] = max(both, key=lambda each: self.context.rank(each.backend))
        backend = found[min(found)].backend if found else self.context.settings.backends[0]
        is_guess = not found and self.signature.structure is None and len(self.context.backends) > 1
        remark = ONLY_EXPECTED if is_guess else None
        placements = []
        for layer in self.signature.layers:
            backend, reason = found.get(layer.index, (backend, remark))
            placements.append(Placement(layer.name, layer.operator, backend, reason))
        return placements

    def placed_graph(self) -> PlacedGraph:
        from ulna.ir.graph import Graph, State

        signature = self.signature
        declared = [*signature.inputs.values(), *(state.type for state in signature.states)]
        arguments = [Value(type.stored) for type in declared]
        backends: dict[Node, str] = {}
        results = self.code.placed(arguments, backends)
        self.graphs.forget()
        inputs, outputs = len(signature.inputs), len(signature.outputs)
        states = zip(signature.states, arguments[inputs:], results[outputs:], strict=True)
        graph = Graph(
            dict(zip(signature.inputs, arguments, strict=False)),
            dict(zip(signature.outputs, results, strict=False)),
            tuple(State(info.name, now, after, info.initial) for info, now, after in states),
            tuple(node.outputs[0] for node, backend in backends.items() if backend == HOST),
            signature.layers,
        )
        return PlacedGraph(graph, backends)

    @cached_property
    def exposed(self) -> Exposed:
        from ulna.runtime.stages import executable

        graph = self.graphs.whole()
        self.graphs.forget()
        tensors = [
            (layer, slot, graph.tensors[name])
            for layer in graph.layers
            for slot, name in enumerate(layer.outputs)
            if name in graph.tensors
        ]
        results = [*(value for _, _, value in tensors), *graph.outputs.values()]
        graph = dataclasses.replace(graph, outputs={str(n): v for n, v in enumerate(results)})
        return Exposed(
            executable(graph, self.context, None),
            [(layer, slot, value.type) for layer, slot, value in tensors],
        )
