"""Rules for convolutions, matrix products, pooling, reductions and resizing."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from ulna.errors import UnsupportedError
from ulna.ir.dims import Shape, static
from ulna.ir.nodes import Value, constant
from ulna.ir.types import (
    BOOL,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    Array,
    DType,
    is_float,
    is_integer,
)
from ulna.ops.contraction import Conv, ConvTranspose, MatMul
from ulna.ops.elementwise import binary, cast
from ulna.ops.movement import (
    Pads,
    broadcast_to,
    concat,
    expand_dims,
    narrow,
    pad,
    replaced,
    reshape,
    squeeze,
    transpose,
)
from ulna.ops.pooling import Pool
from ulna.ops.quantized import Recenter, Rescale
from ulna.ops.reduction import ArgExtreme, Cumulative, Reduce, identity_of, reduce
from ulna.ops.resize import Resize
from ulna.tosa.mapping.elementwise import centred_bytes
from ulna.tosa.mapping.mapper import Mapper, held_dtype, held_offset, maps
from ulna.tosa.mapping.sampling import as_resample
from ulna.tosa.operators.resize import Resample
from ulna.tosa.operators.tensor import mean_scale, overhangs
from ulna.tosa.tensors import MOST_AXES, ShapeOperand, name_of

_REDUCTIONS = {"add": "SUM", "mul": "PRODUCT", "max": "MAX", "min": "MIN"}


def _sum_dtype(x: Value) -> DType:
    return {INT8: INT32, INT16: INT64}.get(held_dtype(x.dtype), x.dtype)


def _trimmed(op: Conv | Pool, x: Value, kernel: Shape, pads: Pads) -> tuple[Value, tuple[int, ...]]:
    """TOSA wants the last window to end where the padded input does."""
    kept = []
    left = overhangs(x.shape, kernel, op.strides, op.dilations, pads)
    for axis, ((before, after), extra) in enumerate(zip(pads, left, strict=True), 1):
        x = narrow(x, axis, 0, x.shape[axis] - max(extra - int(after), 0))
        kept += [int(before), max(int(after) - extra, 0)]
    return x, tuple(kept)


def _convolve(
    m: Mapper, kind: str, op: Any, x: Value, w: Value, bias: tuple[Value, ...], **given: Any
) -> Value:
    dtype = _sum_dtype(x)
    outputs = math.prod(static(w.shape[2:] if kind == "DEPTHWISE_CONV2D" else w.shape[:1]))
    offsets = bias[0] if bias else constant(np.zeros(outputs, dtype))
    if dtype == INT64 and offsets.data is not None:
        offsets = constant(offsets.data.astype(INT64))
    else:
        offsets = m[offsets]
    zeros = m.number(op.input_zero, x.dtype), m.number(op.weight_zero, w.dtype)
    accumulator = name_of(FLOAT32 if is_float(dtype) else dtype)
    return m.emit(kind, m[x], m[w], offsets, *zeros, dtype=dtype, acc_type=accumulator, **given)


def _with_byte_weights(op: Conv | ConvTranspose, x: Value, w: Value, *bias: Value) -> Value | None:
    """TOSA's integer weights are bytes, so wider ones are taken seven bits at a time."""
    if w.data is None or not is_integer(w.dtype) or w.dtype.itemsize == 1:
        return None
    plain, centred = dataclasses.replace(op, weight_zero=0), w.data.astype(INT32) - op.weight_zero
    if -128 <= centred.min() <= centred.max() < 128:
        return plain(x, constant(centred, INT8), *bias)
    low = plain(x, constant(centred & 127, INT8), *bias)
    return cast(plain(x, constant(centred >> 7, INT16)), low.dtype) * 128 + low


def _without_wide_zero(op: Conv, x: Value, w: Value, *bias: Value) -> Value | None:
    """TOSA has no zero point on 16 bits, so it goes into the padding and the bias."""
    change = op.input_zero + held_offset(x.dtype)
    offsets = bias[0].data if bias else np.zeros((), INT64)
    if held_dtype(x.dtype) != INT16 or not change or w.data is None or offsets is None:
        return None
    sums = (w.data.astype(INT64) - op.weight_zero).sum(tuple(range(1, w.rank)))
    plain = dataclasses.replace(
        op, input_zero=op.input_zero - change, pads=((0, 0),) * len(op.pads)
    )
    padded = pad(x, ((0, 0), *op.pads, (0, 0)), op.input_zero)
    return plain(padded, w, constant(offsets - change * sums))


