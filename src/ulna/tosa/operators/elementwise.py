"""Activations, arithmetic, comparisons and conversions."""

from __future__ import annotations

import numpy as np

from ulna.ir.conditions import require
from ulna.ir.nodes import Value, constant
from ulna.ir.types import INT8, INT16, INT32, INT64, DType, as_dtype, is_float, is_integer, limits
from ulna.ops.activations import Rsqrt
from ulna.ops.elementwise import Bitcast, Clamp, binary, cast, equal, maximum, unary, where
from ulna.ops.known import known_numbers
from ulna.ops.quantized import Recenter, Rescale, Table
from ulna.tosa.operators.call import Call, defines, numbers, require_rank, zero_point
from ulna.tosa.tensors import name_of, unpack

_SAME_NAME = ("ABS", "CEIL", "COS", "ERF", "EXP", "FLOOR", "LOG", "SIGMOID", "SIN", "TANH")
UNARY = {
    **{kind: kind.lower() for kind in _SAME_NAME},
    "BITWISE_NOT": "not",
    "LOGICAL_NOT": "not",
    "CLZ": "leading_zeros",
}
_BINARY = {
    **{kind: kind.lower() for kind in ("ADD", "SUB", "POW", "EQUAL")},
    **{f"{of}_{n}": n.lower() for of in ("BITWISE", "LOGICAL") for n in ("AND", "OR", "XOR")},
    "INTDIV": "div",
    "LOGICAL_LEFT_SHIFT": "shift_left",
    "MAXIMUM": "max",
    "MINIMUM": "min",
}


def unsigned(dtype: DType) -> DType:
    return as_dtype(f"u{dtype.itemsize}")


def as_unsigned(x: Value) -> Value:
    made = x.made_by(Bitcast)
    return made[1][0] if made else Bitcast(unsigned(x.dtype))(x)


@defines(*UNARY)
def _unary(call: Call, x: Value) -> Value:
    return unary(UNARY[call.kind], x)


@defines("RECIPROCAL")
def _reciprocal(call: Call, x: Value) -> Value:
    return 1 / x


@defines("RSQRT")
def _inverse_root(call: Call, x: Value) -> Value:
    return Rsqrt()(x)


@defines("NEGATE")
def _negate(call: Call, x: Value, input_zero: Value, output_zero: Value) -> Value:
    offset = zero_point(input_zero) + zero_point(output_zero)
    if x.dtype not in (INT8, INT16):
        return -x
    return cast(Clamp(*limits(x.dtype))(offset - cast(x, INT32)), x.dtype)


@defines("CLAMP")
def _clamp(call: Call, x: Value) -> Value:
    bounds = (call.attributes.min_val, call.attributes.max_val)
    low, high = (unpack(bound, name_of(x.dtype), ()).item() for bound in bounds)
    require(low <= high, f"the bounds {low} and {high} are not in order")
    return Clamp(low, high)(where(equal(x, x), x, low) if call.ignores_nan(x) else x)


@defines(*_BINARY)
def _binary(call: Call, a: Value, b: Value) -> Value:
    require_rank(a.rank, a, b)
    if call.ignores_nan(a):
        a, b = where(equal(a, a), a, b), where(equal(b, b), b, a)
    return binary(_BINARY[call.kind], a, b)


@defines("GREATER", "GREATER_EQUAL")
def _greater(call: Call, a: Value, b: Value) -> Value:
    require_rank(a.rank, a, b)
    return a > b if call.kind == "GREATER" else a >= b


@defines("LOGICAL_RIGHT_SHIFT")
def _logical_shift(call: Call, a: Value, b: Value) -> Value:
    require_rank(a.rank, a, b)
    return cast(as_unsigned(a) >> as_unsigned(b), a.dtype)


def _rounding_shift(a: Value, count: Value) -> Value:
    return (a >> count) + ((a >> maximum(count - 1, 0)) & cast(count > 0, a.dtype))


@defines("ARITHMETIC_RIGHT_SHIFT")
def _arithmetic_shift(call: Call, a: Value, b: Value) -> Value:
    require_rank(a.rank, a, b)
    return _rounding_shift(a, b) if call.attributes.round else a >> b


@defines("MUL")
def _multiply(call: Call, a: Value, b: Value, shift: Value) -> Value:
    require_rank(a.rank, a, b)
    (count,) = numbers(shift, "the shift", 1)
    require(0 <= count <= (63 if a.dtype == INT32 else 0), f"{a.dtype} has no shift of {count}")
    if count == 0:
        return cast(a, call.dtype) * cast(b, call.dtype)
    if count == 63:
        return cast(_rounding_shift(cast(a, INT64) * cast(b, INT64), constant(63, INT64)), INT32)
    return Rescale("single", INT32)(a, b, constant(31 - count, INT32))


