"""Scaling integers by a real factor, in each of `Rescale`'s schemes."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from ulna.ir import dims
from ulna.ir.dims import Dim
from ulna.ir.nodes import Operand, Value, constant
from ulna.ir.types import FLOAT32, FLOAT64, INT32, INT64, Array, DType, Quantization, limits
from ulna.ops.elementwise import Clamp, cast, unary, where
from ulna.ops.known import known
from ulna.ops.quantized import Rescale, Scheme
from ulna.ops.ranges import magnitude

# The `target` for a rescaled value that stays in int32, for further arithmetic.
ACCUMULATOR = Quantization(INT32, 1)


def quantize_multiplier(factor: ArrayLike) -> tuple[Array, Array]:
    """The int32 `M` and `e` such that `factor = M * 2^(e-31)`, as TFLite computes them.

    A factor that is too small for them gives 0, and one that is too large saturates.
    """
    fraction, exponent = np.frexp(np.asarray(factor, np.float64))
    multiplier = np.trunc(fraction * 2**31 + np.copysign(0.5, fraction))
    carries = np.abs(multiplier) == 2**31
    multiplier, exponent = np.where(carries, multiplier / 2, multiplier), exponent + carries
    multiplier = np.where(exponent > 30, np.sign(multiplier) * (2**31 - 1), multiplier)
    kept = exponent >= -31
    return (multiplier * kept).astype(INT32), (np.minimum(exponent, 30) * kept).astype(INT32)


def rescale(
    a: Value,
    factor: ArrayLike | Value,
    target: Quantization = ACCUMULATOR,
    scheme: Scheme = "float",
) -> Value:
    """`a * factor`, rounded, and stored with the dtype and the zero point of `target`."""
    op = Rescale(scheme, target.dtype, target.zero_point)
    if isinstance(factor, Value):
        return op(a, factor)
    if scheme in ("single", "double"):
        return op(a, *map(constant, quantize_multiplier(factor)))
    with np.errstate(over="ignore"):
        return op(a, constant(factor, FLOAT32 if scheme == "float" else FLOAT64))


def rescale_sum(total: Value, largest: float, factor: ArrayLike, target: Quantization) -> Value:
    """`rescale` with double rounding, for an accumulator whose magnitude may reach `largest`."""
    fixed, limit = rescale(total, factor, target, "double"), double_scheme_limit(factor)
    fits = largest < limit.min(initial=2**32)
    return fixed if fits else with_float_fallback(limit, fixed, total, factor, target)


def double_scheme_limit(factor: ArrayLike) -> Array:
    """The magnitude from which the double scheme's 64-bit product may overflow."""
    return np.asarray(2**32 >> np.maximum(quantize_multiplier(factor)[1], 0).astype(INT64))


def with_float_fallback(
    limit: Operand, fixed: Value, total: Value, factor: ArrayLike | Value, target: Quantization
) -> Value:
    """`fixed` where the magnitude of `total` is below `limit`, and elsewhere a float rescale.

    Beyond the limit LiteRT's own arithmetic overflows, so there is no result of LiteRT's to match.
    """
    fits = unary("abs", cast(total, INT64)) < limit
    return where(fits, fixed, rescale(total, factor, target))


def reduce_multiplier(multiplier: Array) -> Array:
    """Round a multiplier from 31 fractional bits to 15."""
    return np.asarray(np.minimum((multiplier.astype(INT64) + 2**15) >> 16, 2**15 - 1), INT32)


def rescale_wide(a: Value, factor: ArrayLike, target: Quantization = ACCUMULATOR) -> Value:
    """`rescale` for values of up to 48 bits, which leave room for only a 16-bit multiplier."""
    multiplier, exponent = quantize_multiplier(factor)
    op = Rescale("single", target.dtype, target.zero_point)
    return op(a, constant(reduce_multiplier(multiplier)), constant(np.minimum(exponent + 16, 30)))


def float32_product(*factors: ArrayLike, over: float = 1) -> Array:
    """The product of `factors` divided by `over`, with each step rounded to float32."""
    with np.errstate(over="ignore"):
        return np.asarray(np.prod(np.broadcast_arrays(*factors), 0, FLOAT32) / np.float32(over))


def saturate(x: Value, dtype: DType) -> Value:
    """Convert integers to `dtype`, with saturation."""
    return cast(Clamp(*limits(dtype))(x), dtype)


def sum_dtype(largest_term: int, count: Dim) -> DType:
    """The narrowest accumulator that holds any sum of `count` terms."""
    return INT32 if largest_term * dims.bounds(count)[1] < 2**31 else INT64


def dtype_span(dtype: DType) -> int:
    """The greatest difference between two integers of `dtype`."""
    return int(256**dtype.itemsize - 1)


def largest_centred(dtype: DType, zero_point: int) -> int:
    """The greatest magnitude of `stored - zero_point`."""
    return int(magnitude(limits(dtype), zero_point))


def largest_elements(x: Value) -> Array:
    """The magnitude of each element if `x` is a constant, or else the largest in its dtype."""
    data = known(x)
    return np.asarray(np.abs(np.asarray(limits(x.dtype)[0] if data is None else data, FLOAT64)))
