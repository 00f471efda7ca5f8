"""Iteration over a graph's layers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ulna.ir.graph import Graph, checked_graph
from ulna.ir.nodes import Layer, Node, Op, Value


class LayerView(NamedTuple):
    """A layer with its IR operators and tensors. Each operator is a dataclass of its parameters.

    The tensors that the layer reads are split into `inputs`, which are computed or fed at run
    time, and `constants`, which have `data` and `quantization`.
    """

    layer: Layer
    operators: tuple[Op, ...]
    inputs: tuple[Value, ...]
    constants: tuple[Value, ...]
    outputs: tuple[Value, ...]


def walk(graph: Graph) -> Iterator[LayerView]:
    """The layers of a graph from `Builder` or `ulna.read`, in topological order."""
    members: dict[Layer, list[Node]] = {layer: [] for layer in checked_graph(graph).layers}
    for node in graph.nodes:
        for layer in node.origin:
            members.get(layer, []).append(node)
    for layer, nodes in members.items():
        inside = set(nodes)
        read = dict.fromkeys(v for node in nodes for v in node.inputs if v.node not in inside)
        yield LayerView(
            layer,
            tuple(node.op for node in nodes),
            tuple(value for value in read if value.data is None),
            tuple(value for value in read if value.data is not None),
            tuple(graph.tensors[name] for name in layer.outputs if name in graph.tensors),
        )
