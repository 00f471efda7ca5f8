"""Split long float sums into short ones, since Arm's reference model adds terms one by one."""

from __future__ import annotations

import math
from dataclasses import replace

from ulna.ir.dims import static
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value, as_tuple
from ulna.ir.rewrite import Replacement, Uses, map_parameters, parameters, rewrite, with_operands
from ulna.ir.types import FLOAT32
from ulna.ops.contraction import Conv, MatMul
from ulna.ops.error_bound import LONGEST_PLAIN_SUM
from ulna.ops.movement import narrow, pad, padded_to, replaced, reshape
from ulna.ops.reduction import Reduce, reduce

# The axes of a reduction are summed in turn, and their errors add up.
_BLOCK = 256


def split_long_sums(graph: Graph) -> Graph:
    return rewrite(graph, _split)


def _split(node: Node, uses: Uses) -> Replacement:
    op = node.op
    if parameters(op, Graph):
        return with_operands(node, node.inputs, map_parameters(op, Graph, split_long_sums)).outputs
    if not any(x.dtype == FLOAT32 and x.type.size > _BLOCK for x in node.inputs):
        return None
    if isinstance(op, Reduce):
        is_long = op.function == "add" and any(node.inputs[0].shape[a] > _BLOCK for a in op.axes)
        return _sum(node.inputs[0], op.axes) if is_long else None
    if isinstance(op, MatMul):
        return _product(*node.inputs) if node.inputs[0].shape[-1] > LONGEST_PLAIN_SUM else None
    if isinstance(op, Conv):
        return (
            _convolution(op, *node.inputs) if _terms(node.inputs[1]) > LONGEST_PLAIN_SUM else None
        )
    if op.is_primitive:
        return None
    # An operator stays whole, for TOSA to have one of its own, unless it holds a long sum.
    parts = Graph.between(dict.fromkeys(node.inputs), as_tuple(op.decompose(*node.inputs)))
    return None if (split := split_long_sums(parts)) is parts else split.results


def _sum(x: Value, axes: tuple[int, ...]) -> Value:
    for axis in axes:
        while (length := int(x.shape[axis])) > _BLOCK:
            blocks = math.ceil(length / _BLOCK)
            x = reshape(
                padded_to(x, axis, blocks * _BLOCK), replaced(x.shape, axis, blocks, _BLOCK)
            )
            x = reduce("add", x, [axis + 1], keep=False)
    return reduce("add", x, axes)


def _halves(length: int) -> list[tuple[int, int]]:
    """The start and the size of each half."""
    return [(0, length // 2), (length // 2, length - length // 2)]


def _product(a: Value, b: Value, *bias: Value) -> Value:
    if (depth := int(a.shape[-1])) <= LONGEST_PLAIN_SUM:
        return MatMul()(a, b, *bias)
    first, second = ((narrow(a, -1, *half), narrow(b, -2, *half)) for half in _halves(depth))
    return _product(*first, *bias) + _product(*second)


def _terms(weights: Value) -> int:
    return math.prod(static(weights.shape[1:]))


def _convolution(op: Conv, x: Value, weights: Value, *bias: Value) -> Value:
    """The sum of two convolutions, each with half of the weights' longest axis."""
    if _terms(weights) <= LONGEST_PLAIN_SUM:
        return op(x, weights, *bias)
    x, op = pad(x, ((0, 0), *op.pads, (0, 0))), replace(op, pads=((0, 0),) * len(op.pads))
    axis = max(range(1, weights.rank), key=lambda axis: int(weights.shape[axis]))
    length, halves = int(weights.shape[axis]), []
    for start, size in _halves(length):
        if axis == weights.rank - 1:
            grouped = reshape(x, (*x.shape[:-1], op.groups, length))
            inputs = reshape(narrow(grouped, -1, start, size), (*x.shape[:-1], op.groups * size))
        else:
            step = op.dilations[axis - 1]
            inputs = narrow(x, axis, start * step, x.shape[axis] - (length - size) * step)
        halves.append((inputs, narrow(weights, axis, start, size)))
    return _convolution(op, *halves[0], *bias) + _convolution(op, *halves[1])
