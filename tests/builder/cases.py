"""Each of the builder's layers, beside what NumPy makes of the same inputs."""

import math
import zlib
from functools import partial
from typing import NamedTuple

import numpy as np

import ulna
from tests.builder import oracles
from ulna.ir.nodes import as_tuple


class Case(NamedTuple):
    name: str
    layer: object
    oracle: object
    arrays: list

    def __str__(self):
        return self.name

    def graph(self):
        builder = ulna.Builder()
        inputs = [builder.input(f"x{n}", x.shape, x.dtype) for n, x in enumerate(self.arrays)]
        results = as_tuple(self.layer(builder, *inputs))
        return builder.build(**{f"y{n}": result for n, result in enumerate(results)})

    def check(self, results):
        wanted = as_tuple(self.oracle(*self.arrays))
        for actual, expected in zip(results, wanted, strict=True):
            expected = np.asarray(expected)
            assert actual.shape == expected.shape
            assert (actual.dtype.kind == "f") == (expected.dtype.kind == "f")
            np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5)


class QuantizedCase(Case):
    """The same layer from bytes to bytes, which may be one step from the real numbers' result."""

    given = ulna.Quantization("int8", 1 / 32, -5)
    result = ulna.Quantization("int8", 1 / 16, 7)

    @classmethod
    def of(cls, case):
        arrays = [ulna.quantize(x, cls.given) for x in case.arrays]
        return cls(f"{case} in bytes", case.layer, case.oracle, arrays)

    def graph(self):
        b = ulna.Builder()
        inputs = [
            b.input(f"x{n}", x.shape, quantization=self.given) for n, x in enumerate(self.arrays)
        ]
        return b.build(
            *as_tuple(b.layer("Case", lambda: self.layer(b, *inputs), quantization=self.result))
        )

    def check(self, results):
        reals = as_tuple(self.oracle(*(ulna.dequantize(x, self.given) for x in self.arrays)))
        for actual, real in zip(results, reals, strict=True):
            wanted = ulna.quantize(real, self.result)
            np.testing.assert_allclose(actual.astype(int), wanted.astype(int), atol=1, strict=True)


CASES = []


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def case(name, layer, oracle, *inputs):
    """An input is an array, or the shape of some noise."""
    seed = zlib.crc32(name.encode())
    arrays = [noise(*x, seed=seed + n) if type(x) is tuple else x for n, x in enumerate(inputs)]
    CASES.append(Case(name, layer, oracle, arrays))


def in_both_layouts(name, layer, oracle, shape, *weights):
    """`layer(builder, x, *weights, layout=...)` and `oracle(x, *weights)`, given channels last."""
    last, first = {3: ("NWC", "NCW"), 4: ("NHWC", "NCHW"), 5: ("NDHWC", "NCDHW")}[len(shape)]
    moved = [np.moveaxis(w, -1, 1) if w.ndim > 2 else w for w in weights]
    case(
        f"{name} {last}",
        lambda b, x: layer(b, x, *weights, layout=last),
        lambda x: oracle(x, *weights),
        shape,
    )
    case(
        f"{name} {first}",
        lambda b, x: layer(b, x, *moved, layout=first),
        lambda x: oracles.channels_first(oracle)(x, *moved),
        (shape[0], shape[-1], *shape[1:-1]),
    )


B, IMAGE, POSITIVE = ulna.Builder, (2, 6, 7, 4), np.abs(noise(3, 5)) + 0.1
FLAGS, STEPS = (noise(2, 3, 5) > 0), [np.rint(noise(3, 5, seed=n)) for n in (1, 2)]

