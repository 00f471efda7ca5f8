"""A seeded generator of small graphs, made to tempt rewrites and fusions into mistakes.

`random_case(seed)` is a `Case` for `backends.check`, and `smallest_failure` cuts one down.
"""

import dataclasses
import math

import numpy as np

from tests.support.backends import Case, expected, sizes_of
from ulna.errors import UlnaError
from ulna.ir.dims import is_static, product, static, substitute, symbol, symbols_of
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value, constant
from ulna.ir.rewrite import inline, specialize
from ulna.ir.types import BOOL, FLOAT32, INT32, Quantization, TensorType, limits
from ulna.ops import activations
from ulna.ops.contraction import Conv, FullyConnected, MatMul, same_pads
from ulna.ops.control import If, Scan
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.elementwise import Binary, Clamp, Compare, Select, Unary, cast
from ulna.ops.indexing import Gather
from ulna.ops.movement import (
    Broadcast,
    Concat,
    Pad,
    Reshape,
    Slice,
    Transpose,
    Windows,
    narrow,
    replaced,
    reshape,
    transpose,
)
from ulna.ops.normalization import Softmax
from ulna.ops.pooling import Pool
from ulna.ops.quantized import Convert
from ulna.ops.rearrange import Extend, Split, batch_to_space, space_to_batch
from ulna.ops.reduction import ArgExtreme, Cumulative, Mean, Reduce
from ulna.ops.resize import Resize
from ulna.options import Options
from ulna.passes.pipeline import optimize

KINDS = ("float", "float", "int8", "float", "uint8", "int32")


def random_array(rng, type, sizes=None):
    shape = static(substitute(dim, sizes or {}) for dim in type.shape)
    if type.dtype == BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    if type.dtype.kind in "iu":
        return np.asarray(rng.integers(*limits(type.dtype), shape, type.dtype, endpoint=True))
    return np.asarray(rng.normal(0, 1, shape)).astype(type.dtype)


