"""A `Graph` as plain data.

A graph that came straight from a file is stored as that file. Any other is stored as a list of
nodes, which refer to values by number. Within those, a list is a record: a name from `names.py`,
or one of "list", "dict", "dtype" and "operator", and then its fields.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ulna.errors import UnsupportedError
from ulna.ir.dims import Symbol, fresh_symbol
from ulna.ir.graph import Graph, State
from ulna.ir.importer import Importer, is_as_built
from ulna.ir.nodes import Node, Op, Value, sort_nodes
from ulna.ir.types import as_dtype
from ulna.pickling import names

_CHOICES = ("external", "shapes", "outputs", "signature", "unshared_dims")


def encode(graph: Graph) -> dict[str, Any]:
    importer = _encode_importer(graph.importer) if isinstance(graph.importer, Importer) else None
    # Translating the file again would need the operators that this program has registered.
    needs_registry = not graph.cacheable and not _holds_functions(graph)
    if is_as_built(graph) and not needs_registry:
        return {"importer": importer}
    arguments = graph.arguments
    ends = [*graph.results, *graph.definitions, *graph.tensors.values()]
    nodes = sort_nodes(ends, set(arguments))
    read = (value for node in nodes for value in node.inputs)
    leaves = [*dict.fromkeys([*arguments, *(v for v in (*ends, *read) if v.node is None)])]
    numbers: dict[Value, int] = {}
    for number, value in enumerate(itertools.chain(leaves, *(node.outputs for node in nodes))):
        numbers.setdefault(value, number)
    plain = _Encoder()

    def numbered(values: Iterable[Value]) -> tuple[int, ...]:
        return tuple(numbers[value] for value in values)

    def named(values: Mapping[str, Value]) -> dict[str, int]:
        return {name: numbers[value] for name, value in values.items()}

    return {
        "importer": importer,
        "leaves": [(plain(value.type), value.data) for value in leaves],
        "nodes": [
            (
                plain(node.op),
                numbered(node.inputs),
                tuple(plain(value.type) for value in node.outputs),
                plain(node.conditions),
                plain(node.origin),
            )
            for node in nodes
        ],
        "inputs": named(graph.inputs),
        "outputs": named(graph.outputs),
        "states": [(s.name, numbers[s.current], numbers[s.next], s.initial) for s in graph.states],
        "definitions": numbered(graph.definitions),
        "layers": plain(graph.layers),
        "tensors": named(graph.tensors),
        "default_shapes": dict(graph.default_shapes),
        "metadata": plain(graph.metadata),
        "cacheable": graph.cacheable,
    }


def decode(stored: Mapping[str, Any]) -> Graph:
    importer = stored["importer"] and decode_importer(stored["importer"])
    if "nodes" not in stored:
        graph: Graph = importer.build()
        return graph
    rich = _Decoder()
    values = [Value(rich(type), data=data) for type, data in stored["leaves"]]
    for op, inputs, types, conditions, origin in stored["nodes"]:
        node = Node(rich(op), [values[n] for n in inputs], rich(types), rich(conditions))
        node.origin = rich(origin)
        values += node.outputs

    def named(field: str) -> dict[str, Value]:
        return {name: values[n] for name, n in stored[field].items()}

    return Graph(
        named("inputs"),
        named("outputs"),
        tuple(State(name, values[a], values[b], data) for name, a, b, data in stored["states"]),
        tuple(values[n] for n in stored["definitions"]),
        rich(stored["layers"]),
        named("tensors"),
        stored["default_shapes"],
        rich(stored["metadata"]),
        importer,
        stored["cacheable"],
    )


def _holds_functions(graph: Graph) -> bool:
    return any(
        callable(parameter) and not isinstance(parameter, Op)
        for node in graph.nodes
        for parameter in vars(node.op).values()
    )


def _encode_importer(importer: Importer) -> dict[str, Any]:
    choices = {name: getattr(importer, name) for name in _CHOICES}
    return {"file": importer.data, "path": importer.path and os.fspath(importer.path), **choices}


def decode_importer(stored: Mapping[str, Any]) -> Importer:
    from ulna.formats import importer_for

    choices = {name: stored[name] for name in _CHOICES if name in stored}
    return importer_for(stored["file"], stored["path"] and Path(stored["path"]), **choices)


class _Encoder:
    """An object that occurs twice gives the same record twice, which pickle then writes once."""

    def __init__(self) -> None:
        self._records: dict[int, tuple[Any, list[Any]]] = {}

    def __call__(self, item: Any) -> Any:
        if type(item) is tuple:
            return tuple(map(self, item))
        if id(item) not in self._records:
            if (record := self._record(item)) is None:
                return item
            # Holding the item keeps its id from being used again.
            self._records[id(item)] = item, record
        return self._records[id(item)][1]

    def _record(self, item: Any) -> list[Any] | None:
        if found := names.stored_as(type(item)):
            name, fields = found
            return [name, *(self(getattr(item, field)) for field in fields)]
        if isinstance(item, Op):
            # The program's own operator, or one that only a backend makes.
            return ["operator", type(item), self({n: getattr(item, n) for n in item._parameters})]
        if isinstance(item, np.dtype):
            return ["dtype", item.name]
        if type(item) is dict:
            return ["dict", *map(self, item.items())]
        return ["list", *map(self, item)] if type(item) is list else None


class _Decoder:
    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}

    def __call__(self, item: Any) -> Any:
        if type(item) is tuple:
            return tuple(map(self, item))
        if type(item) is not list:
            return item
        if id(item) not in self._objects:
            self._objects[id(item)] = self._object(item[0], [*map(self, item[1:])])
        return self._objects[id(item)]

    def _object(self, name: str, fields: list[Any]) -> Any:
        match name:
            case "list":
                return fields
            case "dict":
                return dict(fields)
            case "dtype":
                return as_dtype(fields[0])
            case "operator":
                return fields[0](**fields[1])
        if name not in names.STORED:
            raise UnsupportedError(f"the pickle holds a {name!r}, from a later Ulna; upgrade it")
        made = names.construct(name, fields)
        if isinstance(made, Symbol):
            reserve(made)
        return made


def reserve(symbol: Symbol) -> None:
    """Keep `fresh_symbol` from giving out the name of a symbol that another process made."""
    if symbol.name.startswith("?") and symbol.name[1:].isdecimal():
        while int(str(fresh_symbol())[1:]) < int(symbol.name[1:]):
            pass
