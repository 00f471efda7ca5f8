"""A compiled model."""

from __future__ import annotations

import numpy as np

from ulna.backends.interface import Backend
from ulna.ir.dims import static
from ulna.ir.graph import Graph
from ulna.ir.types import Array
from ulna.passes.pipeline import optimize


class Model:
    def __init__(self, graph: Graph, backend: Backend) -> None:
        self._graph = optimize(graph, backend.options, lambda n: backend.declines(n) is None)
        self._workload = backend.compile(self._graph)
        self._state = [state.initial for state in graph.states]

    def run(self, *arrays: Array) -> dict[str, Array]:
        results = [np.empty(static(value.shape), value.dtype) for value in self._graph.results]
        self._workload.run([*(np.array(x, order="C") for x in arrays), *self._state], results, {})
        self._state = results[len(self._graph.outputs) :]
        return dict(zip(self._graph.outputs, results, strict=False))