for name, layer, oracle in (
    ("relu", B.relu, lambda x: np.maximum(x, 0)),
    ("clamp", partial(B.clamp, low=-0.5, high=1), lambda x: np.clip(x, -0.5, 1)),
    ("sigmoid", B.sigmoid, oracles.sigmoid),
    ("tanh", partial(B.tanh, scale=2, slope=0.5), lambda x: 2 * np.tanh(x / 2)),
    ("affine", partial(B.affine, scale=3, offset=-1), lambda x: 3 * x - 1),
    ("softplus", B.softplus, lambda x: np.log1p(np.exp(x))),
    ("leaky relu", partial(B.leaky_relu, alpha=0.2), lambda x: np.maximum(x, x / 5)),
    ("elu", partial(B.elu, alpha=2), lambda x: np.where(x < 0, 2 * np.expm1(x), x)),
    ("hard swish", B.hard_swish, lambda x: x * np.clip(x + 3, 0, 6) / 6),
    ("gelu", B.gelu, lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2),
    ("softmax", partial(B.softmax, axis=1, beta=2), lambda x: oracles.softmax(2 * x, 1)),
    ("log softmax", partial(B.log_softmax, beta=3), lambda x: np.log(oracles.softmax(3 * x, -1))),
    ("l2 norm", B.l2_norm, lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True)),
    ("l2 norm 1", partial(B.l2_norm, axis=1), lambda x: x / np.linalg.norm(x, axis=1)[:, None]),
    ("layer norm", partial(B.layer_norm, scale=2), lambda x: 2 * oracles.standardized(x, -1, 1e-5)),
    ("mean", partial(B.mean, axes=[1, 2], keep=True), lambda x: x.mean((1, 2), keepdims=True)),
    ("arg max", partial(B.arg_max, axis=1), lambda x: x.argmax(1)),
    ("arg min", partial(B.arg_min, dtype="int64"), lambda x: x.argmin(-1)),
    ("cast", lambda b, x: b.cast(x * 9, "int32"), lambda x: (x * 9).astype(np.int32)),
    ("reshape", partial(B.reshape, shape=[4, -1]), lambda x: x.reshape(4, -1)),
    ("transpose", partial(B.transpose, order=[1, 3, 0, 2]), lambda x: x.transpose(1, 3, 0, 2)),
    ("slice", partial(B.slice, key=np.s_[1, 1:5, 2:]), lambda x: x[1, 1:5, 2:]),
    ("strided", partial(B.slice, key=np.s_[..., ::-2, 1::2]), lambda x: x[..., ::-2, 1::2]),
    ("tile", partial(B.tile, multiples=[1, 2, 1, 3]), lambda x: np.tile(x, [1, 2, 1, 3])),
    ("reverse", partial(B.reverse, axes=[1, -1]), lambda x: np.flip(x, (1, 3))),
    ("shuffle", partial(B.channel_shuffle, groups=2, axis=1), lambda x: x[:, [0, 3, 1, 4, 2, 5]]),
    ("split", partial(B.split, sizes=[1, -1, 2], axis=2), lambda x: np.split(x, [1, 5], 2)),
    ("split evenly", partial(B.split, sizes=2, axis=-1), lambda x: np.split(x, 2, -1)),
    (
        "gather",
        partial(B.gather, indices=[[0, -1], [3, 3]], axis=2),
        lambda x: x[:, :, [[0, -1], [3, 3]]],
    ),
    ("gather nd", partial(B.gather_nd, indices=[[1, 5], [0, 2]]), lambda x: x[[1, 0], [5, 2]]),
    ("shape", B.shape, lambda x: np.array(x.shape)),
    ("rank", B.rank, lambda x: x.ndim),
    ("full", lambda b, x: b.full(b.shape(x), 1.5), lambda x: np.full(x.shape, 1.5)),
    ("prelu", partial(B.prelu, alpha=noise(4)), lambda x: np.where(x < 0, x * noise(4), x)),
    (
        "fake quantize",
        partial(B.fake_quantize, low=-1, high=1.55),
        lambda x: np.clip(np.rint(x / np.float32(0.01)), -100, 155) * 0.01,
    ),
    (
        "fake quantize levels",
        partial(B.fake_quantize, low=-6, high=6, levels=True),
        lambda x: np.rint(x / np.float32(12 / 255)) + 127,
    ),
    (
        "split views",
        partial(
            B.split_views, origins=[[0, 1, 2, 0], [1, 0, 3, 1]], sizes=[[2, 3, 4, 4], [1, 6, 2, 2]]
        ),
        lambda x: (x[:, 1:4, 2:6], x[1:, :, 3:5, 1:3]),
    ),
):
    case(name, layer, oracle, IMAGE)

