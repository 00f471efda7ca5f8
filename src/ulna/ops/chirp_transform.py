"""The Fourier transform of a length that only a run can tell, in O(n log n) with fixed code.

Bluestein's algorithm turns it into a circular convolution whose size is a power of two. That is
done with Pease's radix-2 FFT, all of whose stages have one shape, so that they are a loop. Its
results are in bit-reversed order, which does not matter: the inverse takes them in that order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ulna.ir import dims
from ulna.ir.dims import Dim
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT64, INT64, DType, TensorType
from ulna.ops.complex import multiply
from ulna.ops.control import Scan
from ulna.ops.elementwise import as_value, cast, minimum, unary, where
from ulna.ops.indexing import take
from ulna.ops.movement import concat, full, iota, narrow, padded_to, reshape

Pair = tuple[Value, Value]


def chirp_transform(x: Sequence[Value], bins: Dim, sign: int, longest: int) -> Pair:
    """The first `bins` terms along the last axis of a real part, or of both parts."""
    (*batch, length), dtype = x[0].shape, x[0].dtype
    rows = dims.product(batch)
    # `half` is the least power of two that is at least the length.
    exceeds = [dims.minimum(dims.maximum(length - 1, 0) // 2**n, 1) for n in range(_log2(longest))]
    half = dims.maximum(1, *(flag * 2 ** (n + 1) for n, flag in enumerate(exceeds)))
    stages, size = 1 + sum(exceeds), 2 * half

    position = iota(length)
    chirp = _unit(position * position % (2 * length), 2 * length, sign, dtype)
    flat = [reshape(part, (rows, length)) for part in x]
    signal = multiply((flat[0], flat[1] if len(flat) > 1 else full((), 0, dtype)), chirp)
    distance = minimum(iota(size), as_value(size, INT64) - iota(size))
    mirrored = [take(part, minimum(distance, length - 1), 0) for part in chirp]
    kernel = [where(distance < length, part, 0)[None] for part in (mirrored[0], -mirrored[1])]

    # The kernel is transformed as one more row.
    roots = _unit(iota(half), size, -1, dtype)
    both = [concat([padded_to(a, 1, size), b], 0) for a, b in zip(signal, kernel, strict=True)]
    real, imaginary = _each_stage(_forward_stage, both, iota(stages), roots)
    spectra = [(narrow(real, 0, *at), narrow(imaginary, 0, *at)) for at in ((0, rows), (rows, 1))]
    backwards = as_value(stages - 1, INT64) - iota(stages)
    real, imaginary = _each_stage(_inverse_stage, multiply(*spectra), backwards, roots)

    convolved = narrow(real, 1, 0, bins) / size, narrow(imaginary, 1, 0, bins) / size
    result = multiply(convolved, (narrow(chirp[0], 0, 0, bins), narrow(chirp[1], 0, 0, bins)))
    return reshape(result[0], (*batch, bins)), reshape(result[1], (*batch, bins))


def _log2(power: int) -> int:
    return power.bit_length() - 1


def _unit(steps: Value, period: Dim, sign: int, dtype: DType) -> Pair:
    """`exp(sign * 2 pi i * steps / period)`."""
    angles = cast(steps, FLOAT64) * (sign * 2 * math.pi / as_value(period, FLOAT64))
    return cast(unary("cos", angles), dtype), cast(unary("sin", angles), dtype)


def _each_stage(
    butterflies: Callable[[Pair, Pair], Pair], x: Sequence[Value], stages: Value, roots: Pair
) -> Pair:
    """Apply `butterflies` to the rows of `x`, with the twiddle factors of each of `stages`."""

    def body(real: Value, imaginary: Value, stage: Value, cosines: Value, sines: Value) -> Pair:
        # The first of each pair of outputs has the factor 1.
        exponents = (iota(cosines.shape[0], trailing=1) >> stage << stage) * constant([0, 1], INT64)
        twiddles = take(cosines, exponents, 0), take(sines, exponents, 0)
        return butterflies((real, imaginary), twiddles)

    types = [x[0].type, x[1].type, TensorType((), INT64), roots[0].type, roots[1].type]
    scan = Scan(Graph.trace(body, types), stages.shape[0], carries=2, scanned=1)
    real, imaginary = scan.apply([*x, stages, *roots]).outputs
    return real, imaginary


def _forward_stage(x: Pair, twiddles: Pair) -> Pair:
    """Element `j` of each half gives the neighbours `2j` and `2j + 1`."""
    shape, half, signs = x[0].shape, twiddles[0].shape[0], constant([1, -1], x[0].dtype)
    real, imaginary = (
        narrow(part, 1, 0, half)[..., None] + narrow(part, 1, half, half)[..., None] * signs
        for part in x
    )
    real, imaginary = multiply((real, imaginary), twiddles)
    return reshape(real, shape), reshape(imaginary, shape)


def _inverse_stage(x: Pair, twiddles: Pair) -> Pair:
    """Undoes `_forward_stage`, but for a factor of 2."""
    shape, half, signs = x[0].shape, twiddles[0].shape[0], constant([[1], [-1]], x[0].dtype)
    real, imaginary = (reshape(part, (shape[0], half, 2)) for part in x)
    real, imaginary = (
        reshape(part[:, None, :, 0] + part[:, None, :, 1] * signs, shape)
        for part in multiply((real, imaginary), (twiddles[0], -twiddles[1]))
    )
    return real, imaginary
