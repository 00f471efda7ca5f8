"""Arithmetic, comparisons, activations and conversions."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from ulna.formats.tflite import options as tables
from ulna.formats.tflite.context import OperatorContext
from ulna.formats.tflite.operators.common import CLAMPS, apply_activation, stored
from ulna.formats.tflite.registry import builtin
from ulna.ir.conditions import require
from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import BOOL, COMPLEX64, FLOAT32, INT16, Quantization, is_float, is_integer
from ulna.ops import complex as complexes
from ulna.ops.activations import Elu, Gelu, HardSwish, LeakyRelu, Prelu, Rsqrt, SquaredDifference
from ulna.ops.elementwise import Binary, Bitcast, Clamp, Compare, Unary, cast, unary, where, widen
from ulna.ops.movement import iota, reshape, squeeze
from ulna.ops.quantized import Convert, RawIntegers, dequantize, reinterpreted
from ulna.ops.reduction import reduce

UNARY: dict[str, Op] = {
    **{name: Unary(name.lower()) for name in ("ABS", "NEG", "SIGN", "CEIL", "FLOOR", "ROUND")},
    **{name: Unary(name.lower()) for name in ("EXP", "LOG", "SQRT", "SIN", "COS", "TANH")},
    **CLAMPS,
    "RELU_0_TO_1": Clamp(0, 1),
    "LOGISTIC": Unary("sigmoid"),
    "LOGICAL_NOT": Unary("not"),
    "RSQRT": Rsqrt(),
    "ELU": Elu(),
    "HARD_SWISH": HardSwish(),
}

BINARY: dict[str, Op] = {
    **{name: Binary(name.lower()) for name in ("POW", "ATAN2", "FLOOR_DIV")},
    **{name: Compare(name.lower()) for name in ("EQUAL", "NOT_EQUAL")},
    "FLOOR_MOD": Binary("mod"),
    "LOGICAL_AND": Binary("and"),
    "LOGICAL_OR": Binary("or"),
    "BITWISE_XOR": Binary("xor"),
    "SQUARED_DIFFERENCE": SquaredDifference(),
    "PRELU": Prelu(),
}

ORDERINGS: dict[str, Op] = {
    "LESS": Compare("less"),
    "LESS_EQUAL": Compare("less_equal"),
    "MAXIMUM": Binary("max"),
    "MINIMUM": Binary("min"),
}

ARITHMETIC: dict[str, type[tables.ActivationOptions]] = {
    "ADD": tables.AddOptions,
    "SUB": tables.SubOptions,
    "MUL": tables.MulOptions,
    "DIV": tables.DivOptions,
}


def _unary(op: Op, context: OperatorContext, x: Value) -> Value:
    return op(x, quantization=context.quantization)


def _binary(op: Op, context: OperatorContext, a: Value, b: Value) -> Value:
    return op(a, b, quantization=context.quantization)


def _ordering(op: Op, context: OperatorContext, a: Value, b: Value) -> Value:
    """LiteRT ignores the scales in a maximum or a minimum, and when it compares int16."""
    quantizations = {a.quantization, b.quantization}
    if isinstance(op, Binary):
        quantizations.add(context.quantization)
    ignores_scales = a.dtype == b.dtype and (isinstance(op, Binary) or a.dtype == INT16)
    if ignores_scales and len(quantizations) > 1 and None not in quantizations:
        op = RawIntegers(op) if context.dtype in (a.dtype, BOOL) else op
    return _binary(op, context, a, b)


def _only_shifts(a: Value, b: Value, result: Quantization | None) -> bool:
    """Whether LiteRT's power-of-two int16 ADD or SUB applies, and shifts one operand."""
    exponents = []
    for found in (a.quantization, b.quantization, result):
        if not found or (found.dtype, found.axis, found.zero_point) != (INT16, None, 0):
            return False
        exponents.append(math.log2(found.scale))
    shifts = sorted(round(exponents[2]) - round(exponent) for exponent in exponents[:2])
    are_whole = all(abs(exponent - round(exponent)) < 1e-3 for exponent in exponents)
    return are_whole and 0 == shifts[0] < shifts[1] < 31


def _arithmetic(name: str, context: OperatorContext, a: Value, b: Value) -> Value:
    options = context.options(ARITHMETIC[name])
    op: Op = Binary(name.lower())
    # Without a table of options, LiteRT takes the flag to be off.
    has_flag = isinstance(options, tables.AddOptions) and options.pot_scale_int16
    if has_flag and context.stored_options and _only_shifts(a, b, context.quantization):
        op = RawIntegers(op)
    if a.dtype == COMPLEX64 and name != "DIV":
        pairs = complexes.parts(a), complexes.parts(b)
        sums = map(Binary(name.lower()), *pairs)
        return complexes.from_parts(*(complexes.multiply(*pairs) if name == "MUL" else sums))
    return apply_activation(_binary(op, context, a, b), options.fused_activation_function)


for _name, _op in UNARY.items():
    builtin(_name)(partial(_unary, _op))
for _name, _op in BINARY.items():
    builtin(_name)(partial(_binary, _op))
for _name, _op in ORDERINGS.items():
    builtin(_name)(partial(_ordering, _op))
