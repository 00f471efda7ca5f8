"""Locality-sensitive hashing, on FarmHash's 64-bit fingerprint."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.errors import UnsupportedError
from ulna.formats.tflite import options as tables
from ulna.formats.tflite.call import Call, builtin
from ulna.ir.conditions import require
from ulna.ir.dims import product
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT64, INT32, INT64, UINT32, UINT64
from ulna.ops.elementwise import Bitcast, cast
from ulna.ops.movement import iota, reshape
from ulna.ops.reduction import reduce

_K1, _K2 = 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_MOST_WORDS = 8


def _rotated(x: Value, count: int) -> Value:
    return x >> count | x << 64 - count


def _fingerprint(words: Sequence[Value]) -> Value:
    """The hash of 2 to 8 words of 32 bits, each held in a uint64."""

    def pair(n: int) -> Value:
        return words[n] | words[n + 1] << 32

    factor = _K2 + 8 * len(words)
    if len(words) <= 4:
        a, b = pair(0) + _K2, pair(-2)
        u, v = _rotated(b, 37) * factor + a, (_rotated(a, 25) + b) * factor
    else:
        a, b, c, d = pair(0) * _K1, pair(2), pair(-2) * factor, pair(-4) * _K2
        u, v = _rotated(a + b, 43) + _rotated(c, 30) + d, a + _rotated(b + _K2, 18) + c
    for _ in range(2):
        u = (u ^ v) * factor
        u ^= u >> 47
    return u * factor


@builtin("LSH_PROJECTION")
def lsh_projection(call: Call, seeds: Value, x: Value, weights: Value | None = None) -> Value:
    """Each seed gives a bit: the sign of the weighted sum of its hashes with the rows of `x`."""
    kind = call.options(tables.LSHProjectionOptions).type
    require(kind != "UNKNOWN" and seeds.rank == 2 and x.rank, "it needs a type, seeds and rows")
    (functions, bits), width = seeds.shape, int(product(x.shape[1:]))
    require(int(bits) <= 32, "a hash may have 32 bits at most")
    if x.dtype.itemsize != 4 or not 0 < width < _MOST_WORDS:
        raise UnsupportedError(f"a row must be 1 to {_MOST_WORDS - 1} numbers of 32 bits")
    rows, seeds = (cast(Bitcast(UINT32)(v), UINT64) for v in (reshape(x, (-1, width)), seeds))
    hashes = _fingerprint([seeds[..., None], *(rows[:, n] for n in range(width))])
    scores = cast(Bitcast(INT64)(hashes), FLOAT64)
    scores = scores if weights is None else scores * cast(weights, FLOAT64)
    signs = cast(reduce("add", scores, [2], keep=False) > 0, INT32)
    if kind == "DENSE":
        return reshape(signs, [functions * bits])
    signatures = reduce("add", signs << bits - 1 - iota(bits, INT32), [1], keep=False)
    return signatures + (iota(functions, INT32) << bits)
