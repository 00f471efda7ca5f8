"""Elementwise operators, conversions, reductions and normalizations as Arm NN's layers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping

from ulna.errors import UnsupportedError
from ulna.formats.armnn.layers import BINARY, REDUCTIONS, UNARY
from ulna.formats.armnn.schema import KINDS
from ulna.formats.armnn.writer.source import Source, Translation
from ulna.ir.dims import product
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
# Of `P` in `tanh(x * P(x^2))`, highest first: a minimax fit to erf on -4..4, within 6e-8.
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
    "exp": lambda x: unary("sigmoid", x) / unary("sigmoid", -x),
    "expm1": lambda x: unary("exp", x) - 1,
    "log1p": lambda x: unary("log", x + 1),
}


def _name_of(function: str, names: Mapping[str, str]) -> str | None:
    """The first of Arm NN's names for `function`, which is the oldest."""
    return next((name for name, ours in names.items() if ours == function), None)


def _is_real(x: Value) -> bool:
    return is_float(x.type.real.dtype)


def _activation(source: Source, function: str, a: float = 0, b: float = 0) -> Value | None:
    return source.layer("Activation", function=function, a=a, b=b) if _is_real(source.x) else None


def _clamp(source: Source) -> Value | None:
    low, high = source.op.low, source.op.high
    if not _is_real(source.x):
        low, high = source.op.within(source.x.dtype)
        return minimum(maximum(source.x, low), high)
    if (low, high) == (0, math.inf):
        return _activation(source, "ReLu")
    return _activation(source, "BoundedReLu", high, low)


def _gelu(source: Source) -> Value | None:
    return None if source.op.approximate or source.old else _activation(source, "Gelu")


def _unary(source: Source, function: str) -> Value | None:
    x, name = source.x, _name_of(function, UNARY)
    if not (x.dtype == BOOL if function == "not" else _is_real(x)):
        return None
    if function in _AS_ACTIVATION:
        return _activation(source, *_AS_ACTIVATION[function])
    if name and name != "Floor" and not source.old:
        return source.layer("ElementwiseUnary", operation=name)
    if source.node.is_quantized:
        return None
    # Release 20.08 has ElementwiseUnary, but cannot read it from a file.
    if name in ("Floor", "Rsqrt"):
        return source.layer(name)
    if name and function not in _FORMULAS:
        source.require_recent(name)
    return _FORMULAS[function](x) if function in _FORMULAS else None


def _of_one_rank(source: Source) -> list[Value]:
    rank = source.result.rank
    return [reshape(x, (1,) * (rank - x.rank) + x.shape) for x in source.inputs]


def _binary(source: Source, function: str) -> Value | None:
    name, dtype = _name_of(function, BINARY), source.x.dtype
    logical = function in ("and", "or")
    if name is None or not (dtype == BOOL if logical else dtype == INT32 or _is_real(source.x)):
        return None
    if isinstance(source.op, Compare) or logical:
        kind = "LogicalBinary" if logical else "Comparison"
        return source.layer(kind, _of_one_rank(source), operation=name)
    exponent = source.inputs[1].data
    if function == "pow" and exponent is not None and exponent.tolist() in (2, [2]):
        return (
            None if source.node.is_quantized else reshape(source.x * source.x, source.result.shape)
        )
    if name in KINDS:
        return source.layer(name, _of_one_rank(source))
    return source.layer("ElementwiseBinary", _of_one_rank(source), operation=name)


def _convert(source: Source) -> Value:
    held = source.x.quantization, source.result.quantization
    if any(q and (q.axis is not None or q.dtype.itemsize > 2) for q in held):
        raise UnsupportedError("only a constant can have wide integers or several scales")
    if held[0] == held[1]:
        return source.x
    return source.layer("Quantize" if held[1] else "Dequantize")


def _reinterpret(source: Source) -> Value:
    """A Slice copies bytes. So does a Reshape, but Arm NN reads it with its input's scale."""
    size = int(source.result.size)
    flat, result = reshape(source.x, [size]), source.result.with_shape((size,))
    return reshape(source.layer("Slice", [flat], result, begin=[0], size=[size]), source.x.shape)


