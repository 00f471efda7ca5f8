"""GGUF's block quantization formats. Each is a function from a block's fields to its numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ulna.ir.conditions import require, require_equal
from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT16, as_dtype
from ulna.ops.contraction import FullyConnected
from ulna.ops.elementwise import Bitcast, cast
from ulna.ops.indexing import take
from ulna.ops.movement import concat, iota, reshape
from ulna.ops.rearrange import split
from ulna.ops.small_types import decode

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _half(pair: Value) -> Value:
    bits = cast(pair[:, :1] | pair[:, 1:] << 8, UINT16)
    return cast(Bitcast(FLOAT16)(bits), FLOAT32)


def _signed(field: Value) -> Value:
    return cast(cast(field, INT8), INT32)


def _planes(field: Value, bits: int, run: int) -> Value:
    """Unpack `bits`-wide codes from bytes, in GGUF's order.

    Each group of `run` bytes yields the lowest code of every byte, then the next lowest, and so on.
    """
    blocks, size = field.shape
    runs = reshape(field, (blocks, size // run, 1, run))
    codes = runs >> iota(8 // bits, INT32, 1) * bits & 2**bits - 1
    return reshape(codes, (blocks, size * 8 // bits))


def _scaled(codes: Value, scale: Value, offset: Value | None = None) -> Value:
    """`codes * scale + offset`, where each scale and offset applies to an equal run of codes."""
    blocks, runs = scale.shape
    result = (
        reshape(cast(codes, FLOAT32), (blocks, runs, codes.shape[1] // runs)) * scale[..., None]
    )
    return reshape(result if offset is None else result + offset[..., None], codes.shape)


def _times(pair: Value, factors: Value) -> Value:
    return _half(pair) * cast(factors, FLOAT32)


def _five_bits(high: Value, low: Value) -> Value:
    return _planes(low, 4, 16) | _planes(high, 1, 1) << 4


def _q2_k(factors: Value, codes: Value, scale: Value, least: Value) -> Value:
    return _scaled(_planes(codes, 2, 32), _times(scale, factors & 15), -_times(least, factors >> 4))


def _q3_k(high: Value, low: Value, factors_low: Value, factors_high: Value, scale: Value) -> Value:
    factors = (_planes(factors_low, 4, 8) | _planes(factors_high, 2, 4) << 4) - 32
    return _scaled((_planes(low, 2, 32) | _planes(high, 1, 32) << 2) - 4, _times(scale, factors))


def _q4_k(scale: Value, least: Value, factors: Value, *fields: Value) -> Value:
    """Q4_K and Q5_K. `factors` packs eight 6-bit scales and eight 6-bit offsets in 12 bytes."""
    first, second, shared = split(factors, 3, 1)
    scales = concat([first & 63, shared & 15 | first >> 6 << 4], 1)
    offsets = concat([second & 63, shared >> 4 | second >> 6 << 4], 1)
    codes = _planes(fields[-1], 4, 32)
    if len(fields) == 2:
        codes |= _planes(fields[0], 1, 32) << 4
    return _scaled(codes, _times(scale, scales), -_times(least, offsets))


def _q6_k(low: Value, high: Value, factors: Value, scale: Value) -> Value:
    codes = _planes(low, 4, 64) | _planes(high, 2, 32) << 4
    return _scaled(codes - 32, _times(scale, _signed(factors)))


def _iq4_nl(scale: Value, codes: Value) -> Value:
    return _scaled(take(constant(_NONLINEAR, FLOAT32), _planes(codes, 4, 16), 0), _half(scale))


def _iq4_xs(scale: Value, factors_high: Value, factors_low: Value, codes: Value) -> Value:
    factors = (_planes(factors_low, 4, 1) | _planes(factors_high, 2, 1) << 4) - 32
    numbers = take(constant(_NONLINEAR, FLOAT32), _planes(codes, 4, 16), 0)
    return _scaled(numbers, _times(scale, factors))


def _bfloat16(pair: Value) -> Value:
    return Bitcast(FLOAT32)(pair[:, :1] << 16 | pair[:, 1:] << 24)


def _mxfp4(exponent: Value, codes: Value) -> Value:
    power, numbers = (
        decode(Bitcast(as_dtype(name))(cast(field, UINT8)))
        for name, field in (("float8_e8m0fnu", exponent), ("float4_e2m1fn", _planes(codes, 4, 16)))
    )
    return _scaled(numbers, power)


class Format(NamedTuple):
    """The numbers in a block, the size in bytes of each field, and the decoding function."""

    numbers: int
    fields: tuple[int, ...]
    meaning: Callable[..., Value]


FORMATS = {
    "q4_0": Format(32, (2, 16), lambda d, q: _scaled(_planes(q, 4, 16) - 8, _half(d))),
    "q4_1": Format(32, (2, 2, 16), lambda d, m, q: _scaled(_planes(q, 4, 16), _half(d), _half(m))),
    "q5_0": Format(32, (2, 4, 16), lambda d, *q: _scaled(_five_bits(*q) - 16, _half(d))),
    "q5_1": Format(32, (2, 2, 4, 16), lambda d, m, *q: _scaled(_five_bits(*q), _half(d), _half(m))),
    "q8_0": Format(32, (2, 32), lambda d, q: _scaled(_signed(q), _half(d))),
    "q8_1": Format(32, (2, 2, 32), lambda d, total, q: _scaled(_signed(q), _half(d))),
    "q2_k": Format(256, (16, 64, 2, 2), _q2_k),
    "q3_k": Format(256, (32, 64, 8, 4, 2), _q3_k),
    "q4_k": Format(256, (2, 2, 12, 128), _q4_k),
    "q5_k": Format(256, (2, 2, 12, 32, 128), _q4_k),
    "q6_k": Format(256, (128, 64, 16, 2), _q6_k),
    "iq4_nl": Format(32, (2, 16), _iq4_nl),
    "iq4_xs": Format(256, (2, 2, 4, 128), _iq4_xs),
    "mxfp4": Format(32, (1, 16), _mxfp4),
    "f16": Format(1, (2,), _half),
    "bf16": Format(1, (2,), _bfloat16),
}


class DequantizeBlocks(Op):
    """Dequantize a vector of bytes, which holds blocks in one of `FORMATS`, to float32."""

    format: str

    def decompose(self, data: Value) -> Value:
        require(self.format in FORMATS, f"the format must be in {list(FORMATS)}")
        require((data.rank, data.dtype) == (1, UINT8), "it needs a vector of uint8")
        numbers, fields, meaning = FORMATS[self.format]
        require_equal(data.shape[0] % sum(fields), 0, f"a block has {sum(fields)} bytes")
        count = data.shape[0] // sum(fields)
        blocks = reshape(cast(data, INT32), (count, sum(fields)))
        return reshape(meaning(*split(blocks, fields, 1)), [count * numbers])


def _dequantize_rows(format: str, rows: Value) -> Value:
    """The float32 numbers of `rows`, whose last axis is the bytes of a whole number of blocks."""
    require(format in FORMATS, f"the format must be in {list(FORMATS)}")
    numbers, fields, _ = FORMATS[format]
    require_equal(rows.shape[-1] % sum(fields), 0, f"a block has {sum(fields)} bytes")
    flat = DequantizeBlocks(format)(reshape(rows, [rows.type.size]))
    return reshape(flat, (*rows.shape[:-1], rows.shape[-1] // sum(fields) * numbers))


class GgufProduct(Op):
    """`FullyConnected` on weights that are still a GGUF tensor's bytes: uint8 `[outputs, bytes]`.

    With a quantized format, a backend may round `x` to int8 in blocks, as llama.cpp does.
    """

    format: str

    def decompose(self, x: Value, weights: Value, *bias: Value) -> Value:
        require(weights.rank == 2, "the weights need two axes")
        return FullyConnected()(x, _dequantize_rows(self.format, weights), *bias)


class GgufLookup(Op):
    """An embedding lookup: the float32 rows at `indices` of a table of uint8 `[rows, bytes]`."""

    format: str

    def decompose(self, table: Value, indices: Value) -> Value:
        require(table.rank == 2, "the table needs two axes")
        return _dequantize_rows(self.format, take(table, indices, 0))
