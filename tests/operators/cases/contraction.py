"""Convolutions and matrix products, on drawn shapes and in every kind of number."""

import itertools
from typing import NamedTuple

import numpy as np

from tests.operators.cases.common import UNOPTIMIZED, M, N, between, on_arrays, on_noise, pick, sums
from tests.support.graphs import random_array
from ulna.ir.nodes import constant
from ulna.ir.types import FLOAT32, TensorType, as_dtype, is_float, limits
from ulna.ops.contraction import Conv, MatMul, same_pads
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.elementwise import Clamp
from ulna.ops.quantized import Rescale

_CHANNELS = (1, 2, 3, 4, 5, 8, 15, 16, 17, 24, 31, 32, 33, 48, 65)


class Numbers(NamedTuple):
    input: str
    weights: str
    total: str


_FLOAT, _INT8 = Numbers(*["float32"] * 3), Numbers("int8", "int8", "int32")
_COMMON = (_FLOAT, _INT8, _FLOAT, Numbers("uint8", "uint8", "int32"))
_RARE = (
    *(Numbers(*[name] * 3) for name in ("float64", "float16", "bfloat16", "int32", "int64")),
    Numbers("uint8", "int8", "int32"),
    Numbers("int8", "uint8", "int32"),
    Numbers("int16", "int8", "int64"),
    Numbers("int16", "int16", "int32"),
)


def _zeros(rng, numbers):
    """Zero points for the input and the weights; signed weights mostly have none."""
    if as_dtype(numbers.input).itemsize > 1:
        return 0, 0
    zeros = [between(rng, *limits(as_dtype(name))) for name in numbers[:2]]
    return zeros[0], pick(rng, 0, 0, 0, zeros[1]) if numbers.weights == "int8" else zeros[1]


def _case(rng, name, op, numbers, shapes, outputs, sizes=(), **options):
    """`op` with constant or given weights, with or without a bias, and often with an epilogue."""
    types = list(zip([*shapes, (outputs,)], numbers, strict=True))
    types = types if numbers.total == "int64" or rng.random() < 0.8 else types[:2]
    symbolic = any(not isinstance(size, int) for size in shapes[1])
    given = len(types) if symbolic or rng.random() < 0.2 else 1
    arrays = [random_array(rng, TensorType(tuple(s), as_dtype(d))) for s, d in types[given:]]
    if len(arrays) == 2 and arrays[1].dtype.kind == "i":
        arrays[1] %= 9999
    ending = pick(rng, "none", "clamp", "residual")
    # A clamp hides how large the sums were, which their error is measured against.
    if numbers == _FLOAT and arrays:
        arrays[0] /= max(arrays[0].size / outputs, 1) ** 0.5
    elif numbers == _FLOAT:
        ending = "none"

    def layer(*operands):
        y = op(*operands, *map(constant, arrays))
        if ending == "none" or y.dtype not in ("float32", "int32"):
            return y
        if is_float(y.dtype):
            residual = ending == "residual" and y.shape == operands[0].shape
            return Clamp(-1, 6)(y + operands[0] if residual else y)
        scale = constant(rng.uniform(2e-4, 2e-3, pick(rng, (), (outputs,))), FLOAT32)
        return Rescale("float", as_dtype(pick(rng, "int8", "uint8")), 100)(y, scale)

    label = f"{name}: {op} {'/'.join(numbers)} {shapes} {ending}, {len(arrays)} constants"
    return on_noise(rng, label, layer, types[:given], sizes, **sums(numbers.total), **options)


