"""One subgraph, serialized as a TOSA file and run by the worker."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.backends.interface import Sizes, Workload
from ulna.backends.tosa.worker import Worker
from ulna.errors import InputError, UnsupportedError
from ulna.ir.graph import Graph
from ulna.ir.types import INT32, INT64, Array
from ulna.ops.elementwise import cast
from ulna.ops.evaluation import evaluate
from ulna.tosa.mapping import map_graph, refusals
from ulna.tosa.serialize import serialize


def mapped_exactly(graph: Graph) -> Graph:
    """`graph` in TOSA's operators, or an `UnsupportedError` if any integer result could differ."""
    mapped = map_graph(graph, exact=True)
    for _, reason in refusals(mapped):
        raise UnsupportedError(reason)
    return mapped


class TosaWorkload(Workload):
    def __init__(self, graph: Graph, worker: Worker) -> None:
        # The reference model rejects a graph with an unused input.
        read = {*graph.readers, *graph.results}
        self._read = [n for n, value in enumerate(graph.arguments) if value in read]
        inputs = {f"input_{n}": graph.arguments[n] for n in self._read}
        # It cannot return int48 either. This cast is refused unless the values fit.
        results = (cast(v, INT32) if v.dtype == INT64 else v for v in graph.results)
        mapped = mapped_exactly(Graph(inputs, {f"output_{n}": v for n, v in enumerate(results)}))
        self._file, self._worker = serialize(mapped)[0], worker
        self._graph = graph
        self._dtypes = [value.dtype for value in mapped.results]

    def run(self, arguments: Sequence[Array], results: Sequence[Array], sizes: Sizes) -> None:
        try:
            outputs = self._worker.run(self._file, [arguments[n].tobytes() for n in self._read])
        except InputError:
            # TOSA's reference model does not say where a bad index is, but NumPy's evaluation does.
            evaluate(self._graph, arguments)
            raise
        for result, data, dtype in zip(results, outputs, self._dtypes, strict=True):
            # An unsigned result comes back as its own bytes, and a 64-bit one as int32.
            stored = result.dtype if dtype.itemsize == result.itemsize else dtype
            result[...] = np.frombuffer(data, stored).reshape(result.shape)
