"""Finds the values of an input with which a model takes each branch of an `If`.

With them, a structure that depends on a run can be compiled before there is a sample input.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from ulna.formats.onnx.messages import GraphProto
from ulna.formats.onnx.structure import nested
from ulna.formats.onnx.tensors import TensorStore
from ulna.ir.nodes import Value
from ulna.ir.types import BOOL, is_integer

_KEEP_THE_VALUE = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze")
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


def selector_values(
    graph: GraphProto, inputs: Mapping[str, Value], store: TensorStore
) -> dict[str, tuple[int, ...]]:
    """Both values of a lone bool; and for a lone integer, those round what it is compared with."""
    lone = {name: x.dtype for name, x in inputs.items() if x.type.size == 1}
    source = {name: name for name, dtype in lone.items() if dtype == BOOL or is_integer(dtype)}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    found: dict[str, list[int]] = defaultdict(list, {n: [0, 1] for n in lone if lone[n] == BOOL})
    for node in (inner for outer in graph.node for inner in nested(outer)):
        if node.op_type == "Constant":
            stored.update((node.output[0], each.t) for each in node.attribute if each.t)
        elif node.op_type in _KEEP_THE_VALUE and node.input[0] in source:
            source[node.output[0]] = source[node.input[0]]
        elif node.op_type in _COMPARISONS:
            for given, other in zip(node.input, node.input[::-1], strict=True):
                if given in source and other in stored:
                    bound = store.dense(stored[other])
                    if bound.size == 1 and is_integer(bound.dtype):
                        found[source[given]] += [bound.item() + step for step in (0, 1, -1)]
    return {name: tuple(dict.fromkeys(values)) for name, values in found.items()}
