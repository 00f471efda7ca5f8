"""Elementwise operators, conversions, reductions and normalizations as Arm NN's layers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping

from ulna.errors import UnsupportedError
from ulna.formats.armnn.layers import BINARY, REDUCTIONS, UNARY
from ulna.formats.armnn.schema import KINDS
from ulna.formats.armnn.writer.context import NodeContext, Translation
from ulna.ir.nodes import Op, Value
from ulna.ir.types import BOOL, FLOAT32, INT32, INT64, is_float
from ulna.ops import activations, normalization
from ulna.ops.elementwise import (
    Binary,
    Cast,
    Clamp,
    Compare,
    Unary,
    binary,
    cast,
    maximum,
    minimum,
    unary,
)
from ulna.ops.movement import move_axis, replaced, reshape, transpose
from ulna.ops.quantized import Convert, Reinterpret
from ulna.ops.reduction import ArgExtreme, Mean, Reduce

_AS_ACTIVATION: dict[str, tuple[str, float, float]] = {
    "abs": ("Abs", 0, 0),
    "neg": ("Linear", -1, 0),
    "sigmoid": ("Sigmoid", 0, 0),
    "sqrt": ("Sqrt", 0, 0),
    "tanh": ("TanH", 1, 1),
}
# The coefficients of `P`, highest first. `tanh(x * P(x^2))` is a minimax fit to erf on -4..4,
# within 6e-8.
_ERF = (
    1.58960257e-7,
    -5.98569131e-6,
    8.97125917e-5,
    -6.25719586e-4,
    -1.84383676e-4,
    0.102765481,
    1.12837971,
)


def _erf(x: Value) -> Value:
    bounded = Clamp(-4, 4)(cast(x, FLOAT32))
    square = bounded * bounded
    total = square * _ERF[0] + _ERF[1]
    for coefficient in _ERF[2:]:
        total = total * square + coefficient
    return cast(unary("tanh", total * bounded), x.dtype)


_FORMULAS: dict[str, Callable[[Value], Value]] = {
    "erf": _erf,
    "expm1": lambda x: unary("exp", x) - 1,
    "log1p": lambda x: unary("log", x + 1),
}


def _name_of(function: str, names: Mapping[str, str]) -> str | None:
    """The first of Arm NN's names for `function`, which is the oldest."""
    return next((name for name, ours in names.items() if ours == function), None)


def _is_real(x: Value) -> bool:
    return is_float(x.type.real.dtype)


def _activation(context: NodeContext, function: str, a: float = 0, b: float = 0) -> Value | None:
    return context.layer("Activation", function=function, a=a, b=b) if _is_real(context.x) else None


def _clamp(context: NodeContext) -> Value | None:
    low, high = context.op.low, context.op.high
    if not _is_real(context.x):
        low, high = context.op.within(context.x.dtype)
        return minimum(maximum(context.x, low), high)
    if (low, high) == (0, math.inf):
        return _activation(context, "ReLu")
    return _activation(context, "BoundedReLu", high, low)


def _gelu(context: NodeContext) -> Value | None:
    return None if context.op.approximate else _activation(context, "Gelu")


def _unary(context: NodeContext, function: str) -> Value | None:
    x, name = context.x, _name_of(function, UNARY)
    if not (x.dtype == BOOL if function == "not" else _is_real(x)):
        return None
    if function in _AS_ACTIVATION:
        return _activation(context, *_AS_ACTIVATION[function])
    if name and name != "Floor":
        return context.layer("ElementwiseUnary", operation=name)
    if context.node.is_quantized:
        return None
    if name == "Floor":
        return context.layer(name)
    return _FORMULAS[function](x) if function in _FORMULAS else None


def _with_equal_ranks(context: NodeContext) -> list[Value]:
    rank = context.result.rank
    return [reshape(x, (1,) * (rank - x.rank) + x.shape) for x in context.inputs]


def _binary(context: NodeContext, function: str) -> Value | None:
    name, dtype = _name_of(function, BINARY), context.x.dtype
    logical = function in ("and", "or")
    if name is None or not (dtype == BOOL if logical else dtype == INT32 or _is_real(context.x)):
        return None
    if isinstance(context.op, Compare) or logical:
        kind = "LogicalBinary" if logical else "Comparison"
        return context.layer(kind, _with_equal_ranks(context), operation=name)
    exponent = context.inputs[1].data
    if function == "pow" and exponent is not None and exponent.tolist() in (2, [2]):
        return (
            None
            if context.node.is_quantized
            else reshape(context.x * context.x, context.result.shape)
        )
    if name in KINDS:
        return context.layer(name, _with_equal_ranks(context))
    return context.layer("ElementwiseBinary", _with_equal_ranks(context), operation=name)


def _convert(context: NodeContext) -> Value:
    quantizations = context.x.quantization, context.result.quantization
    if any(q and (q.axis is not None or q.dtype.itemsize > 2) for q in quantizations):
        raise UnsupportedError("only a constant can have wide integers or several scales")
    if quantizations[0] == quantizations[1]:
        return context.x
    return context.layer("Quantize" if quantizations[1] else "Dequantize")


