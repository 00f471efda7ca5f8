"""Operators that the runtime runs itself, between workloads, because they decide sizes.

Each cuts the graph. Its results' types may hold fresh symbols, which its run gives values to.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Protocol

from ulna.ir.conditions import require
from ulna.ir.dims import Expr, Shape, fresh_symbol
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Op, Value
from ulna.ir.types import Array, Quantization, TensorType, is_integer
from ulna.limits import OPERANDS


class Host(Protocol):
    """What the runtime offers to a host operator."""

    def run(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        """Run `graph` on the model's backends. Its compilation is kept while the graph lives."""

    def define(self, symbol: Expr, size: int) -> None:
        """Give a fresh symbol its value for the rest of this run."""


_definitions: ContextVar[list[Value]] = ContextVar("definitions")


@contextmanager
def collect_definitions() -> Iterator[list[Value]]:
    """Gather what `Graph.definitions` must hold for the host nodes that are made inside."""
    found: list[Value] = []
    token = _definitions.set(found)
    try:
        yield found
    finally:
        _definitions.reset(token)


class HostOp(Op):
    """A symbol that is a whole dimension of a result is defined by the array that `run` gives."""

    takes_quantized_types = True

    def run(self, host: Host, *operands: Array) -> Sequence[Array]:
        raise NotImplementedError

    def apply(
        self, operands: Sequence[Value], quantizations: Sequence[Quantization | None] = ()
    ) -> Node:
        node = super().apply(operands, quantizations)
        _definitions.get([]).extend(node.outputs[:1])
        return node


class DefineSizes(HostOp):
    """Give `symbols` the values of the operand's elements. The result is the operand."""

    symbols: tuple[Expr, ...]

    def infer(self, sizes: TensorType) -> TensorType:
        require(is_integer(sizes.dtype), "sizes must be integers")
        require(sizes.size == len(self.symbols), f"there must be {len(self.symbols)} sizes")
        return sizes

    def run(self, host: Host, *operands: Array) -> Sequence[Array]:
        for symbol, size in zip(self.symbols, operands[0].ravel().tolist(), strict=True):
            host.define(symbol, size)
        return operands


class Python(HostOp):
    """Call `function(host, *arrays)`, which gives arrays of the types in `results`."""

    function: Callable[..., Sequence[Array]]
    results: tuple[TensorType, ...]

    def infer(self, *operands: TensorType) -> Sequence[TensorType]:
        return self.results

    def run(self, host: Host, *operands: Array) -> Sequence[Array]:
        return self.function(host, *operands)


class Choice(NamedTuple):
    """The graph for one run of a `Dispatch`. `key` tells it from the others, in any process.

    Unless `settings` is None, it is also the choice for all operands that have the same shapes,
    and at those positions the same elements.
    """

    graph: Graph
    key: str
    settings: tuple[int, ...] | None


class Dispatch(HostOp):
    """Run the graph that `choose(host, operands)` gives.

    Its results must be outputs of the model and nothing more, for `results` only suggests their
    types: each graph may give its own.
    """

    choose: Callable[[Host, Sequence[Array]], Choice]
    results: tuple[TensorType, ...]

    def infer(self, *operands: TensorType) -> Sequence[TensorType]:
        return self.results

    def run(self, host: Host, *operands: Array) -> Sequence[Array]:
        return host.run(self.choose(host, operands).graph, operands)


def define_sizes(sizes: Value, low: float = 0) -> Shape:
    """Fresh symbols, each at least `low`, for the elements of `sizes`."""
    OPERANDS.check(int(sizes.type.size), "sizes that come from data describe")
    symbols = tuple(fresh_symbol(low) for _ in range(int(sizes.type.size)))
    DefineSizes(symbols)(sizes)
    return symbols
