"""Functions of one narrow tensor: a table, or a little arithmetic that gives the same table."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ulna.ir.graph import Graph
from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import FLOAT64, Array, DType, Quantization, TensorType, limits
from ulna.ops.activations import HardSigmoid, HardSwish, LeakyRelu
from ulna.ops.elementwise import Clamp, Unary, maximum, minimum
from ulna.ops.evaluation import evaluate
from ulna.ops.quantized import Table
from ulna.passes.quantization.scaling import rescale
from ulna.passes.quantization.site import Lowered, Site, Stored, is_narrow


def every_value(dtype: DType) -> Array:
    low, high = limits(dtype)
    return np.arange(low, high + 1, dtype=dtype)


def computed(function: Callable[[Value], Value], x: Array) -> Array:
    """What the nodes that `function` makes give for `x`."""
    return evaluate(Graph.trace(function, [TensorType(x.shape, x.dtype)]), [x])[0]


def saturated(steps: Array, target: Quantization) -> Array:
    """Whole numbers of steps from zero, as `target` stores them. NaN counts as zero."""
    stored = np.nan_to_num(steps.astype(FLOAT64)) + target.zero_point
    return np.asarray(np.clip(stored, *limits(target.dtype)).astype(target.dtype))


def _with_arithmetic(op: Op, x: Stored, target: Quantization) -> Value | None:
    """`op` in a few exactly rounded operations, which vector units do faster than a lookup."""
    steps, factor = x.centred(), x.scale / target.scale
    match op:
        case HardSwish():
            gate = Clamp(0, 6 / x.scale)(steps + 3 / x.scale)
            return rescale(steps * gate, factor * x.scale / 6, target)
        case HardSigmoid(alpha, beta):
            return rescale(Clamp(0, 1)(steps * (alpha * x.scale) + beta), 1 / target.scale, target)
        case LeakyRelu(alpha):
            chosen = (maximum if alpha <= 1 else minimum)(steps, steps * alpha)
            return rescale(chosen, factor, target)
        case Unary("abs" | "neg"):
            return rescale(op(steps), factor, target)
    return None


def unary_function(site: Site[Op]) -> Lowered:
    """The function in float64 at every input, rounded to the nearest step."""
    op, (x, *others), result = site.op, site.operands, site.results[0]
    if others or not op.elementwise or not is_narrow(x.quantization):
        return None
    if not is_narrow(result.quantization):
        return None
    inputs, target = every_value(x.value.dtype), site.target
    exact = computed(op, (inputs.astype(FLOAT64) - x.zero) * x.scale)
    with np.errstate(all="ignore"):
        table = saturated(np.rint(exact / target.scale), target)
    if site.rounding == "nearest" and (direct := _with_arithmetic(op, x, target)):
        (found,) = evaluate(Graph.between([x.value], [direct]), [inputs])
        if x.value.data is None and np.array_equal(found, table):
            return direct
    return Table()(x.value, constant(table))