def _cast(source: Source) -> Value | None:
    if source.result.dtype == BOOL:
        return binary("not_equal", source.x, 0)
    return None if source.node.is_quantized else source.layer("Cast")


def _reduce(source: Source, function: str) -> Value | None:
    x, axes = source.x, source.op.axes
    if not (_is_real(x) or (x.dtype == INT32 and function != "mean")):
        return None
    if not axes:
        return None if source.node.is_quantized else x
    if x.rank > 4:
        return _reduce_merged(source)
    if function == "mean":
        return source.layer("Mean", axis=axes, keep_dims=True)
    if function == "add" and source.old and is_float(x.dtype):
        return source.layer("Mean", axis=axes, keep_dims=True) * product(x.shape[n] for n in axes)
    operation = _name_of(function, REDUCTIONS)
    return source.layer("Reduce", v_axis=axes, keep_dims=True, reduce_operation=operation)


def _reduce_merged(source: Source) -> Value:
    """As the rows of a matrix, since Arm NN reduces no tensor of more than four axes."""
    x, axes, result = source.x, source.op.axes, source.result
    kept = [axis for axis in range(x.rank) if axis not in axes]
    rows = reshape(transpose(x, (*kept, *axes)), (result.size, -1))
    op = dataclasses.replace(source.op, axes=(1,))
    return reshape(op(rows, quantization=result.quantization), result.shape)


def _position(source: Source) -> Value | None:
    op, result = source.op, source.result
    if op.last or result.dtype not in (INT32, INT64):
        return None
    flat = result.with_shape(replaced(result.shape, op.axis) or (1,))
    found = source.layer("ArgMinMax", result=flat, function=op.function.title(), axis=op.axis)
    return reshape(found, result.shape)


def _softmax(source: Source) -> Value | None:
    """Along the last axis, since early releases read no other from a file."""
    if source.node.is_quantized and isinstance(source.op, normalization.LogSoftmax):
        return None
    x = move_axis(source.x, source.op.axis, -1)
    result = source.layer(
        source.op.name, [x], source.result.with_shape(x.shape), beta=source.op.beta
    )
    return move_axis(result, -1, source.op.axis)


def _l2_normalize(source: Source) -> Value | None:
    x = source.x
    if source.op.axes != (x.rank - 1,):
        return None
    rows = reshape(x, (1, 1, -1, x.shape[-1]))
    type, epsilon = source.result.with_shape(rows.shape), source.op.epsilon
    result = source.layer("L2Normalization", [rows], type, eps=epsilon, data_layout="NHWC")
    return reshape(result, x.shape)


def _local_response(source: Source) -> Value | None:
    op = source.op
    layout = {(3,): "NHWC", (1,): "NCHW", (2, 3): "NCHW"}.get(op.axes)
    if layout is None or source.x.rank != 4 or op.before != op.after:
        return None
    if source.x.quantization != source.result.quantization:
        # Arm NN would store the result with the input's scale.
        return None
    return source.layer(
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
    Unary: lambda source: _unary(source, source.op.function),
    Binary: lambda source: _binary(source, source.op.function),
    Compare: lambda source: _binary(source, source.op.function),
    Clamp: _clamp,
    Cast: _cast,
    Convert: _convert,
    Reinterpret: _reinterpret,
    Reduce: lambda source: _reduce(source, source.op.function),
    Mean: lambda source: _reduce(source, "mean"),
    ArgExtreme: _position,
    activations.Elu: lambda source: _activation(source, "Elu", source.op.alpha),
    activations.Gelu: _gelu,
    activations.HardSwish: lambda source: _activation(source, "HardSwish"),
    activations.LeakyRelu: lambda source: _activation(source, "LeakyReLu", source.op.alpha),
    activations.Prelu: lambda source: source.layer("Prelu", _of_one_rank(source)),
    activations.Rsqrt: lambda source: _unary(source, "rsqrt"),
    activations.SquaredDifference: lambda source: _binary(source, "squared_difference"),
    normalization.L2Normalize: _l2_normalize,
    normalization.LocalResponseNormalize: _local_response,
    normalization.LogSoftmax: _softmax,
    normalization.Softmax: _softmax,
}
