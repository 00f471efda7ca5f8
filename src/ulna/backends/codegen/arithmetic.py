"""Generates code for the elementwise primitives, as `ulna.ops.elementwise` defines them."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic

from ulna.backends.codegen.mathematics import gelu
from ulna.backends.codegen.number import N
from ulna.ir.nodes import Op
from ulna.ir.types import BOOL, FLOAT32, INT32, INT64, DType, limits
from ulna.ops.activations import Gelu
from ulna.ops.elementwise import Bitcast, Cast, Clamp, Compare, Select, Unary

_PLAIN: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


class Arithmetic(ABC, Generic[N]):
    """The backend-independent part. Each backend implements the abstract methods for its values."""

    @abstractmethod
    def widen(self, x: N) -> N:
        """`x` in float32 if it is a 16-bit float; otherwise as it is."""

    @abstractmethod
    def narrow(self, x: N, dtype: DType) -> N:
        """`x` converted to `dtype`, rounding to even if that is a 16-bit float."""

    @abstractmethod
    def function(self, name: str, x: N, *others: N) -> N:
        """A float function of `ulna.ops.elementwise.UNARY`, or "pow", "atan2" or "fmod"."""

    @abstractmethod
    def float_extreme(self, a: N, b: N, greater: bool) -> N:
        """The maximum (if `greater`) or the minimum. It is NaN if either operand is."""

    @abstractmethod
    def wrapping_power(self, base: N, exponent: N, bits: int) -> N:
        """Integer `base ** exponent`, wrapping. Only the exponent's low `bits` are used."""

    def elementwise(self, op: Op, operands: Sequence[N], dtype: DType) -> N:
        if isinstance(op, Bitcast):
            return operands[0].bits_as(dtype)
        if isinstance(op, Select):
            return operands[1].where(operands[0], operands[2])
        x, *others = map(self.widen, operands)
        if isinstance(op, Clamp):
            x = clamp(x, *op.within(dtype))
        elif isinstance(op, Unary):
            x = self._unary(op.function, x)
        elif isinstance(op, Gelu):
            x = gelu(x)
        elif isinstance(op, Compare):
            x = _compare(op.function, x, others[0])
        elif not isinstance(op, Cast):
            x = self.binary(op.function, x, others[0])  # type: ignore[attr-defined]
        return self.narrow(x, dtype)

    def _unary(self, function: str, x: N) -> N:
        if function == "abs":
            return x.apply("fabs") if x.is_float else (-x).where(x < 0, x)
        if function == "sign":
            ones = x.like(1)
            return ones.where(x > 0, (-ones).where(x < 0, x))
        if function in ("neg", "not"):
            return -x if function == "neg" else ~x
        return x.leading_zeros() if function == "leading_zeros" else self.function(function, x)

    def binary(self, function: str, a: N, b: N) -> N:
        if function in _PLAIN:
            result: N = _PLAIN[function](a, b)
            return result
        if function in ("min", "max"):
            return self._extreme(a, b, function == "max")
        if a.is_float:
            return self._float_binary(function, a, b)
        return self._power(a, b) if function == "pow" else _integer_binary(function, a, b)

    def _extreme(self, a: N, b: N, greater: bool) -> N:
        if a.dtype == BOOL:
            return a | b if greater else a & b
        if a.known is not None:
            a, b = b, a
        if a.is_float and (b.known is None or b.known != b.known):
            return self.float_extreme(a, b, greater)
        return a.at_least(b) if greater else a.at_most(b)

    def _float_binary(self, function: str, a: N, b: N) -> N:
        if function in ("div", "floor_div"):
            return a / b if function == "div" else (a / b).apply("floor")
        if function in ("rem", "mod"):
            rest = self.function("fmod", a, b)
            if function == "rem":
                return rest
            wrapped = (rest + b).where((rest < 0) ^ (b < 0), rest)
            return rest.apply("copysign", b).where(rest.equals(0), wrapped)
        if function == "pow" and b.known in (1, 2, 3, 4):
            return _integer_power(a, int(b.known))
        return self.function(function, a, b)

    def _power(self, base: N, exponent: N) -> N:
        if exponent.known is not None and exponent.known > 0:
            return _integer_power(base, int(exponent.known))
        result = self.wrapping_power(base, exponent, 8 * base.dtype.itemsize - base.is_signed)
        if not base.is_signed:
            return result
        return result.where((exponent >= 0) | base.equals(1) | base.equals(-1), 0)


