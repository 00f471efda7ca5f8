"""The tensors by which a quantized model is judged, and how much each of their elements counts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value
from ulna.ir.types import FLOAT32, Array, is_half
from ulna.ops.detection import DetectionPostProcess
from ulna.ops.elementwise import Cast
from ulna.quantizer.products import is_product
from ulna.tools.comparison.output_error import Part, mean_squares


def judged_tensors(graph: Graph) -> dict[str, Value]:
    """The outputs, unless they come from a choice such as an argmax or non-maximum suppression.

    Even a tiny error can reorder what such a layer picks, so its operands are judged instead.
    """
    before_products: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in before_products or is_product(node):
            before_products.update(value.node for value in node.inputs if value.node)
    affected: set[Value] = set()
    chosen: set[Value] = set()
    read: dict[Value, None] = {}
    for node in graph.nodes:
        operands = [value for value in node.inputs if value in affected]
        if is_product(node) or operands:
            affected.update(node.outputs)
        is_last = node not in before_products and not is_product(node)
        if is_last and ((operands and _chooses(node)) or not chosen.isdisjoint(node.inputs)):
            chosen.update(node.outputs)
            read.update((v, None) for v in operands if v not in chosen and v.dtype == FLOAT32)
    judged = {name: value for name, value in graph.outputs.items() if value not in chosen}
    for value in read:
        if value not in judged.values():
            layers = value.node.origin if value.node else ()
            name = layers[-1].name if layers else ""
            judged[name if name and name not in judged else f"{name}#{len(judged)}"] = value
    return judged or dict(graph.outputs)


def _chooses(node: Node) -> bool:
    """Whether `node` gives indices or classes."""
    if isinstance(node.op, DetectionPostProcess):
        return True
    return any(value.dtype.kind in "iub" for value in node.outputs)


def importance(
    judged: Mapping[str, Value], parts: Sequence[Part], examples: Sequence[Mapping[str, Array]]
) -> dict[Value, Array]:
    """Weights for the elements of each tensor: 1 over the norm of the part that they are in."""
    weights: dict[Value, Array] = {}
    for part in parts:
        value = judged[part.output]
        if is_half(value.dtype) and (cast := value.made_by(Cast)):
            value = cast[1][0]
        if value.dtype != FLOAT32 or value.data is not None:
            continue
        shape = [int(size) if n == part.axis else 1 for n, size in enumerate(value.shape)]
        squared_norm = mean_squares(part, examples)[1]
        spread = weights.setdefault(value, np.zeros(shape, FLOAT32))
        part.of(spread)[...] = max(squared_norm, 1e-30) ** -0.5 if squared_norm else 0
    return weights
