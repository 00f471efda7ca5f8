"""What each operator means, worked out one element at a time, and apart from the reference.

`naive(op, *arrays)` gives Python numbers, which `as_array` rounds or wraps into a dtype.
"""

import functools
import itertools
import math
import operator
import struct
from fractions import Fraction

import numpy as np

from ulna.ir.types import BOOL, is_float, is_half, limits
from ulna.ops.contraction import Conv, MatMul
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.elementwise import Binary, Cast, Clamp, Compare, Select, Unary
from ulna.ops.indexing import ArgSort, Gather, Scatter
from ulna.ops.movement import Pad, Slice, Windows
from ulna.ops.pooling import Pool
from ulna.ops.quantized import Recenter, Rescale, Table
from ulna.ops.reduction import Cumulative, Reduce

NAN, INF = math.nan, math.inf


@functools.singledispatch
def naive(op, *operands):
    """None for an operator that is one call of NumPy's, where a second would show nothing."""


def as_array(numbers, dtype):
    numbers = np.asarray(numbers, object)
    if dtype.kind in "iu":
        low, high = limits(dtype)
        return _each(lambda n: (int(n) - low) % (high - low + 1) + low, numbers).astype(dtype)
    with np.errstate(over="ignore"):
        if is_half(dtype):
            return numbers.astype(np.float64).astype(np.float32).astype(dtype)
        return (numbers.astype(np.float64) if is_float(dtype) else numbers).astype(dtype)


def _python(array):
    return (array.astype(np.float64) if is_float(array.dtype) else array).astype(object)


def _each(function, *arrays):
    with np.errstate(all="ignore"):
        return np.asarray(np.frompyfunc(function, len(arrays), 1)(*map(_python, arrays)), object)


def _build(shape, element):
    result = np.empty(shape, object)
    for place in np.ndindex(*shape):
        result[place] = element(*place)
    return result


def _float32(x):
    try:
        return struct.unpack("f", struct.pack("f", x))[0]
    except OverflowError:
        return math.copysign(INF, x)


_POLES = {("log", 0): -INF, ("log1p", -1): -INF, ("atanh", 1): INF, ("atanh", -1): -INF}


def _real_function(name, x):
    if name in ("round", "floor", "ceil", "trunc"):
        return float(getattr(math, name, round)(x)) if math.isfinite(x) else x
    if name == "sigmoid":
        return 1 / (1 + _real_function("exp", -x))
    try:
        return getattr(math, name)(x)
    except OverflowError:
        return math.copysign(INF, x) if name == "sinh" else INF
    except ValueError:
        return _POLES.get((name, x), NAN)


@naive.register
def _(op: Unary, x):
    bits = 8 * x.itemsize
    plain = {
        "abs": abs,
        "neg": operator.neg,
        "sign": lambda n: n if n != n else (n > 0) - (n < 0),
        "not": operator.not_ if x.dtype == BOOL else operator.invert,
        "leading_zeros": lambda n: bits - (n % 2**bits).bit_length(),
    }
    return _each(plain.get(op.function, functools.partial(_real_function, op.function)), x)


def _real_divide(a, b):
    if b:
        return a / b
    return NAN if a == 0 or a != a else math.copysign(INF, a) * math.copysign(1, b)


def _real_power(a, b):
    try:
        return math.pow(a, b)
    except (OverflowError, ValueError) as error:
        if a and isinstance(error, ValueError):
            return NAN
        return math.copysign(INF, a) if b % 2 == 1 else INF


def _binary_functions(dtype):
    bits = 8 * dtype.itemsize
    shared = {
        "and": operator.and_,
        "or": operator.or_,
        **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor")},
        "min": lambda a, b: NAN if a != a or b != b else min(a, b),
        "max": lambda a, b: NAN if a != a or b != b else max(a, b),
    }
    if is_float(dtype):
        rounded = _float32 if bits < 64 else float
        return shared | {
            "div": _real_divide,
            "floor_div": lambda a, b: _real_function("floor", rounded(_real_divide(a, b))),
            "rem": lambda a, b: math.fmod(a, b) if b and math.isfinite(a) else NAN,
            "mod": lambda a, b: a % b if b else NAN,
            "pow": _real_power,
            "atan2": math.atan2,
        }
    return shared | {
        "div": lambda a, b: b and int(Fraction(a, b)),
        "rem": lambda a, b: b and a - b * int(Fraction(a, b)),
        "floor_div": lambda a, b: b and a // b,
        "mod": lambda a, b: b and a % b,
        "pow": lambda a, b: pow(a, abs(b), 2**bits) if b >= 0 or abs(a) == 1 else 0,
        "shift_left": lambda a, b: a << b if 0 <= b < bits else 0,
        "shift_right": lambda a, b: a >> (b if 0 <= b < bits else bits),
    }


