"""TOSA's RESIZE, whose sampling positions are exact fractions."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ulna.ir.conditions import require
from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import INT8, INT32, INT64, Array, is_float
from ulna.ops.elementwise import cast, widen
from ulna.ops.indexing import take
from ulna.tosa.operators.call import Call, defines, numbers, require_rank


class Sampling(NamedTuple):
    """How RESIZE samples one axis: output `i` reads the input at `(i * step + offset) / unit`.

    The last output reads `border / unit` past the input's last element. The specification calls
    `unit` and `step` `scale_n` and `scale_d`.
    """

    unit: int
    step: int
    offset: int
    border: int

    def why_invalid(self, extent: int) -> str | None:
        """The rule of TOSA's that this breaks on an input axis of size `extent`, or None."""
        unit, step, offset, border = self
        if not (0 < unit <= 2048 and 0 < step < 16 * unit):
            return f"the scale {unit}/{step} is out of range"
        if not (-unit <= offset < 16 * unit and -16 * unit <= border < unit):
            return f"the offset {offset} or the border {border} is out of range"
        steps, rest = divmod((extent - 1) * unit - offset + border, step)
        if rest or not 0 <= steps < 16383 or extent >= 16384:
            return "the sizes must be whole, positive and below 16384"
        return None

    def taps(self, extent: int) -> tuple[Array, Array, Array]:
        """For each output, the two input indices round it, and its distance from the first.

        The distance is in multiples of `1 / unit`.
        """
        places = np.arange(self.offset, (extent - 1) * self.unit + self.border + 1, self.step)
        whole, past = np.divmod(places, self.unit)
        return np.maximum(whole, 0), np.minimum(whole + 1, extent - 1), past

    def nearest(self, extent: int) -> Array:
        before, after, past = self.taps(extent)
        return np.where(2 * past >= self.unit, after, before)


class Resample(Op):
    """TOSA's RESIZE.

    A bilinear result on integers is not divided down: it is int32 or int48, and is the interpolated
    value times `rows.unit * columns.unit`.
    """

    rows: Sampling
    columns: Sampling
    bilinear: bool

    def decompose(self, x: Value) -> Value:
        require_rank(4, x)
        result = x
        if self.bilinear:
            result = widen(x) if is_float(x.dtype) else cast(x, INT32 if x.dtype == INT8 else INT64)
        for axis, sampling in ((2, self.columns), (1, self.rows)):
            problem = sampling.why_invalid(int(x.shape[axis]))
            require(problem is None, str(problem))
            result = self._along(result, axis, sampling)
        return cast(result, x.dtype) if is_float(x.dtype) else result

    def _along(self, x: Value, axis: int, sampling: Sampling) -> Value:
        if not self.bilinear:
            return take(x, constant(sampling.nearest(int(x.shape[axis])), INT32), axis)
        *indices, past = sampling.taps(int(x.shape[axis]))
        before, after = (take(x, constant(index, INT32), axis) for index in indices)
        weights = np.stack([sampling.unit - past, past]).reshape(2, -1, *[1] * (3 - axis))
        weights = weights / sampling.unit if is_float(x.dtype) else weights
        return before * constant(weights[0], x.dtype) + after * constant(weights[1], x.dtype)


@defines("RESIZE")
def _resize(call: Call, x: Value, scale: Value, offset: Value, border: Value) -> Value:
    require(call.attributes.mode != "UNKNOWN", "it has no mode")
    fractions = numbers(scale, "the scale", 4)
    margins = numbers(offset, "the offset", 2), numbers(border, "the border", 2)
    rows, columns = map(Sampling, fractions[::2], fractions[1::2], *margins)
    return Resample(rows, columns, call.attributes.mode == "BILINEAR")(x)
