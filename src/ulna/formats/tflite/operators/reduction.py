"""Reductions, running totals and sorting."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ulna.errors import UnsupportedError
from ulna.formats.tflite import options as tables
from ulna.formats.tflite.context import OperatorContext
from ulna.formats.tflite.operators.common import axis_in, constant_integers, sizes, stored
from ulna.formats.tflite.registry import builtin
from ulna.ir.conditions import require
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT32, FLOAT64, INT32, INT64
from ulna.ops.accumulation import accumulate
from ulna.ops.elementwise import binary, cast
from ulna.ops.movement import Windows, check_axis, reshape, squeeze
from ulna.ops.reduction import ArgExtreme, Mean, Reduce, TopK, reduce, sorted_axes

_REDUCTIONS = {
    "MEAN": "mean",
    "SUM": "add",
    "REDUCE_PROD": "mul",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_ANY": "max",
    "REDUCE_ALL": "min",
}
_WINDOW_REDUCTIONS = {
    "ADD": "add",
    "MUL": "mul",
    "MINIMUM": "min",
    "MAXIMUM": "max",
    "ALL": "min",
    "ANY": "max",
}


def _reduce(function: str, context: OperatorContext, x: Value, axes: Value) -> Value:
    chosen = sorted_axes(constant_integers(axes, "the axes") if x.rank else (), x.rank)
    if function != "mean":
        result = Reduce(function, chosen)(x, quantization=context.quantization)
    elif x.type.real.dtype.kind in "iu":
        result = cast(Mean(chosen)(cast(x, INT64)), x.dtype)
    else:
        result = Mean(chosen)(x, quantization=context.quantization)
    return result if context.options(tables.ReducerOptions).keep_dims else squeeze(result, *chosen)


for _name, _function in _REDUCTIONS.items():
    builtin(_name)(partial(_reduce, _function))


def _arg_extreme(function: str, context: OperatorContext, x: Value, axis: Value) -> Value:
    along = axis_in(axis, x.rank)
    return squeeze(ArgExtreme(function, along, context.dtype)(x), along)


builtin("ARG_MAX")(partial(_arg_extreme, "max"))
builtin("ARG_MIN")(partial(_arg_extreme, "min"))


@builtin("TOPK_V2")
def topk_v2(context: OperatorContext, x: Value, count: Value) -> tuple[Value, Value]:
    values, positions = TopK(sizes(count, 1)[0], check_axis(-1, x.rank)).apply([x]).outputs
    return values, cast(positions, context.output(1).dtype)


@builtin("CUMSUM")
def cumsum(context: OperatorContext, x: Value, axis: Value) -> Value:
    options, along = context.options(tables.CumsumOptions), axis_in(axis, x.rank)
    return accumulate("add", x, along, options.exclusive, options.reverse, context.quantization)


@builtin("REDUCE_WINDOW")
def reduce_window(
    context: OperatorContext,
    x: Value,
    initial: Value,
    window: Value,
    strides: Value,
    dilations: Value,
) -> Value:
    name = context.options(tables.ReduceWindowOptions).reduce_function
    if name not in _WINDOW_REDUCTIONS:
        raise UnsupportedError("the function to reduce with is not named")
    geometry = [constant_integers(tensor, "the window") for tensor in (window, strides, dilations)]
    return reduce_windows(_WINDOW_REDUCTIONS[name], x, initial, *geometry)


def reduce_windows(function: str, x: Value, initial: Value, *geometry: Sequence[int]) -> Value:
    """Reduce each window of `x`. `geometry` is the window's sizes, strides and dilations."""
    require({len(entries) for entries in geometry} == {x.rank}, "each axis needs a window")
    windows = stored(x)
    for axis, parameters in enumerate(zip(*geometry, strict=True)):
        windows = Windows(2 * axis, *parameters)(windows)
    result = reduce(function, windows, range(1, windows.rank, 2), keep=False)
    return binary(function, result, reshape(stored(initial), ()))


@builtin("BUCKETIZE")
def bucketize(context: OperatorContext, x: Value) -> Value:
    boundaries = context.options(tables.BucketizeOptions).boundaries
    require((boundaries[:-1] <= boundaries[1:]).all(), "the boundaries must be sorted")
    numbers = cast(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32)
    passed = ~(numbers < boundaries.reshape(-1, *[1] * x.rank))
    return reduce("add", cast(passed, INT32), [0], keep=False)