@naive.register
def _(op: Binary, a, b):
    return _each(_binary_functions(a.dtype)[op.function], a, b)


@naive.register
def _(op: Compare, a, b):
    names = {"equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le"}
    return _each(getattr(operator, names[op.function]), a, b)


@naive.register
def _(op: Select, flags, a, b):
    return _each(lambda flag, a, b: a if flag else b, flags, a, b)


@naive.register
def _(op: Clamp, x):
    return _each(lambda n: n if n != n else _saturated(min(max(n, op.low), op.high), x.dtype), x)


def _saturated(n, dtype):
    low, high = limits(dtype)
    return n if is_float(dtype) else 0 if n != n else int(min(max(n, low), high))


@naive.register
def _(op: Cast, x):
    if op.dtype == BOOL:
        return _each(lambda n: n != 0, x)
    return _each(lambda n: _saturated(n, op.dtype) if isinstance(n, float) else n, x)


@naive.register
def _(op: Recenter, x):
    return _each(lambda n: n + op.offset, x)


@naive.register
def _(op: Table, x, table):
    entries = dict(zip(itertools.count(limits(x.dtype)[0]), table.tolist()))
    return _each(entries.get, x)


def _ties_away(n):
    return math.floor(abs(n) + Fraction(1, 2)) * (1 if n > 0 else -1)


@naive.register
def _(op: Rescale, a, *scale):
    def real(a, scale):
        scaled = _float32(_float32(a) * scale) if op.scheme == "float" else a * scale
        if not math.isfinite(scaled):
            return 0 if scaled != scaled else scaled
        return round(scaled) if op.scheme == "float" else _ties_away(Fraction(scaled))

    def fixed(a, multiplier, exponent):
        if op.scheme == "single":
            return math.floor(Fraction(a * multiplier, 2 ** (31 - exponent)) + Fraction(1, 2))
        nudged = (a * 2 ** max(exponent, 0) * multiplier + 2**30 + 2**63) % 2**64 - 2**63
        return _ties_away(Fraction(nudged // 2**31, 2 ** max(-exponent, 0)))

    low, high = op.bounds or limits(op.dtype)
    rounded = _each(real if len(scale) == 1 else fixed, a, *scale)
    return _each(lambda n: min(max(n + op.zero_point, low), high), rounded)


@naive.register
def _(op: Slice, x):
    def element(*place):
        return x[tuple(a + i * s for a, i, s in zip(op.starts, place, op.steps, strict=True))]

    return _build(op.sizes, element)


@naive.register
def _(op: Pad, x):
    return _python(np.pad(x, op.pads, constant_values=x.dtype.type(op.value)))


@naive.register
def _(op: Windows, x):
    starts = range(0, x.shape[op.axis] - (op.size - 1) * op.dilation, op.stride)

    def element(*place):
        position, tap = place[op.axis : op.axis + 2]
        return x[*place[: op.axis], starts[position] + tap * op.dilation, *place[op.axis + 2 :]]

    return _build((*x.shape[: op.axis], len(starts), op.size, *x.shape[op.axis + 1 :]), element)


def _addresses(axis, x, indices):
    """The shape that indexing gives, and the place in `x` of each of its elements."""
    indices = np.broadcast_arrays(*indices)
    middle, end = indices[0].shape, axis + indices[0].ndim

    def address(*place):
        return (*place[:axis], *(int(index[place[axis:end]]) for index in indices), *place[end:])

    return x.shape[:axis] + middle + x.shape[axis + len(indices) :], address


@naive.register
def _(op: Gather, x, *indices):
    shape, address = _addresses(op.axis, x, indices)
    return _build(shape, lambda *place: x[address(*place)])


@naive.register
def _(op: Scatter, x, updates, *indices):
    combine = _binary_functions(x.dtype).get(op.combine, lambda old, new: new)
    rounded = _float32 if x.dtype == np.float32 else lambda n: n
    (shape, address), result, updates = (
        _addresses(op.axis, x, indices),
        _python(x),
        _python(updates),
    )
    for place in np.ndindex(*shape):
        result[address(*place)] = rounded(combine(result[address(*place)], updates[place]))
    return result


@naive.register
def _(op: ArgSort, x):
    def order(row):
        keys = [(n != n, 0 if n != n else n) for n in row]
        return sorted(range(len(row)), key=keys.__getitem__, reverse=op.descending)[: op.count]

    rows = [order(_python(x[place])) for place in np.ndindex(*x.shape[:-1])]
    return np.array(rows, object).reshape(*x.shape[:-1], op.count)


def _combined(function, dtype, numbers):
    low, high = limits(dtype)
    start = {"add": 0, "mul": 1, "max": low, "min": high}[function]
    return functools.reduce(_binary_functions(dtype)[function], numbers, start)


@naive.register
def _(op: Reduce, x):
    def element(*place):
        span = tuple(slice(None) if n in op.axes else slice(i, i + 1) for n, i in enumerate(place))
        return _combined(op.function, x.dtype, _python(x[span]).flat)

    return _build([1 if n in op.axes else size for n, size in enumerate(x.shape)], element)


@naive.register
def _(op: Cumulative, x):
    result, combine = np.moveaxis(_python(x), op.axis, -1), _binary_functions(x.dtype)[op.function]
    for place in np.ndindex(*result.shape[:-1]):
        result[place] = list(itertools.accumulate(result[place], combine))
    return np.moveaxis(result, -1, op.axis)


def _centred(x, zero):
    # Wide integers wrap round in int64 just as they do in their own dtype.
    return x.astype(np.float64) if is_float(x.dtype) else x.astype(np.int64) - zero


@naive.register
def _(op: MatMul, a, b, bias=None):
    terms = _centred(a, op.input_zero)[..., None] * _centred(b, op.weight_zero)[..., None, :, :]
    return terms.sum(-2) + (0 if bias is None else _centred(bias, 0))


def _convolve(op, x, w, bias, size, links):
    """Add a product for each `(input place, tap, output place)` that lies within both images."""
    x, w = _centred(x, op.input_zero), _centred(w, op.weight_zero)
    y = np.zeros((len(x), *size, len(w)), x.dtype) + (0 if bias is None else _centred(bias, 0))
    groups = np.arange(len(w)) // (len(w) // op.groups)
    channels = groups[:, None] * w.shape[-1] + np.arange(w.shape[-1])
    for source, tap, target in links:
        if all(0 <= i < n for i, n in zip(source + target, (*x.shape[1:-1], *size), strict=True)):
            y[:, *target] += (x[:, *source][:, channels] * w[:, *tap]).sum(-1)
    return y


def _reach(op, place, tap):
    terms = zip(place, op.strides, tap, op.dilations, op.pads, strict=True)
    return tuple(i * stride + k * dilation - pads[0] for i, stride, k, dilation, pads in terms)


def _geometry(op, x, kernel):
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, op.dilations, strict=True)]
    return zip(x.shape[1:-1], spans, op.strides, op.pads, strict=True)


