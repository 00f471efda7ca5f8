"""Quantization that needs no samples: of products' weights, and of embedding tables."""

from __future__ import annotations

import numpy as np

from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, constant
from ulna.ir.rewrite import Replacement, Uses, rewrite
from ulna.ir.types import FLOAT32, INT8, Quantization
from ulna.ops.contraction import FullyConnected, MatMul
from ulna.ops.indexing import Gather
from ulna.ops.quantized import dequantize
from ulna.quantizer.products import as_weights, filters_of, is_product
from ulna.quantizer.weights import round_weights

# Smaller weights and tables save too little to be worth their error.
_LEAST_WEIGHTS, _LEAST_TABLE = 1 << 12, 1 << 16


def with_int8_weights(graph: Graph, is_dynamic: bool) -> Graph:
    """If `is_dynamic`, matrix products also quantize their inputs, each time that they run.

    Convolutions never do: one range for a whole image is too coarse, and other engines are slow.
    """

    def rule(node: Node, uses: Uses) -> Replacement:
        if not is_product(node) or (filters := filters_of(node)).size < _LEAST_WEIGHTS:
            return None
        rounded = round_weights(filters)
        weights = as_weights(node, rounded.filters, rounded.scales)
        if not (is_dynamic and isinstance(node.op, FullyConnected | MatMul)):
            weights = dequantize(weights)
        return node.op(node.inputs[0], weights, *node.inputs[2:])

    return with_int8_tables(rewrite(graph, rule))


def with_int8_tables(graph: Graph) -> Graph:
    """Each row of a table gets its own scale, from a second table, which any format can express."""

    def rule(node: Node, uses: Uses) -> Replacement:
        if not isinstance(node.op, Gather) or node.op.axis != 0 or len(node.inputs) != 2:
            return None
        table, indices = node.inputs[0].data, node.inputs[1]
        if table is None or table.dtype != FLOAT32 or table.ndim != 2 or table.size < _LEAST_TABLE:
            return None
        if not np.isfinite(table).all():
            return None
        rounded = round_weights(table[None, :, :, None])
        rows = constant(rounded.filters.reshape(table.shape), quantization=Quantization(INT8, 1))
        return dequantize(node.op(rows, indices)) * node.op(
            constant(rounded.scales[:, None]), indices
        )

    return rewrite(graph, rule)