for name in ("abs", "exp", "sqrt", "rsqrt", "neg", "log", "sin", "ceil", "floor"):
    oracle = {"rsqrt": lambda x: x**-0.5, "neg": np.negative}.get(name) or getattr(np, name)
    x = POSITIVE if name in ("sqrt", "rsqrt", "log") else (3, 5)
    case(name, lambda b, x, name=name: b.unary(name, x), oracle, x)

case(
    "erf", lambda b, x: b.unary("erf", x), np.vectorize(math.erf), np.linspace(-6, 6, 99, dtype="f")
)
case("square", lambda b, x: b.binary("pow", x, 2), np.square, (3, 5))

for name, oracle in {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "pow": np.power,
    "floor_div": lambda a, b: np.floor(a / b),
    "squared_difference": lambda a, b: (a - b) ** 2,
}.items():
    case(name, lambda b, *xs, name=name: b.binary(name, *xs), oracle, POSITIVE, (2, 1, 5))

for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
    case(name, lambda b, *xs, name=name: b.binary(name, *xs), getattr(np, name), *STEPS)
case("and", lambda b, x, y: b.binary("and", x, y), np.logical_and, *FLAGS)
case("or", lambda b, x, y: b.binary("or", x, y), np.logical_or, *FLAGS)
case("not", lambda b, x: b.unary("not", x), np.logical_not, FLAGS[0])
case("where", B.where, np.where, FLAGS[0], (3, 5), (5,))

for name, oracle in {"add": np.sum, "mul": np.prod, "max": np.max, "min": np.min}.items():
    oracle = partial(oracle, axis=(0, 2))
    case(f"reduce {name}", lambda b, x, name=name: b.reduce(name, x, [0, 2]), oracle, (2, 3, 4))
case("mean of all", B.mean, np.mean, (2, 3, 4))

for axis in range(-4, 4):
    case(
        f"stack {axis}",
        lambda b, *xs, axis=axis: b.stack(xs, axis),
        lambda *xs, axis=axis: np.stack(xs, axis),
        *[(2, 3, 4)] * 3,
    )
case("concat", lambda b, *xs: b.concat(xs, 1), lambda *xs: np.hstack(xs), (2, 3), (2, 1), (2, 4))
case(
    "broadcast", partial(B.broadcast_to, shape=[2, 3, 5]), lambda x: x * np.ones((2, 3, 5)), (3, 1)
)
case(
    "join views",
    lambda b, *xs: b.join_views(xs, [[0, 0], [0, 3], [2, 0], [1, 1]]),
    lambda a, b, c, d: np.block(
        [[a[:1], b[:1]], [a[1:, :1], d[:1], b[1:, 1:]], [c[:, :1], d[1:], c[:, 4:]]]
    ),
    *((2, 3), (2, 2), (1, 5), (2, 3)),
)
case(
    "reverse by input", B.reverse, lambda x, axes: np.flip(x, (0, 2)), (2, 3, 4), np.int32([-1, 0])
)
case("gather by input", B.gather, lambda x, at: x[at], (5, 3), np.int32([4, 0, 4]))

for mode in ("constant", "reflect", "symmetric", "edge", "wrap"):
    for label, pads in {"": [(1, 2), (0, 3)], " far": [(7, 0), (4, 11)]}.items():
        fill = {"constant_values": 2.5} if mode == "constant" else {}
        layer = partial(B.pad, pads=pads, mode=mode, value=2.5)
        case(
            f"pad {mode}{label}", layer, partial(np.pad, pad_width=pads, mode=mode, **fill), (3, 4)
        )

PLACES = [[1, 2], [0, 0], [1, 2]]
for name, combine in {
    "set": lambda old, new: new,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}.items():
    case(
        f"scatter {name}",
        lambda b, x, updates, name=name: b.scatter_nd(x, PLACES, updates, name),
        lambda x, updates, combine=combine: oracles.scatter(x, PLACES, updates, combine),
        *((2, 3, 4), (3, 4)),
    )

case(
    "fully connected",
    partial(B.fully_connected, weights=noise(3, 5), bias=noise(3)),
    lambda x: x @ noise(3, 5).T + noise(3),
    (2, 4, 5),
)
case("fully connected by input", B.fully_connected, lambda x, w: x @ w.T, (2, 5), (3, 5))
case("matmul", B.matmul, np.matmul, (2, 1, 3, 4), (3, 4, 5))
case(
    "matmul transposed",
    partial(B.matmul, transpose_a=True, transpose_b=True),
    lambda a, b: a.mT @ b.mT,
    *((2, 4, 3), (2, 5, 4)),
)
for size in (1, 2, 4):
    case(f"adjugate {size}", B.adjugate, oracles.adjugate, (2, size, size))

