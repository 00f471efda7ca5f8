"""The fused float operators that ONNX Runtime's optimizers write, decomposed into their parts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.operators.activations import activation, celu
from ulna.formats.onnx.operators.normalization import group_normalized
from ulna.formats.onnx.registry import MICROSOFT, operator, translate_as
from ulna.ir.conditions import require
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT32, INT32
from ulna.ops.activations import (
    Elu,
    Gelu,
    HardSigmoid,
    HardSwish,
    LeakyRelu,
    ScaledTanh,
    Softplus,
    Softsign,
    Swish,
    ThresholdedRelu,
)
from ulna.ops.elementwise import Clamp, cast, equal, unary, widen
from ulna.ops.indexing import take
from ulna.ops.movement import channels_first, channels_last, full, move_axis, narrow
from ulna.ops.normalization import LayerNorm, RmsNormalize, inverse_deviation, moments, scaled
from ulna.ops.rearrange import split
from ulna.ops.reduction import reduce

# Each takes the tensor and the activation's two parameters. An omitted parameter is zero.
_ACTIVATIONS: Mapping[str, Callable[[Value, float, float], Value]] = {
    "": lambda x, a, b: x,
    "Relu": lambda x, a, b: Clamp(0)(x),
    "Clip": lambda x, a, b: Clamp(a, b)(x),
    "LeakyRelu": lambda x, a, b: LeakyRelu(a)(x),
    "ThresholdedRelu": lambda x, a, b: ThresholdedRelu(a)(x),
    "Elu": lambda x, a, b: Elu(a)(x),
    "Selu": lambda x, a, b: Elu(a)(x) * b,
    "Celu": lambda x, a, b: celu(x, a),
    "ScaledTanh": lambda x, a, b: ScaledTanh(a, b)(x),
    "ParametricSoftplus": lambda x, a, b: Softplus()(x * b) * a,
    "Sigmoid": lambda x, a, b: unary("sigmoid", x),
    "Tanh": lambda x, a, b: unary("tanh", x),
    "HardSigmoid": lambda x, a, b: HardSigmoid(a, b)(x),
    "HardSwish": lambda x, a, b: HardSwish()(x),
    "Softplus": lambda x, a, b: Softplus()(x),
    "Softsign": lambda x, a, b: Softsign()(x),
}


def plus(x: Value, *terms: Value | None) -> Value:
    """`x` plus those of `terms` that are not None, in the dtype of `x`."""
    return sum((cast(term, x.dtype) for term in terms if term is not None), x)


@operator("FusedConv", domain=MICROSOFT)
def _fused_conv(node: OnnxNode) -> Value:
    first, second, *_ = (*node.reals("activation_params", ()), 0, 0)
    total = plus(translate_as(node, "Conv", node.items, 11), node.optional(3))
    return node.mapped("activation", _ACTIVATIONS, "")(total, first, second)


@operator("FusedGemm", domain=MICROSOFT)
def _fused_gemm(node: OnnxNode) -> Value:
    alpha, beta, gamma = (node.real(f"activation_{name}", 0) for name in ("alpha", "beta", "gamma"))
    function = node.mapped("activation", _ACTIVATIONS, "")
    return function(translate_as(node, "Gemm", node.items, 13), alpha, beta or gamma)


@operator("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def _fused_mat_mul(node: OnnxNode) -> Value:
    def operand(position: int, letter: str) -> Value:
        x = node.input(position)
        x = move_axis(x, 0, -2) if node.flag(f"transBatch{letter}") else x
        return move_axis(x, -1, -2) if node.flag(f"trans{letter}") and x.rank > 1 else x

    result, alpha = operand(0, "A") @ operand(1, "B"), node.real("alpha", 1)
    return result if alpha == 1 else result * alpha


@activation("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def _gelu(node: OnnxNode, x: Value) -> Value:
    return Gelu(approximate=node.operator == "FastGelu")(plus(x, node.optional(1)))


@activation("GemmFastGelu", domain=MICROSOFT)
def _gemm_fast_gelu(node: OnnxNode, x: Value) -> Value:
    return Gelu(approximate=True)(plus(x @ widen(node.input(1)), node.optional(2)))


@activation("QuickGelu", domain=MICROSOFT)
def _quick_gelu(node: OnnxNode, x: Value) -> Value:
    return Swish(node.real("alpha", 1.702))(x)


@activation("BiasSplitGelu", domain=MICROSOFT)
def _bias_split_gelu(node: OnnxNode, x: Value) -> Value:
    linear, gate = split(plus(x, node.input(1)), 2, -1)
    return linear * Gelu()(gate)


@activation("BiasAdd", domain=MICROSOFT)
def _bias_add(node: OnnxNode, x: Value) -> Value:
    return plus(x, node.input(1), node.input(2))


@operator("GatedAdd", domain=MICROSOFT)
def _gated_add(node: OnnxNode) -> Value:
    gate, weights = node.input(2), node.optional(3)
    return node.input(0) + node.input(1) * (unary("sigmoid", gate @ weights) if weights else gate)


@activation("ScaledSiLU", domain=MICROSOFT)
def _scaled_silu(node: OnnxNode, x: Value) -> Value:
    alpha, scale = node.real("alpha", 1), node.optional(1)
    return Swish()(x * (alpha if scale is None else cast(scale, x.dtype)))


@activation("GroupNorm", domain=MICROSOFT)
def _group_norm(node: OnnxNode, x: Value) -> Value:
    is_last = node.flag("channels_last", True)
    y = group_normalized(node, channels_first(x) if is_last else x, node.integer("groups"))
    y = Swish()(y) if node.flag("activation") else y
    return channels_last(y) if is_last else y


@operator("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _skip_layer_normalization(node: OnnxNode) -> Sequence[Value | None]:
    x, centres = node.input(0), node.operator == "SkipLayerNormalization"
    total = plus(widen(x), node.optional(4 if centres else 3), node.input(1))
    op = (LayerNorm if centres else RmsNormalize)((x.rank - 1,), node.real("epsilon", 1e-12))
    result = scaled(op(total), node.input(2), node.optional(3) if centres else None)
    mean = inverse = None
    if node.wants(1) or node.wants(2):
        if centres:
            mean, variance = moments(total, op.axes)
        else:
            variance = reduce("mean", total * total, op.axes)
            mean = full(variance.shape, 0, total.dtype)
        mean, inverse = cast(mean, FLOAT32), cast(inverse_deviation(variance, op.epsilon), FLOAT32)
    return cast(result, x.dtype), mean, inverse, cast(total, x.dtype)


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def _embed_layer_normalization(node: OnnxNode) -> Sequence[Value]:
    words, table, mask = node.input(0), node.input(2), node.optional(7)
    require(words.rank == 2, "the ids must be [batch, length]")
    node.ignore("mask_index_type")  # It only says whether the file names the second output.
    segments, positions = node.optional(1), node.optional(8)
    total = plus(
        widen(take(table, words, 0)),
        narrow(node.input(3), 0, 0, words.shape[1])
        if positions is None
        else take(node.input(3), positions, 0),
        None if segments is None else take(node.input(4), segments, 0),
    )
    normal = LayerNorm((2,), node.real("epsilon", 1e-12))(total)
    lengths = full(words.shape[:1], 0, INT32)
    if mask is not None:
        lengths = reduce("add", cast(equal(mask, 1), INT32), [1], keep=False)
    result = scaled(normal, node.input(5), node.input(6))
    return cast(result, table.dtype), lengths, cast(total, table.dtype)
