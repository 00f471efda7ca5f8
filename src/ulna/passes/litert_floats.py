"""Float operators with the formulas and the summation order of LiteRT's reference kernels.

Reference rounding needs these in a model that quantizes floats that it has computed, because a
float that is off by one ulp can round to another integer. Each sum becomes a loop, which is slow.
"""

from __future__ import annotations

import math

from ulna.ir.dims import product
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Op, Value, as_tuple
from ulna.ir.rewrite import Replacement, Uses, inline, parameters, rewrite
from ulna.ir.types import FLOAT32, FLOAT64
from ulna.ops.activations import Elu, Gelu, HardSwish
from ulna.ops.contraction import Conv, FullyConnected, MatMul
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.elementwise import Binary, Clamp, Unary, broadcast_shapes, cast, maximum, unary, where
from ulna.ops.movement import full, move_axis, reshape, squeeze
from ulna.ops.normalization import L2Normalize, LogSoftmax, Softmax
from ulna.ops.pooling import Pool
from ulna.ops.quantized import Convert
from ulna.ops.recurrent import scan
from ulna.ops.reduction import Cumulative, Mean, Reduce
from ulna.ops.resize import Resize
from ulna.passes.bodies import with_bodies
from ulna.passes.quantization.nearest.reduction import reduced_axes_first
from ulna.passes.quantization.reference.resize import bilinear_in_floats, is_bilinear
from ulna.passes.rules import splat_value

# LiteRT's sigmoid is 1 above the first threshold, and `exp(x)` below the second.
_SIGMOID_HIGH, _SIGMOID_LOW = 16.619047164916992, -9


def quantizes_floats(graph: Graph) -> bool:
    """Whether `graph`, or a body in it, quantizes computed floats with a `literal` `Convert`."""
    for node in graph.nodes:
        if isinstance(node.op, Convert) and node.op.literal and node.inputs[0].node:
            return True
        if any(map(quantizes_floats, parameters(node.op, Graph))):
            return True
    return False


def with_litert_floats(graph: Graph) -> Graph:
    def rule(node: Node, uses: Uses) -> Replacement:
        if results := with_bodies(node, with_litert_floats, set()):
            return results
        if node.is_quantized or node.outputs[0].dtype != FLOAT32:
            return None
        return _function(node.op, *node.inputs) or _with_ordered_sums(node.op, *node.inputs)

    return rewrite(graph, rule)


def _as_libm(op: Op, *operands: Value) -> Value:
    """`op` as the C library computes it, assuming correct rounding: in float64, rounded once."""
    return cast(op(*(cast(x, FLOAT64) for x in operands)), FLOAT32)


def _exp(x: Value) -> Value:
    return _as_libm(Unary("exp"), x)


def _is_repeated_product(exponent: Value, x: Value) -> bool:
    """Whether LiteRT multiplies and does not call `pow`: for a broadcast scalar from 1 to 64."""
    is_broadcast = exponent.type.size == 1 and exponent.rank <= x.rank and exponent.shape != x.shape
    return is_broadcast and splat_value(exponent) in range(1, 65)