@defines("SELECT")
def _select(call: Call, condition: Value, chosen: Value, other: Value) -> Value:
    require_rank(condition.rank, chosen, other)
    return where(condition, chosen, other)


@defines("TABLE")
def _table(call: Call, x: Value, table: Value) -> Value:
    size = 256 if x.dtype == INT8 else 513
    require(table.shape == (size,), f"the table must have {size} entries, not {list(table.shape)}")
    if x.dtype == INT8:
        return Table()(x, table)
    samples = known_numbers(table, "the table").astype(INT32)
    interpolated = (samples[:-1, None] << 7) + np.diff(samples)[:, None] * np.arange(128)
    return Table()(x, constant(interpolated.ravel(), INT32))


@defines("CAST")
def _cast(call: Call, x: Value) -> Value:
    return cast(
        unary("round", x) if is_float(x.dtype) and is_integer(call.dtype) else x, call.dtype
    )


def _rescale_zero(zero: Value, is_unsigned: bool) -> int:
    if not is_unsigned:
        return zero_point(zero)
    number: int = numbers(zero, "a zero point", 1)[0] % 256**zero.dtype.itemsize
    require(zero.dtype == INT8 or number in (0, 32768), f"uint16 has no zero point of {number}")
    return number


@defines("RESCALE")
def _rescale(call: Call, x: Value, multiplier: Value, shift: Value, *zeros: Value) -> Value:
    given = call.attributes
    doubles, signs = (
        given.rounding_mode == "DOUBLE_ROUND",
        (given.input_unsigned, given.output_unsigned),
    )
    require(given.rounding_mode != "UNKNOWN", "it has no rounding mode")
    require(given.scale32 == (multiplier.dtype == INT32), "scale32 does not match the multiplier")
    require(not (given.scale32 and x.dtype == INT64), "int48 needs a multiplier of 16 bits")
    require(given.scale32 or not doubles, "double rounding needs a multiplier of 32 bits")
    require(not all(signs), "the input and the output are both unsigned")
    narrow = max(x.dtype.itemsize, call.dtype.itemsize) <= 2
    require(narrow or not any(signs), "with an unsigned side, both must have 8 or 16 bits")
    require(x.rank or not given.per_channel, "a scalar has no channels")
    count = int(x.shape[-1]) if given.per_channel else 1
    multipliers = np.array(numbers(multiplier, "the multiplier", count))
    shifts = np.array(numbers(shift, "the shift", count))
    require(multipliers.min() >= 0, f"the multiplier {multipliers.min()} is negative")
    least, greatest = shifts.min(), shifts.max()
    require(2 <= least <= greatest <= 62, f"shifts must be 2 to 62, not {least} to {greatest}")
    if count == 1:
        multipliers, shifts = multipliers.reshape(()), shifts.reshape(())
    before, after = map(_rescale_zero, zeros, signs)
    x = as_unsigned(x) if given.input_unsigned else x
    op = Rescale(
        "double" if doubles else "single",
        unsigned(call.dtype) if given.output_unsigned else call.dtype,
        after,
    )
    factor = int(multipliers) / 2 ** int(shifts) if count == 1 else 0
    if (result := _without_rounding(x, before, factor, op)) is None:
        centred = Recenter(INT32, -before)(x) if x.dtype.itemsize <= 2 else x
        result = op(centred, constant(multipliers, INT32), constant(31 - shifts, INT32))
    return Bitcast(call.dtype)(result) if given.output_unsigned else result


def _without_rounding(x: Value, zero: int, factor: float, op: Rescale) -> Value | None:
    """A RESCALE that can neither round nor saturate, as a cheaper operator; or None.

    TOSA files use such a RESCALE to change a tensor's type, or to shift it left before an addition.
    """
    low, high = op.range
    fits = all(low <= (bound - zero) * factor + op.zero_point <= high for bound in limits(x.dtype))
    if not fits or x.dtype.itemsize > 2 or factor < 1 or not np.log2(factor).is_integer():
        return None
    if factor == 1:
        return Recenter(op.dtype, op.zero_point - zero)(x)
    return Recenter(INT32, -zero)(x) << int(np.log2(factor)) if op.dtype == INT32 else None
