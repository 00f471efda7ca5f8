"""The reference backend: each primitive's NumPy definition, run one node at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ulna.backends.interface import Backend, Capabilities, Workload

if TYPE_CHECKING:
    from ulna.ir.graph import Graph
    from ulna.ir.nodes import Node


class ReferenceBackend(Backend):
    name = "reference"
    capabilities = Capabilities(cacheable=False)

    def declines(self, node: Node) -> str | None:
        return None if node.op.is_primitive else "it is not a primitive"

    def compile(self, graph: Graph) -> Workload:
        # Most models only name this backend as a fallback, and need not import the operators.
        from ulna.backends.reference.workload import ReferenceWorkload

        return ReferenceWorkload(graph)
