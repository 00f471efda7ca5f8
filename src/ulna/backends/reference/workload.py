"""Running a graph on NumPy."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ulna.backends.interface import KernelTime, Sizes, Workload
from ulna.ir.graph import Graph
from ulna.ir.rewrite import specialize
from ulna.ir.types import Array
from ulna.ops.evaluation import evaluate, evaluate_node


class ReferenceWorkload(Workload):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def run(self, arguments: Sequence[Array], results: Sequence[Array], sizes: Sizes) -> None:
        for result, array in zip(results, evaluate(self._at(sizes), arguments), strict=True):
            result[...] = array

    def profile(
        self, arguments: Sequence[Array], results: Sequence[Array], sizes: Sizes
    ) -> Sequence[KernelTime]:
        graph, kernels = self._at(sizes), []
        arrays = dict(zip(graph.arguments, arguments, strict=True))
        for node in graph.nodes:
            operands = [arrays[v] if v.data is None else v.data for v in node.inputs]
            started = time.perf_counter()
            arrays.update(zip(node.outputs, evaluate_node(node, operands), strict=True))
            kernels.append(KernelTime(node.op.name, node.origin, time.perf_counter() - started))
        for result, value in zip(results, graph.results, strict=True):
            result[...] = arrays.get(value, value.data)
        return kernels

    def _at(self, sizes: Sizes) -> Graph:
        return specialize(self.graph, sizes) if sizes else self.graph