for _name in ARITHMETIC:
    builtin(_name)(partial(_arithmetic, _name))


@builtin("GREATER")
def greater(context: OperatorContext, a: Value, b: Value) -> Value:
    return _ordering(Compare("less"), context, b, a)


@builtin("GREATER_EQUAL")
def greater_equal(context: OperatorContext, a: Value, b: Value) -> Value:
    return _ordering(Compare("less_equal"), context, b, a)


@builtin("SQUARE")
def square(context: OperatorContext, x: Value) -> Value:
    return _binary(Binary("mul"), context, x, x)


@builtin("ADD_N")
def add_n(context: OperatorContext, first: Value, *others: Value) -> Value:
    return sum(others, first)


@builtin("RIGHT_SHIFT")
def right_shift(context: OperatorContext, x: Value, count: Value) -> Value:
    return stored(x) >> Clamp(0, 8 * x.dtype.itemsize - 1)(stored(count))


@builtin("LEAKY_RELU")
def leaky_relu(context: OperatorContext, x: Value) -> Value:
    return _unary(LeakyRelu(context.options(tables.LeakyReluOptions).alpha), context, x)


@builtin("GELU")
def gelu(context: OperatorContext, x: Value) -> Value:
    return _unary(Gelu(context.options(tables.GeluOptions).approximate), context, x)


@builtin("SELECT_V2")
def select_v2(context: OperatorContext, condition: Value, chosen: Value, other: Value) -> Value:
    return where(condition, stored(chosen), stored(other))


@builtin("SELECT")
def select(context: OperatorContext, condition: Value, chosen: Value, other: Value) -> Value:
    """A one-dimensional condition selects along the first axis."""
    if condition.rank == 1:
        condition = reshape(condition, condition.shape + (1,) * (chosen.rank - 1))
    return select_v2(context, condition, chosen, other)


def _with_declared_scale(context: OperatorContext, x: Value) -> Value:
    """The operand of QUANTIZE or DEQUANTIZE, with its declared scale even if it is int32."""
    if not is_integer(x.dtype):
        return x
    x = reinterpreted(x, context.input(0).declared_quantization)
    require(x.quantization, f"the {x.dtype} input has no scale")
    return x


@builtin("QUANTIZE")
def quantize(context: OperatorContext, x: Value) -> Value:
    quantization, bits = context.output().declared_quantization, context.output().bits
    require(quantization, "the output has no scale")
    assert quantization is not None
    result = Convert(literal=is_float(x.dtype))(
        widen(_with_declared_scale(context, x)), quantization=quantization
    )
    if bits >= 8:
        return result
    least = -(1 << bits - 1) if quantization.dtype.kind == "i" else 0
    return Clamp(least, least + (1 << bits) - 1)(stored(result))


@builtin("DEQUANTIZE")
def dequantize_(context: OperatorContext, x: Value) -> Value:
    return cast(dequantize(_with_declared_scale(context, x)), context.dtype)


@builtin("DENSIFY")
def densify(context: OperatorContext, x: Value) -> Value:
    """A sparse constant is already dense when it is read."""
    return x


@builtin("FAKE_QUANT")
def fake_quant(context: OperatorContext, x: Value) -> Value:
    options = context.options(tables.FakeQuantOptions)
    require(2 <= options.num_bits <= 16, f"expected 2 to 16 bits, got {options.num_bits}")
    require(options.min < options.max, "the range is empty")
    first, last = int(options.narrow_range), (1 << options.num_bits) - 1
    scale = (np.float32(options.max) - np.float32(options.min)) / (last - first)
    # The range is nudged so that zero is exactly representable.
    zero = min(max(math.floor(float(first - options.min / scale) + 0.5), first), last)
    low, high = (first - zero) * scale, (last - zero) * scale
    steps = (Clamp(float(low), float(high))(x) - low) * (1 / scale)
    return unary("floor", steps + 0.5) * scale + low


@builtin("CAST")
def cast_(context: OperatorContext, x: Value) -> Value:
    if x.dtype == context.dtype:
        return x
    if context.dtype == COMPLEX64:
        return complexes.from_parts(stored(x), constant(0, FLOAT32))
    return cast(complexes.parts(x)[0] if x.dtype == COMPLEX64 else stored(x), context.dtype)


@builtin("BITCAST")
def bitcast(context: OperatorContext, x: Value) -> Value:
    """A cast to a narrower type adds a last axis. A cast to a wider type removes it."""
    old, new = (np.dtype(f"u{dtype.itemsize}") for dtype in (x.dtype, context.dtype))
    bits = Bitcast(old)(stored(x))
    if old.itemsize > new.itemsize:
        shifts = iota(old.itemsize // new.itemsize, old) * (8 * new.itemsize)
        bits = cast(bits[..., None] >> shifts, new)
    elif old.itemsize < new.itemsize:
        count = new.itemsize // old.itemsize
        require(x.shape[-1:] == (count,), f"the last axis must have {count} elements")
        shifted = cast(bits, new) << iota(count, new) * (8 * old.itemsize)
        bits = squeeze(reduce("add", shifted, [-1]), -1)
    return Bitcast(context.dtype)(bits)