def _by_groups(op: Conv, x: Value, *others: Value) -> Value:
    def part(value: Value, axis: int, n: int) -> Value:
        size = value.shape[axis] // op.groups
        return narrow(value, axis, n * size, size)

    one = dataclasses.replace(op, groups=1)
    parts = [one(part(x, -1, n), *(part(v, 0, n) for v in others)) for n in range(op.groups)]
    return concat(parts, -1)


@maps(Conv)
def _conv(m: Mapper, op: Conv, x: Value, w: Value, *bias: Value) -> Value | None:
    if simpler := _with_byte_weights(op, x, w, *bias) or _without_wide_zero(op, x, w, *bias):
        return simpler
    kind = {4: "CONV2D", 5: "CONV3D"}.get(x.rank)
    if kind is None or (op.groups > 1 and x.rank == 5):
        return None
    if op.groups > 1 and w.shape[-1] != 1:
        return _by_groups(op, x, w, *bias)
    x, pads = _trimmed(op, x, w.shape[1:-1], op.pads)
    if op.groups > 1:
        kind = "DEPTHWISE_CONV2D"
        w = reshape(transpose(w, (1, 2, 0, 3)), (*w.shape[1:3], op.groups, -1))
    return _convolve(m, kind, op, x, w, bias, pad=pads, stride=op.strides, dilation=op.dilations)


@maps(ConvTranspose)
def _conv_transpose(m: Mapper, op: ConvTranspose, x: Value, w: Value, *bias: Value) -> Value | None:
    if split := _with_byte_weights(op, x, w, *bias):
        return split
    if (x.rank, op.groups, op.dilations) != (4, 1, (1, 1)):
        return None
    if any(max(static(cut)) >= n for cut, n in zip(op.pads, static(w.shape[1:3]), strict=True)):
        return None
    pads = tuple(-cut for cut in static(itertools.chain(*op.pads)))
    return _convolve(m, "TRANSPOSE_CONV2D", op, x, w, bias, out_pad=pads, stride=op.strides)


@maps(MatMul)
def _matmul(m: Mapper, op: MatMul, a: Value, b: Value, *bias: Value) -> Value:
    shape, (depth, columns) = op(a, b).shape, b.shape[-2:]
    if is_integer(a.dtype) and a.dtype.itemsize > 2:
        products = reduce("add", expand_dims(a, -1) * expand_dims(b, -3), [-2], keep=False)
        return sum(bias, products)
    has_weights = b.data is not None and b.type.size == depth * columns
    if has_weights and (is_float(b.dtype) or b.dtype.itemsize == 1):
        # NPUs take constant weights, and a bias, only in a convolution.
        conv = Conv((1, 1), ((0, 0), (0, 0)), (1, 1), 1, op.input_zero, op.weight_zero)
        weights = reshape(transpose(reshape(b, (depth, columns)), (1, 0)), (columns, 1, 1, depth))
        return reshape(conv(reshape(a, (1, -1, 1, depth)), weights, *bias), shape)
    zeros, bounds = (op.input_zero, op.weight_zero), m.ranges[op(a, b, *bias)]
    if is_integer(a.dtype) and max(a.dtype.itemsize, b.dtype.itemsize) == 2:
        a, b = (_centred_int16(x, zero) for x, zero in zip((a, b), zeros, strict=True))
        zeros = 0, 0
    stacks = (
        reshape(broadcast_to(x, shape[:-2] + x.shape[-2:]), (-1, *x.shape[-2:])) for x in (a, b)
    )
    held = [*(m[x] for x in stacks), *map(m.number, zeros, (a.dtype, b.dtype))]
    result = m.reshape(m.emit("MATMUL", *held, dtype=_sum_dtype(a)), shape)
    m.ranges.known[result] = bounds
    offsets = [x for x in bias if m.ranges[x] != (0, 0)]
    return m[result] + m[offsets[0]] if offsets else result


def _centred_int16(x: Value, zero: int) -> Value:
    if x.dtype.itemsize == 2 and zero != -held_offset(x.dtype):
        raise UnsupportedError(f"TOSA has no zero point on 16 bits, but it is {zero}")
    return Recenter(INT16, -zero)(x)


