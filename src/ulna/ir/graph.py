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
    """A tensor that persists between runs.

    A run reads `current` and computes `next`, which the following run reads as `current`.
    """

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
    """Named inputs and outputs, and the nodes that compute the outputs and the states.

    There is no list of nodes to edit: `nodes` is found by walking back from the results, so dead
    code is never part of a graph.

    `definitions` are extra roots for that walk. They are the results of host operators that give
    symbols their values, which other nodes may use in their shapes without reading any tensor.

    `layers` and `tensors` are those of the model file, under the file's names. `default_shapes` has
    the shape to use for a dynamic input when one must be chosen. `metadata` only describes the
    model, and does not affect how it runs. If the graph came from a file, `importer` can build it
    again. `cacheable` is false if building it again might give a different graph, as with a custom
    operator.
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
    # The states whose last element is a random key, which each load of the file must draw anew.
    random_states: tuple[str, ...] = ()
    # For each input that may choose among structures, a value for each choice that the file shows.
    selector_values: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    @staticmethod
    def between(arguments: Iterable[Value], results: Iterable[Value]) -> Graph:
        """The graph from `arguments` to `results`. Their names are "0", "1" and so on."""
        return Graph(
            {str(n): value for n, value in enumerate(arguments)},
            {str(n): value for n, value in enumerate(results)},
        )

    @staticmethod
    def trace(function: Callable[..., Any], types: Iterable[TensorType]) -> Graph:
        """The graph that `function` builds when it is called on new values of `types`."""
        arguments = [Value(type) for type in types]
        return Graph.between(arguments, as_tuple(function(*arguments)))

    @property
    def arguments(self) -> tuple[Value, ...]:
        """The inputs, followed by the states' current values."""
        return (*self.inputs.values(), *(state.current for state in self.states))

    @property
    def results(self) -> tuple[Value, ...]:
        """The outputs, followed by the states' next values."""
        return (*self.outputs.values(), *(state.next for state in self.states))

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Every node, in topological order."""
        return tuple(sort_nodes(self.results + self.definitions, set(self.arguments)))

    @cached_property
    def readers(self) -> Mapping[Value, Sequence[Node]]:
        """The consumers of each value. A node that reads a value twice is listed twice."""
        readers: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in node.inputs:
                readers.setdefault(value, []).append(node)
        return readers

    @property
    def conditions(self) -> tuple[Condition, ...]:
        """The constraints on symbolic sizes that the nodes' type rules assumed."""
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
