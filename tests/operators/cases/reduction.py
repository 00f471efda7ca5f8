"""Reductions, running totals and pooling."""

import itertools

import numpy as np

from tests.operators.cases.common import (
    LENGTHS,
    ORDERED,
    UNOPTIMIZED,
    M,
    N,
    between,
    edge_values,
    on_arrays,
    on_noise,
    pick,
    sums,
)
from ulna.ir.types import BOOL, is_float
from ulna.ops.normalization import LayerNorm, LogSoftmax, Softmax
from ulna.ops.pooling import Pool
from ulna.ops.reduction import ArgExtreme, Cumulative, Mean, Reduce


def _both_axes(x):
    functions = ("max", "min") if x.dtype == BOOL else ("max", "min", "add", "mul")
    ops = [Reduce(function, (axis,)) for function in functions for axis in (0, 1)]
    ops += [Cumulative(function, axis) for function in functions for axis in (0, 1)]
    return {str(op): op(x) for op in ops}


def reductions(seed):
    rng = np.random.default_rng(seed)
    for dtype in ORDERED:
        if is_float(dtype):
            x = (rng.uniform(0.7, 1.3, (21, 37)) * rng.choice([-1, 1], (21, 37))).astype(dtype)
            # In the first vector, the last whole one, and the tail.
            x[0, 0], x[3, 31], x[20, 36] = np.nan, np.nan, np.nan
            x[5, 5], x[7, 35], x[7, 2] = np.inf, -np.inf, np.inf
        else:
            x = rng.choice(edge_values(dtype), (21, 37))
            x[:4] |= dtype.type(1)  # Odd factors keep a wrapping product from being zero.
        yield on_arrays(f"reductions {dtype}", _both_axes, x, **sums(dtype))
    for dtype in ("float32", "int8"):
        types, sizes = [((M, N), dtype)], [(n, 1 + n % 4) for n in (0, *LENGTHS)] + [(3, 0)]
        yield on_noise(rng, f"symbolic reductions {dtype}", _both_axes, types, sizes, **sums(dtype))
    yield on_noise(rng, "empty reductions", _both_axes, [((0, 5), "float32")], **UNOPTIMIZED)


def axes(seed):
    rng = np.random.default_rng(seed)

    def every_subset(x):
        subsets = [s for n in range(4) for s in itertools.combinations(range(x.rank), n)]
        return {str(subset): Reduce("add", subset)(x) for subset in subsets}

    for dtype in ("float32", "int32"):
        types = [((between(rng, 2, 5), between(rng, 2, 9), between(rng, 2, 40)), dtype)]
        yield on_noise(rng, f"axes {dtype}", every_subset, types, **sums(dtype), **UNOPTIMIZED)

    def long_sum(x):
        return Reduce("add", (0,))(x * x)

    yield on_noise(rng, "long sum", long_sum, [((100_003,), "float32")], **sums("float32"))


def normalizations(seed):
    """A reduction whose result is read again beside its operand."""
    rng = np.random.default_rng(seed)

    def normalize(x):
        ops = [kind(axis) for kind in (Softmax, LogSoftmax) for axis in (1, 2)]
        ops += [LayerNorm((2,), 1e-2), LayerNorm((0, 1), 1e-2), Mean((1, 2))]
        ops += [ArgExtreme("max", 2), ArgExtreme("min", 1, last=True)]
        return {str(op): op(x) for op in ops}

    tolerance = sums("float32")
    yield on_noise(rng, "normalizations", normalize, [((2, 7, 35), "float32")], **tolerance)
    types, sizes = [((2, M, N), "float32")], [(1, 1), (16, 3), (67, 18)]
    yield on_noise(rng, "symbolic normalizations", normalize, types, sizes, **tolerance)


def pools(seed):
    rng = np.random.default_rng(seed)
    kinds = [("max", "float32"), ("average", "float32"), ("max", "int8"), ("add", "int32")]
    for n, (function, dtype) in enumerate([*kinds, ("l2", "float32"), ("max", "uint8")] * 3):
        rank = pick(rng, 1, 2, 2, 2, 3)
        window, strides = ([between(rng, 1, most) for _ in range(rank)] for most in (4, 3))
        dilations = [pick(rng, 1, 1, 2) for _ in range(rank)]
        pads = [(between(rng, 0, taps - 1), between(rng, 0, taps - 1)) for taps in window]
        flags = pick(rng, False, True), pick(rng, False, True)
        op = Pool(function, *map(tuple, (window, strides, pads, dilations)), *flags)
        size = [between(rng, 7, 11) for _ in range(rank)]
        shape = [between(rng, 1, 2), *size, pick(rng, 1, 3, 8, 17, 33)]
        sizes = [(7,), (12,)] if n % 4 == 3 else []
        shape[1] = N if sizes else shape[1]
        yield on_noise(rng, f"pool {n}: {op} {shape}", op, [(shape, dtype)], sizes, **sums(dtype))


FAMILIES = (reductions, axes, normalizations, pools)
