"""Which input axes that have one name in a file are really one size.

Exporters also give one name to unrelated axes, such as an encoder's and a decoder's length. So two
axes share a symbol only if a layer relates them. The layers are translated with a symbol for each
axis, until every name is confirmed, which is usually within the first block of a model.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from ulna.ir.conditions import Condition
from ulna.ir.dims import Dim, Shape, Symbol, as_atom, symbols_of
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node
from ulna.ir.rewrite import parameters
from ulna.ir.sizes import Evaluator
from ulna.ir.types import TensorType

# So many inputs that differ only in a number are one for each layer, as in a decoder's KV cache.
# Their names are trusted, and so is their batch's, so that the layers are compiled once.
_FEWEST_IN_A_SERIES, _VARYING = 4, re.compile(r"\d+|key|value")
# Conditions are tried with these sizes for the names, and then with one axis this much longer.
_SIZES, _LONGER = (37, 41, 43, 47, 53, 59, 61, 67), 64


class AxisGroups:
    """Groups of axes that are known to have one size. An axis is a symbol of `separate`.

    `named` and `separate` are the inputs' types, with a symbol for each name and for each axis.
    """

    def __init__(self, named: Mapping[str, TensorType], separate: Mapping[str, TensorType]) -> None:
        self._separate = separate
        self._names: dict[Symbol, Dim] = {}
        series: dict[tuple[str, Shape, int], list[Symbol]] = defaultdict(list)
        for input, type in named.items():
            for position, dim in enumerate(separate[input].shape):
                if isinstance(axis := as_atom(dim), Symbol):
                    self._names[axis] = type.shape[position]
                    series[_VARYING.sub("", input), type.shape, position].append(axis)
        self._groups = {axis: {axis} for axis in self._names}
        numbers = {name: n for n, name in enumerate(dict.fromkeys(self._names.values()))}
        self._sizes = {a: _SIZES[numbers[name] % len(_SIZES)] for a, name in self._names.items()}
        # How many more times two groups must be joined for each name to have only one.
        self.unconfirmed = len(self._names) - len(numbers)
        for (_, shape, position), axes in series.items():
            if len(axes) >= _FEWEST_IN_A_SERIES:
                batches = (axis for axis, name in self._names.items() if name == shape[0])
                self._join(axes if position else batches)

    def learn(self, nodes: Iterable[Node]) -> None:
        """Join the axes of one name that a node needs to be equal, or broadcasts together."""
        for expr, exact in _conditions(nodes):
            axes = symbols_of([expr])
            if not exact or not axes <= self._names.keys():
                continue
            if Evaluator(sizes := {axis: self._sizes[axis] for axis in axes}).size(expr) == 0:
                self._join(a for a in axes if Evaluator(sizes | {a: sizes[a] + _LONGER}).size(expr))

    def _join(self, axes: Iterable[Symbol]) -> None:
        first: dict[Dim, Symbol] = {}
        for axis in axes:
            group = self._groups[first.setdefault(self._names[axis], axis)]
            if axis not in group:
                group |= self._groups[axis]
                self._groups.update(dict.fromkeys(group, group))
                self.unconfirmed -= 1

    def types(self) -> dict[str, TensorType]:
        """The inputs' types, with a symbol for each group. A name's first group keeps the name."""
        sizes: dict[Dim, Dim] = {}
        taken: set[Dim] = set()
        for axis, name in self._names.items():
            if axis.expr not in sizes:
                size = axis.expr if name in taken else name
                sizes.update({each.expr: size for each in self._groups[axis]})
                taken.add(name)
        return {
            input: type.with_shape(tuple(sizes.get(dim, dim) for dim in type.shape))
            for input, type in self._separate.items()
        }


def _conditions(nodes: Iterable[Node]) -> Iterator[Condition]:
    for node in nodes:
        yield from node.conditions
        for body in parameters(node.op, Graph):
            yield from _conditions(body.nodes)
