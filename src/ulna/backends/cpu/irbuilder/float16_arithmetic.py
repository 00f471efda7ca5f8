"""Arithmetic in float16 itself, for instruction sets whose `float16_dot` is in that type."""

from __future__ import annotations

from ulna.backends.cpu.irbuilder.vector import Vector, as_float_type, reinterpret
from ulna.ir.types import FLOAT16


def add(a: Vector, b: Vector) -> Vector:
    return _binary("fadd", a, b)


def multiply(a: Vector, b: Vector) -> Vector:
    return _binary("fmul", a, b)


def multiply_add(total: Vector, inputs: Vector, weights: Vector) -> Vector:
    halves = [as_float_type(x, "half") for x in (weights, inputs, total)]
    text = total.k.call_text(f"llvm.fma.v{total.lanes}f16", halves[0].type, halves)
    return _as_bits(text, halves)


def splat_lane(x: Vector, lane: int) -> Vector:
    """LLVM folds this into a multiplication by lane, which it does not for a shuffle of bits."""
    halves = as_float_type(x, "half")
    mask = f"<{x.lanes} x i32> splat (i32 {lane})"
    return _as_bits(f"shufflevector {halves}, {halves.type} poison, {mask}", [halves])


def _binary(opcode: str, *operands: Vector) -> Vector:
    a, b = (as_float_type(x, "half") for x in operands)
    return _as_bits(f"{opcode} {a}, {b.name}", [a, b])


def _as_bits(instruction: str, halves: list[Vector]) -> Vector:
    result = halves[0].k.pure(instruction, FLOAT16, halves[0].lanes, *halves)
    return reinterpret(result, halves[0].type, result.type)
