"""Reductions, cumulative sums and products, ArgMax, ArgMin and TopK."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.registry import operator
from ulna.ir.conditions import require_at_most
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT64, is_integer
from ulna.ops.accumulation import LogCumSumExp, accumulate, log_sum_exp, norm
from ulna.ops.elementwise import cast, unary, widen
from ulna.ops.movement import check_axis, squeeze
from ulna.ops.reduction import ArgExtreme, TopK, reduce, sorted_axes

_PLAIN = {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min", "Mean": "mean"}
_COMPOUND = ("L1", "L2", "SumSquare", "LogSum", "LogSumExp")


@operator(*(f"Reduce{kind}" for kind in (*_PLAIN, *_COMPOUND)))
def _reduce(node: OnnxNode) -> Value:
    x, kind = node.input(0), node.operator.removeprefix("Reduce")
    listed = node.attribute_or_input("axes", 1, since=13 if kind == "Sum" else 18)
    when_empty = () if node.flag("noop_with_empty_axes") else None
    axes = sorted_axes(listed or when_empty, x.rank)
    if kind in _PLAIN:
        result = reduce(_PLAIN[kind], x, axes) if axes else x
    else:
        result = cast(_compound(kind, widen(x), axes), x.dtype)
    return result if node.flag("keepdims", True) else squeeze(result, *axes)


def _compound(kind: str, x: Value, axes: tuple[int, ...]) -> Value:
    if kind in ("L1", "SumSquare"):
        return reduce("add", unary("abs", x) if kind == "L1" else x * x, axes)
    x = cast(x, FLOAT64) if is_integer(x.dtype) else x
    if kind == "LogSum":
        return unary("log", reduce("add", x, axes))
    return norm(x, 2, axes) if kind == "L2" else log_sum_exp(x, axes)


@operator("ArgMax", "ArgMin")
def _arg_extreme(node: OnnxNode) -> Value:
    x = node.input(0)
    axis = check_axis(node.integer("axis", 0), x.rank)
    require_at_most(1, x.shape[axis], "the axis is empty")
    function = node.operator.removeprefix("Arg").lower()
    result = ArgExtreme(function, axis, last=node.flag("select_last_index"))(x)
    return result if node.flag("keepdims", True) else squeeze(result, axis)


@operator("TopK")
def _top_k(node: OnnxNode) -> Sequence[Value]:
    x, count = node.input(0), node.integer("k") if node.opset < 10 else node.size(1)
    node.ignore("sorted")  # With sorted=0 any order is valid, including the sorted one.
    axis = check_axis(node.integer("axis", -1), x.rank)
    return TopK(count, axis, node.flag("largest", True)).apply([x]).outputs


@operator("CumSum", "CumProd")
def _cumulative(node: OnnxNode) -> Value:
    function, axis = "add" if node.operator == "CumSum" else "mul", int(node.number(1))
    return accumulate(function, node.input(0), axis, node.flag("exclusive"), node.flag("reverse"))


@operator("LogCumSumExp")
def _log_cum_sum_exp(node: OnnxNode) -> Value:
    x = node.input(0)
    return LogCumSumExp(check_axis(node.integer("axis", 0), x.rank))(x)
