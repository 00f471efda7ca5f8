"""Every elementwise function on every dtype's awkward values, and on awkward shapes."""

import numpy as np

from tests.operators.cases.common import (
    FLOATS,
    INTEGERS,
    LENGTHS,
    ORDERED,
    UNOPTIMIZED,
    M,
    N,
    edge_values,
    on_arrays,
    on_noise,
)
from tests.support.graphs import random_array
from ulna.ir.nodes import constant
from ulna.ir.types import BOOL, FLOAT32, INT32, TensorType, as_dtype, is_float, limits
from ulna.ops.elementwise import (
    BINARY,
    COMPARISONS,
    UNARY,
    Bitcast,
    Cast,
    Clamp,
    Size,
    binary,
    cast,
    maximum,
    unary,
    where,
)
from ulna.ops.quantized import Recenter, Rescale, Table

_EXACT_UNARY = {"abs", "neg", "sign", "round", "floor", "ceil", "trunc", "sqrt"}
_APPROXIMATE_BINARY = {"pow", "atan2"}


def _few_ulps(dtype):
    return 1 if dtype.itemsize == 2 else 6


def _samples(rng, dtype):
    """The edge values, then ordinary ones of many sizes."""
    noise = random_array(rng, TensorType((96,), dtype))
    if is_float(dtype):
        noise = (noise.astype(float) * np.repeat([0.01, 0.5, 3, 30], 24)).astype(dtype)
    return np.concatenate([edge_values(dtype), noise])


def _applying(apply, functions):
    return lambda *operands: {function: apply(function, *operands) for function in functions}


def unary_functions(seed):
    rng = np.random.default_rng(seed)
    for dtype in ORDERED:
        defined = [name for name, (_, takes) in UNARY.items() if takes(dtype)]
        rough = [name for name in defined if is_float(dtype) and name not in _EXACT_UNARY]
        exact, x = [name for name in defined if name not in rough], _samples(rng, dtype)
        yield on_arrays(f"unary {dtype}", _applying(unary, exact), x)
        if rough:
            ulps = _few_ulps(dtype)
            yield on_arrays(f"transcendental {dtype}", _applying(unary, rough), x, ulps=ulps)


def binary_functions(seed):
    rng = np.random.default_rng(seed)
    for dtype in ORDERED:
        defined = [name for name, (_, takes) in (BINARY | COMPARISONS).items() if takes(dtype)]
        rough = [name for name in defined if is_float(dtype) and name in _APPROXIMATE_BINARY]
        exact = [name for name in defined if name not in rough]
        pairs = np.meshgrid(edge_values(dtype), edge_values(dtype))
        a, b = (np.append(each, rng.permutation(_samples(rng, dtype))) for each in pairs)
        yield on_arrays(f"binary {dtype}", _applying(binary, exact), a, b)
        if rough:
            ulps = _few_ulps(dtype)
            yield on_arrays(f"powers {dtype}", _applying(binary, rough), a, b, ulps=ulps)


def constant_operands(seed):
    """Code generators and rewrites both treat constant divisors, powers and shifts specially."""
    rng = np.random.default_rng(seed)
    for dtype in map(as_dtype, ("float32", "int32", "uint8")):
        functions = ["div", "rem", "floor_div", "mod", "pow", "mul", "add", "max"]
        functions += [] if is_float(dtype) else ["shift_left", "shift_right"]
        numbers = [n for n in (-1, 0, 2, 3, 64) if n >= limits(dtype)[0]]
        numbers += [0.5, -0.0, np.inf, np.nan] if is_float(dtype) else []

        def apply(x, functions=functions, numbers=numbers):
            return {f"{f} {n}": binary(f, x, n) for f in functions for n in numbers}

        yield on_arrays(f"constant operands {dtype}", apply, _samples(rng, dtype), ulps=6)


def conversions(seed):
    rng = np.random.default_rng(seed)
    for dtype in ORDERED:

        def convert(x):
            results = {f"to {to}": Cast(to)(x) for to in ORDERED}
            twins = [to for to in INTEGERS if to.itemsize == x.dtype.itemsize and x.dtype != BOOL]
            return results | {f"bits as {to}": Bitcast(to)(x) for to in twins}

        yield on_arrays(f"cast {dtype}", convert, _samples(rng, dtype))
    for dtype in FLOATS:
        bits = random_array(rng, TensorType((77,), np.dtype(f"u{dtype.itemsize}")))
        yield on_arrays(f"bits as {dtype}", Bitcast(dtype), bits)


def choices(seed):
    rng = np.random.default_rng(seed)
    bounds = ((0, np.inf), (0, 6), (-1.5, 2.5), (-np.inf, -3), (5, 1), (-1e30, 1e30))

    def choose(flags, x):
        clamps = {f"clamp {b}": Clamp(*b)(x) for b in bounds if x.dtype != BOOL}
        return {
            "select": where(flags, x, x[::-1]),
            "select a constant": where(flags, 1, x),
            **clamps,
        }

    for dtype in ORDERED:
        x = _samples(rng, dtype)
        yield on_arrays(f"choices {dtype}", choose, rng.random(x.shape) < 0.5, x)


