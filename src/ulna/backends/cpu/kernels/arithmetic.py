"""The elementwise primitives on vectors. They give what `ulna.ops.elementwise` defines."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from ulna.backends.cpu.vocabulary import halves, mathematics
from ulna.backends.cpu.vocabulary.function import Variable, divide_flooring
from ulna.backends.cpu.vocabulary.vector import Vector
from ulna.ir.nodes import Op
from ulna.ir.types import BOOL, FLOAT32, INT32, INT64, DType, is_half, limits
from ulna.ops.elementwise import Bitcast, Cast, Clamp, Compare, Select, Unary


def elementwise(op: Op, operands: Sequence[Vector], dtype: DType) -> Vector:
    if isinstance(op, Bitcast):
        return operands[0].bits_as(dtype)
    if isinstance(op, Select):
        return operands[1].where(operands[0], operands[2])
    x, *others = map(halves.widen, operands)
    if isinstance(op, Clamp):
        x = clamp(x, *op.within(dtype))
    elif isinstance(op, Unary):
        x = _unary(op.function, x)
    elif isinstance(op, Compare):
        x = _COMPARISONS[op.function](x, others[0])
    elif not isinstance(op, Cast):
        x = binary(op.function, x, others[0])  # type: ignore[attr-defined]
    return halves.narrow(x, dtype) if is_half(dtype) else x.to(dtype)


def clamp(x: Vector, low: float, high: float) -> Vector:
    least, greatest = limits(x.dtype)
    x = x.at_least(low) if low > least else x
    return x.at_most(high) if high < greatest else x


def recenter(x: Vector, dtype: DType, offset: int) -> Vector:
    if dtype == FLOAT32:
        return recenter(x, INT64 if x.dtype.name == "uint32" else INT32, offset).to(dtype)
    span = 256**dtype.itemsize
    low, _ = limits(dtype)
    return x.to(dtype) + ((offset - low) % span + low) if offset else x.to(dtype)


def _unary(function: str, x: Vector) -> Vector:
    if function == "abs":
        return x.apply("fabs") if x.is_float else (-x).where(x < 0, x)
    if function == "sign":
        ones = x.like(1)
        return ones.where(x > 0, (-ones).where(x < 0, x))
    simple = {
        "neg": Vector.__neg__,
        "not": Vector.__invert__,
        "leading_zeros": Vector.leading_zeros,
    }
    return simple[function](x) if function in simple else mathematics.function(function, x)


_COMPARISONS: dict[str, Callable[[Vector, Vector], Vector]] = {
    "equal": Vector.equals,
    "not_equal": Vector.differs,
    "less": operator.lt,
    "less_equal": operator.le,
}
_PLAIN: dict[str, Callable[[Vector, Vector], Vector]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def binary(function: str, a: Vector, b: Vector) -> Vector:
    if function in _PLAIN:
        return _PLAIN[function](a, b)
    if function in ("min", "max"):
        return _extreme(a, b, function == "max")
    return _real(function, a, b) if a.is_float else _integer(function, a, b)


def _extreme(a: Vector, b: Vector, greater: bool) -> Vector:
    if a.dtype == BOOL:
        return a | b if greater else a & b
    if a.known is not None:
        a, b = b, a
    if a.is_float and (b.known is None or b.known != b.known):
        lanes = max(a.lanes, b.lanes)
        return a.k.isa.float_extreme(a.spread(lanes), b.spread(lanes), greater)
    return a.at_least(b) if greater else a.at_most(b)


def _real(function: str, a: Vector, b: Vector) -> Vector:
    if function in ("div", "floor_div"):
        return a / b if function == "div" else (a / b).apply("floor")
    if function in ("rem", "mod"):
        rest = mathematics.library("fmod", a, b)
        if function == "rem":
            return rest
        wrapped = (rest + b).where((rest < 0) ^ (b < 0), rest)
        return rest.apply("copysign", b).where(rest.equals(0), wrapped)
    if function == "pow" and b.known in (1, 2, 3, 4):
        return _integer_power(a, int(b.known))
    if function == "pow" and a.dtype == FLOAT32:
        return mathematics.power(a, b)
    return mathematics.library(function, a, b)


def _integer_power(x: Vector, exponent: int) -> Vector:
    if exponent == 1:
        return x
    root = _integer_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _integer(function: str, a: Vector, b: Vector) -> Vector:
    width = 8 * a.dtype.itemsize
    if function in ("shift_left", "shift_right"):
        within = (b >= 0) & (b < width)
        count = b.where(within, width - 1)
        shifted = a << count if function == "shift_left" else a >> count
        return shifted if function == "shift_right" and a.is_signed else shifted.where(within, 0)
    if function == "pow":
        return _power(a, b, width)
    by_zero = b.equals(0)
    divisor = b.like(1).where(by_zero, b)
    if not a.is_signed:
        quotient, rest = a / divisor, a % divisor
    elif function in ("floor_div", "mod"):
        quotient, rest = divide_flooring(a, divisor)
    else:
        # The least integer over -1 would trap.
        negates = b.equals(-1)
        divisor = b.like(1).where(negates, divisor)
        quotient, rest = (-a).where(negates, a / divisor), a % divisor
    return rest if function in ("rem", "mod") else quotient.like(0).where(by_zero, quotient)


def _power(base: Vector, exponent: Vector, width: int) -> Vector:
    if exponent.known is not None and exponent.known > 0:
        return _integer_power(base, int(exponent.known))
    lanes = max(base.lanes, exponent.lanes)
    k = base.k
    result, square = Variable(k.constant(1, base.dtype, lanes)), Variable(base)
    for bit in k.loop(width - base.is_signed):
        is_set = (exponent >> k.integer(bit).to(base.dtype) & 1).differs(0)
        result.set((result.get() * square.get()).where(is_set, result.get()))
        square.set(square.get() * square.get())
    if not base.is_signed:
        return result.get()
    return result.get().where((exponent >= 0) | base.equals(1) | base.equals(-1), 0)