def _whole_power(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _function(op: Op, *operands: Value) -> Value | None:
    match op, operands:
        case Binary("pow"), (x, exponent) if _is_repeated_product(exponent, x):
            return _whole_power(x, int(splat_value(exponent)))
        case Unary("exp" | "log" | "sin" | "cos" | "tanh") | Elu(), _:
            return _as_libm(op, *operands)
        case Binary("pow" | "atan2" | "floor_div"), _:
            return _as_libm(op, *operands)
        case Unary("sigmoid"), (x,):
            inside = where(x < _SIGMOID_LOW, _exp(x), 1 / (_exp(-x) + 1))
            return where(x > _SIGMOID_HIGH, 1, inside)
        case HardSwish(), (x,):
            return x * Clamp(0, 6)(x + 3) / 6
        case Gelu(approximate=True), (x,):
            inner = (x + x * 0.044715 * x * x) * math.sqrt(2 / math.pi)
            return x * 0.5 * (_as_libm(Unary("tanh"), inner) + 1)
        case Gelu(), (x,):
            complement = 1 - unary("erf", cast(x * -math.sqrt(0.5), FLOAT64))
            return x * 0.5 * cast(complement, FLOAT32)
        case Resize() as resize, (x,) if is_bilinear(resize):
            return bilinear_in_floats(resize, x)
    return None


def _with_ordered_sums(op: Op, *operands: Value) -> Value | None:
    match op, operands:
        case Reduce("add" | "mul" as function, axes), (x,):
            return _in_order(x, axes, function)
        case Mean(axes), (x,):
            return _in_order(x, axes) / product(x.shape[axis] for axis in axes)
        case Cumulative("add", axis), (x,):
            terms = move_axis(x, axis, 0)
            _, totals = scan(lambda a, b: [a + b] * 2, [full(terms.shape[1:], 0, FLOAT32)], [terms])
            return move_axis(totals, 0, axis)
        case Softmax(axis, beta), (x,):
            exponentials = _exp((x - Reduce("max", (axis,))(x)) * beta)
            return exponentials / _in_order(exponentials, (axis,))
        case LogSoftmax(axis, 1), (x,):
            shifted = x - Reduce("max", (axis,))(x)
            return shifted - _as_libm(Unary("log"), _in_order(_exp(shifted), (axis,)))
        case L2Normalize(axes, epsilon), (x,):
            return x / maximum(unary("sqrt", _in_order(x * x, axes)), math.sqrt(epsilon))
        case Pool("average" | "l2") as pool, (x,):
            return _pooled(pool, x)
        case MatMul(), (a, b, *bias):
            columns, rows = move_axis(a, -1, 0)[..., None], move_axis(b, -2, 0)[..., None, :]
            return sum(bias, _sum_of_products(columns, rows))
        case Conv() as conv, (x, weights, *bias):
            return sum(bias, _convolved(conv, x, weights))
        case FullyConnected() | ConvTranspose(), _:
            given = [Value(value.type) for value in operands]
            plain = Graph.between(given, as_tuple(op.decompose(*given)))
            return inline(with_litert_floats(plain), operands)[0]
    return None


def _in_order(x: Value, axes: tuple[int, ...], function: str = "add") -> Value:
    """The sum or product over `axes`, accumulated sequentially. The axes are kept with size 1."""
    terms = reduced_axes_first(x, axes)
    start = full(terms.shape[1:], int(function == "mul"), FLOAT32)
    (total,) = scan(lambda a, b: [Binary(function)(a, b)], [start], [terms])
    return reshape(total, [1 if axis in axes else size for axis, size in enumerate(x.shape)])


def _sum_of_products(a: Value, b: Value) -> Value:
    """`a[0] * b[0] + a[1] * b[1] + ...`, with each product rounded before it is added."""
    start = full(broadcast_shapes(a.shape[1:], b.shape[1:]), 0, FLOAT32)
    return scan(lambda total, x, y: [total + x * y], [start], [a, b])[0]


def _pooled(pool: Pool, x: Value) -> Value:
    windows = pool.windows(x * x if pool.function == "l2" else x, 0)
    taps = tuple(range(2, windows.rank - 1, 2))
    means = squeeze(_in_order(windows, taps), *taps) / cast(pool.counts(x.shape), FLOAT32)
    return unary("sqrt", means) if pool.function == "l2" else means


def _convolved(conv: Conv, x: Value, weights: Value) -> Value:
    """Sum in LiteRT's order: kernel taps in the outer loop, and channels in the inner one."""
    outputs, depth = weights.shape[0], weights.shape[-1]
    geometry = Pool("add", weights.shape[1:-1], conv.strides, conv.pads, conv.dilations)
    windows = geometry.windows(x, 0)
    grouped = reshape(windows, (*windows.shape[:-1], conv.groups, depth))
    inputs = reduced_axes_first(grouped, (*range(2, windows.rank - 1, 2), windows.rank))
    filters = reshape(weights, (conv.groups, outputs // conv.groups, inputs.shape[0]))
    total = _sum_of_products(inputs[..., None], move_axis(filters, 2, 0))
    return reshape(total, (*total.shape[:-2], outputs))