PADS = [(1, 0), (2, 1)]
for name, shape, weights, geometry in (
    ("conv", IMAGE, (5, 3, 2, 4), {"strides": [2, 1], "pads": PADS, "dilations": [1, 2]}),
    ("conv groups", IMAGE, (6, 3, 3, 2), {"strides": [1, 1], "pads": PADS, "groups": 2}),
    ("conv 1d", (2, 9, 3), (4, 3, 3), {"strides": [2], "pads": [(1, 2)]}),
    (
        "conv 3d",
        (1, 5, 4, 5, 2),
        (3, 2, 3, 2, 2),
        {"strides": [1, 2, 3], "pads": [(0, 1), *PADS], "dilations": [2, 1, 1]},
    ),
):
    options = {"padding" if key == "pads" else key: value for key, value in geometry.items()}
    tensors = noise(*weights), noise(weights[0])
    in_both_layouts(
        name, partial(B.conv, **options), partial(oracles.conv, **geometry), shape, *tensors
    )
in_both_layouts(
    "conv same",
    partial(B.conv, strides=2, padding="same"),
    partial(oracles.conv, strides=[2, 2], pads=[(0, 1), (1, 1)]),
    *(IMAGE, noise(5, 3, 3, 4)),
)
in_both_layouts(
    "depthwise",
    partial(
        B.depthwise_conv, weights=noise(1, 3, 2, 8), bias=noise(8), strides=[1, 2], padding=PADS
    ),
    partial(
        oracles.conv,
        w=noise(1, 3, 2, 8).swapaxes(0, 3),
        bias=noise(8),
        strides=[1, 2],
        pads=PADS,
        groups=4,
    ),
    IMAGE,
)
for name, options, pads in (
    ("", {"padding": PADS}, PADS),
    (" same", {"padding": "same"}, [(0, 1), (0, 1)]),
    (" sized", {"padding": 1, "size": [9, 12]}, [(1, 3), (1, 0)]),
):
    strides = [2, 3] if not name else [2, 2]
    in_both_layouts(
        f"conv transpose{name}",
        partial(B.conv_transpose, strides=strides, **options),
        partial(oracles.conv_transpose, strides=strides, pads=pads),
        *((2, 6, 6, 4), noise(5, 3, 3, 4), noise(5)),
    )


def _pool_case(function, shape, pads, **options):
    in_both_layouts(
        f"pool {function} {len(pads)}d {' '.join(key for key in options if options[key] is True)}",
        lambda b, x, layout: b.pool(function, x, padding=pads, layout=layout, **options),
        partial(oracles.pool, function=function, pads=pads, **options),
        shape,
    )


for function in ("max", "average", "l2"):
    for flags in ({}, {"counts_padding": True, "rounds_up": True}, {"rounds_up": True}):
        _pool_case(function, IMAGE, [(1, 1), (0, 1)], window=[3, 3], strides=[2, 3], **flags)
    _pool_case(function, (1, 4, 5, 5, 2), [(0, 1), *PADS], window=[2, 2, 3], strides=[1, 2, 3])
in_both_layouts(
    "pool global",
    lambda b, x, layout: b.pool("average", x, layout=layout),
    lambda x: x.mean((1, 2), keepdims=True),
    IMAGE,
)

for method in ("nearest", "linear"):
    for flag in ("", "align_corners", "half_pixel"):
        options = {"size": [8, 5], "method": method, **({flag: True} if flag else {})}
        layer, oracle = partial(B.resize, **options), partial(oracles.resize, **options)
        in_both_layouts(f"resize {method} {flag}", layer, oracle, IMAGE)

