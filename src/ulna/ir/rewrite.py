"""Making one graph from another, node by node."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from ulna.ir.dims import Dim, Expr, substitute
from ulna.ir.graph import Graph, sort_nodes
from ulna.ir.nodes import Layer, Node, Op, Value, as_tuple, origin
from ulna.ir.types import TensorType

Replacement: TypeAlias = "Value | Sequence[Value] | None"
Rule: TypeAlias = "Callable[[Node, Uses], Replacement]"


class Uses:
    """How often the values that a rule is shown are read, as operands or as results."""

    def __init__(self, graph: Graph) -> None:
        self._before = Counter(value for node in graph.nodes for value in node.inputs)
        self._before.update(graph.results + graph.definitions)
        self._after: Counter[Value] = Counter()

    def once(self, value: Value) -> bool:
        """Whether the node in hand is the only reader. May say no when it is, never the reverse."""
        return self._after.get(value, 1) == 1

    def replace(self, old: Value, new: Value, in_place_of: Sequence[Value] = ()) -> None:
        self._after[new] += self._before[old] - in_place_of.count(new) * (new in self._after)

    def add_readers(self, nodes: Sequence[Node], replaced: Node) -> None:
        added = Counter(value for node in nodes for value in node.inputs)
        added.subtract(replaced.inputs)
        self._after.update({value: count for value, count in added.items() if count > 0})


def rewrite(graph: Graph, rule: Rule, arguments: Sequence[Value] | None = None) -> Graph:
    """`graph` with each node replaced by what `rule` returns for it, unless that is None.

    The rule sees each node with its operands already rewritten. New nodes inherit the origin of
    the node that they replace and of those that they absorb. `arguments`, if given, stand in for
    the graph's own. The same graph is returned if nothing changed.
    """
    new = dict(zip(graph.arguments, arguments or graph.arguments, strict=True))
    uses = Uses(graph)
    for old, value in new.items():
        uses.replace(old, value)
    changed = arguments is not None
    for node in graph.nodes:
        with origin(*node.origin):
            current = with_operands(node, [new.get(value, value) for value in node.inputs])
            mark = Node.next_serial()
            replacement = rule(current, uses)
        results, bypassed = current.outputs, current.inputs[:0]
        if replacement is not None:
            changed, results, bypassed = True, as_tuple(replacement), current.inputs
            made = sort_nodes(results, _Before(mark))
            uses.add_readers(made, current)
            _inherit_origin(made, current)
        for old, value in zip(node.outputs, results, strict=True):
            new[old] = value
            uses.replace(old, value, bypassed)
    return _with_values(graph, new) if changed else graph


class _Before:
    """The values that existed when `serial` was drawn."""

    def __init__(self, serial: int) -> None:
        self.serial = serial

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Value) and (value.node is None or value.node.serial < self.serial)


def _inherit_origin(made: Sequence[Node], replaced: Node) -> None:
    still_read = {value for node in made for value in node.inputs}
    absorbed = [v.node for v in replaced.inputs if v.node and v not in still_read]
    layers: tuple[Layer, ...] = tuple(
        dict.fromkeys(layer for node in (*absorbed, replaced) for layer in node.origin)
    )
    for node in made:
        if node.origin == replaced.origin:
            node.origin = layers


def _with_values(graph: Graph, new: Mapping[Value, Value]) -> Graph:
    def renamed(values: Mapping[str, Value]) -> dict[str, Value]:
        return {name: new.get(value, value) for name, value in values.items()}

    return dataclasses.replace(
        graph,
        inputs=renamed(graph.inputs),
        outputs=renamed(graph.outputs),
        states=tuple(
            s._replace(current=new[s.current], next=new.get(s.next, s.next)) for s in graph.states
        ),
        definitions=tuple(new.get(value, value) for value in graph.definitions),
        tensors={name: new[value] for name, value in graph.tensors.items() if value in new},
    )


def with_operands(node: Node, operands: Sequence[Value], op: Op | None = None) -> Node:
    """`node` on other operands, or with another operator, and its results quantized as before."""
    if op is None or op is node.op:
        if all(a is b for a, b in zip(operands, node.inputs, strict=True)):
            return node
        if all(a.type == b.type for a, b in zip(operands, node.inputs, strict=True)):
            return Node(node.op, operands, [v.type for v in node.outputs], node.conditions)
    return (op or node.op).apply(operands, [value.quantization for value in node.outputs])


def inline(graph: Graph, arguments: Sequence[Value]) -> tuple[Value, ...]:
    """The results of `graph`, computed from `arguments`."""
    return rewrite(graph, lambda node, uses: None, arguments).results


def map_parameters(item: Any, kind: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """An operator, or a parameter of one, with `function` applied to each `kind` within it."""
    if isinstance(item, kind):
        return function(item)
    if isinstance(item, tuple):
        parts = [map_parameters(part, kind, function) for part in item]
        if all(a is b for a, b in zip(parts, item, strict=True)):
            return item
        return type(item)(*parts) if hasattr(item, "_fields") else tuple(parts)
    if isinstance(item, Op | TensorType):
        before = vars(item)
        after = {name: map_parameters(part, kind, function) for name, part in before.items()}
        if any(after[name] is not part for name, part in before.items()):
            return type(item)(**after)
    return item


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