@naive.register
def _(op: Conv, x, w, bias=None):
    kernel = w.shape[1:-1]
    size = [len(range(-a, n + b - span + 1, s)) for n, span, s, (a, b) in _geometry(op, x, kernel)]
    pairs = itertools.product(np.ndindex(*size), np.ndindex(*kernel))
    return _convolve(op, x, w, bias, size, ((_reach(op, at, tap), tap, at) for at, tap in pairs))


@naive.register
def _(op: ConvTranspose, x, w, bias=None):
    kernel = w.shape[1:-1]
    size = [(n - 1) * s + span - a - b for n, span, s, (a, b) in _geometry(op, x, kernel)]
    pairs = itertools.product(np.ndindex(*x.shape[1:-1]), np.ndindex(*kernel))
    return _convolve(op, x, w, bias, size, ((at, tap, _reach(op, at, tap)) for at, tap in pairs))


@naive.register
def _(op: Pool, x):
    size = []
    for n, span, stride, (before, after) in _geometry(op, x, op.window):
        count = (math.ceil if op.rounds_up else math.floor)(
            (n + before + after - span) / stride
        ) + 1
        size.append(count - (op.rounds_up and (count - 1) * stride >= n + before))
    padded = [range(-a, n + b) for n, (a, b) in zip(x.shape[1:-1], op.pads, strict=True)]
    y, wide = np.empty((len(x), *size, x.shape[-1]), object), _centred(x, 0)
    for place in np.ndindex(*size):
        taps = [_reach(op, place, tap) for tap in np.ndindex(*op.window)]
        inside = [t for t in taps if all(map(operator.contains, map(range, x.shape[1:]), t))]
        counted = [t for t in taps if all(map(operator.contains, padded, t))]
        count = len(counted if op.counts_padding else inside)
        window = np.array([wide[:, *tap] for tap in inside]).reshape(-1, len(x), x.shape[-1])
        y[:, *place] = {
            "max": lambda w=window: w.max(0, initial=limits(x.dtype)[0]),
            "add": lambda w=window: w.sum(0),
            "average": lambda w=window, count=count: w.sum(0) / count,
            "l2": lambda w=window, count=count: np.sqrt((w * w).sum(0) / count),
        }[op.function]()
    return y