for name, shape, options in (
    ("space_to_depth", (2, 4, 6, 3), {"block": 2}),
    ("depth_to_space", (2, 2, 3, 12), {"block": 2}),
    ("depth_to_space", (2, 2, 3, 12), {"block": 2, "channel_major": True}),
    ("batch_to_space", (12, 2, 3, 2), {"blocks": [2, 3], "crops": PADS}),
    ("batch_to_space", (4, 3, 2), {"blocks": [2], "crops": [(0, 1)]}),
):
    layer, oracle = partial(getattr(B, name), **options), partial(getattr(oracles, name), **options)
    in_both_layouts(f"{name} {' '.join(options)}", layer, oracle, shape)
in_both_layouts(
    "space_to_batch",
    partial(B.space_to_batch, blocks=[2, 3], padding=PADS),
    partial(oracles.space_to_batch, blocks=[2, 3], pads=PADS),
    (2, 3, 6, 2),
)

for within, beta in ((False, 0.75), (False, 0.6), (True, 0.5)):
    options = {"radius": 1, "alpha": 0.3, "beta": beta, "bias": 2}
    layer = partial(B.local_response_norm, within_channels=within, **options)
    oracle = partial(oracles.local_response, within=within, **options)
    in_both_layouts(f"local response {beta}", layer, oracle, IMAGE)
in_both_layouts(
    "batch norm",
    partial(B.batch_norm, epsilon=0.1),
    lambda x, scale, offset, mean, variance: (x - mean) / np.sqrt(variance + 0.1) * scale + offset,
    *(IMAGE, *noise(3, 4), noise(4) ** 2),
)
in_both_layouts(
    "instance norm",
    partial(B.instance_norm, epsilon=0.1),
    lambda x, scale, offset: oracles.standardized(x, (1, 2), 0.1) * scale + offset,
    *(IMAGE, *noise(2, 4)),
)


def lstm_gates(features, hidden, cells, *, coupled=False, peephole=False, norm=False):
    gates = [
        ulna.Gate(
            noise(cells, features, seed=n),
            noise(cells, hidden, seed=n + 4),
            noise(cells, seed=n + 8),
            noise(cells, seed=n + 12) if peephole and n != 2 else None,
            noise(cells, seed=n + 16) if norm else None,
        )
        for n in range(4)
    ]
    return [None if coupled else gates[0], *gates[1:]]


PLAIN, RICH = lstm_gates(3, 5, 5), lstm_gates(3, 2, 5, coupled=True, peephole=True, norm=True)
case(
    "lstm",
    partial(B.lstm, gates=PLAIN),
    partial(oracles.lstm, gates=PLAIN),
    (2, 4, 3),
    (2, 5),
    (2, 5),
)
case(
    "lstm step",
    partial(B.lstm, gates=PLAIN, activation="relu"),
    lambda x, *states: [
        result.reshape(2, 5)
        for result in oracles.lstm(x[:, None], *states, PLAIN, activation=lambda x: x.clip(0))
    ],
    *((2, 3), (2, 5), (2, 5)),
)
case(
    "lstm with everything",
    lambda b, x, *states: b.lstm(
        x,
        *states,
        RICH,
        projection=noise(2, 5),
        projection_bias=noise(2),
        cell_clip=0.7,
        projection_clip=0.9,
        time_major=True,
    ),
    lambda x, *states: [
        result.swapaxes(0, 1) if result.ndim == 3 else result
        for result in oracles.lstm(
            x.swapaxes(0, 1), *states, RICH, projection=(noise(2, 5), noise(2)), clips=(0.7, 0.9)
        )
    ],
    *((4, 2, 3), (2, 2), (2, 5)),
)


def _branches(builder, x, outer, inner):
    unset, chosen = builder.switch(x, outer)
    low, high = builder.switch(chosen, inner)
    return builder.merge(builder.merge(high * 3, low * 2), -unset)


for flags, factor in (((False, True), -1), ((True, False), 2), ((True, True), 3)):
    case(
        f"switch {factor}", _branches, lambda x, *_, f=factor: x * f, (2, 3), *map(np.array, flags)
    )


# Those from reals to reals. An LSTM on integers needs integer weights, and has tests of its own.
CASES += [
    QuantizedCase.of(case)
    for case in CASES
    if all(
        x.dtype.kind == "f"
        for x in (*case.arrays, *map(np.asarray, as_tuple(case.oracle(*case.arrays))))
    )
    and not (case.name.startswith(("lstm", "fake")) or " NC" in case.name)
]
