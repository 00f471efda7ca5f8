"""A hash of a graph's structure and weights, which stands for it in the cache as a file's does."""

from __future__ import annotations

import hashlib
import pickle
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from ulna.ir.graph import Graph
from ulna.ir.nodes import Value

# The cache's keys have the versions of these. Any other code may change without its name changing.
_KNOWN_PACKAGES = {"ulna", "numpy", "ml_dtypes", "builtins", "copyreg", "pathlib"}


def graph_digest(graph: Graph) -> str | None:
    """None if the graph holds more than data, such as a function or an operator of the program."""
    digest = hashlib.sha256()
    pickler = _Flattener(SimpleNamespace(write=digest.update), 5)
    # Without a memo, the bytes do not depend on which equal objects are also identical.
    pickler.fast = True
    try:
        pickler.dump(graph)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError):
        return None
    return digest.hexdigest()


class _Flattener(pickle.Pickler):
    """Its pickles are only ever hashed, never loaded."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, Graph):
            return tuple, _flattened(item)
        if isinstance(item, np.ndarray) and 0 in item.strides and item.size > 1:
            # A broadcast constant may be far larger than its memory.
            once = item[tuple(slice(None if stride else 1) for stride in item.strides)]
            return tuple, (item.shape, once.copy())
        is_code = isinstance(item, type | FunctionType | BuiltinFunctionType)
        if is_code and str(item.__module__).partition(".")[0] not in _KNOWN_PACKAGES:
            raise pickle.PicklingError(f"{item} is the program's own")
        return NotImplemented


def _flattened(graph: Graph) -> tuple[Any, ...]:
    """The fields of `graph` and of its nodes, with a number in place of each value."""
    numbers: dict[Value, int] = {}

    def numbered(*values: Value) -> list[int]:
        return [numbers.setdefault(value, len(numbers)) for value in values]

    # The option `outputs` can ask for a tensor that no result needs.
    roots = (*graph.definitions, *graph.tensors.values())
    everything = Graph(graph.inputs, graph.outputs, graph.states, roots)
    nodes = [
        (node.op, numbered(*node.inputs), numbered(*node.outputs), node.conditions, node.origin)
        for node in everything.nodes
    ]
    named = [
        ([*values], numbered(*values.values()))
        for values in (graph.inputs, graph.outputs, graph.tensors)
    ]
    states = [(s.name, numbered(s.current, s.next), s.initial) for s in graph.states]
    described = graph.layers, graph.default_shapes, graph.metadata, graph.random_states
    structure = nodes, named, states, numbered(*graph.definitions)
    return structure, [(value.type, value.data) for value in numbers], described, graph.importer
