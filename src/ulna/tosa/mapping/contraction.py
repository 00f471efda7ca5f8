"""Rules for convolutions and matrix products."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from ulna.errors import UnsupportedError
from ulna.ir.dims import Shape, static
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, INT8, INT16, INT32, INT64, is_float, is_integer
from ulna.ops.contraction import Conv, MatMul
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.elementwise import cast
from ulna.ops.movement import (
    Pads,
    broadcast_to,
    concat,
    expand_dims,
    narrow,
    pad,
    reshape,
    transpose,
)
from ulna.ops.pooling import Pool
from ulna.ops.quantized import Recenter
from ulna.ops.reduction import reduce
from ulna.tosa.mapping.mapper import Mapper, accumulator_dtype, maps, signed_offset, tosa_dtype
from ulna.tosa.operators.tensor import overhangs
from ulna.tosa.tensors import name_of


def trim_to_windows(
    op: Conv | Pool, x: Value, kernel: Shape, pads: Pads
) -> tuple[Value, tuple[int, ...]]:
    """Trim the padding, and then `x`, until the last window ends at the edge, as TOSA needs."""
    kept = []
    left = overhangs(x.shape, kernel, op.strides, op.dilations, pads)
    for axis, ((before, after), extra) in enumerate(zip(pads, left, strict=True), 1):
        x = narrow(x, axis, 0, x.shape[axis] - max(extra - int(after), 0))
        kept += [int(before), max(int(after) - extra, 0)]
    return x, tuple(kept)


def _convolve(
    m: Mapper, kind: str, op: Any, x: Value, w: Value, bias: tuple[Value, ...], **given: Any
) -> Value:
    dtype = accumulator_dtype(x)
    outputs = math.prod(static(w.shape[2:] if kind == "DEPTHWISE_CONV2D" else w.shape[:1]))
    offsets = bias[0] if bias else constant(np.zeros(outputs, dtype))
    if dtype == INT64 and offsets.data is not None:
        offsets = constant(offsets.data.astype(INT64))
    else:
        offsets = m[offsets]
    zeros = m.scalar(op.input_zero, x.dtype), m.scalar(op.weight_zero, w.dtype)
    accumulator = name_of(FLOAT32 if is_float(dtype) else dtype)
    return m.emit(kind, m[x], m[w], offsets, *zeros, dtype=dtype, acc_type=accumulator, **given)


def _with_byte_weights(op: Conv | ConvTranspose, x: Value, w: Value, *bias: Value) -> Value | None:
    """TOSA's integer weights are int8, so wider ones are split into a sum of 7-bit pieces."""
    if w.data is None or not is_integer(w.dtype) or w.dtype.itemsize == 1:
        return None
    plain, centred = dataclasses.replace(op, weight_zero=0), w.data.astype(INT32) - op.weight_zero
    if -128 <= centred.min() <= centred.max() < 128:
        return plain(x, constant(centred, INT8), *bias)
    low = plain(x, constant(centred & 127, INT8), *bias)
    return cast(plain(x, constant(centred >> 7, INT16)), low.dtype) * 128 + low


def _fold_int16_zero_point(op: Conv, x: Value, w: Value, *bias: Value) -> Value | None:
    """TOSA allows no zero point on int16, so fold it into explicit padding and the bias."""
    change = op.input_zero + signed_offset(x.dtype)
    offsets = bias[0].data if bias else np.zeros((), INT64)
    if tosa_dtype(x.dtype) != INT16 or not change or w.data is None or offsets is None:
        return None
    sums = (w.data.astype(INT64) - op.weight_zero).sum(tuple(range(1, w.rank)))
    plain = dataclasses.replace(
        op, input_zero=op.input_zero - change, pads=((0, 0),) * len(op.pads)
    )
    padded = pad(x, ((0, 0), *op.pads, (0, 0)), op.input_zero)
    return plain(padded, w, constant(offsets - change * sums))


def _split_groups(op: Conv, x: Value, *others: Value) -> Value:
    def part(value: Value, axis: int, n: int) -> Value:
        size = value.shape[axis] // op.groups
        return narrow(value, axis, n * size, size)

    one = dataclasses.replace(op, groups=1)
    parts = [one(part(x, -1, n), *(part(v, 0, n) for v in others)) for n in range(op.groups)]
    return concat(parts, -1)


@maps(Conv)
def _conv(m: Mapper, op: Conv, x: Value, w: Value, *bias: Value) -> Value | None:
    if simpler := _with_byte_weights(op, x, w, *bias) or _fold_int16_zero_point(op, x, w, *bias):
        return simpler
    kind = {4: "CONV2D", 5: "CONV3D"}.get(x.rank)
    if kind is None or (op.groups > 1 and x.rank == 5):
        return None
    if op.groups > 1 and w.shape[-1] != 1:
        return _split_groups(op, x, w, *bias)
    x, pads = trim_to_windows(op, x, w.shape[1:-1], op.pads)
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
        # NPUs accept constant weights and a bias only in a convolution, so use a 1x1 one.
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
    mapped = [*(m[x] for x in stacks), *map(m.scalar, zeros, (a.dtype, b.dtype))]
    result = m.reshape(m.emit("MATMUL", *mapped, dtype=accumulator_dtype(a)), shape)
    m.ranges.known[result] = bounds
    offsets = [x for x in bias if m.ranges[x] != (0, 0)]
    return m[result] + m[offsets[0]] if offsets else result


def _centred_int16(x: Value, zero: int) -> Value:
    if x.dtype.itemsize == 2 and zero != -signed_offset(x.dtype):
        raise UnsupportedError(f"TOSA has no zero point on 16 bits, but it is {zero}")
    return Recenter(INT16, -zero)(x)
