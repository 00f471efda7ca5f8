"""Conversion of a caller's arrays, numbers and layouts to the values that operators take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ulna.errors import ModelError
from ulna.ir.conditions import require
from ulna.ir.dims import Expr
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, INT32, DType, Quantization, as_dtype, is_integer, limits
from ulna.ops import movement
from ulna.ops.elementwise import as_value
from ulna.ops.evaluation import evaluate
from ulna.ops.movement import transposed
from ulna.ops.quantized import quantize, reinterpreted
from ulna.passes.quantization import lower_quantization

TensorLike: TypeAlias = "Value | Expr | ArrayLike"
Layout = Literal["NWC", "NCW", "NHWC", "NCHW", "NDHWC", "NCDHW"]


def checked_dtype(dtype: DTypeLike) -> DType:
    if (found := as_dtype(dtype)).kind in "OSUMm":
        raise ModelError(f"expected a type of numbers, but got {dtype!r}")
    return found


def make_constant(
    data: ArrayLike, dtype: DTypeLike | None = None, quantization: Quantization | None = None
) -> Value:
    """A copy of `data`. Python's floats become float32, and its integers int32 if they fit."""
    try:
        array = np.array(data)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind in "OSU":
        raise ModelError(f"a constant must hold numbers, in rows of one length; got {data!r:.60}")
    if quantization and not is_integer(array.dtype):
        return folded(quantize(constant(array, FLOAT32), quantization))
    if quantization:
        dtype = quantization.dtype
    elif dtype is None and not isinstance(data, np.ndarray | np.generic):
        dtype = FLOAT32 if array.dtype.kind == "f" else INT32 if _fits(array, INT32) else None
    if dtype is not None and is_integer(checked_dtype(dtype)):
        require(_fits(array, dtype), f"the constant does not hold whole numbers of {dtype}")
    return constant(array, dtype, quantization)


def folded(value: Value) -> Value:
    """Constant-fold `value`, which must depend on no graph input."""
    (array,) = evaluate(lower_quantization(Graph.between([], [value]), "nearest"), [])
    return Value(value.type, data=array)


def _fits(array: np.ndarray, dtype: DTypeLike) -> bool:
    low, high = limits(as_dtype(dtype))
    whole = is_integer(array.dtype) or (array.dtype.kind == "f" and np.all(array % 1 == 0))
    return bool(whole and np.all((array >= low) & (array <= high)))


def operand(x: TensorLike, like: Value | None = None) -> Value:
    """`x` as a `Value`. An array or a number gets `like`'s dtype, or float32 if it is quantized."""
    if isinstance(x, Value | Expr):
        return as_value(x, like.type.real.dtype if like else INT32)
    return make_constant(x, like.type.real.dtype if like else None)


def operands(*items: TensorLike) -> list[Value]:
    """The items as `Value`s. Arrays and numbers get the dtype of the first `Value` among them."""
    like = next((item for item in items if isinstance(item, Value)), None)
    return [operand(item, like) for item in items]


def bias_operand(bias: TensorLike | None, x: Value, weights: Value) -> list[Value]:
    """The optional bias as a list of zero or one operands.

    If `x` and `weights` are quantized, an integer bias has the product of their scales as its own.
    """
    if bias is None:
        return []
    if not (x.quantization and weights.quantization):
        return [operand(bias, x)]
    require(x.quantization.axis is None, "the input must have one scale")
    return [scaled_bias(bias, np.multiply(weights.quantization.scale, x.quantization.scale))]


def scaled_bias(bias: TensorLike, scale: ArrayLike) -> Value:
    """`bias` as a `Value`. Integers with no quantization of their own are given `scale`."""
    value = operand(bias)
    if value.quantization or not is_integer(value.dtype):
        return value if isinstance(bias, Value) else make_constant(np.asarray(value.data), FLOAT32)
    return reinterpreted(value, Quantization(value.dtype, scale, 0, 0))


def channels_first(layout: Layout) -> bool:
    require(layout in get_args(Layout), f"the layout must be in {get_args(Layout)}; got {layout!r}")
    return layout[1] == "C"


def channel_axis(x: Value, layout: Layout) -> int:
    require(x.rank > 1, "the input needs a batch axis and a channel axis")
    return 1 if channels_first(layout) else x.rank - 1


def spatial_axes(x: Value, layout: Layout) -> tuple[int, ...]:
    return tuple(axis for axis in range(1, x.rank) if axis != channel_axis(x, layout))


def to_channels_last(x: Value, layout: Layout) -> Value:
    return transposed(x, (0, *spatial_axes(x, layout), channel_axis(x, layout)))


def in_layout(layout: Layout, x: Value, compute: Callable[[Value], Value]) -> Value:
    """Apply `compute`, which expects channels last, to `x`. `x` and the result are in `layout`."""
    result = compute(to_channels_last(x, layout))
    return movement.move_axis(result, -1, channel_axis(result, layout))


def per_axis(setting: int | Sequence[int], count: int, what: str) -> tuple[int, ...]:
    """Expand `setting`, a single integer or one for each axis, to `count` integers."""
    numbers = np.asarray(setting)
    fits = numbers.shape in ((), (count,)) and is_integer(numbers.dtype)
    require(fits, f"the {what} must be one integer or {count}; got {setting}")
    return tuple(np.broadcast_to(numbers, count).tolist())
