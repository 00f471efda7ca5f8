"""Arithmetic on complex64. Backends can only copy that type, so it is bitcast to two float32."""

from __future__ import annotations

from ulna.ir.conditions import require
from ulna.ir.nodes import Value
from ulna.ir.types import COMPLEX64, FLOAT32, FLOAT64, UINT32, UINT64
from ulna.ops.elementwise import Bitcast, cast, unary


def parts(z: Value) -> tuple[Value, Value]:
    """The real and the imaginary part."""
    require(z.dtype == COMPLEX64, f"expected complex64, got {z.dtype}")
    bits = Bitcast(UINT64)(z)
    return Bitcast(FLOAT32)(cast(bits, UINT32)), Bitcast(FLOAT32)(cast(bits >> 32, UINT32))


def from_parts(real: Value, imaginary: Value) -> Value:
    low, high = (cast(Bitcast(UINT32)(cast(x, FLOAT32)), UINT64) for x in (real, imaginary))
    return Bitcast(COMPLEX64)(low | high << 32)


def magnitude(z: Value) -> Value:
    # In float64 the squares neither overflow nor underflow.
    real, imaginary = (cast(part, FLOAT64) for part in parts(z))
    return cast(unary("sqrt", real * real + imaginary * imaginary), FLOAT32)


def multiply(a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
    """The complex product of two (real, imaginary) pairs."""
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]
