"""Making one graph from another, node by node."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from operator import is_
from typing import Any, TypeAlias, TypeVar

from ulna.ir.dims import Dim, Expr, substitute
from ulna.ir.graph import Graph
from ulna.ir.nodes import Layer, Node, Op, Value, _origin, as_tuple, origin
from ulna.ir.types import TensorType

T = TypeVar("T")
Replacement: TypeAlias = "Value | Sequence[Value] | None"
Rule: TypeAlias = "Callable[[Node, Uses], Replacement]"


class Uses:
    """How often each value is read, as an operand or a result, while a graph is rewritten.

    The counts are exact: a node that loses its last reader stops counting as one itself.
    """

    def __init__(self, graph: Graph, arguments: Iterable[Value]) -> None:
        read = chain(graph.results, graph.definitions, *(node.inputs for node in graph.nodes))
        self._counts = dict(Counter(read))
        self._live = set(graph.nodes)
        self._given = {*graph.arguments, *arguments}
        self._absorbed: dict[Node, list[Node]] = {}

    def once(self, value: Value) -> bool:
        """Whether `value` has one reader, which reads it once."""
        return self._counts.get(value) == 1

    def absorb(self, heir: Node, node: Node) -> None:
        """`heir`, a node that the rule was shown earlier, now also does the work of `node`."""
        self._absorbed.setdefault(heir, []).append(node)

    def _move(self, old: Value, new: Value) -> None:
        self._counts[new] = self._counts.get(new, 0) + self._counts.pop(old, 0)

    def _succeed(self, old: Node, new: Node) -> None:
        """`new` is `old` on the operands that `old`'s own were already replaced by."""
        self._live.discard(old)
        self._live.add(new)
        for before, after in zip(old.outputs, new.outputs, strict=True):
            self._counts[after] = self._counts.pop(before, 0)
        if old in self._absorbed:
            self._absorbed[new] = self._absorbed.pop(old)

    def _replace(self, node: Node, results: Sequence[Value], mark: int) -> list[Node]:
        """Give `results` the readers of `node`. Returns the nodes made for them since `mark`."""
        readers = [self._counts.pop(value, 0) for value in node.outputs]
        read = [value for value, count in zip(results, readers, strict=True) if count]
        made = [other for other in self._retain(read) if other.serial > mark]
        for value, count in zip(results, readers, strict=True):
            if count:
                self._counts[value] += count - 1
        made.sort(key=lambda other: other.serial)
        dead = self._release(node)
        if made:
            # Layers go to the node that was moved with them, or is alike, or else computes.
            chief = next(
                (other for other in reversed(made) if not other.op.copies_elements), made[-1]
            )
            moved = {id(other.origin): other for other in made if other.origin is not node.origin}
            alike = {type(other.op): other for other in made}
            for other in dead:
                self.absorb(moved.get(id(other.origin)) or alike.get(type(other.op), chief), other)
        return made

    def _retain(self, values: Iterable[Value]) -> list[Node]:
        """Count a reader of each of `values`. Returns the nodes that this brings to life."""
        pending, born = list(values), []
        while pending:
            value = pending.pop()
            self._counts[value] = self._counts.get(value, 0) + 1
            if value.node and value.node not in self._live and value not in self._given:
                self._live.add(value.node)
                born.append(value.node)
                pending += value.node.inputs
        return born

    def _release(self, first: Node) -> list[Node]:
        """Drop `first` if nothing reads it, and all that only it needed. Returns those nodes."""
        pending, dead = [first], []
        while pending:
            node = pending.pop()
            if node in self._live and not any(map(self._counts.get, node.outputs)):
                self._live.remove(node)
                dead.append(node)
                for value in node.inputs:
                    self._counts[value] -= 1
                    pending += [value.node] if value.node else []
        return dead

    def _origins(self) -> dict[Node, tuple[Layer, ...]]:
        # Left until the end, so that a long chain that merges into one node takes linear time.
        origins = {}
        for heir in self._absorbed.keys() & self._live:
            layers: set[Layer] = set()
            pending, seen = [heir], {heir}
            while pending:
                node = pending.pop()
                layers.update(node.origin)
                pending += [other for other in self._absorbed.get(node, ()) if other not in seen]
                seen.update(self._absorbed.get(node, ()))
            origins[heir] = tuple(sorted(layers, key=lambda layer: (layer.index, layer.name)))
        return origins