def _mixed(a, b):
    """Work that changes width on the way, so that no one vector length suits it all."""
    wide = cast(a, INT32) * 3 - cast(b, INT32)
    return where(a < b, cast(wide, a.dtype), maximum(a, b))


def lengths(seed):
    rng = np.random.default_rng(seed)
    for dtype in ("float32", "uint8", "int16", "float64", "float16"):

        def each_length(*operands):
            return {f"length {x.shape[0]}": _mixed(x, x[::-1]) for x in operands}

        yield on_noise(rng, f"tails {dtype}", each_length, [([n], dtype) for n in LENGTHS[::2]])
        sizes = [(n, 1 + n % 3) for n in (0, *LENGTHS)]
        types = [([M, N], dtype), ([N], dtype)]
        yield on_noise(rng, f"symbolic tails {dtype}", _mixed, types, sizes)


def broadcasts(seed):
    rng = np.random.default_rng(seed)
    pairs = [((), ()), ((), (19,)), ((5, 1), (1, 17)), ((2, 1, 3), (7, 1)), ((3, 33), (3, 1))]
    pairs += [((2, 3, 1, 5, 1, 2), (3, 4, 1, 3, 1)), ((0,), ()), ((3, 0, 2), (1, 2))]
    for n, shapes in enumerate(pairs):
        dtype = ("float32", "int8")[n % 2]
        types = [(shape, dtype) for shape in shapes]
        yield on_noise(rng, f"broadcast {shapes}", _mixed, types, **UNOPTIMIZED)

    def with_sizes(a, b):
        return {"sum": a + b + (N * M + 1), "size": Size((N + 3) // 2 - M % 3)()}

    types = [([N, 1], "int64"), ([M], "int64")]
    yield on_noise(rng, "symbolic broadcast", with_sizes, types, [(3, 17), (1, 1), (0, 5), (9, 0)])


def rescales(seed):
    rng = np.random.default_rng(seed)
    # Scales of 1/2 and 1/8 put many products on ties; the last is above one.
    multipliers = [2**30, 2**30, 2**31 - 1, *rng.integers(2**30, 2**31, 15), 2**30 + 2**28]
    exponents = [0, -2, -31, *rng.integers(-12, 0, 15), 3]
    fixed = constant(multipliers, INT32), constant(exponents, INT32)
    real = np.ldexp(np.array(multipliers, float), np.array(exponents) - 31)
    scales = {"float": [constant(real, FLOAT32)], "float64": [constant(real)]}
    targets = [
        ("int8", -3, None),
        ("uint8", 128, (128, 200)),
        ("int16", 0, None),
        ("int32", 7, None),
    ]
    for scheme in ("float", "float64", "single", "double"):
        scale = scales.get(scheme, fixed)

        def rescale(a, scheme=scheme, scale=scale):
            ops = [Rescale(scheme, as_dtype(dtype), *rest) for dtype, *rest in targets]
            whole = ops[0](a, *(constant(each.data[1]) for each in scale))
            small = ops[1](
                a, scale[0], *(constant(np.minimum(each.data, -2)) for each in scale[1:])
            )
            return {"per tensor": whole, "small": small} | {
                f"to {op.dtype}": op(a, *scale) for op in ops
            }

        for source in ("int32", "int64", "float32")[: 4 - len(scale)]:
            ends = edge_values(FLOAT32 if source == "float32" else INT32).astype(source)
            rows = [ends, np.arange(-21, 22), rng.integers(-70000, 70000, 20)]
            a = np.repeat(np.concatenate([r.astype(source) for r in rows])[:, None], len(real), 1)
            yield on_arrays(f"rescale {scheme} from {source}", rescale, a)


def tables(seed):
    rng = np.random.default_rng(seed)
    for dtype in INTEGERS[:4]:
        entries = {
            to: random_array(rng, TensorType((256**dtype.itemsize,), as_dtype(to)))
            for to in ("int8", "int16", "int32", "float32")
        }

        def look_up(x, given, entries=entries):
            results = {f"table of {to}": Table()(x, constant(t)) for to, t in entries.items()}
            flipped = as_dtype(f"{'u' if x.dtype.kind == 'i' else 'i'}{x.dtype.itemsize}")
            offset = limits(flipped)[0] - limits(x.dtype)[0]
            ops = Recenter(flipped, offset), Recenter(INT32, -77), Recenter(FLOAT32, 3)
            return results | {"given": Table()(x, given)} | {str(op): op(x) for op in ops}

        low = limits(dtype)[0]
        x = np.append(_samples(rng, dtype), np.arange(low, low + 256).astype(dtype))
        yield on_arrays(f"tables {dtype}", look_up, x, entries["int8"])


FAMILIES = (
    *(unary_functions, binary_functions, constant_operands, conversions, choices),
    *(lengths, broadcasts, rescales, tables),
)
