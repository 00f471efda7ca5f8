"""Dtypes, awkward values, and a short way to write a case."""

import ml_dtypes
import numpy as np

from tests.support.backends import Case
from tests.support.graphs import random_array
from ulna.ir.dims import symbol, symbols_of
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value
from ulna.ir.types import BOOL, TensorType, as_dtype, is_float, limits

FLOATS = [as_dtype(name) for name in ("float32", "float64", "float16", "bfloat16")]
INTEGERS = [np.dtype(f"{kind}{size}") for size in (1, 2, 4, 8) for kind in "iu"]
ORDERED = [*FLOATS, *INTEGERS, BOOL]
# Movement sees only bits, so one dtype of each width, and those that nothing computes on.
MOVED = [as_dtype(n) for n in ("float32", "int8", "float16", "int64", "complex64", "float8_e5m2")]
N, M = symbol("n"), symbol("m")
# On both sides of each vector width, from 4 lanes to 64.
LENGTHS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 130)


def edge_values(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if is_float(dtype):
        facts = ml_dtypes.finfo(dtype)
        ends = [facts.smallest_subnormal, facts.smallest_normal, facts.max, np.inf]
        sizes = [0, 1e-4, 0.5, 1, 1.5, 2, 2.5, 3, 10, 88.5, 127.5, 255.5, 1e4, 2.0**31, 2.0**63]
        with np.errstate(over="ignore"):
            positive = np.array([*sizes, *map(float, ends)]).astype(dtype)
        return np.concatenate([positive, -positive, np.array([np.nan], dtype)])
    (low, high), bits = limits(dtype), 8 * dtype.itemsize
    numbers = {low, low + 1, high - 1, high, high // 2, high // 2 + 1, bits - 1, bits, bits + 1}
    numbers |= {-100, -7, -3, -2, -1, 0, 1, 2, 3, 7, 100, 128, 2**24 + 1, 2**53 + 1}
    return np.array(sorted(n for n in numbers if low <= n <= high), dtype)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def between(rng, low, high):
    return int(rng.integers(low, high + 1))


def traced(function, types):
    """The graph of `function`, which gives one value or a dict of them by name."""
    arguments = {str(n): Value(type) for n, type in enumerate(types)}
    results = function(*arguments.values())
    return Graph(arguments, results if isinstance(results, dict) else {"result": results})


def on_arrays(name, function, *arrays, **tolerance):
    types = [TensorType(array.shape, array.dtype) for array in arrays]
    return Case(name, traced(function, types), [arrays], **tolerance)


def on_noise(rng, name, function, types, sizes=(), **tolerance):
    """A case on noise of each `(shape, dtype)` in `types`, run at each `(n, m)` of `sizes`."""
    types = [TensorType(tuple(shape), as_dtype(dtype)) for shape, dtype in types]
    symbols = [*symbols_of([N]), *symbols_of([M])]
    runs = [
        [random_array(rng, type, dict(zip(symbols, each, strict=False))) for type in types]
        for each in sizes or [()]
    ]
    return Case(name, traced(function, types), runs, **tolerance)


def sums(dtype):
    """The tolerance for sums whose order is the backend's choice."""
    return {"ulps": 2 if as_dtype(dtype).itemsize == 2 else 32, "summed": True}


# Rewrites would remove what such a case is there to show the backend.
UNOPTIMIZED = {"options": {"rewrite_limit": 0}}