def rewrite(
    graph: Graph, rule: Rule, arguments: Sequence[Value] | None = None, revisit: bool = False
) -> Graph:
    """`graph` with each node replaced by what `rule` returns for it, unless that is None.

    The rule sees each node with its operands already rewritten, and with `revisit` it also sees
    the nodes that it makes. These inherit the origin of the node that they replace and of those
    that they absorb. `arguments`, if given, stand in for the graph's own. The same graph is
    returned if nothing changed, and it is never altered.
    """
    changed = arguments is not None
    stand_ins = graph.arguments if arguments is None else arguments
    uses = Uses(graph, stand_ins)

    def visit(nodes: Iterable[Node], new: dict[Value, Value]) -> dict[Value, Value]:
        nonlocal changed
        for node in nodes:
            _origin.set(node.origin)
            current = node
            # After the first change every node is made again, which keeps them in order.
            if changed:
                current = _copy(node, [new.get(value, value) for value in node.inputs])
                uses._succeed(node, current)
            mark = Node.next_serial()
            replacement = rule(current, uses)
            results = current.outputs if replacement is None else as_tuple(replacement)
            if results != current.outputs:
                changed = True
                made = uses._replace(current, results, mark)
                if revisit:
                    again = visit(made, {})
                    results = tuple(again.get(value, value) for value in results)
            new.update(zip(node.outputs, results, strict=True))
        return new

    given = dict(zip(graph.arguments, stand_ins, strict=True))
    for old, value in given.items():
        if old is not value:
            uses._move(old, value)
    with origin():
        new = visit(graph.nodes, given)
    if not changed:
        return graph
    result, origins = _with_values(graph, new), uses._origins()
    if origins.keys().isdisjoint(graph.nodes):
        for node, layers in origins.items():
            node.origin = layers
        return result
    return _with_values(result, _copies(result, result.arguments, origins))


def detach(graph: Graph) -> Graph:
    """`graph` with new values for its arguments, so that nothing leads back to a larger graph."""
    return rewrite(graph, lambda node, uses: None, [Value(v.type) for v in graph.arguments])


def _with_values(graph: Graph, new: Mapping[Value, Value]) -> Graph:
    def renamed(values: Mapping[str, Value]) -> dict[str, Value]:
        return {name: new.get(value, value) for name, value in values.items()}

    reached = {name: v for name, v in graph.tensors.items() if v in new or v.data is not None}
    return dataclasses.replace(
        graph,
        inputs=renamed(graph.inputs),
        outputs=renamed(graph.outputs),
        states=tuple(
            s._replace(current=new[s.current], next=new.get(s.next, s.next)) for s in graph.states
        ),
        definitions=tuple(new.get(value, value) for value in graph.definitions),
        tensors=renamed(reached),
    )


def _copy(node: Node, operands: Sequence[Value]) -> Node:
    for a, b in zip(operands, node.inputs, strict=True):
        if a.type is not b.type and a.type != b.type:
            return node.op.apply(operands, [value.quantization for value in node.outputs])
    return Node(node.op, operands, [value.type for value in node.outputs], node.conditions)


def with_operands(node: Node, operands: Sequence[Value], op: Op | None = None) -> Node:
    """`node` on other operands, or with another operator, and its results quantized as before.

    It is a new node even if nothing differs, so that a graph made again keeps its order. Only
    that order puts the reader of a symbol after the node that defines it.
    """
    if (op is None or op is node.op) and len(operands) == len(node.inputs):
        return _copy(node, operands)
    return (op or node.op).apply(operands, [value.quantization for value in node.outputs])


def inline(graph: Graph, arguments: Sequence[Value]) -> tuple[Value, ...]:
    """The results of `graph`, computed from `arguments`. Nodes keep an origin of their own."""
    new = _copies(graph, arguments, {})
    return tuple(new.get(value, value) for value in graph.results)


def _copies(
    graph: Graph, arguments: Sequence[Value], origins: Mapping[Node, tuple[Layer, ...]]
) -> dict[Value, Value]:
    new = dict(zip(graph.arguments, arguments, strict=True))
    for node in graph.nodes:
        made = _copy(node, [new.get(value, value) for value in node.inputs])
        made.origin = origins.get(node, node.origin) or made.origin
        new.update(zip(node.outputs, made.outputs, strict=True))
    return new


def map_parameters(item: Any, kind: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """An operator, or a parameter of one, with `function` applied to each `kind` within it."""
    if isinstance(item, kind):
        return function(item)
    if not parameters(item, kind):
        return item
    before = item if isinstance(item, tuple) else vars(item).values()
    parts = [map_parameters(part, kind, function) for part in before]
    if all(map(is_, parts, before)):
        return item
    if not isinstance(item, tuple):
        return type(item)(**dict(zip(vars(item), parts, strict=True)))
    return type(item)(*parts) if hasattr(item, "_fields") else tuple(parts)


def parameters(item: Any, kind: type[T] | tuple[type[T], ...]) -> list[T]:
    """Each `kind` within an operator, or a parameter of one."""
    found, pending = [], [item]
    for part in pending:
        # Every pass asks this of every node, and nearly all parameters are plain numbers.
        if type(part) is int:
            continue
        if isinstance(part, kind):
            found.append(part)
        elif isinstance(part, tuple):
            pending += part
        elif isinstance(part, (Op, TensorType)):
            pending += vars(part).values()
    return found


def specialize(graph: Graph, sizes: Mapping[Any, Dim]) -> Graph:
    """`graph` with the symbols (or other atoms) that are keys of `sizes` replaced.

    Every type rule is applied again, so sizes that do not fit the model raise a `ModelError`.
    """

    def fill(item: Expr | Graph) -> Dim | Graph:
        return specialize(item, sizes) if isinstance(item, Graph) else substitute(item, sizes)

    new = {value: Value(map_parameters(value.type, Expr, fill)) for value in graph.arguments}
    for node in graph.nodes:
        op = map_parameters(node.op, (Expr, Graph), fill)
        with origin(*node.origin):
            made = with_operands(node, [new.get(value, value) for value in node.inputs], op)
        new.update(zip(node.outputs, made.outputs, strict=True))
    return _with_values(graph, new)
