"""Gathers, scatters and sorts."""

import numpy as np

from tests.operators.cases.common import (
    INTEGERS,
    MOVED,
    ORDERED,
    UNOPTIMIZED,
    N,
    edge_values,
    on_arrays,
    on_noise,
)
from tests.support.graphs import random_array
from ulna.ir.nodes import constant
from ulna.ir.types import BOOL, INT32, TensorType, as_dtype
from ulna.ops.indexing import ArgSort, Gather, Scatter, take_along_axis


def _every_gather(x, indices):
    return {
        **{f"axis {axis}": Gather(axis, True)(x, indices) for axis in range(x.rank)},
        "one index": Gather(1, True)(x, indices[0, 0]),
        "two axes": Gather(1, True)(x, indices[:, :1], indices[0]),
        "constant": Gather(2)(x, constant([2, 0, 0, 1], INT32)),
        "along an axis": take_along_axis(x, indices[None], 2, True),
    }


def gathers(seed):
    rng = np.random.default_rng(seed)
    for dtype, index in zip([*MOVED, BOOL, MOVED[0]], INTEGERS, strict=True):
        x = random_array(rng, TensorType((4, 5, 19), dtype))
        indices = rng.integers(-4 if index.kind == "i" else 0, 4, (3, 18)).astype(index)
        yield on_arrays(f"gather {dtype} by {index}", _every_gather, x, indices)

    def look_up(table, indices):
        return Gather(0, True)(table, indices % 7)

    types = [((7, 21), "float32"), ((2, N), "int64")]
    yield on_noise(rng, "symbolic gather", look_up, types, [(5,), (0,), (33,)])
    types = [((7, 0), "float32"), ((3,), "int32")]
    yield on_noise(rng, "empty gather", look_up, types, **UNOPTIMIZED)


def _every_scatter(x, updates, indices):
    combines = ["set", *(["min", "max"] if x.dtype in ORDERED else [])]
    combines += ["add", "sub", "mul"] if x.dtype in ORDERED[:-1] else []
    rows = indices % 5 - 2
    return {
        **{combine: Scatter(1, combine, True)(x, updates, rows) for combine in combines},
        "elements": Scatter(0, "set", True)(x, updates[0, :, 0], rows % 2, rows, indices % 19),
        "unchanged": x,
    }


def scatters(seed):
    """Indices repeat, so the order of the updates shows."""
    rng = np.random.default_rng(seed)
    for dtype in map(as_dtype, ("float32", "int8", "uint16", "int64", "bool", "complex64")):
        types = [((2, 4, 19), dtype), ((2, 9, 19), dtype), ((9,), "int32")]
        yield on_noise(rng, f"scatter {dtype}", _every_scatter, types)
    types = [((2, 4, 19), "int32"), ((2, N, 19), "int32"), ((N,), "int64")]
    yield on_noise(rng, "symbolic scatter", _every_scatter, types, [(3,), (0,), (20,)])


def _every_sort(x):
    return {
        f"{count} {'descending' if descending else 'ascending'}": ArgSort(count, descending)(x)
        for count in (x.shape[-1], (x.shape[-1] + 4) // 5)
        for descending in (False, True)
    }


def sorts(seed):
    rng = np.random.default_rng(seed)
    for dtype in ORDERED:
        yield on_arrays(f"sort {dtype}", _every_sort, rng.choice(edge_values(dtype), (3, 70)))
    sizes = [(1,), (2,), (17,), (0,), (300,)]
    yield on_noise(rng, "symbolic sort", _every_sort, [((2, N), "int8")], sizes)


FAMILIES = (gathers, scatters, sorts)
