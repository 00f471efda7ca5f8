"""Rounds float32 to 16-bit floats, for targets that have no instruction for it."""

from __future__ import annotations

from ulna.backends.codegen.number import N
from ulna.ir.types import FLOAT16, UINT16, UINT32, DType

REBIAS = 127 - 15


def round_to_half(x: N, dtype: DType) -> N:
    """A float32 as float16 or bfloat16, with ties to even."""
    bits, is_nan = x.bits_as(UINT32), x.differs(x)
    if dtype != FLOAT16:
        return bits.like(0x7FC0).where(is_nan, _round_off(bits, 16)).to(UINT16).bits_as(dtype)
    size = x.apply("fabs")
    normal = _round_off(size.bits_as(UINT32) - (REBIAS << 23), 13).at_most(0x7C00)
    # After adding 0.5, the last bit of the mantissa is worth float16's smallest subnormal.
    subnormal = (size + 0.5).bits_as(UINT32) & 0x7FF
    magnitude = bits.like(0x7E00).where(is_nan, subnormal.where(size < 2.0**-14, normal))
    return (magnitude | bits >> 16 & 0x8000).to(UINT16).bits_as(dtype)


def _round_off(bits: N, count: int) -> N:
    return (bits + (bits >> count & 1) + ((1 << count - 1) - 1)) >> count