def _convolution(rng, name, numbers, kind=Conv, rank=2, symbolic=False):
    style = pick(rng, "pointwise", "dense", "dense", "depthwise", "depthwise", "grouped")
    groups = {"depthwise": pick(rng, *_CHANNELS), "grouped": between(rng, 2, 4)}.get(style, 1)
    depth, per_group = (pick(rng, *_CHANNELS[: 15 if groups == 1 else 9]) for _ in range(2))
    if style == "depthwise":
        depth, per_group = 1, pick(rng, 1, 1, 1, 2, 3)
    odd = tuple(between(rng, 1, 4) for _ in range(rank))
    kernel = (1,) * rank if style == "pointwise" else pick(rng, (3,) * rank, (3, 5, 1)[:rank], odd)
    strides, dilations = (
        pick(rng, *choices, tuple(between(rng, 1, 3) for _ in range(rank)))
        for choices in ([(1,) * rank, (1,) * rank, (2,) * rank], [(1,) * rank] * 3)
    )
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations, strict=True)]
    shape = [pick(rng, 1, 1, 2), *(s + between(rng, 0, 24 // rank) for s in spans), groups * depth]
    sizes = [(spans[0] + extra, spans[-1] + 9 - extra) for extra in (0, 4, 9)] if symbolic else []
    if symbolic:
        shape[pick(rng, 0, 1)], shape[-2] = N, pick(rng, M, shape[-2])
    pads = tuple((between(rng, 0, 3), between(rng, 0, 3)) for _ in range(rank))
    if kind is ConvTranspose:
        pads = tuple((between(rng, 0, span // 2), between(rng, -1, span // 3)) for span in spans)
    else:
        pads = pick(rng, pads, ((0, 0),) * rank, same_pads(shape[1:-1], kernel, strides, dilations))
    op = kind(strides, pads, dilations, groups, *_zeros(rng, numbers))
    shapes = [tuple(shape), (groups * per_group, *kernel, depth)]
    return _case(rng, name, op, numbers, shapes, groups * per_group, sizes)


def convolutions(seed):
    rng = np.random.default_rng(seed)
    for n, numbers in enumerate([*_COMMON * 10, *_RARE]):
        yield _convolution(rng, f"conv {n}", numbers)
    for n, numbers in enumerate(_COMMON * 3):
        yield _convolution(rng, f"symbolic conv {n}", numbers, symbolic=True)
    for rank, numbers in itertools.product((1, 3), _COMMON[1:]):
        yield _convolution(rng, f"conv of rank {rank}", numbers, rank=rank)


def transposed_convolutions(seed):
    rng = np.random.default_rng(seed)
    for n, numbers in enumerate(_COMMON * 2):
        rank = (2, 2, 1)[n % 3]
        yield _convolution(rng, f"transposed {n}", numbers, ConvTranspose, rank, n > 5)


def _product(rng, name, numbers, symbolic=False):
    rows, depth, columns = (pick(rng, *_CHANNELS, 100) for _ in range(3))
    left, right = pick(
        rng, ((), ()), ((), ()), ((2,), ()), ((3,), (3,)), ((2, 1), (3,)), ((), (2,))
    )
    sizes = [(1, 1), (7, 33), (20, 16), (0, 4)] if symbolic else []
    if symbolic:
        rows, depth = N, pick(rng, depth, depth, M)
    shapes = [(*left, rows, depth), (*right, depth, columns)]
    return _case(rng, name, MatMul(*_zeros(rng, numbers)), numbers, shapes, columns, sizes)


def products(seed):
    rng = np.random.default_rng(seed)
    for n, numbers in enumerate([*_COMMON * 4, *_RARE]):
        yield _product(rng, f"matmul {n}", numbers)
    for n, numbers in enumerate(_COMMON * 2):
        yield _product(rng, f"symbolic matmul {n}", numbers, symbolic=True)

    def attend(query, key):
        return query @ key[..., ::-1, :] @ key[:, :, :5]

    types, sizes = [((2, N, M), "float32"), ((2, M, M), "float32")], [(3, 5), (18, 33)]
    yield on_noise(rng, "symbolic columns", attend, types, sizes, **sums("float32"))


def edges(seed):
    """Nothing to sum, nothing to give, and numbers that are not finite."""
    rng = np.random.default_rng(seed)
    padded = Conv((1, 1), ((1, 1), (1, 1)), (1, 1))
    for numbers in _COMMON[:2]:
        for shapes in ([(3, 0), (0, 5)], [(0, 4), (4, 5)]):
            yield _case(rng, "empty", MatMul(), numbers, shapes, 5, **UNOPTIMIZED)
        for shape in ((0, 4, 4, 3), (1, 0, 4, 3), (1, 1, 1, 3)):
            yield _case(rng, "tiny", padded, numbers, [shape, (5, 3, 3, 3)], 5, **UNOPTIMIZED)

    # A lane or a tap that is there only to fill a vector must not spread them.
    x = random_array(rng, TensorType((1, 9, 9, 17), FLOAT32))
    x[0, 0, 0, 16], x[0, 4, 8, 0], x[0, 8, 3, 7] = np.nan, np.inf, -np.inf
    dense, depthwise, matrix = (
        constant(random_array(rng, TensorType(shape, FLOAT32)))
        for shape in ((19, 3, 3, 17), (17, 3, 3, 1), (17, 5))
    )

    def contract(x):
        apart = Conv(padded.strides, padded.pads, padded.dilations, 17)(x, depthwise)
        return {"dense": padded(x, dense), "depthwise": Clamp(0)(apart), "matmul": x @ matrix}

    yield on_arrays("not finite", contract, x, **sums("float32"))


FAMILIES = (convolutions, transposed_convolutions, products, edges)
