"""Convolutions, matrix products, pooling, reductions and Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ulna.ir.conditions import require
from ulna.ir.dims import Shape, static
from ulna.ir.nodes import Value, constant
from ulna.ir.types import INT32, INT64, Array, is_float, limits
from ulna.ops.contraction import Conv, MatMul
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.elementwise import cast, equal, where
from ulna.ops.fft import dft
from ulna.ops.known import known_numbers
from ulna.ops.movement import Pads, broadcast_to, full, reshape, squeeze, transpose
from ulna.ops.pooling import Pool
from ulna.ops.quantized import Recenter, Rescale
from ulna.ops.reduction import ArgExtreme, Reduce
from ulna.tosa.operators.call import Call, defines, require_rank, zero_point
from ulna.tosa.tensors import name_of

_REDUCTIONS = {
    "REDUCE_ALL": "min",
    "REDUCE_ANY": "max",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_PRODUCT": "mul",
    "REDUCE_SUM": "add",
}


def _pairs(pads: Sequence[int], count: int) -> Pads:
    require(len(pads) == 2 * count, f"expected {2 * count} pads, but got {len(pads)}")
    return tuple(zip(pads[::2], pads[1::2], strict=True))


def overhangs(
    shape: Shape, kernel: Shape, strides: Sequence[int], dilations: Sequence[int], pads: Pads
) -> list[int]:
    """For each spatial axis, how many elements of the padded input lie after the last window."""
    return [
        int(size + before + after - (taps - 1) * dilation - 1) % stride
        for size, taps, stride, dilation, (before, after) in zip(
            shape[1:-1], kernel, strides, dilations, pads, strict=True
        )
    ]


def _require_whole_windows(op: Conv | Pool, x: Value, kernel: Shape) -> None:
    left = overhangs(x.shape, kernel, op.strides, op.dilations, op.pads)
    require(not any(left), "the last window must end where the padded input does")


def _require_accumulator(call: Call, integer: str) -> None:
    own = name_of(call.dtype)
    allowed = {"FP16": ["FP16", "FP32"], "BF16": ["FP32"], "FP32": ["FP32"]}.get(own, [integer])
    given = call.attributes.acc_type
    require(given in allowed, f"expected an accumulator of {' or '.join(allowed)}, but got {given}")


@defines("CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D")
def _convolution(call: Call, x: Value, w: Value, bias: Value, *zeros: Value) -> Value:
    given, axes, groups = call.attributes, 3 if call.kind == "CONV3D" else 2, 1
    require_rank(axes + 2, x, w)
    require_rank(1, bias)
    _require_accumulator(call, name_of(call.dtype))
    if call.kind == "DEPTHWISE_CONV2D":
        groups = int(w.shape[2])
        w = transpose(reshape(w, (*w.shape[:2], -1, 1)), (2, 0, 1, 3))
    operands = (x, w, broadcast_to(bias, w.shape[:1]))
    rest = (groups, zero_point(zeros[0]), zero_point(zeros[1]))
    if call.kind == "TRANSPOSE_CONV2D":
        cuts = _pairs([-pad for pad in given.out_pad], axes)
        inside = all(max(static(cut)) < n for cut, n in zip(cuts, w.shape[1:3], strict=True))
        require(inside, f"the pads {given.out_pad} cut off a whole kernel")
        return ConvTranspose(tuple(given.stride), cuts, (1, 1), *rest, direct=True)(*operands)
    op = Conv(
        tuple(given.stride), _pairs(given.pad, axes), tuple(given.dilation), *rest, direct=True
    )
    result = op(*operands)
    _require_whole_windows(op, x, w.shape[1:-1])
    return result


@defines("MATMUL")
def _matmul(call: Call, a: Value, b: Value, *zeros: Value) -> Value:
    require_rank(3, a, b)
    require(a.shape[0] == b.shape[0], "the operands differ in batch")
    op = MatMul(*map(zero_point, zeros))
    if is_float(a.dtype):
        return op(cast(a, call.dtype), cast(b, call.dtype))
    return op(a, b, full(b.shape[-1:], 0, INT64)) if call.dtype == INT64 else op(a, b)


def _pool(call: Call, function: str, x: Value) -> Pool:
    given = call.attributes
    require_rank(4, x)
    op = Pool(function, tuple(given.kernel), tuple(given.stride), _pairs(given.pad, 2), (1, 1))
    op.infer(x.type)
    inside = all(max(static(pair)) < n for pair, n in zip(op.pads, op.window, strict=True))
    require(inside, f"the pads {given.pad} are not all smaller than the kernel")
    _require_whole_windows(op, x, op.window)
    return op


@defines("MAX_POOL2D")
def _max_pool(call: Call, x: Value) -> Value:
    return call.with_nan_mode(x, _pool(call, "max", x), -math.inf)


def mean_scale(op: Pool, shape: Shape) -> tuple[Array, Array]:
    """The multipliers and exponents with which TOSA divides each window's sum by its count."""
    counts = np.maximum(known_numbers(op.counts(shape), "a window's size"), 1).astype(INT64)
    bits = np.frexp(counts - 1)[1].astype(INT64)
    return (((2**30 + 1) << bits) // counts).astype(INT32), (1 - bits).astype(INT32)


@defines("AVG_POOL2D")
def _average_pool(call: Call, x: Value, *zeros: Value) -> Value:
    before, after = map(zero_point, zeros)
    _require_accumulator(call, "INT32")
    if is_float(x.dtype):
        return _pool(call, "average", x)(x)
    op = _pool(call, "add", x)
    sums = op(Recenter(INT32, -before)(x))
    return Rescale("single", x.dtype, after)(sums, *map(constant, mean_scale(op, x.shape)))


@defines("ARGMAX")
def _argmax(call: Call, x: Value) -> Value:
    axis = call.axis(x)
    if call.ignores_nan(x):
        peak = Reduce("max", (axis,))(where(equal(x, x), x, limits(x.dtype)[0]))
        x = cast(equal(x, peak), "int8")
    return squeeze(ArgExtreme("max", axis, INT32)(x), axis)


@defines(*_REDUCTIONS)
def _reduce(call: Call, x: Value) -> Value:
    op = Reduce(_REDUCTIONS[call.kind], (call.axis(x),))
    return call.with_nan_mode(x, op, -math.inf if op.function == "max" else math.inf)


@defines("FFT2D", "RFFT2D")
def _fourier(call: Call, real: Value, imaginary: Value | None = None) -> Sequence[Value]:
    require_rank(3, real)
    sizes = static(real.shape[1:])
    require(all(n.bit_count() == 1 for n in sizes), f"the sizes {sizes} are not powers of two")
    if imaginary is None:
        return dft(*dft(real, None, 2, onesided=True), 1)
    # Swapping the parts gives the inverse transform, with no division by the size.
    order = -1 if call.attributes.inverse else 1
    first, second = (real, imaginary)[::order]
    return dft(*dft(first, second, 2), 1)[::order]
