"""Which values could be computed in a tiled kernel's epilogue."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

from ulna.backends.codegen.anchor import Anchor
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value
from ulna.ops.quantized import Table


class AnchorSource(NamedTuple):
    """The last `Anchor` node from which a value derives through elementwise operators alone.

    `narrowest` is the smallest element size, in bytes, among the values between the two.
    """

    anchor: Node
    narrowest: float


def anchor_sources(graph: Graph) -> dict[Value, AnchorSource]:
    found: dict[Value, AnchorSource] = {}
    results = set(graph.results)

    def reads_elementwise(reader: Node, value: Value) -> bool:
        by_element = reader.op.elementwise or isinstance(reader.op, Table)
        return by_element and reader.output.shape == value.shape

    @cache
    def may_stay_in_registers(value: Value) -> bool:
        return value not in results and all(
            reads_elementwise(r, value) for r in graph.readers[value]
        )

    for node in graph.nodes:
        if isinstance(node.op, Anchor):
            found[node.output] = AnchorSource(node, math.inf)
        elif sources := [v for v in node.inputs if v in found and may_stay_in_registers(v)]:
            source = max(sources, key=lambda value: found[value].anchor.serial)
            anchor, narrowest = found[source]
            found[node.output] = AnchorSource(anchor, min(narrowest, source.dtype.itemsize))
    return found
