"""Helpers for converters: fused activations, weights, and operands that hold shapes or axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulna.ir.conditions import require, require_at_most
from ulna.ir.dims import Dim, Shape
from ulna.ir.nodes import Op, Value, as_tuple, constant
from ulna.ir.types import INT8, INT32, INT64, UINT8, Quantization, is_float, is_integer
from ulna.ops.elementwise import Bitcast, Clamp, Unary, cast
from ulna.ops.host import define_sizes
from ulna.ops.known import known, known_numbers
from ulna.ops.movement import Concat, check_axis, reshape
from ulna.ops.quantized import reinterpreted

_MAX_RUN_TIME_ENTRIES = 64
CLAMPS = {"RELU": Clamp(0), "RELU6": Clamp(0, 6), "RELU_N1_TO_1": Clamp(-1, 1)}


def apply_activation(x: Value, activation: str) -> Value:
    if activation == "NONE":
        return x
    if activation == "SIGN_BIT":
        return cast(Bitcast(INT32)(x) < 0, x.dtype)
    return CLAMPS.get(activation, Unary("tanh"))(x, quantization=x.quantization)


def stored(x: Value) -> Value:
    """`x` without its quantization, if it has any: the raw integers."""
    return reinterpreted(x, None)


def weights_for(x: Value, weights: Value) -> Value:
    """`weights` in the type that a layer with the input `x` needs."""
    if not is_float(x.dtype):
        return weights
    quantization = weights.quantization
    if weights.dtype == UINT8 and quantization and weights.data is not None:
        # Early converters labelled the int8 weights of float layers as uint8.
        signed = Quantization(INT8, quantization.scale, 0, quantization.axis)
        return constant(weights.data.view(INT8), quantization=signed)
    return cast(weights, x.dtype) if is_float(weights.dtype) else weights


def bias_for(x: Value, weights: Value, bias: Value | None) -> list[Value]:
    """The bias as a list of zero or one operands.

    An integer bias has the input's scale times the weights', whatever scale the file declares.
    """
    if bias is None:
        return []
    bias = reshape(bias, [bias.type.size])
    if not (x.quantization and weights.quantization and is_integer(bias.dtype)):
        return [cast(bias, x.dtype) if is_float(x.dtype) else bias]
    require(x.quantization.axis is None, "the input must have one scale")
    scale = x.quantization.scale * np.array(weights.quantization.scale)
    return [reinterpreted(bias, Quantization(bias.dtype, scale, 0, 0))]


def apply_movement(op: Op, *operands: Value) -> tuple[Value, ...]:
    """Apply a data movement operator.

    int32 and int64 operands may hold a shape. For those `op` is decomposed at once, since constant
    propagation sees only through primitives.
    """
    if operands[0].dtype in (INT32, INT64):
        return as_tuple(op.decompose(*operands))
    return op.apply(operands).outputs


def constant_integers(tensor: Value, role: str) -> list[int]:
    """The elements of an operand that must be constant. `role` names it in errors."""
    require(is_integer(tensor.dtype), f"{role} must be integers, not {tensor.dtype}")
    return list(known_numbers(stored(tensor), role).ravel().tolist())


def axis_in(tensor: Value, rank: int) -> int:
    require(tensor.type.size == 1, f"expected one axis, got {tensor.type.size}")
    return check_axis(constant_integers(tensor, "the axis")[0], rank)


def integer_entries(tensor: Value) -> list[Any]:
    """Each element of a short integer tensor: a `Dim` if it is known, or else a scalar value."""
    require(is_integer(tensor.dtype), f"expected integers, got {tensor.dtype}")
    tensor = stored(tensor)
    if (array := known(tensor)) is not None:
        return list(array.ravel().tolist())
    if (joined := tensor.made_by(Concat)) and joined[0].axis == 0:
        return [entry for part in joined[1] for entry in integer_entries(part)]
    require_at_most(tensor.type.size, _MAX_RUN_TIME_ENTRIES, "too many sizes come from data")
    flat = reshape(tensor, [tensor.type.size])
    return [flat[n] for n in range(int(tensor.type.size))]


def as_size(entry: Value | Dim, low: float = 0) -> Dim:
    """One of `integer_entries` as a dimension: a new symbol, if it is computed at run time."""
    return define_sizes(entry, low)[0] if isinstance(entry, Value) else entry


def sizes(tensor: Value, count: int | None = None) -> Shape:
    found = integer_entries(tensor)
    require(count in (None, len(found)), f"expected {count} sizes, got {len(found)}")
    return tuple(map(as_size, found))


def pairs(tensor: Value, count: int) -> Sequence[tuple[Dim, Dim]]:
    """`count` pairs of (before, after), such as paddings or crops."""
    flat = sizes(tensor, 2 * count)
    return list(zip(flat[::2], flat[1::2], strict=True))


def as_index(entry: Value | Dim) -> Dim:
    """Like `as_size`, for an index that may be negative."""
    return as_size(entry, -math.inf)
