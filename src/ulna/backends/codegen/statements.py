"""The statements that fusion turns a graph into: fusions, padding fills and control flow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from ulna.backends.codegen.buffers import BufferView
from ulna.backends.codegen.indices import Position, View, source_index, unbroadcast
from ulna.backends.codegen.symbols import IndexVariable, LaneVariable, varies
from ulna.ir.dims import Dim, Expr, Shape
from ulna.ir.nodes import Layer, Node, Value
from ulna.ops.indexing import Gather, Scatter
from ulna.ops.movement import Pad
from ulna.ops.quantized import Table
from ulna.ops.reduction import Reduce


@dataclass(eq=False)
class Fusion:
    """A group of nodes that runs as one kernel, and writes `value` to `view`.

    The values in `fused` are computed on the fly, and all others are read from `views`. The
    `anchor` is the one fused node, if any, that has its own kernel generator. It is computed first,
    a tile at a time, and the other nodes are its epilogue.
    """

    value: Value
    view: BufferView
    views: Mapping[Value, BufferView]
    fused: set[Value] = field(default_factory=set)
    anchor: Node | None = None

    @property
    def nodes(self) -> list[Node]:
        return sorted((v.node for v in self.fused if v.node), key=lambda node: node.serial)

    @property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(dict.fromkeys(layer for node in self.nodes for layer in node.origin))

    @property
    def operand_views(self) -> dict[Value, BufferView]:
        """The views of what the fusion reads from memory."""
        read = (*(value for node in self.nodes for value in node.inputs), self.value)
        return {value: self.views[value] for value in read if value in self.views}

    def indexing_node(self, indices: Value, shape: Shape) -> Node:
        """The gather or scatter that applies `indices` to trailing axes of this `shape`."""
        return next(
            node
            for node in self.indexing_nodes
            if indices in node.inputs[1:] and node.inputs[0].shape[node.op.axis :] == shape  # type: ignore[attr-defined]
        )

    @property
    def indexing_nodes(self) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.op, Gather | Scatter)]

    def reads(self, value: Value, index: Position) -> Iterator[tuple[BufferView, Position]]:
        """The loads for one element of `value`, apart from those of the anchor's operands."""
        pending, seen = [(value, index)], set()
        while pending:
            value, index = item = pending.pop()
            if item in seen:
                continue
            seen.add(item)
            node = value.node
            if value not in self.fused:
                yield self.views[value], index
            elif node and node is not self.anchor:
                pending += zip(node.inputs, _operand_indices(node, index), strict=False)


def any_index(name: str, shape: Shape) -> Position:
    """A symbolic index that ranges over every element of `shape`."""
    return tuple(0 if n == 1 else IndexVariable(f"{name}.{a}", n).expr for a, n in enumerate(shape))


def _operand_indices(node: Node, index: Position) -> list[Position]:
    op = node.op
    if isinstance(op, View):
        return [source_index(node, index)]
    if isinstance(op, Reduce):
        anywhere = any_index(f"reduced{node.serial}", node.inputs[0].shape)
        return [tuple(anywhere[a] if a in op.axes else n for a, n in enumerate(index))]
    if isinstance(op, Gather):
        x, *tensors = node.inputs
        before, middle, after = split_gathered(node, index)
        wheres = [unbroadcast(middle, tensor.shape) for tensor in tensors]
        found = []
        for axis, where in enumerate(wheres, op.axis):
            name, size = f"gathered{node.serial}.{axis}", x.shape[axis]
            found.append(
                (
                    LaneVariable(name, size, None)
                    if any(map(varies, where))
                    else IndexVariable(name, size)
                ).expr
            )
        return [(*before, *found, *after), *wheres]
    operands = node.inputs[:1] if isinstance(op, Table) else node.inputs
    return [unbroadcast(index, value.shape) for value in operands]


def split_gathered(node: Node, index: Position) -> tuple[Position, Position, Position]:
    """Split an index of a `Gather`'s result into the axes before, of and after the indices."""
    assert isinstance(node.op, Gather)
    start = node.op.axis
    end = start + max(value.rank for value in node.inputs[1:])
    return index[:start], index[start:end], index[end:]


@dataclass(eq=False)
class PaddingFill:
    """Fills the border of a `Pad`'s result. The operand's producer writes the interior directly."""

    node: Node
    view: BufferView

    @property
    def op(self) -> Pad:
        assert isinstance(self.node.op, Pad)
        return self.node.op


@dataclass(eq=False)
class Branch:
    flag: BufferView
    then: list[Statement]
    otherwise: list[Statement]


@dataclass(eq=False)
class ForLoop:
    """Run `body` for each value of `counter` below `length`."""

    counter: Expr
    length: Dim
    body: list[Statement]


@dataclass(eq=False)
class WhileLoop:
    """Run `test`, which sets `flag`, and while that holds, `body` and `test` again."""

    test: list[Statement]
    flag: BufferView
    body: list[Statement]


Statement: TypeAlias = Fusion | PaddingFill | Branch | ForLoop | WhileLoop
