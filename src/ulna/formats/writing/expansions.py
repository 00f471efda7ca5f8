"""Operators expressed in terms of other operators, for a format that cannot translate them.

Most are primitives, which have no decomposition. The rest have one that suits Ulna's compiler, but
not an engine that runs one operator at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ulna.formats.writing.operators import FinalRefusalError, Translations
from ulna.formats.writing.quantization import stored_weights
from ulna.ir.dims import product
from ulna.ir.nodes import Node, Op, Value, constant
from ulna.ir.rewrite import Replacement
from ulna.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT64, is_float, is_integer, limits
from ulna.ops.activations import Rsqrt
from ulna.ops.attention import Attention, grouped_matmul
from ulna.ops.contraction import Conv, MatMul
from ulna.ops.elementwise import (
    Binary,
    Bitcast,
    Clamp,
    Unary,
    binary,
    broadcast_shapes,
    cast,
    equal,
    maximum,
    minimum,
    unary,
    where,
)
from ulna.ops.host import Dispatch, Python
from ulna.ops.indexing import Gather, Scatter, take
from ulna.ops.movement import (
    Windows,
    broadcast_to,
    full,
    iota,
    move_axis,
    narrow,
    pad,
    reshape,
    transpose,
)
from ulna.ops.normalization import LayerNorm, RmsNormalize
from ulna.ops.pooling import Pool
from ulna.ops.quantized import Convert, Rescale, Table, dequantize, quantize, reinterpreted
from ulna.ops.random import RandomBits
from ulna.ops.recurrent import scan
from ulna.ops.reduction import Cumulative, Mean, identity_of, reduce
from ulna.passes.quantization.conversion import round_away, to_real, to_stored
from ulna.passes.quantization.site import StoredTensor

EXPANSIONS = Translations()
expands = EXPANSIONS.of

_REFUSED: dict[type[Op], str] = {
    Dispatch: "its structure depends on the inputs: fix their shapes and deciding values",
    Python: "it is computed by Python code",
    RandomBits: "a file's random numbers would not be Ulna's",
}


@expands(*_REFUSED)
def _refuse(op: Op, node: Node) -> Replacement:
    raise FinalRefusalError(_REFUSED[type(op)])


def _log1p(x: Value) -> Value:
    """Kahan's method, which corrects for the rounding of `1 + x`."""
    rounded = x + 1
    seen, logarithm = rounded - 1, unary("log", rounded)
    return where(equal(seen, x), logarithm, where(equal(seen, 0), x, logarithm * (x / seen)))


def _erf(x: Value) -> Value:
    """Abramowitz and Stegun's formula 7.1.26, and the Taylor series near zero."""

    def polynomial(t: Value, *coefficients: float) -> Value:
        total = t * coefficients[0] + coefficients[1]
        for coefficient in coefficients[2:]:
            total = total * t + coefficient
        return total

    size, square = unary("abs", x), x * x
    t = 1 / (size * 0.3275911 + 1)
    tail = t * polynomial(t, 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
    series = polynomial(square, 1 / 216, -1 / 42, 1 / 10, -1 / 3, 1) * (2 / math.sqrt(math.pi))
    return where(size < 0.3, x * series, unary("sign", x) * (1 - tail * unary("exp", -square)))


def _asinh(x: Value) -> Value:
    size = unary("abs", x)
    # This is `sqrt(x^2 + 1) - 1`, without cancellation or overflow.
    excess = size / (1 / size + unary("sqrt", 1 / (size * size) + 1))
    return unary("sign", x) * unary("log1p", size + excess)


def _cosine(sine: Value) -> Value:
    return unary("sqrt", (1 - sine) * (1 + sine))


_FLOAT_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "trunc": lambda x: where(x < 0, unary("ceil", x), unary("floor", x)),
    "expm1": lambda x: unary("tanh", x * 0.5) * (unary("exp", x) + 1),
    "log1p": _log1p,
    "erf": _erf,
    "tan": lambda x: unary("sin", x) / unary("cos", x),
    "asin": lambda x: binary("atan2", x, _cosine(x)),
    "acos": lambda x: binary("atan2", _cosine(x), x),
    "atan": lambda x: binary("atan2", x, 1),
    "sinh": lambda x: (unary("expm1", x) - unary("expm1", -x)) * 0.5,
    "cosh": lambda x: (unary("exp", x) + unary("exp", -x)) * 0.5,
    "asinh": _asinh,
    "acosh": lambda x: unary("log1p", x - 1 + unary("sqrt", x - 1) * unary("sqrt", x + 1)),
    "atanh": lambda x: (unary("log1p", x) - unary("log1p", -x)) * 0.5,
}
# The others have the accuracy of float32, or need an arctangent, which no engine has in float64.
_IN_FLOAT64 = ("trunc", "expm1", "log1p")
_INTEGER_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "abs": lambda x: maximum(x, -x) if x.dtype.kind == "i" else x,
    "neg": lambda x: 0 - x,
    "sign": lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype),
    "not": lambda x: sum(limits(x.dtype)) - x,
}


