"""Rules for resizing: finding the fractions with which RESIZE samples where a `Resize` does."""

from __future__ import annotations

import itertools
import math

import numpy as np

from ulna.ir.dims import Shape, static
from ulna.ir.nodes import Value
from ulna.ir.types import BOOL, is_float
from ulna.ops.known import known_numbers
from ulna.ops.resize import Resize
from ulna.passes.quantization.reference.resize import fixed_point_grid
from ulna.tosa.mapping.mapper import Mapper, accumulator_dtype, maps
from ulna.tosa.operators.resize import Resample, Sampling
from ulna.tosa.tensors import ShapeOperand

# The greatest enlargement of TOSA's level 8K.
_MAX_SCALE = 256


def as_resample(op: Resize, shape: Shape) -> Resample | None:
    plain = not (op.antialias or op.excludes_outside or op.convention == "tf_crop_and_resize")
    if len(shape) != 4 or op.method == "cubic" or not plain:
        return None
    samplings: list[Sampling | None] = [Sampling(1, 1, 0, 0)] * 4
    for n, axis in enumerate(op.axes):
        if op.changes(n, shape[axis]):
            samplings[axis] = _sampling(op, n, int(shape[axis])) if axis in (1, 2) else None
    batch, rows, columns, channels = samplings
    return (
        Resample(rows, columns, op.method == "linear")
        if batch and rows and columns and channels
        else None
    )


def litert_fixed_point_resample(op: Resize, shape: Shape) -> Resample | None:
    """A bilinear RESIZE at the positions of LiteRT's integer kernels, in 10-bit fixed point."""
    if len(shape) != 4 or op.axes != (1, 2):
        return None

    def along(n: int, extent: int) -> Sampling | None:
        step, first = static(fixed_point_grid(op, n, extent))
        return _valid_sampling(1024, step, first, int(op.sizes[n]), extent)

    rows, columns = map(along, (0, 1), static(shape[1:3]))
    return Resample(rows, columns, bilinear=True) if rows and columns else None


def _valid_sampling(unit: int, step: int, offset: int, size: int, extent: int) -> Sampling | None:
    common, border = math.gcd(unit, step, offset), step * (size - 1) - unit * (extent - 1) + offset
    sampling = Sampling(*(number // common for number in (unit, step, offset, border)))
    return None if sampling.why_invalid(extent) or unit > _MAX_SCALE * step else sampling


def _sampling(op: Resize, n: int, extent: int) -> Sampling | None:
    """Try the offset of each usual convention, and return one that matches `op` on axis `n`."""
    size = int(op.sizes[n])
    if extent == 1:
        return _valid_sampling(size, 1, 0, size, extent)
    ends = int(op.convention == "align_corners" and size > 1)
    unit, step = 2 * (size - ends), 2 * (extent - ends)
    centred = (step - unit) // 2
    for offset in (0, centred, -unit // 2, centred - unit // 2):
        if (sampling := _valid_sampling(unit, step, offset, size, extent)) is None:
            continue
        if op.method == "nearest":
            indices = known_numbers(op.nearest(n, extent), "an index")
            if np.array_equal(sampling.nearest(extent), indices):
                return sampling
        else:
            fixed_point_grid = known_numbers(op.coordinates(n, extent), "a position")
            if np.allclose((np.arange(size) * step + offset) / unit, fixed_point_grid, 1e-6, 1e-6):
                return sampling
    return None


@maps(Resize)
def _resize(m: Mapper, op: Resize, x: Value) -> Value | None:
    copies = op.method == "nearest" and x.dtype != BOOL and x.dtype.itemsize <= 2
    resample = as_resample(op, x.shape) if copies or is_float(x.dtype) else None
    return resample(x) if resample else None


@maps(Resample)
def _resample(m: Mapper, op: Resample, x: Value) -> Value:
    (units, steps, offsets, borders) = zip(op.rows, op.columns, strict=True)
    shapes = map(ShapeOperand, (itertools.chain(*zip(units, steps, strict=True)), offsets, borders))
    if op.bilinear:
        return m.emit("RESIZE", m[x], *shapes, dtype=accumulator_dtype(x), mode="BILINEAR")
    return m.emit("RESIZE", m[x], *shapes, mode="NEAREST")
