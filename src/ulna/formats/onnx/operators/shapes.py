"""Operators that make tensors from nothing but sizes, or change only a shape."""

from __future__ import annotations

import numpy as np

from ulna.formats.onnx.node import Item, OnnxNode
from ulna.formats.onnx.registry import operator
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, INT64
from ulna.ops.movement import expand_dims, transpose


@operator("Constant")
def _constant(node: OnnxNode) -> Value:
    if node.has("sparse_value"):
        return constant(
            node.scope.file.store.sparse(node.attribute("sparse_value", "sparse_tensor"))
        )
    for name, field, dtype in (
        ("value_float", "f", FLOAT32),
        ("value_floats", "floats", FLOAT32),
        ("value_int", "i", INT64),
        ("value_ints", "ints", INT64),
    ):
        if node.has(name):
            return constant(np.array(node.attribute(name, field), dtype))
    return constant(node.tensor("value"))


@operator("Identity")
def _identity(node: OnnxNode) -> Item:
    return node.items[0]


@operator("Transpose")
def _transpose(node: OnnxNode) -> Value:
    x = node.input(0)
    return transpose(x, node.integers("perm", tuple(reversed(range(x.rank)))))


@operator("Unsqueeze")
def _unsqueeze(node: OnnxNode) -> Value:
    return expand_dims(node.input(0), *node.moved_integers("axes", 1, since=13) or ())
