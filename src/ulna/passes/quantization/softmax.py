"""Softmax in nearest rounding: a table of powers, and an integer sum."""

from __future__ import annotations

import numpy as np

from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, INT32, as_dtype
from ulna.ops.elementwise import Bitcast, cast
from ulna.ops.normalization import Softmax
from ulna.ops.quantized import Table
from ulna.ops.reduction import Reduce
from ulna.passes.quantization.scaling import rescale, span, sum_dtype
from ulna.passes.quantization.site import Lowered, Site


def below_peak(x: Value, axis: int) -> Value:
    """How far each element is below the greatest, unsigned, and as wide as `x`."""
    distance, unsigned = Reduce("max", (axis,))(x) - x, as_dtype(f"u{x.dtype.itemsize}")
    return distance if x.dtype == unsigned else Bitcast(unsigned)(distance)


def softmax(site: Site[Softmax]) -> Lowered:
    if not site.is_narrow or site.op.beta < 0:
        return None
    (x,), axis = site.operands, site.op.axis
    one = 2**20 if site.target.dtype.itemsize == 1 else 2**30
    table = np.rint(one * np.exp(-site.op.beta * x.scale * np.arange(span(x.value.dtype) + 1)))
    powers = Table()(below_peak(x.value, axis), constant(table, INT32))
    total = Reduce("add", (axis,))(cast(powers, sum_dtype(one, x.value.shape[axis])))
    return rescale(powers, 1 / site.target.scale / cast(total, FLOAT32), site.target)
