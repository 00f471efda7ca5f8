"""Control flow in which shapes change. The runtime drives it, and runs one body at a time."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.errors import UndecidedError
from ulna.ir.conditions import require
from ulna.ir.dims import Dim, Expr, Symbol, fresh_symbol, symbols_of
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value, sort_nodes
from ulna.ir.rewrite import parameters
from ulna.ir.types import Array, TensorType
from ulna.ops.host import DefineSizes, Host, HostOp


class _Flow(HostOp):
    results: tuple[TensorType, ...]

    def infer(self, *operands: TensorType) -> Sequence[TensorType]:
        return self.results


class HostIf(_Flow):
    """As `If`, for branches whose result shapes differ or depend on data."""

    then: Graph
    otherwise: Graph

    def run(self, host: Host, *operands: Array) -> Sequence[Array]:
        return host.run(self.then if operands[0] else self.otherwise, operands[1:])


class HostWhile(_Flow):
    """As `While`, for a body whose shapes change between steps or depend on data."""

    condition: Graph
    body: Graph

    def run(self, host: Host, *operands: Array) -> Sequence[Array]:
        values, count = list(operands), len(self.results)
        while host.run(self.condition, values)[0]:
            values[:count] = host.run(self.body, values)
        return values[:count]


def covering_type(before: TensorType, after: TensorType, loose: set[Dim]) -> TensorType:
    """A type for a loop-carried value that is `before` on entry and `after` one step later.

    Each dimension that differs becomes a new symbol, which is added to `loose`, unless it is
    already in that set.
    """
    require(before.dtype == after.dtype, "a carried {} comes back as {}", before, after)
    if before.rank != after.rank:
        raise UndecidedError("a carried value changes its rank")
    shape = []
    for size, later in zip(before.shape, after.shape, strict=True):
        if size != later and size not in loose:
            loose.add(size := fresh_symbol())
        shape.append(size)
    return before.with_shape(tuple(shape))


def needed_definitions(definitions: Sequence[Value], results: Sequence[Value]) -> tuple[Value, ...]:
    """`definitions`, without each `DefineSizes` whose symbols `results` do not depend on."""
    kept: list[Value] = []
    seen: set[Value] = set()
    mentioned: set[Symbol] = set()

    def visit(values: Sequence[Value]) -> None:
        for node in sort_nodes(values, seen):
            seen.update(node.outputs)
            mentioned.update(_symbols(node))

    visit(results)
    for value in reversed(definitions):
        sizes = value.made_by(DefineSizes)
        if sizes is None or not mentioned.isdisjoint(symbols_of(sizes[0].symbols)):
            kept.append(value)
            visit([value])
    return tuple(reversed(kept))


def _symbols(node: Node) -> frozenset[Symbol]:
    inner = (n for body in parameters(node.op, Graph) for n in body.nodes)
    shapes = (dim for value in node.inputs + node.outputs for dim in value.shape)
    return symbols_of([*shapes, *parameters(node.op, Expr)]).union(*map(_symbols, inner))
