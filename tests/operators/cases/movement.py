"""Movement, on each width of element."""

import itertools

import numpy as np

from tests.operators.cases.common import MOVED, UNOPTIMIZED, M, N, between, on_noise, pick
from ulna.ir.types import BOOL, as_dtype
from ulna.ops.elementwise import where
from ulna.ops.movement import (
    Broadcast,
    Concat,
    Iota,
    Pad,
    Reshape,
    Slice,
    Transpose,
    Windows,
    concat,
    pad,
    reshape,
    transpose,
)


def _every_movement(x):
    a, b, c = x.shape
    return {
        "reshape": Reshape((a * b, c))(x),
        "transpose": Transpose((2, 0, 1))(x),
        "swap": Transpose((1, 0, 2))(x),
        "slice": x[:, 1:, ::2],
        "reverse": x[::-1, :, ::-1],
        "broadcast": Broadcast((2, a, b, c))(x),
        "concat rows": Concat(1)(x, x[:, :1], x),
        "concat channels": Concat(2)(x[..., :1], x),
        "pad": Pad(((0, 1), (2, 0), (1, 3)), 1)(x),
        "windows": Windows(2, 2, 2, 2)(pad(x, ((0, 0), (0, 0), (1, 2)))),
        "itself": x,
    }


def movements(seed):
    rng = np.random.default_rng(seed)
    for dtype in (*MOVED, BOOL):
        yield on_noise(rng, f"movement {dtype}", _every_movement, [((3, 5, 19), dtype)])
    for dtype in MOVED[:2]:
        sizes = [(5, 19), (1, 1), (17, 64), (0, 3), (2, 0)]
        types = [((N, 4, M), dtype)]
        yield on_noise(rng, f"symbolic movement {dtype}", _every_movement, types, sizes)
    types = [((0, 3, 4), "float32")]
    yield on_noise(rng, "empty movement", _every_movement, types, **UNOPTIMIZED)
    for dtype in MOVED[4:]:
        types = [((21,), BOOL), ((21,), dtype), ((), dtype)]
        yield on_noise(rng, f"select {dtype}", where, types)


def transposes(seed):
    rng = np.random.default_rng(seed)

    def every_order(x):
        return {str(order): transpose(x, order) for order in itertools.permutations(range(x.rank))}

    for dtype, shape in zip(MOVED, [(33, 2, 18), (65, 3, 17), (9, 35), (5, 7, 3)], strict=False):
        yield on_noise(rng, f"transposes {dtype}", every_order, [(shape, dtype)])


def _random_movement(rng, x):
    axis = between(rng, 0, x.rank - 1)
    kind = pick(rng, "slice", "pad", "transpose", "flatten", "concat", "windows")
    if kind == "slice":
        steps = [pick(rng, 1, 1, 2, 3, -1, -2) for _ in x.shape]
        starts = [between(rng, 0, n - 1) for n in x.shape]
        sizes = [len(range(n)[a::s]) for n, a, s in zip(x.shape, starts, steps, strict=True)]
        return Slice(tuple(starts), tuple(sizes), tuple(steps))(x)
    if kind == "pad":
        return pad(x, rng.integers(0, 3, (x.rank, 2)), between(rng, 0, 9))
    if kind == "transpose":
        return transpose(x, rng.permutation(x.rank))
    if kind == "flatten":
        return reshape(x, (*x.shape[:axis], -1))
    if kind == "concat":
        return concat([x, x[::-1]], axis)
    return Windows(axis, min(x.shape[axis], 2), between(rng, 1, 3))(x)


def chains(seed):
    """Movements in a row, which a backend composes into one address calculation."""
    rng = np.random.default_rng(seed)

    def chain(x):
        for _ in range(between(rng, 2, 4)):
            x = _random_movement(rng, x)
        return x

    for n in range(12):
        shape = [*rng.integers(1, 6, between(rng, 0, 3)).tolist(), between(rng, 1, 40)]
        yield on_noise(rng, f"chain {n}", chain, [(shape, MOVED[n % 4])], **UNOPTIMIZED)


def counting(seed):
    def count(x):
        dtypes = map(as_dtype, ("int64", "int32", "uint8", "float32", "float64"))
        return {f"{dtype} {n}": Iota(n, dtype)() for dtype in dtypes for n in (x.shape[0], 19, 0)}

    rng, sizes = np.random.default_rng(seed), [(0,), (1,), (17,), (200,)]
    yield on_noise(rng, "iota", count, [([N], "int8")], sizes, **UNOPTIMIZED)


FAMILIES = (movements, transposes, chains, counting)
