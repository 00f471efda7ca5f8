"""Rules for pooling."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from ulna.ir.dims import static
from ulna.ir.nodes import Value, constant
from ulna.ir.types import BOOL, INT8, INT32, Array, is_float
from ulna.ops.contraction import Conv
from ulna.ops.movement import expand_dims, pad, squeeze
from ulna.ops.pooling import Pool
from ulna.ops.quantized import Recenter, Rescale
from ulna.tosa.mapping.contraction import trim_to_windows
from ulna.tosa.mapping.elementwise import centred_bytes
from ulna.tosa.mapping.mapper import Mapper, maps, signed_offset, tosa_dtype
from ulna.tosa.operators.tensor import mean_scale


def _pooled(m: Mapper, kind: str, op: Pool, x: Value, *zeros: Value, **given: Any) -> Value | None:
    if x.rank == 3:
        flat = {"window": (1, *op.window), "strides": (1, *op.strides), "pads": ((0, 0), *op.pads)}
        op = dataclasses.replace(op, dilations=(1, *op.dilations), **flat)  # type: ignore[arg-type]
        result = _pooled(m, kind, op, expand_dims(x, 1), *zeros, **given)
        return squeeze(result, 1) if result else None
    if op.dilations != (1, 1) or tosa_dtype(x.dtype) == INT32 or x.dtype == BOOL:
        return None
    kernel = static(op.window)
    x, pads = trim_to_windows(op, x, kernel, op.full_pads(x.shape))
    if any(size >= kernel[n // 2] for n, size in enumerate(pads)):
        return None
    return m.emit(kind, m[x], *zeros, kernel=kernel, stride=op.strides, pad=pads, **given)


@maps(Pool)
def _pool(m: Mapper, op: Pool, x: Value) -> Value | None:
    if op.function == "max":
        return _pooled(m, "MAX_POOL2D", op, x)
    if op.function == "average" and is_float(x.dtype):
        if op.counts_padding:
            inner = dataclasses.replace(op, pads=((0, 0),) * len(op.pads), counts_padding=False)
            padded = pad(x, ((0, 0), *op.pads, (0, 0)))
            return inner(padded) if inner(padded).shape == op(x).shape else None
        zero = m.scalar(0, x.dtype)
        return _pooled(m, "AVG_POOL2D", op, x, zero, zero, acc_type="FP32")
    if op.function == "add" and (source := centred_bytes(m, x)):
        channels = int(x.shape[-1])
        conv = Conv(op.strides, op.full_pads(x.shape), op.dilations, channels, source[1])
        return conv(source[0], constant(np.ones((channels, *static(op.window), 1), INT8)))
    return None


def average_pool(
    m: Mapper, op: Rescale, sums: Value, multiplier: Array, exponent: Array
) -> Value | None:
    """AVG_POOL2D, if `sums` are window sums and `op` divides them with exactly its rounding."""
    made = sums.made_by(Pool)
    centred = made[1][0].made_by(Recenter) if made else None
    if not (made and centred and made[0].function == "add" and op.scheme == "single"):
        return None
    pool, (x,) = made[0], centred[1]
    own = mean_scale(pool, x.shape)
    same = all(np.all(a == b) for a, b in zip(own, (multiplier, exponent), strict=True))
    zeros = [signed_offset(x.dtype) - centred[0].offset, signed_offset(op.dtype) + op.zero_point]
    fits = all(-128 <= zero < 128 for zero in zeros) if x.dtype.itemsize == 1 else not any(zeros)
    if pool.counts_padding or tosa_dtype(x.dtype) != tosa_dtype(op.dtype) or not (same and fits):
        return None
    mapped = (m.scalar(zero, tosa_dtype(x.dtype)) for zero in zeros)
    return _pooled(m, "AVG_POOL2D", pool, x, *mapped, acc_type="INT32")
