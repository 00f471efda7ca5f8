"""Reverse-mode differentiation, which gives every tensor's effect on the outputs in one run.

The backward pass starts from random signs, as in Hutchinson's estimator. If a change `d` is made to
a tensor whose gradient is `g`, the expected value of `sum(g * d) ** 2` is then the squared error
that it causes in the outputs, to first order. The gradients only rank and weigh tensors, so some
rules here are approximate.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from ulna.ir.dims import product
from ulna.ir.nodes import Node, Value, as_tuple, sort_nodes
from ulna.ir.types import FLOAT32, INT32
from ulna.ops.contraction import Conv, MatMul
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.elementwise import Binary, Bitcast, Clamp, as_value, equal, unary, where
from ulna.ops.movement import (
    Broadcast,
    Concat,
    Pad,
    Reshape,
    Slice,
    Transpose,
    broadcast_to,
    iota,
    move_axis,
    narrow,
    pad,
    replaced,
    reshape,
    transpose,
)
from ulna.ops.pooling import Pool
from ulna.ops.quantized import Convert
from ulna.ops.recurrent import Recurrent
from ulna.ops.reduction import Reduce, reduce
from ulna.ops.resize import Resize

_TINY = 1e-20


def random_signs(x: Value) -> Value:
    """1 or -1 for each element of `x`, from a hash of its bits and its position."""
    mixed = Bitcast(INT32)(x) + reshape(iota(x.type.size, INT32), x.shape) * 1664525
    for multiplier in (73244475, 1103515245):
        mixed = (mixed ^ (mixed >> 15)) * multiplier
    return where(mixed < 0, as_value(-1, FLOAT32), 1)


def backpropagate(nodes: Sequence[Node], seeds: Mapping[Value, Value]) -> dict[Value, Value]:
    """The gradient of each float32 value that leads through `nodes` to a key of `seeds`."""
    gradients = dict(seeds)
    for node in reversed(nodes):
        given = {y: gradients[y] for y in node.outputs if y in gradients}
        if given:
            for x, part in _pull_back(node, given):
                gradients[x] = gradients[x] + part if x in gradients else part
    return gradients


def _pull_back(node: Node, given: Mapping[Value, Value]) -> list[tuple[Value, Value]]:
    """Each operand's share of the gradients `given` for the results of `node`."""
    wanted = [(n, x) for n, x in enumerate(node.inputs) if x.dtype == FLOAT32 and x.data is None]
    y, g = next(iter(given.items()))
    shares = [(x, _by_rule(node, n, g) if len(node.outputs) == 1 else None) for n, x in wanted]
    if all(share for _, share in shares):
        return [(x, share) for x, share in shares if share]
    is_opaque = node.op.is_primitive or isinstance(node.op, Recurrent | Resize)
    if is_opaque or (results := node.op.decompose(*node.inputs)) is None:
        return [(x, share or _as_noise(x, y, g)) for x, share in shares]
    pairs = zip(node.outputs, as_tuple(results), strict=True)
    seeds = {new: given[old] for old, new in pairs if old in given}
    inner = backpropagate(sort_nodes(seeds, set(node.inputs)), seeds)
    return [(x, inner[x]) for x in dict.fromkeys(x for _, x in wanted) if x in inner]


def _by_rule(node: Node, position: int, g: Value) -> Value | None:
    x, y = node.inputs[position], node.output
    match op := node.op:
        case _ if op.elementwise:
            return _summed_to(_elementwise(node, position, g), x)
        case Conv() if position == 0:
            return _through_convolution(op, x, node.inputs[1], g)
        case MatMul() if position < 2:
            other = move_axis(node.inputs[1 - position], -1, -2)
            return _summed_to(MatMul()(other, g) if position else MatMul()(g, other), x)
        case Reshape():
            return reshape(g, x.shape)
        case Transpose(order):
            return transpose(g, map(order.index, range(x.rank)))
        case Broadcast():
            return _summed_to(g, x)
        case Concat(axis):
            start = sum(value.shape[axis] for value in node.inputs[:position])
            return narrow(g, axis, start, x.shape[axis])
        case Pad(pads):
            return Slice(tuple(before for before, _ in pads), x.shape, (1,) * x.rank)(g)
        case Slice(starts, sizes, steps) if set(steps) == {1}:
            spans = zip(starts, sizes, x.shape, strict=True)
            return pad(g, [(start, whole - start - size) for start, size, whole in spans])
        case Reduce("add"):
            return broadcast_to(g, x.shape)
        case Reduce("max" | "min"):
            return where(equal(x, y), g, 0)
        case Pool("max"):
            return where(x >= _resized_to(y, x), _resized_to(g, x), 0)
        case Pool() | Resize() if len(node.inputs) == 1:
            ratio = as_value(y.type.size, FLOAT32) / as_value(x.type.size, FLOAT32)
            return _resized_to(g, x) * ratio
    return None


def _elementwise(node: Node, position: int, g: Value) -> Value:
    match op := node.op:
        case Convert() | Binary("add"):
            return g
        case Binary("sub"):
            return -g if position else g
        case Binary("mul"):
            return g * node.inputs[1 - position]
        case Clamp(low, high):
            return where((node.output > low) & (node.output < high), g, 0)
    # Any other function gets a finite difference.
    x = node.inputs[position]
    step = unary("abs", x) * 1e-3 + 1e-4
    slope = (op(*replaced(node.inputs, position, x + step)) - node.output) / step
    return where(unary("abs", slope) < math.inf, g * slope, 0)


def _through_convolution(op: Conv, x: Value, weights: Value, g: Value) -> Value:
    outputs, *kernel, depth = weights.shape
    grouped = reshape(weights, (op.groups, outputs // op.groups, product(kernel), depth))
    swapped = reshape(transpose(grouped, (0, 3, 2, 1)), (x.shape[-1], *kernel, grouped.shape[1]))
    geometry = zip(op.pads, op.strides, op.dilations, kernel, strict=True)
    pads = tuple(
        (before, (g.shape[n] - 1) * stride + (taps - 1) * dilation + 1 - before - x.shape[n])
        for n, ((before, _), stride, dilation, taps) in enumerate(geometry, 1)
    )
    return ConvTranspose(**vars(dataclasses.replace(op, pads=pads, direct=True)))(g, swapped)


def _summed_to(g: Value, x: Value) -> Value:
    """Undo the broadcasting of `x`."""
    shape = (1,) * (g.rank - x.rank) + tuple(x.shape)
    axes = [n for n, size in enumerate(shape) if size == 1 and g.shape[n] != 1]
    return reshape(reduce("add", g, axes) if axes else g, x.shape)


def _resized_to(g: Value, x: Value) -> Value:
    axes = tuple(n for n in range(x.rank) if g.shape[n] != x.shape[n])
    sizes = tuple(x.shape[n] for n in axes)
    return Resize(axes, sizes, "nearest", "asymmetric")(g) if axes else g


def _as_noise(x: Value, y: Value, g: Value) -> Value:
    """A gradient for an operator that has no rule, assuming that it keeps the relative error."""

    def mean_square(value: Value) -> Value:
        return reduce("add", value * value, keep=False) / as_value(value.type.size, FLOAT32)

    total = reduce("add", g * g, keep=False) * mean_square(y) / (mean_square(x) + _TINY)
    return random_signs(x) * unary("sqrt", total / as_value(x.type.size, FLOAT32))
