"""Locality-sensitive hashing, on FarmHash's 64-bit fingerprint."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ulna.errors import UnsupportedError
from ulna.formats.tflite import options as tables
from ulna.formats.tflite.context import OperatorContext
from ulna.formats.tflite.registry import builtin
from ulna.ir.conditions import require
from ulna.ir.dims import product
from ulna.ir.nodes import Operand, Value, constant
from ulna.ir.types import FLOAT64, INT32, INT64, UINT32, UINT64
from ulna.limits import UNROLLED
from ulna.ops.elementwise import Bitcast, cast
from ulna.ops.movement import iota, reshape
from ulna.ops.reduction import reduce

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_SEED = 81


def _rotated(x: Value, count: int) -> Value:
    return x >> count | x << 64 - count


def _mixed(u: Value, v: Value, factor: Operand) -> Value:
    for _ in range(2):
        u = (u ^ v) * factor
        u ^= u >> 47
    return u * factor


def _pair(words: Sequence[Value], n: int) -> Value:
    return words[n] | words[n + 1] << 32


def _fingerprint(words: Sequence[Value]) -> Value:
    """The hash of two or more words of 32 bits, each held in a uint64."""
    pair, factor = partial(_pair, words), _K2 + 8 * len(words)
    if len(words) <= 4:
        a, b = pair(0) + _K2, pair(-2)
        return _mixed(_rotated(b, 37) * factor + a, (_rotated(a, 25) + b) * factor, factor)
    if len(words) > 16:
        return _long_fingerprint(words)
    a, b = pair(0) * (_K1 if len(words) <= 8 else _K2), pair(2)
    c, d = pair(-2) * factor, pair(-4) * _K2
    y = _rotated(a + b, 43) + _rotated(c, 30) + d
    z = _mixed(y, a + _rotated(b + _K2, 18) + c, factor)
    if len(words) <= 8:
        return z
    e, f, g, h = pair(4) * factor, pair(6), (y + pair(-8)) * factor, (z + pair(-6)) * factor
    return _mixed(_rotated(e + f, 43) + _rotated(g, 30) + h, e + _rotated(f + a, 18) + g, factor)


def _weak_hash(words: Sequence[Value], a: Value, b: Value) -> tuple[Value, Value]:
    w, x, y, z = (_pair(words, n) for n in range(0, 8, 2))
    a += w
    return a + x + y + z, _rotated(b + a + z, 21) + _rotated(a + x + y, 44) + a


def _long_fingerprint(words: Sequence[Value]) -> Value:
    """The hash of more than 16 words, in blocks of 16.

    The last block is the final 16 words, which may overlap the block before, and has its own
    multipliers.
    """
    zero = constant(0, UINT64)
    x, y = _pair(words, 0) + _SEED * _K2 % 2**64, zero + (_SEED * _K1 + 113) % 2**64
    z = y * _K2 + 113
    z, v, w = (z ^ z >> 47) * _K2, (zero, zero), (zero, zero)
    for start in range(0, len(words), 16):
        block, factor, weight = words[start : start + 16], zero + _K1, 1
        if start + 16 >= len(words):
            block, factor, weight = words[-16:], ((z & 255) << 1) + _K1, 9
            ending = w[0] + (4 * len(words) - 1) % 64
            v, w = (v[0] + ending, v[1]), (v[0] + ending * 2, w[1])
        x = _rotated(x + y + v[0] + _pair(block, 2), 37) * factor ^ w[1] * weight
        y = _rotated(y + v[1] + _pair(block, 12), 42) * factor + v[0] * weight + _pair(block, 10)
        z = _rotated(z + w[0], 33) * factor
        v = _weak_hash(block[:8], v[1] * factor, x + w[0])
        w = _weak_hash(block[8:], z + w[1], y + _pair(block, 4))
        x, z = z, x
    first = _mixed(v[0], w[0], factor) + (y ^ y >> 47) * _K0 + z
    return _mixed(first, _mixed(v[1], w[1], factor) + x, factor)


@builtin("LSH_PROJECTION")
def lsh_projection(
    context: OperatorContext, seeds: Value, x: Value, weights: Value | None = None
) -> Value:
    """Each seed gives a bit: the sign of the weighted sum of its hashes with the rows of `x`."""
    kind = context.options(tables.LSHProjectionOptions).type
    require(kind != "UNKNOWN" and seeds.rank == 2 and x.rank, "it needs a type, seeds and rows")
    (functions, bits), width = seeds.shape, int(product(x.shape[1:]))
    require(int(bits) <= 32, "a hash may have 32 bits at most")
    if x.dtype.itemsize != 4 or not width:
        raise UnsupportedError(f"a row must hold numbers of 32 bits, not {x.type.stored}")
    UNROLLED.check(width, "hashing a row takes")
    rows, seeds = (cast(Bitcast(UINT32)(v), UINT64) for v in (reshape(x, (-1, width)), seeds))
    hashes = _fingerprint([seeds[..., None], *(rows[:, n] for n in range(width))])
    scores = cast(Bitcast(INT64)(hashes), FLOAT64)
    scores = scores if weights is None else scores * cast(weights, FLOAT64)
    signs = cast(reduce("add", scores, [2], keep=False) > 0, INT32)
    if kind == "DENSE":
        return reshape(signs, [functions * bits])
    signatures = reduce("add", signs << bits - 1 - iota(bits, INT32), [1], keep=False)
    return signatures + (iota(functions, INT32) << bits)
