"""A graph: named inputs and outputs, and the nodes between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from ulna.errors import InputError
from ulna.ir.conditions import Condition
from ulna.ir.nodes import Layer, Node, Value, as_tuple, sort_nodes
from ulna.ir.types import Array, TensorType


class State(NamedTuple):
    """A tensor kept between runs: it is `current` during one run, and `next` for the next."""

    name: str
    current: Value
    next: Value
    initial: Array


class Rebuilder(Protocol):
    """What a graph knows of the `Importer` that made it: that it can make the graph again."""

    def build(
        self,
        shapes: Mapping[str, Sequence[int]] | None = None,
        outputs: Sequence[str] = (),
        signature: str | None = None,
    ) -> Graph: ...


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """What the outputs and states need is in the graph; all else is dead, and is not.

    `definitions` keeps alive the nodes that give symbols their values, since a reader of a symbol
    need not read a tensor. `layers` and `tensors` are the file's own, under its names.
    `default_shapes` holds the shape to use for a dynamic input when one must be chosen.
    `metadata` only describes the model. `importer` can build the graph again, if it is a file's.
    A graph is not `cacheable` if building it again might give another, as a random seed would.
    """

    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    states: tuple[State, ...] = ()
    definitions: tuple[Value, ...] = ()
    layers: tuple[Layer, ...] = ()
    tensors: Mapping[str, Value] = field(default_factory=dict)
    default_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    importer: Rebuilder | None = None
    cacheable: bool = True

    @staticmethod
    def between(arguments: Iterable[Value], results: Iterable[Value]) -> Graph:
        """A graph whose ends are known by position."""
        return Graph(
            {str(n): value for n, value in enumerate(arguments)},
            {str(n): value for n, value in enumerate(results)},
        )

    @staticmethod
    def trace(function: Callable[..., Any], types: Iterable[TensorType]) -> Graph:
        """The graph that `function` makes from arguments of these types."""
        arguments = [Value(type) for type in types]
        return Graph.between(arguments, as_tuple(function(*arguments)))

    @property
    def arguments(self) -> tuple[Value, ...]:
        """All that a run is given: the inputs, then the states."""
        return (*self.inputs.values(), *(state.current for state in self.states))

    @property
    def results(self) -> tuple[Value, ...]:
        """All that a run gives: the outputs, then the states for the next run."""
        return (*self.outputs.values(), *(state.next for state in self.states))

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Every node, each after those that it reads."""
        return tuple(sort_nodes(self.results + self.definitions, set(self.arguments)))

    @cached_property
    def readers(self) -> Mapping[Value, Sequence[Node]]:
        """The nodes that read each value; a node is listed once for each time that it does."""
        readers: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in node.inputs:
                readers.setdefault(value, []).append(node)
        return readers

    @property
    def conditions(self) -> tuple[Condition, ...]:
        """What the nodes' type rules took for granted about symbolic sizes."""
        return tuple(dict.fromkeys(c for node in self.nodes for c in node.conditions))

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes: {list(self.inputs)} -> {list(self.outputs)}>"

    def __str__(self) -> str:
        names = {value: f"%{n}" for n, value in enumerate(self.arguments)}
        lines = [f"{name} = input : {value.type}" for value, name in names.items()]

        def show(value: Value) -> str:
            if value.data is not None and value.data.size == 1:
                return str(value.data.reshape(()))
            return names.get(value, str(value.type))

        for node in self.nodes:
            for value in node.outputs:
                names[value] = f"%{len(names)}"
            results, operands = (", ".join(map(show, vs)) for vs in (node.outputs, node.inputs))
            types = ", ".join(str(value.type) for value in node.outputs)
            lines.append(f"{results} = {node.op}({operands}) : {types}")
        return "\n".join([*lines, f"return {', '.join(map(show, self.results))}"])


def checked_graph(graph: object) -> Graph:
    if not isinstance(graph, Graph):
        raise InputError(f"expected a graph, as ulna.read gives, but got a {type(graph).__name__}")
    return graph
