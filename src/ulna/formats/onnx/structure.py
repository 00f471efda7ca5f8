"""How a file's nodes hang together, before any is translated."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Sequence

from ulna.errors import ModelError
from ulna.formats.onnx.messages import GraphProto, NodeProto


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.g]


def nested(node: NodeProto) -> Iterator[NodeProto]:
    """`node`, and all the nodes of its subgraphs."""
    yield node
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from nested(inner)


def names_read(node: NodeProto) -> list[str]:
    """The node's inputs, and what its subgraphs take from the scopes around them."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {name for inner in graph.node for name in inner.output}
        own |= {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        read = [name for inner in graph.node for name in names_read(inner)]
        names += [name for name in read + [end.name for end in graph.output] if name not in own]
    return names


def execution_order(nodes: Sequence[NodeProto]) -> Sequence[int]:
    """Positions in `nodes`, each after those that it reads. Not every writer sorts them."""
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