def _compare(function: str, a: N, b: N) -> N:
    if function in ("equal", "not_equal"):
        return a.equals(b) if function == "equal" else a.differs(b)
    return a < b if function == "less" else a <= b


def clamp(x: N, low: float, high: float) -> N:
    least, greatest = limits(x.dtype)
    x = x.at_least(low) if low > least else x
    return x.at_most(high) if high < greatest else x


def recenter(x: N, dtype: DType, offset: int) -> N:
    """`x + offset`, converted to `dtype`."""
    if dtype == FLOAT32:
        return recenter(x, INT64 if x.dtype.name == "uint32" else INT32, offset).to(dtype)
    span = 256**dtype.itemsize
    low, _ = limits(dtype)
    return x.to(dtype) + ((offset - low) % span + low) if offset else x.to(dtype)


def _integer_power(x: N, exponent: int) -> N:
    if exponent == 1:
        return x
    root = _integer_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _integer_binary(function: str, a: N, b: N) -> N:
    width = 8 * a.dtype.itemsize
    if function in ("shift_left", "shift_right"):
        within = (b >= 0) & (b < width)
        count = b.where(within, width - 1)
        shifted = a << count if function == "shift_left" else a >> count
        return shifted if function == "shift_right" and a.is_signed else shifted.where(within, 0)
    if b.known not in (None, 0, -1):
        # LLVM turns division by a constant into multiplication, which can be vectorized.
        floors = a.is_signed and function in ("floor_div", "mod")
        quotient, rest = _floored(a / b, a % b, b) if floors else (a / b, a % b)
        return rest if function in ("rem", "mod") else quotient
    by_zero = b.equals(0)
    divisor = b.like(1).where(by_zero, b)
    if not a.is_signed:
        quotient, rest = a / divisor, a % divisor
    elif function in ("floor_div", "mod"):
        quotient, rest = divide_flooring(a, divisor)
    else:
        # Dividing the most negative integer by -1 would trap.
        negates = b.equals(-1)
        divisor = b.like(1).where(negates, divisor)
        quotient, rest = (-a).where(negates, a / divisor), a % divisor
    return rest if function in ("rem", "mod") else quotient.like(0).where(by_zero, quotient)


def divide_flooring(a: N, b: N) -> tuple[N, N]:
    """Python's `divmod` on signed integers, for a divisor that is not zero."""
    negates = b.equals(-1)
    divisor = b.like(1).where(negates, b)
    return _floored((-a).where(negates, a / divisor), a % divisor, b)


def _floored(quotient: N, rest: N, b: N) -> tuple[N, N]:
    needs_adjusting = rest.differs(0) & ((rest ^ b) < 0)
    return quotient - needs_adjusting.to(rest.dtype), (rest + b).where(needs_adjusting, rest)


def fixed_point(scheme: str, operands: Sequence[N], shifts_left: bool) -> N:
    """The rounded value of a `Rescale` in the "single" or the "double" scheme, in int64."""
    a, multiplier, exponent = (x.to(INT64) for x in operands)
    exponent = clamp(exponent, -31, 30)
    one = exponent.like(1)
    if scheme == "single":
        return (a * multiplier + (one << 30 - exponent)) >> 31 - exponent
    if shifts_left:
        a <<= exponent.at_least(0)
    x, shift = (a * multiplier + 2**30) >> 31, (-exponent).at_least(0)
    # Subtracting 1 from negative numbers turns "ties up" into "ties away from zero".
    nudged = x + ((one << shift) >> 1) - ((x < 0) & (shift > 0)).to(INT64)
    return nudged >> shift