def _pooled(m: Mapper, kind: str, op: Pool, x: Value, *zeros: Value, **given: Any) -> Value | None:
    if x.rank == 3:
        flat = {"window": (1, *op.window), "strides": (1, *op.strides), "pads": ((0, 0), *op.pads)}
        op = dataclasses.replace(op, dilations=(1, *op.dilations), **flat)  # type: ignore[arg-type]
        result = _pooled(m, kind, op, expand_dims(x, 1), *zeros, **given)
        return squeeze(result, 1) if result else None
    if op.dilations != (1, 1) or held_dtype(x.dtype) == INT32 or x.dtype == BOOL:
        return None
    kernel = static(op.window)
    x, pads = _trimmed(op, x, kernel, op.full_pads(x.shape))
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
        zero = m.number(0, x.dtype)
        return _pooled(m, "AVG_POOL2D", op, x, zero, zero, acc_type="FP32")
    if op.function == "add" and (source := centred_bytes(m, x)):
        channels = int(x.shape[-1])
        conv = Conv(op.strides, op.full_pads(x.shape), op.dilations, channels, source[1])
        return conv(source[0], constant(np.ones((channels, *static(op.window), 1), INT8)))
    return None


def average_pool(
    m: Mapper, op: Rescale, sums: Value, multiplier: Array, exponent: Array
) -> Value | None:
    """AVG_POOL2D, if `op` scales sums of windows exactly as that does."""
    made = sums.made_by(Pool)
    centred = made[1][0].made_by(Recenter) if made else None
    if not (made and centred and made[0].function == "add" and op.scheme == "single"):
        return None
    pool, (x,) = made[0], centred[1]
    own = mean_scale(pool, x.shape)
    same = all(np.all(a == b) for a, b in zip(own, (multiplier, exponent), strict=True))
    zeros = [held_offset(x.dtype) - centred[0].offset, held_offset(op.dtype) + op.zero_point]
    fits = all(-128 <= zero < 128 for zero in zeros) if x.dtype.itemsize == 1 else not any(zeros)
    if pool.counts_padding or held_dtype(x.dtype) != held_dtype(op.dtype) or not (same and fits):
        return None
    held = (m.number(zero, held_dtype(x.dtype)) for zero in zeros)
    return _pooled(m, "AVG_POOL2D", pool, x, *held, acc_type="INT32")


@maps(Reduce)
def _reduce(m: Mapper, op: Reduce, x: Value) -> Value:
    kind = _REDUCTIONS[op.function]
    if x.dtype == BOOL:
        kind = "ANY" if op.function == "max" else "ALL"
    elif is_integer(x.dtype) and op.function == "add" and x.dtype != INT32:
        return m.narrow(op(m.wide(x)), x.dtype)
    elif is_integer(x.dtype) and op.function == "mul":
        for axis in op.axes:
            x = narrow(Cumulative("mul", axis)(x), axis, x.shape[axis] - 1, 1)
        return x
    result = m[x]
    for axis in (axis for axis in op.axes if x.shape[axis] != 1):
        shape = static(result.shape)
        if x.rank <= MOST_AXES:
            result = m.emit(f"REDUCE_{kind}", result, axis=axis)
            continue
        rows = m[reshape(result, (math.prod(shape[:axis]), shape[axis], -1))]
        result = m.reshape(m.emit(f"REDUCE_{kind}", rows, axis=1), replaced(shape, axis, 1))
    return result


@maps(Cumulative)
def _cumulative(m: Mapper, op: Cumulative, x: Value) -> Value:
    """Each step doubles how far back an element has seen."""
    size, outside = int(x.shape[op.axis]), identity_of(op.function, x.dtype)
    for step in range((size - 1).bit_length()):
        pads = replaced([(0, 0)] * x.rank, op.axis, (1 << step, 0))
        x = binary(op.function, x, pad(narrow(x, op.axis, 0, size - (1 << step)), pads, outside))
    return x


@maps(ArgExtreme)
def _position(m: Mapper, op: ArgExtreme, x: Value) -> Value | None:
    if op.last or x.dtype == BOOL or held_dtype(x.dtype) == INT32:
        return None
    ordered = x if op.function == "max" else -x if is_float(x.dtype) else ~x
    found = m.emit("ARGMAX", m[ordered], dtype=INT32, axis=op.axis)
    return cast(expand_dims(found, op.axis), op.dtype)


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
        return m.emit("RESIZE", m[x], *shapes, dtype=_sum_dtype(x), mode="BILINEAR")
    return m.emit("RESIZE", m[x], *shapes, mode="NEAREST")
