"""An interpreter for graphs, which runs each primitive's NumPy reference implementation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.errors import IndexRangeError
from ulna.ir.dims import static
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value, as_tuple
from ulna.ir.types import Array


def evaluate_node(node: Node, operands: Sequence[Array]) -> list[Array]:
    """The results of a node that has static shapes and is not quantized."""
    try:
        return _evaluate_node(node, operands)
    except IndexRangeError as error:
        raise IndexRangeError(error.index, error.extent, error.layers or node.origin) from None


def _evaluate_node(node: Node, operands: Sequence[Array]) -> list[Array]:
    if not node.op.is_primitive:
        # Constants stay constants, since a decomposition may look at them.
        given = [Value(value.type, data=value.data) for value in node.inputs]
        return evaluate(Graph.between(given, as_tuple(node.op.decompose(*given))), operands)
    if all(0 in value.shape for value in node.outputs):
        # An empty tensor's other axes may be huge, and `evaluate` might iterate over them.
        return [np.empty(static(value.shape), value.dtype) for value in node.outputs]
    with np.errstate(all="ignore"):
        results = as_tuple(node.op.evaluate(*operands))
        return [
            np.asarray(result).astype(value.dtype, copy=False)
            for result, value in zip(results, node.outputs, strict=True)
        ]


def evaluate(graph: Graph, arguments: Sequence[Array]) -> list[Array]:
    """The results of a graph. They may share memory with its arguments and its constants."""
    arrays = dict(zip(graph.arguments, arguments, strict=True))
    kept = set(graph.results)

    def array(value: Value) -> Array:
        return arrays[value] if value.data is None else value.data

    for node in graph.nodes:
        results = evaluate_node(node, [array(value) for value in node.inputs])
        arrays.update(zip(node.outputs, results, strict=True))
        for value in node.inputs:
            if graph.readers[value][-1] is node and value not in kept:
                arrays.pop(value, None)
    return [array(value) for value in graph.results]