@expands(Unary)
def _unary(op: Unary, node: Node) -> Replacement:
    (x,) = node.inputs
    functions = _FLOAT_FUNCTIONS if is_float(x.dtype) else _INTEGER_FUNCTIONS
    is_covered = x.dtype != FLOAT64 or op.function in _IN_FLOAT64
    return functions[op.function](x) if op.function in functions and is_covered else None


def _shift(function: str, a: Value, count: Value) -> Value:
    """A multiplication or a division by a power of two."""
    bits = 8 * a.dtype.itemsize
    is_left = function == "shift_left"
    last = bits - 1 if is_left else bits - 2
    powers = constant(np.left_shift(np.ones(last + 1, a.dtype), np.arange(last + 1, dtype=a.dtype)))
    factor = take(powers, cast(Clamp(0, last)(count), INT32), 0)
    is_inside = (count >= 0) & (count <= last)
    if is_left:
        return a * where(is_inside, factor, 0)
    return where(is_inside, a // factor, -cast(a < 0, a.dtype))


@expands(Binary)
def _binary(op: Binary, node: Node) -> Replacement:
    a, b = node.inputs
    is_signed = a.dtype.kind == "i"
    match op.function:
        case "xor" if a.dtype == BOOL:
            return binary("not_equal", a, b)
        case "shift_left" | "shift_right" if is_signed:
            return _shift(op.function, a, b)
        case "and" if is_signed and b.data is not None and np.all(b.data >= 0):
            is_low_bits = not np.any(b.data & (b.data + 1)) and np.all(b.data < limits(a.dtype)[1])
            return a % (b + 1) if is_low_bits else None
        case "rem" if a.dtype.kind == "u":
            return a % b
        case "shift_left" if a.dtype.itemsize <= 4:
            wide = INT32 if a.dtype.itemsize < 4 else INT64
            return cast(cast(a, wide) << cast(b, wide), a.dtype)
        case "rem" if is_signed:
            rest = a % b
            return where(~equal(rest, 0) & ((a < 0) ^ (b < 0)), rest - b, rest)
        case "rem" if a.dtype == FLOAT32:
            return unary("sign", a) * (unary("abs", a) % unary("abs", b))
        case "floor_div" if is_float(a.dtype):
            return unary("floor", a / b)
        case "floor_div" if a.dtype != UINT64:
            is_rounded_up = ~equal(a % b, 0) & ((a < 0) ^ (b < 0))
            return a / b - cast(is_rounded_up, a.dtype)
    return None


@expands(Bitcast)
def _bitcast(op: Bitcast, node: Node) -> Replacement:
    (x,) = node.inputs
    return cast(x, op.dtype) if is_integer(x.dtype) and is_integer(op.dtype) else None


@expands(Convert)
def _convert(op: Convert, node: Node) -> Replacement:
    (x,), target = node.inputs, node.output.quantization
    if x.quantization and target:
        return quantize(dequantize(x), target)
    if target:
        return reinterpreted(to_stored(x, target, "nearest"), target)
    return to_real(StoredTensor(reinterpreted(x, None), x.quantization))


@expands(Rescale)
def _rescale(op: Rescale, node: Node) -> Replacement:
    a, *scale = node.inputs
    if len(scale) == 1:
        scaled = cast(a, scale[0].dtype) * scale[0]
        rounded = unary("round", scaled) if op.scheme == "float" else round_away(scaled)
    else:
        wide, multiplier, exponent = (cast(value, INT64) for value in node.inputs)
        one = constant(1, INT64)
        if op.scheme == "single":
            rounded = (wide * multiplier + (one << (30 - exponent))) >> (31 - exponent)
        else:
            high = ((wide << maximum(exponent, 0)) * multiplier + 2**30) >> 31
            shift = maximum(-exponent, 0)
            rounded = unary("sign", high) * ((unary("abs", high) + ((one << shift) >> 1)) >> shift)
    return cast(Clamp(*op.range)(rounded + op.zero_point), op.dtype)


@expands(Table)
def _table(op: Table, node: Node) -> Replacement:
    x, table = node.inputs
    return take(table, cast(x, INT32) - limits(x.dtype)[0], 0)


@expands(Windows)
def _windows(op: Windows, node: Node) -> Replacement:
    starts = iota(node.output.shape[op.axis], INT32, 1) * op.stride
    return take(node.inputs[0], starts + iota(op.size, INT32) * op.dilation, op.axis)


@expands(Cumulative)
def _cumulative(op: Cumulative, node: Node) -> Replacement:
    """Hillis and Steele's scan, which doubles its reach at each step; or a loop, if dynamic."""
    (x,) = node.inputs
    size, identity = x.shape[op.axis], identity_of(op.function, x.dtype)
    if not isinstance(size, int):
        terms = move_axis(x, op.axis, 0)
        start = full(terms.shape[1:], identity, x.dtype)
        _, totals = scan(lambda a, b: [binary(op.function, a, b)] * 2, [start], [terms])
        return move_axis(totals, 0, op.axis)
    for step in range(max(size - 1, 0).bit_length()):
        pads = [(1 << step, 0) if axis == op.axis else (0, 0) for axis in range(x.rank)]
        x = binary(op.function, x, pad(narrow(x, op.axis, 0, size - (1 << step)), pads, identity))
    return x


def _flat_index(op: Gather | Scatter, x: Value, indices: Sequence[Value]) -> tuple[Value, Value]:
    """`x` with its indexed axes merged, and one index for them that is not negative."""
    extents = x.shape[op.axis : op.axis + len(indices)]
    dtype = INT32 if all(index.dtype.itemsize <= 4 for index in indices) else INT64
    flat = None
    for index, extent in zip(indices, extents, strict=True):
        index = cast(index, dtype)
        index = where(index < 0, index + extent, index) if op.wraps else index
        flat = index if flat is None else flat * extent + index
    assert flat is not None
    shape = (*x.shape[: op.axis], product(extents), *x.shape[op.axis + len(indices) :])
    return reshape(x, shape), flat


def is_plain_index(index: Value) -> bool:
    return index.dtype in (INT32, INT64)


@expands(Gather)
def _gather(op: Gather, node: Node) -> Replacement:
    x, *indices = node.inputs
    if len(indices) == 1 and not op.wraps and is_plain_index(indices[0]):
        return None
    return take(*_flat_index(op, x, indices), op.axis)


def simpler_gather(op: Gather, node: Node) -> Value | None:
    """A cheaper form of a gather, or None.

    Constant, consecutive indices become a slice. A quantized table is gathered as integers and then
    dequantized, since the other order would dequantize the whole table in every run.
    """
    x, index, *others = node.inputs
    table, target = stored_weights(x), node.output.quantization
    if others:
        return None
    extent = x.shape[op.axis]
    if index.data is not None and index.data.size and x.quantization == target:
        positions = index.data.ravel().astype(INT64)
        first, last = int(positions[0]), int(positions[-1])
        is_inside = not isinstance(extent, int) or (-extent <= first and last < extent)
        is_run = is_inside and np.all(np.diff(positions) == 1)
        if is_run and (first >= 0 or (last < 0 and op.wraps)):
            start = first if first >= 0 else extent + first
            return reshape(narrow(x, op.axis, start, positions.size), node.output.shape)
    source = table.quantization
    if table.data is None or source is None:
        return None
    rows = op(constant(table.data), index)
    if source.axis is None:
        rows = reinterpreted(rows, source)
        return quantize(rows, target) if target else dequantize(rows)
    scales, zeros = (
        constant(array.reshape((1,) * source.axis + array.shape), FLOAT32)
        for array in source.arrays(x.rank)
    )

    def per_row(parameter: Value) -> Value:
        if source.axis == op.axis:
            return op(parameter, index)
        before, after = parameter.shape[: op.axis], parameter.shape[op.axis + 1 :]
        return reshape(parameter, (*before, *(1,) * index.rank, *after))

    steps = cast(rows, FLOAT32) - per_row(zeros) if any(source.zero_point) else cast(rows, FLOAT32)
    real = steps * per_row(scales)
    return quantize(real, target) if target else real


def is_row_scatter(op: Scatter, node: Node) -> bool:
    """Whether the scatter writes whole rows, at a vector of indices. The others expand to such."""
    _, _, index, *others = node.inputs
    is_plain = index.rank == 1 and is_plain_index(index) and not others
    return is_plain and op.axis == 0 and not op.wraps and op.combine != "sub"


@expands(Scatter)
def _scatter(op: Scatter, node: Node) -> Replacement:
    if is_row_scatter(op, node):
        return None
    x, updates, *indices = node.inputs
    merged, index = _flat_index(op, x, indices)
    places = broadcast_shapes(*(each.shape for each in indices))
    index = reshape(broadcast_to(index, places), [product(places)])
    updates = reshape(updates, (*x.shape[: op.axis], *index.shape, *merged.shape[op.axis + 1 :]))
    combine, updates = ("add", -updates) if op.combine == "sub" else (op.combine, updates)
    rows = Scatter(0, combine)(move_axis(merged, op.axis, 0), move_axis(updates, op.axis, 0), index)
    return reshape(move_axis(rows, 0, op.axis), x.shape)


@expands(MatMul)
def _integer_matmul(op: MatMul, node: Node) -> Replacement:
    """Multiply and add, for the integer types that have no matrix product."""
    a, b, *bias = node.inputs
    dtype = node.output.dtype
    if not is_integer(dtype):
        return None
    rows, columns = cast(a, dtype) - op.input_zero, cast(b, dtype) - op.weight_zero
    return sum(bias, reduce("add", rows[..., None] * columns[..., None, :, :], [-2], keep=False))


@expands(Conv)
def _integer_conv(op: Conv, node: Node) -> Replacement:
    """A convolution of plain integers, as im2col and a matrix product for each group."""
    x, weights, *bias = node.inputs
    if not is_integer(x.dtype):
        return None
    kernel, dtype = weights.shape[1:-1], node.output.dtype
    if max(x.dtype.itemsize, weights.dtype.itemsize) > 1:
        x, weights = cast(x, dtype), cast(weights, dtype)
    windows = Pool("add", kernel, op.strides, op.pads, op.dilations).windows(x, op.input_zero)
    grouped = reshape(windows, (*windows.shape[:-1], op.groups, weights.shape[-1]))
    last = windows.rank - 1
    order = (last, 0, *range(1, last, 2), *range(2, last, 2), last + 1)
    pixels, depth = product(node.output.shape[:-1]), product(weights.shape[1:])
    rows = reshape(transpose(grouped, order), (op.groups, pixels, depth))
    columns = move_axis(reshape(weights, (op.groups, weights.shape[0] // op.groups, depth)), 1, 2)
    sums = move_axis(MatMul(op.input_zero, op.weight_zero)(rows, columns), 0, 1)
    return sum(bias, cast(reshape(sums, node.output.shape), dtype))


@expands(Attention)
def _attention(op: Attention, node: Node) -> Replacement:
    query, key, value, *masks = node.inputs
    weights = op.weights(query, key, *masks)
    # The guard is for rows that are wholly masked.
    if op.zero_nan_weights and masks:
        weights = where(binary("not_equal", weights, weights), 0, weights)
    return cast(grouped_matmul(weights, cast(value, weights.dtype)), query.dtype)


@expands(LayerNorm, RmsNormalize)
def _normalize(op: LayerNorm | RmsNormalize, node: Node) -> Replacement:
    (x,) = node.inputs
    centred = x - Mean(op.axes)(x) if isinstance(op, LayerNorm) else x
    return centred * Rsqrt()(Mean(op.axes)(centred * centred) + op.epsilon)


def saturated(x: Value, dtype: np.dtype) -> Value:
    """A float that is about to be cast to `dtype`, clamped to it if that is a narrow integer.

    Other engines leave a cast out of range undefined. Models that quantize at run time need it to
    saturate.
    """
    is_narrowing = is_float(x.dtype) and is_integer(dtype) and dtype.itemsize <= 2
    return (
        Clamp(*limits(dtype))(cast(x, FLOAT32) if x.dtype.itemsize < 4 else x)
        if is_narrowing
        else x
    )


def as_extremes(op: Clamp, x: Value) -> Value:
    """An unquantized clamp as a maximum and a minimum."""
    (low, high), (least, greatest) = op.within(x.dtype), limits(x.dtype)
    x = maximum(x, constant(low, x.dtype)) if low > least else x
    return minimum(x, constant(high, x.dtype)) if high < greatest else x