def _reinterpret(context: NodeContext) -> Value:
    """Use a Slice, which copies bytes. Arm NN would give a Reshape's result the input's scale."""
    size = int(context.result.size)
    flat, result = reshape(context.x, [size]), context.result.with_shape((size,))
    return reshape(context.layer("Slice", [flat], result, begin=[0], size=[size]), context.x.shape)


def _cast(context: NodeContext) -> Value | None:
    if context.result.dtype == BOOL:
        return binary("not_equal", context.x, 0)
    return None if context.node.is_quantized else context.layer("Cast")


def _reduce(context: NodeContext, function: str) -> Value | None:
    x, axes = context.x, context.op.axes
    if not (_is_real(x) or (x.dtype == INT32 and function != "mean")):
        return None
    if not axes:
        return None if context.node.is_quantized else x
    if x.rank > 4:
        return _reduce_merged(context)
    if function == "mean":
        return context.layer("Mean", axis=axes, keep_dims=True)
    operation = _name_of(function, REDUCTIONS)
    return context.layer("Reduce", v_axis=axes, keep_dims=True, reduce_operation=operation)


def _reduce_merged(context: NodeContext) -> Value:
    """Reduce the rows of a matrix, since Arm NN cannot reduce a tensor of more than four axes."""
    x, axes, result = context.x, context.op.axes, context.result
    kept = [axis for axis in range(x.rank) if axis not in axes]
    rows = reshape(transpose(x, (*kept, *axes)), (result.size, -1))
    op = dataclasses.replace(context.op, axes=(1,))
    return reshape(op(rows, quantization=result.quantization), result.shape)


def _arg_min_max(context: NodeContext) -> Value | None:
    op, result = context.op, context.result
    if op.last or result.dtype not in (INT32, INT64):
        return None
    flat = result.with_shape(replaced(result.shape, op.axis) or (1,))
    found = context.layer("ArgMinMax", result=flat, function=op.function.title(), axis=op.axis)
    return reshape(found, result.shape)


def _softmax(context: NodeContext) -> Value | None:
    """Move the axis last, since early releases do not read the axis from a file."""
    if context.node.is_quantized and isinstance(context.op, normalization.LogSoftmax):
        return None
    x = move_axis(context.x, context.op.axis, -1)
    result = context.layer(
        context.op.name, [x], context.result.with_shape(x.shape), beta=context.op.beta
    )
    return move_axis(result, -1, context.op.axis)


def _l2_normalize(context: NodeContext) -> Value | None:
    x = context.x
    if context.op.axes != (x.rank - 1,):
        return None
    rows = reshape(x, (1, 1, -1, x.shape[-1]))
    type, epsilon = context.result.with_shape(rows.shape), context.op.epsilon
    result = context.layer("L2Normalization", [rows], type, eps=epsilon, data_layout="NHWC")
    return reshape(result, x.shape)


def _local_response(context: NodeContext) -> Value | None:
    op = context.op
    layout = {(3,): "NHWC", (1,): "NCHW", (2, 3): "NCHW"}.get(op.axes)
    if layout is None or context.x.rank != 4 or op.before != op.after:
        return None
    if context.x.quantization != context.result.quantization:
        # Arm NN would store the result with the input's scale.
        return None
    return context.layer(
        "Normalization",
        norm_channel_type="Across" if len(op.axes) == 1 else "Within",
        norm_size=2 * op.before + 1,
        alpha=op.alpha,
        beta=op.beta,
        k=op.bias,
        data_layout=layout,
    )


# Softplus is left to its decomposition, since Arm NN reads SoftReLu from a file as Sigmoid.
TRANSLATIONS: dict[type[Op], Translation] = {
    Unary: lambda context: _unary(context, context.op.function),
    Binary: lambda context: _binary(context, context.op.function),
    Compare: lambda context: _binary(context, context.op.function),
    Clamp: _clamp,
    Cast: _cast,
    Convert: _convert,
    Reinterpret: _reinterpret,
    Reduce: lambda context: _reduce(context, context.op.function),
    Mean: lambda context: _reduce(context, "mean"),
    ArgExtreme: _arg_min_max,
    activations.Elu: lambda context: _activation(context, "Elu", context.op.alpha),
    activations.Gelu: _gelu,
    activations.HardSwish: lambda context: _activation(context, "HardSwish"),
    activations.LeakyRelu: lambda context: _activation(context, "LeakyReLu", context.op.alpha),
    activations.Prelu: lambda context: context.layer("Prelu", _with_equal_ranks(context)),
    activations.Rsqrt: lambda context: _unary(context, "rsqrt"),
    activations.SquaredDifference: lambda context: _binary(context, "squared_difference"),
    normalization.L2Normalize: _l2_normalize,
    normalization.LocalResponseNormalize: _local_response,
    normalization.LogSoftmax: _softmax,
    normalization.Softmax: _softmax,
}
