"""Elementwise operators, conversions, reductions and normalizations as Arm NN's layers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

from ulna.errors import UnsupportedError
from ulna.formats.armnn.layers import BINARY, REDUCTIONS, UNARY
from ulna.formats.armnn.schema import KINDS
from ulna.formats.armnn.writer.source import Source, Translation
from ulna.ir.dims import product, static
from ulna.ir.nodes import Op, Value
from ulna.ir.types import BOOL, INT32, is_float
from ulna.ops import activations, normalization
from ulna.ops.elementwise import Binary, Cast, Clamp, Compare, Unary, binary, cast, maximum, minimum
from ulna.ops.movement import move_axis, replaced, reshape
from ulna.ops.quantized import Convert, Reinterpret
from ulna.ops.reduction import ArgExtreme, Mean, Reduce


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
    if function in ("sigmoid", "tanh"):
        return _activation(source, "Sigmoid" if function == "sigmoid" else "TanH", 1, 1)
    name = _name_of(function, UNARY)
    if name is None or not (source.x.dtype == BOOL if function == "not" else _is_real(source.x)):
        return None
    if name == "Floor":
        return None if source.node.is_quantized else source.layer(name)
    if name in ("LogicalNot", "Log", "Sin", "Ceil"):
        source.require_recent(name)
    return source.layer("ElementwiseUnary", operation=name)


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
    return source.layer("Reshape", target_shape=static(source.x.shape) or (1,))


def _cast(source: Source) -> Value | None:
    if source.result.dtype == BOOL:
        return binary("not_equal", source.x, 0)
    return None if source.node.is_quantized else source.layer("Cast")


def _reduce(source: Source, function: str) -> Value | None:
    x, axes = source.x, source.op.axes
    if not axes:
        return None if source.node.is_quantized else x
    if function == "mean":
        return source.layer("Mean", axis=axes, keep_dims=True) if _is_real(x) else None
    if function == "add" and source.old and is_float(x.dtype):
        return source.layer("Mean", axis=axes, keep_dims=True) * product(x.shape[n] for n in axes)
    if not (_is_real(x) or x.dtype == INT32):
        return None
    operation = _name_of(function, REDUCTIONS)
    return source.layer("Reduce", v_axis=axes, keep_dims=True, reduce_operation=operation)


def _position(source: Source) -> Value | None:
    op, result = source.op, source.result
    if op.last:
        return None
    flat = dataclasses.replace(result, shape=replaced(result.shape, op.axis) or (1,), dtype=INT32)
    found = source.layer("ArgMinMax", result=flat, function=op.function.title(), axis=op.axis)
    return cast(reshape(found, result.shape), result.dtype)


def _softmax(source: Source) -> Value:
    """Along the last axis, since early releases read no other from a file."""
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
    return source.layer(
        "Normalization",
        norm_channel_type="Across" if len(op.axes) == 1 else "Within",
        norm_size=2 * op.before + 1,
        alpha=op.alpha,
        beta=op.beta,
        k=op.bias,
        data_layout=layout,
    )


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
    activations.Softplus: lambda source: _activation(source, "SoftReLu"),
    activations.SquaredDifference: lambda source: _binary(source, "squared_difference"),
    normalization.L2Normalize: _l2_normalize,
    normalization.LocalResponseNormalize: _local_response,
    normalization.LogSoftmax: _softmax,
    normalization.Softmax: _softmax,
}
