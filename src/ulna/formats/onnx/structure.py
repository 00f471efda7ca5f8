"""Walks and sorts the nodes of an ONNX file, without translating them."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Sequence

from ulna.errors import ModelError
from ulna.formats.onnx.messages import GraphProto, ModelProto, NodeProto, TensorProto


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.g]


def nested(node: NodeProto) -> Iterator[NodeProto]:
    """`node`, and all the nodes of its subgraphs."""
    yield node
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from nested(inner)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    for owner in filter(None, (model.graph, *model.functions)):
        for node in owner.node:
            yield from nested(node)


def stored_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """The dense tensors in a model's initializers and attributes."""
    yield from model.graph.initializer if model.graph else ()
    for node in all_nodes(model):
        for attribute in node.attribute:
            yield from attribute.g.initializer if attribute.g else filter(None, [attribute.t])


def names_read(node: NodeProto) -> list[str]:
    """The node's inputs, and the names that its subgraphs capture from outer scopes."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {name for inner in graph.node for name in inner.output}
        own |= {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        read = [name for inner in graph.node for name in names_read(inner)]
        names += [name for name in read + [end.name for end in graph.output] if name not in own]
    return names


def execution_order(nodes: Sequence[NodeProto]) -> Sequence[int]:
    """The positions of `nodes` in topological order. Not every exporter sorts them."""
    makers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, position) != position:
                raise ModelError(f"two layers give the tensor {name!r}")
    needs = {
        position: [makers[name] for name in names_read(node) if name in makers]
        for position, node in enumerate(nodes)
    }
    if all(need < position for position, needed in needs.items() for need in needed):
        return range(len(nodes))
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise ModelError(f"{describe(nodes[error.args[1][0]])} depends on itself") from None


def layer_name(node: NodeProto) -> str:
    return node.name or next(iter(node.output), "")


def describe(node: NodeProto) -> str:
    return f"{node.domain}{'.' if node.domain else ''}{node.op_type} {layer_name(node)!r}"
