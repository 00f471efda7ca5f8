"""What a backend is: it says which nodes it takes, and compiles graphs of them into workloads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from ulna.ir.dims import Symbol
    from ulna.ir.graph import Graph
    from ulna.ir.nodes import Node
    from ulna.ir.types import Array
    from ulna.options import Options


class Workload(ABC):
    """A compiled graph. It keeps nothing between runs, and any number of threads may run it."""

    @abstractmethod
    def run(
        self, arguments: Sequence[Array], results: Sequence[Array], sizes: Mapping[Symbol, int]
    ) -> None:
        """Fill `results`. All arrays are aligned, contiguous and of the graph's types.

        `sizes` gives each of the graph's symbols a value under which its conditions hold.
        """

    def close(self) -> None:  # noqa: B027
        """Free what the workload holds. It is not run again."""


class Backend(ABC):
    name: ClassVar[str]

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def declines(self, node: Node) -> str | None:
        """Why this backend cannot run `node`, or None if it can.

        Quantization is already lowered. A declined operator is decomposed, if it can be, and its
        parts are offered. The nodes of a control-flow body are offered one by one.
        """

    @abstractmethod
    def compile(self, graph: Graph) -> Workload:
        """A workload for a graph of nodes that were not declined."""