class Generator:
    """Each method that `STEPS` names makes a few nodes from `x`, and returns the last one's value.

    Floats stay near 1 and meet no function that jumps, unless they are still exactly the inputs',
    so that a backend's own order of roundings cannot grow into a large difference.
    """

    def __init__(self, seed, large):
        self.large, self.most_elements = large, 400_000 if large else 6000
        self.rng = np.random.default_rng(seed)
        self.kind = KINDS[seed % len(KINDS)]
        self.quantized = self.kind in ("int8", "uint8")
        self.dtype = FLOAT32 if self.kind == "float" else np.dtype(self.kind)
        self.inputs, self.values = [], []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def chance(self, probability):
        return self.rng.random() < probability

    def encoding(self):
        if not self.quantized:
            return None
        middle = 0 if self.kind == "int8" else 128
        scale = self.pick(1 / 32, 0.02, 0.037, 0.05)
        return Quantization(self.dtype, scale, middle + self.pick(0, 0, -128, -5, 17))

    def input(self, shape):
        self.inputs.append(Value(TensorType(tuple(shape), self.dtype, self.encoding())))
        return self.inputs[-1]

    def tensor(self, shape):
        """A constant, or now and then an input."""
        if not is_static(shape) or self.chance(0.2):
            return self.input(shape)
        data = random_array(self.rng, TensorType(tuple(shape), self.dtype))
        if self.chance(0.15):
            data = np.full_like(data, self.pick(0, 1))
        return constant(data, quantization=self.encoding())

    def partner(self, x):
        """Something that broadcasts with `x`: an earlier value, if one does."""
        fitting = [
            other
            for other in self.values
            if other.rank <= x.rank
            and all(a in (1, b) for a, b in zip(other.shape[::-1], x.shape[::-1], strict=False))
        ]
        if fitting and self.chance(0.5):
            return self.pick(*fitting)
        channels = [size if n == 1 else 1 for n, size in enumerate(x.shape)]
        some = [self.pick(1, size) for size in x.shape]
        other = self.tensor(self.pick((), x.shape[-1:], channels, channels[1:], some, x.shape))
        return Broadcast(x.shape)(other) if self.chance(0.15) else other

    def axis(self, x):
        return self.between(0, x.rank - 1)

    def axes(self, x):
        return tuple(sorted({self.axis(x) for _ in range(self.between(1, 2))}))

    def binary(self, x):
        function = self.pick("add", "add", "sub", "mul", "mul", "max", "min")
        operands = self.pick(1, 1, -1)
        return Binary(function)(*(x, self.partner(x))[::operands], quantization=self.encoding())

    def divide(self, x):
        return x if self.quantized else x / self.pick(1, 2, 3, -7)

    def activation(self, x):
        if self.kind == "int32":
            return Unary(self.pick("abs", "neg", "not", "sign"))(x)
        op = self.pick(
            *map(Unary, ("abs", "neg", "tanh", "sigmoid")),
            activations.HardSwish(),
            activations.LeakyRelu(0.1),
            activations.Gelu(self.chance(0.5)),
        )
        return op(x, quantization=self.encoding())

    def clamp(self, x):
        return Clamp(self.pick(-math.inf, 0, 0, -1, 2), self.pick(math.inf, math.inf, 6, 1))(x)

    def select(self, x):
        if self.quantized or self.chance(0.5):
            shape = [self.pick(1, size) for size in x.shape]
            self.inputs.append(flags := Value(TensorType(tuple(shape), BOOL)))
        else:
            compared = x if self.kind == "int32" else self.input(x.shape)
            flags = Compare(self.pick("less", "less_equal"))(compared, self.tensor(()))
        return Select()(flags, x, self.partner(x), quantization=self.encoding())

    def convert(self, x):
        if self.quantized:
            encoding = self.pick(x.quantization, self.encoding(), self.encoding())
            return Convert()(self.pick(x, Convert()(x)), quantization=encoding)
        between = ("int64", "int8", "uint16") if self.kind == "int32" else ("float64",)
        return cast(cast(x, self.pick(*between)), self.dtype)

    def reshape(self, x):
        shape, axis = list(x.shape), self.axis(x)
        size = shape[axis]
        factors = [n for n in (2, 3, 4) if isinstance(size, int) and size % n == 0]
        choices = [
            [*shape[:axis], product(shape[axis : axis + 2]), *shape[axis + 2 :]],
            [*shape[:axis], product(shape[axis:])],
            [size for size in shape if size != 1] or [1],
            shape[::-1],
        ]
        if x.rank < 5:
            choices += [replaced(shape, axis, n, size // n) for n in (1, *factors)]
        return Reshape(tuple(self.pick(*choices)))(x)

    def transpose(self, x):
        order = self.rng.permutation(x.rank).tolist()
        if x.rank == 4 and self.chance(0.6):
            order = self.pick((0, 3, 1, 2), (0, 2, 3, 1))
        return Transpose(tuple(order))(x)

    def slice(self, x):
        ranges = []
        for extent in x.shape:
            if self.chance(0.5) or extent == 0:
                ranges.append((0, extent, 1))
            elif not isinstance(extent, int):
                ranges.append(
                    self.pick((0, 1, 1), (extent - 1, extent, -1), (0, (extent + 1) // 2, 2))
                )
            else:
                step, start = self.pick(1, 1, 1, 2, 3, -1, -2), self.between(0, extent - 1)
                most = len(range(extent)[start::step])
                ranges.append((start, self.pick(most, most, self.between(1, most)), step))
        return Slice(*zip(*ranges, strict=True))(x)

    def pads(self, count):
        return tuple((self.pick(0, 0, 1, 2), self.pick(0, 0, 1, 2)) for _ in range(count))

    def pad(self, x):
        if self.chance(0.2):
            return Extend(self.pads(x.rank), self.pick("reflect", "edge", "wrap"))(x)
        return Pad(self.pads(x.rank), self.pick(0, 0, 1, -2))(x)

    def broadcast(self, x):
        shape = [self.between(1, 3) if size == 1 else size for size in x.shape]
        return Broadcast((*[2] * (x.rank < 4 and self.chance(0.3)), *shape))(x)

    def concat(self, x):
        axis = self.axis(x)
        rest = replaced(x.shape, axis)
        parts = [v for v in self.values if v.rank == x.rank and replaced(v.shape, axis) == rest]
        parts += [x, self.tensor(replaced(x.shape, axis, self.pick(0, 1, 3)))]
        chosen = [x, *(self.pick(*parts) for _ in range(self.between(1, 2)))]
        encoding = self.pick(x.quantization, self.encoding())
        return Concat(axis)(*chosen[:: self.pick(1, -1)], quantization=encoding)

    def split(self, x):
        axis = self.axis(x)
        half = x.shape[axis] // 2
        first, second = Split(axis, (half, x.shape[axis] - half)).apply([x]).outputs
        self.values += [first] if isinstance(half, int) else []
        return second

    def gather(self, x):
        axis = self.axis(x)
        extent = x.shape[axis] if isinstance(x.shape[axis], int) else 1
        if extent == 0:
            return x
        shape = self.pick((), (3,), (1,), (2, 2))
        return Gather(axis, True)(x, constant(self.rng.integers(-extent, extent, shape), INT32))

    def windows(self, x):
        return Windows(self.axis(x), self.between(1, 3), self.between(1, 2), self.between(1, 2))(x)

    def reduce(self, x):
        ops = [Reduce(function, self.axes(x)) for function in ("add", "max", "min")]
        if self.kind != "int32":
            ops += [Mean(self.axes(x)), Softmax(self.axis(x))]
        if not self.quantized:
            ops.append(Cumulative(self.pick("add", "max"), self.axis(x)))
        if self.kind == "int32":
            ops.append(ArgExtreme("max", self.axis(x), INT32, self.chance(0.5)))
        op = self.pick(*ops)
        return x if 0 in x.shape else op(x, quantization=self.encoding())

    def weights(self, x, shape, depth, axis):
        """Weights of `shape`, whose `axis` is the output's, and a bias or none."""
        outputs = shape[axis]
        if self.kind == "int32":
            return [self.tensor(shape), self.tensor([outputs])][: self.between(1, 2)]
        if self.quantized:
            per_channel = self.kind == "int8" and self.chance(0.7)
            scales = self.rng.uniform(0.5, 1, outputs if per_channel else 1) / 64 / math.sqrt(depth)
            zero = 0 if self.kind == "int8" else self.pick(128, 120, 150)
            encoding = Quantization(self.dtype, scales, zero, axis)
            data = random_array(self.rng, TensorType(shape, self.dtype))
            summed = Quantization(INT32, scales.astype(np.float32) * x.quantization.scale, 0, 0)
            bias = constant(self.rng.integers(-999, 999, outputs), quantization=summed)
            return [constant(data, quantization=encoding), bias][: self.between(1, 2)]
        data = self.rng.normal(0, 1 / math.sqrt(depth), shape)
        stored = constant(data, self.pick("float32", "float32", "float16"))
        weights = self.input(shape) * depth**-0.5 if self.chance(0.1) else cast(stored, FLOAT32)
        return [weights, self.tensor([outputs])][: self.between(1, 2)]

    def steps(self, count, most):
        return tuple(self.pick(1, self.between(1, most)) for _ in range(count))

    def on_image(self, x, layer):
        """`layer` on `x` as an image: often padded first, and often with its channels first."""
        if x.rank not in (3, 4):
            return x
        swapped = self.chance(0.5)
        x = transpose(x, (0, *range(2, x.rank), 1)) if swapped else x
        if not isinstance(x.shape[-1], int) or 0 in x.shape:
            return x
        if self.chance(0.3):
            x = Pad(((0, 0), *self.pads(x.rank - 2), (0, 0)), self.pick(0, 0, 0, -9))(x)
        y = layer(x, x.rank - 2)
        return transpose(y, (0, y.rank - 1, *range(1, y.rank - 1))) if swapped else y

    def conv(self, x):
        def layer(x, rank):
            channels = x.shape[-1]
            groups = self.pick(1, 1, 1, channels, channels, math.gcd(channels, 2))
            per_group = self.pick(1, 1, 2) if groups > 2 else self.pick(1, 3, 8, 16, 19)
            kernel = self.pick((1,) * rank, (3,) * rank, self.steps(rank, 4))
            shape = (groups * per_group, *kernel, channels // groups)
            operands = self.weights(x, shape, math.prod(shape[1:]), 0)
            pads = self.pick(self.pads(rank), tuple((k // 2, k // 2) for k in kernel))
            kind = ConvTranspose if self.chance(0.1) else Conv
            op = kind(self.steps(rank, 2), pads, self.steps(rank, 2), groups)
            if not self.chance(0.1):
                return op(x, *operands, quantization=self.encoding())
            blocks = (2,) * rank
            cut = space_to_batch(x, blocks, [(2, 2 + size % 2) for size in x.shape[1:-1]])
            op = dataclasses.replace(op, strides=(1,) * rank)
            y = op(cut, *operands, quantization=self.encoding())
            return batch_to_space(y, blocks, self.pads(rank))

        return self.on_image(x, layer)

    def block(self, x):
        """Convolutions in a row, as mobile and residual networks have them."""

        def convolve(x, outputs, taps=1, stride=1, groups=1):
            shape = (outputs, taps, taps, x.shape[-1] // groups)
            pads = same_pads(x.shape[1:3], (taps, taps), (stride, stride), (1, 1))
            operands = self.weights(x, shape, math.prod(shape[1:]), 0)
            op = Conv((stride, stride), pads, (1, 1), groups)
            return op(x, *operands, quantization=self.encoding())

        def layer(x, rank):
            width, stride = self.pick(8, 16, 24, 40, 96), self.pick(1, 1, 2)
            wide = self.clamp(convolve(x, width, self.pick(1, 1, 3)))
            self.values += [wide] if self.chance(0.2) else []
            y = convolve(wide, width, self.pick(3, 3, 5), stride, self.pick(width, width, 1))
            y = convolve(self.pick(self.clamp, self.activation)(y), x.shape[-1])
            return Binary("add")(y, x, quantization=self.encoding()) if stride == 1 else y

        return self.on_image(x, layer) if x.rank == 4 else x

    def pool(self, x):
        def layer(x, rank):
            function = self.pick("max", "add" if self.kind == "int32" else "average")
            window = tuple(self.between(1, 3) for _ in range(rank))
            pads = tuple((self.between(0, n - 1), self.pick(0, n - 1)) for n in window)
            flags = self.chance(0.3), self.chance(0.2)
            op = Pool(function, window, self.steps(rank, 2), pads, (1,) * rank, *flags)
            return op(x, quantization=x.quantization)

        return self.on_image(x, layer)

    def resize(self, x):
        if 0 in x.shape:
            return x
        axes = self.axes(x)
        sizes = tuple(self.pick(2 * x.shape[axis], 5) for axis in axes)
        method = self.pick("nearest", "linear") if self.kind == "float" else "nearest"
        return Resize(axes, sizes, method, "asymmetric")(x, quantization=x.quantization)

    def dense(self, x):
        if x.rank > 2 and self.chance(0.4):
            x = reshape(x, (x.shape[0], product(x.shape[1:])))
        depth, outputs = x.shape[-1], self.pick(1, 4, 6, 16, 17, 35)
        if not isinstance(depth, int) or depth == 0:
            return x
        if x.rank == 1 or self.chance(0.5):
            operands = self.weights(x, (outputs, depth), depth, 0)
            return FullyConnected()(x, *operands, quantization=self.encoding())
        operands = self.weights(x, (depth, outputs), depth, 1)
        return MatMul()(x, *operands, quantization=self.encoding())

    def product(self, x):
        """A product of two computed tensors, as in attention."""
        if x.rank < 2 or not isinstance(x.shape[-1], int):
            return x
        other = transpose(self.activation(x), (*range(x.rank - 2), -1, -2))
        y = MatMul()(x, other, quantization=self.encoding())
        return y * (1 / max(x.shape[-1], 1)) if self.kind == "float" else y

    def shuffle(self, x):
        if x.rank not in (3, 4) or not isinstance(x.shape[1], int) or x.shape[1] % 2:
            return x
        cut = reshape(x, replaced(x.shape, 1, 2, x.shape[1] // 2))
        return reshape(transpose(cut, (0, 2, 1, *range(3, cut.rank))), x.shape)

    def branch(self, x):
        if self.quantized:
            return x
        other = self.partner(x)
        functions = self.pick(lambda a, b: a * b, lambda a, b: a), lambda a, b: Clamp(0)(a) - b
        branches = [Graph.trace(function, [x.type, other.type]) for function in functions]
        flag = constant(self.chance(0.5))
        if self.chance(0.6):
            self.inputs.append(flag := Value(flag.type))
        return If(*branches)(flag, x, other)

    def scan(self, x):
        if self.quantized or 0 in x.shape:
            return x
        start = reshape(narrow(x, 0, 0, 1), x.shape[1:])
        other = self.tensor(x.shape[1:][-1:])

        def step(carried, row, same):
            return Clamp(-2, 2)(row - carried) + same, carried * row

        body = Graph.trace(step, [start.type, start.type, other.type])
        return self.pick(*Scan(body, x.shape[0], 1, 1).apply([start, x, other]).outputs)

    def first_shape(self):
        channels = self.pick(1, 2, 3, 4, 6, 8, 16, 17, 24)
        size = [self.between(1, 60 if self.large else 9) for _ in range(self.pick(0, 1, 2, 2, 2))]
        shape = [self.pick(1, 1, 2, 3), *self.pick([*size, channels], [channels, *size])]
        if self.chance(0.25):
            for name in self.pick("n", "nm"):
                shape[self.between(0, len(shape) - 1)] = symbol(name, 1)
        return shape

    def grow(self, sizes):
        """Add one step, unless it breaks a rule or is too large at one of `sizes`."""
        x = self.values[-1] if self.chance(0.8) else self.pick(*self.values)
        try:
            y = getattr(self, self.pick(*STEPS))(x if x.rank else reshape(x, [1]))
            graph = Graph.between(self.inputs, [y])
            counts = (
                [specialize(graph, each).results[0].type.size for each in sizes]
                if symbols_of(self.inputs[0].shape)
                else [y.type.size]
            )
        except UlnaError:
            return
        # A size that is 0 only at run time would make means of nothing, which have no one value.
        empty = 0 in counts and not is_static(y.shape)
        if y is not x and max(counts) <= self.most_elements and y.rank <= 6 and not empty:
            self.values.append(y)


STEPS = (
    *("binary",) * 6,
    *("conv", "transpose", "reshape") * 4,
    *("clamp", "activation", "slice", "concat", "reduce", "dense", "pool", "block") * 2,
    *("divide", "select", "convert", "pad", "broadcast", "split", "gather", "windows"),
    *("resize", "product", "shuffle", "branch", "scan"),
)


def random_case(seed, large=False):
    """With `large`, tensors are big enough to be cut into tiles and shared among threads."""
    generator = Generator(seed, large)
    first = generator.input(generator.first_shape())
    symbols = sorted(symbols_of(first.shape), key=repr)
    sizes = [{s: generator.between(low, high) for s in symbols} for low, high in ((5, 19), (1, 4))]
    sizes = sizes if symbols else sizes[:1]
    generator.values.append(first)
    for _ in range(generator.between(3, 12)):
        generator.grow(sizes)
    values = generator.values
    exposed = [value for value in values[:-1] if generator.chance(0.1)]
    graph = Graph.between(generator.inputs, [values[-1], *exposed])
    read = [v for v in graph.arguments if v in graph.readers or v is first]
    graph = Graph.between(read, graph.results)
    runs = [[random_array(generator.rng, value.type, each) for value in read] for each in sizes]
    if generator.kind == "float" and runs[0][0].size > 20 and generator.chance(0.3):
        runs.append([array.copy() for array in runs[0]])
        places = generator.rng.integers(runs[0][0].size, size=2)
        runs[-1][0].flat[places] = generator.pick(np.nan, np.inf), -np.inf
    options = {"rounding": generator.pick("nearest", "nearest", "reference")}
    return Case(f"seed {seed} ({generator.kind})", graph, runs, 512, True, options)


def smallest_failure(case, fails):
    """A case with as few of `case`'s lowered nodes as there can be while `fails(case)` holds."""
    options = Options(**case.options, rewrite_limit=0)
    candidate = dataclasses.replace(case, graph=optimize(case.graph, options, lambda node: True))
    case = candidate if fails(candidate) else case
    while smaller := next((each for each in _smaller_cases(case) if fails(each)), None):
        case = smaller
    return case


def _smaller_cases(case):
    graph = case.graph
    for arrays in case.runs:
        if sizes := sizes_of(graph, arrays):
            yield dataclasses.replace(case, graph=specialize(graph, sizes), runs=[arrays])
    read = [n for n, v in enumerate(graph.arguments) if v in graph.readers or v in graph.results]
    if len(read) < len(graph.arguments) and not any(symbols_of(v.shape) for v in graph.arguments):
        fewer = Graph.between([graph.arguments[n] for n in read], graph.results)
        runs = [[arrays[n] for n in read] for arrays in case.runs]
        yield dataclasses.replace(case, graph=fewer, runs=runs)
    computed = [value for node in graph.nodes for value in node.outputs]
    for value in computed:
        if graph.results != (value,):
            yield dataclasses.replace(case, graph=Graph.between(graph.arguments, [value]))
    for value in reversed(computed):
        if value not in graph.results and not symbols_of(value.shape):
            yield _with_input(case, value)


def _with_input(case, value):
    """`case` with `value` given as an input, not computed."""
    before = Graph.between(case.graph.arguments, [value])
    rounding = case.options.get("rounding", "nearest")
    runs = [[*arrays, *expected(before, arrays, rounding)] for arrays in case.runs]
    cut = Graph.between([*case.graph.arguments, value], case.graph.results)
    fresh = [Value(argument.type) for argument in cut.arguments]
    return dataclasses.replace(case, graph=Graph.between(fresh, inline(cut, fresh)), runs=runs)
