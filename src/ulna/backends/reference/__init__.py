"""The reference backend: each primitive's NumPy definition, run one node at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ulna.backends.interface import Backend, Workload
from ulna.ir.dims import Symbol
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node
from ulna.ir.rewrite import specialize
from ulna.ir.types import Array
from ulna.ops.evaluation import evaluate


class ReferenceWorkload(Workload):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def run(
        self, arguments: Sequence[Array], results: Sequence[Array], sizes: Mapping[Symbol, int]
    ) -> None:
        graph = specialize(self.graph, sizes) if sizes else self.graph
        for result, array in zip(results, evaluate(graph, arguments), strict=True):
            result[...] = array


class ReferenceBackend(Backend):
    name = "reference"

    def declines(self, node: Node) -> str | None:
        return None if node.op.is_primitive else "it is not a primitive"

    def compile(self, graph: Graph) -> Workload:
        return ReferenceWorkload(graph)
