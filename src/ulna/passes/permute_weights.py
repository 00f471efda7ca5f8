"""If a matmul's input is transposed and then flattened, permute its constant weights instead."""

import numpy as np

from ulna.ir.dims import is_static, product, static
from ulna.ir.nodes import Node, Value
from ulna.ir.rewrite import Replacement, Uses, with_operands
from ulna.ops.contraction import FullyConnected, MatMul
from ulna.ops.movement import Reshape, Transpose, reshape
from ulna.passes.layouts import inverse
from ulna.passes.rules import match_producer, on


@on(MatMul, FullyConnected)
def permute_weights(op: MatMul | FullyConnected, node: Node, uses: Uses) -> Replacement:
    rows, weights, *bias = node.inputs
    flattened = match_producer(rows, Reshape)
    made = match_producer(flattened[1], Transpose) if flattened else None
    if not made or weights.data is None or weights.rank != 2:
        return None
    summed = 0 if isinstance(op, MatMul) else 1
    if weights.quantization and weights.quantization.axis == summed:
        return None
    order, x = made[0].order, made[1]
    for first in range(x.rank):
        inner = [x.shape[axis] for axis in order[first:]]
        if order[:first] == tuple(range(first)) and product(inner) == rows.shape[-1]:
            break
    else:
        return None
    if not is_static(inner):
        return None
    permutation = (
        np.arange(int(product(inner))).reshape(static(inner)).transpose(inverse(order[first:]))
    )
    permuted = Value(weights.type, data=weights.data.take(permutation.ravel(), summed))
    return with_operands(node, [reshape(x, rows.shape), permuted, *bias]).output
