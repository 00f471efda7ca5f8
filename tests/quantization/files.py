"""Seeded one-operator TFLite files on integers. A maker turns a `Draw` into an operator."""

from functools import partial

import numpy as np
from ai_edge_litert.schema_py_generated import TensorType

from tests.support.tflite_files import Operator, Subgraph, Tensor, options, write

BYTES, SIGNED, ALL = ("int8", "uint8"), ("int8", "int16"), ("int8", "uint8", "int16")
MAKERS = {}


def register(case, dtypes, maker, **fixed):
    MAKERS.update({f"{case}-{dtype}": partial(maker, **fixed) for dtype in dtypes})


def drawn(case, seed):
    """A file, and arrays for its inputs."""
    draw = Draw(case.rpartition("-")[2], seed)
    subgraph = Subgraph([MAKERS[case](draw)])
    return write(subgraph), [draw.array(tensor) for tensor in subgraph.inputs]


class Draw:
    def __init__(self, dtype, seed):
        self.dtype, self.rng, self.allowed = dtype, np.random.default_rng(seed), {}
        self.info = np.iinfo(dtype)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def tensor(self, shape=(), reach=4.0, dtype=None):
        """Quantized so that it spans about `-reach..reach`."""
        info = np.iinfo(dtype or self.dtype)
        scale = 2 * reach * self.rng.uniform(0.5, 1.5) / (info.max - info.min)
        zero = 0 if info.bits > 8 else self.between(info.min + 40, info.max - 40)
        return Tensor(shape, info.dtype.name, scale=scale, zero_point=zero)

    def like(self, tensor, shape=()):
        return Tensor(shape, tensor.dtype, scale=tensor.scale, zero_point=tensor.zero_point)

    def fraction(self, least):
        """The fixed quantization of a result that runs from `least` to 1."""
        if self.dtype == "int16":
            return Tensor((), "int16", scale=2.0**-15)
        zero = self.info.min - 128 * least
        return Tensor((), self.dtype, scale=(1 - least) / 256, zero_point=zero)

    def array(self, tensor):
        """Every value in turn if there is room for all; otherwise values at random."""
        if tensor.dtype == "float32":
            # Halves of a step are ties.
            return (self.rng.integers(-700, 700, tensor.shape) / 64).astype(np.float32)
        info = np.iinfo(tensor.dtype)
        values = self.allowed.get(
            tensor, np.arange(max(info.min, -99999), min(info.max, 99999) + 1)
        )
        if np.prod(tensor.shape) >= len(values):
            return np.resize(self.rng.permutation(values), tensor.shape).astype(tensor.dtype)
        return self.rng.choice(values, tensor.shape).astype(tensor.dtype)

    def activation(self):
        return self.pick("NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")

    def weights(self, shape, axis=0, per_channel=True, bits=8):
        spread = self.rng.uniform(0.5, 1.5, shape[axis] if per_channel else 1)
        scale = spread / 2 ** (bits - 1) / np.sqrt(np.prod(shape) / shape[axis])
        if self.dtype == "uint8":
            data = self.rng.integers(0, 256, shape, np.uint8)
            return Tensor(data=data, scale=scale[0], zero_point=self.between(100, 150))
        limit = 2 ** (bits - 1)
        data = self.rng.integers(1 - limit, limit, shape, "int16" if bits > 8 else "int8")
        if bits == 4:
            nibbles = np.append(data.ravel(), [0] * (data.size % 2)).astype(np.uint8) & 15
            return Tensor(shape, "int4", nibbles[::2] | nibbles[1::2] << 4, scale, axis=axis)
        return Tensor(data=data, scale=scale, axis=axis)

    def bias(self, x, weights, count, dtype=None):
        scale = np.float32(x.scale) * np.float32(weights.scale)
        dtype = dtype or ("int64" if self.dtype == "int16" else "int32")
        return Tensor(data=(self.rng.normal(0, 1, count) / scale).astype(dtype), scale=scale)


def _function(draw, name, table=None, least=None, positive=False, reach=4.0):
    x = draw.tensor([256**draw.info.dtype.itemsize], draw.pick(1.0, 3.0, 8.0))
    if least is not None and draw.dtype == "int16":
        x.scale = draw.pick(x.scale, x.scale, 2.0**-12, 2.0**-11)
    if positive:
        draw.allowed[x] = np.arange(x.zero_point, draw.info.max + 1)
    y = draw.tensor(reach=reach) if least is None else draw.fraction(least)
    return Operator(name, [x], [y], table)


for _name, _dtypes in {
    **dict.fromkeys(("RELU", "RELU6"), ALL),
    **dict.fromkeys(("RELU_N1_TO_1", "HARD_SWISH"), BYTES),
    **dict.fromkeys(("ABS", "EXP", "LOG"), SIGNED),
    "ELU": ["int8"],
}.items():
    register(_name, _dtypes, _function, name=_name)
for _name in ("SQRT", "RSQRT"):
    register(_name, SIGNED, _function, name=_name, positive=True)
for _name, _least in (("LOGISTIC", 0), ("TANH", -1)):
    register(_name, ALL, _function, name=_name, least=_least)
for _alpha in (0.1, 1.7, -0.3):
    _table = options("LeakyRelu", alpha=_alpha)
    register(f"LEAKY_RELU_{_alpha}", ALL, _function, name="LEAKY_RELU", table=_table)
for _name, _approximate in (("GELU", False), ("GELU_TANH", True)):
    register(_name, ALL, _function, name="GELU", table=options("Gelu", approximate=_approximate))


def _quantize(draw, source):
    if source == "float32":
        y = draw.tensor()
        y.scale = draw.pick(y.scale, 1 / 32)
        return Operator("QUANTIZE", [Tensor([999])], [y])
    x, y = draw.tensor([999], dtype=source), draw.tensor()
    if source == "int32":
        x.scale = 4e-5
    elif {source, draw.dtype} == set(BYTES) and draw.pick(False, True):
        y.scale, y.zero_point = x.scale, x.zero_point + (128 if source == "int8" else -128)
    return Operator("QUANTIZE", [x], [y])


for _source in ("float32", "int8", "uint8"):
    register(f"QUANTIZE_{_source}", ALL, _quantize, source=_source)
for _source in ("int16", "int32"):
    register(f"QUANTIZE_{_source}", SIGNED, _quantize, source=_source)
register("DEQUANTIZE", ALL, lambda draw: Operator("DEQUANTIZE", [draw.tensor([300])], [Tensor()]))


def _pair(draw):
    shape = [3, draw.between(1, 20), 33]
    return draw.tensor(shape), draw.tensor(draw.pick(shape, shape[-1:], [3, 1, 1]), draw.pick(1, 4))


def _arithmetic(draw, name):
    a, b = _pair(draw)
    fields = {"pot_scale_int16": False} if name in ("ADD", "SUB") else {}
    table = options(name.title(), fused_activation_function=draw.activation(), **fields)
    if name == "DIV":
        # LiteRT refuses a divisor of zero, and shifts out of range on a dividend near zero.
        for x, margin in ((a, draw.info.max // 16), (b, 0)):
            values = np.arange(draw.info.min, draw.info.max + 1)
            draw.allowed[x] = values[(np.abs(values - x.zero_point) > margin) & (values != 0)]
    return Operator(name, [a, b], [draw.tensor(reach=7.0)], table)


for _name in ("ADD", "SUB", "MUL", "DIV"):
    register(_name, ALL, _arithmetic, name=_name)


def _fractions_multiplied(draw):
    a, b = (Tensor([4000], "int16", scale=2.0**-15) for _ in range(2))
    return Operator("MUL", [a, b], [draw.fraction(-1)], options("Mul"))


def _squared_difference(draw):
    return Operator("SQUARED_DIFFERENCE", _pair(draw), [draw.tensor(reach=30.0)])


def _comparison(draw, name):
    a, b = _pair(draw)
    # LiteRT orders int16 by what is stored, whatever the scales.
    alike = (name, draw.dtype) == ("LESS", "int16") or draw.pick(False, True)
    return Operator(name, [a, draw.like(a, b.shape) if alike else b], [Tensor(dtype="bool")])


def _extreme(draw, name):
    a, b = _pair(draw)
    return Operator(name, [a, draw.like(a, b.shape)], [draw.like(a)])


def _prelu(draw):
    alpha = draw.tensor([33], 0.5, "uint8" if draw.dtype == "uint8" else "int8")
    alpha.data = draw.array(alpha)
    return Operator("PRELU", [draw.tensor([2, 5, 7, 33]), alpha], [draw.tensor()])


register("MUL_OF_FRACTIONS", BYTES, _fractions_multiplied)
register("SQUARED_DIFFERENCE", ["int8"], _squared_difference)
register("PRELU", ALL, _prelu)
for _name in ("EQUAL", "NOT_EQUAL", "LESS", "GREATER_EQUAL"):
    register(_name, BYTES, _comparison, name=_name)
for _name in ("LESS", "EQUAL"):
    register(_name, ["int16"], _comparison, name=_name)
for _name in ("MAXIMUM", "MINIMUM"):
    register(_name, ALL, _extreme, name=_name)


def _image(draw, channels=None):
    size = [draw.between(5, 9) for _ in range(2)]
    return draw.tensor([draw.between(1, 2), *size, channels or draw.between(1, 19)])


def _window(draw, **fields):
    strides = {f"stride_{axis}": draw.between(1, 2) for axis in "hw"}
    return {"padding": draw.pick("SAME", "VALID"), **strides, **fields}


def _convolution(draw, bits=8, bias=None):
    x, count = _image(draw), draw.between(2, 20)
    shape = [count, draw.between(1, 3), draw.between(1, 3), x.shape[-1]]
    weights = draw.weights(shape, 0, draw.pick(True, True, False), bits)
    fields = _window(draw, dilation_h_factor=draw.between(1, 2))
    fields["quantized_bias_type"] = TensorType.INT32 if bias else TensorType.FLOAT32
    table = options("Conv2D", fused_activation_function=draw.activation(), **fields)
    operands = [x, weights, draw.bias(x, weights, count, bias)]
    return Operator("CONV_2D", operands, [draw.tensor()], table)


def _depthwise(draw, bits=8):
    x, multiplier = _image(draw), draw.between(1, 2)
    count = x.shape[-1] * multiplier
    weights = draw.weights([1, 3, draw.between(1, 3), count], 3, bits=bits)
    fields = _window(draw, depth_multiplier=multiplier, fused_activation_function=draw.activation())
    operands = [x, weights, draw.bias(x, weights, count)]
    table = options("DepthwiseConv2D", **fields)
    return Operator("DEPTHWISE_CONV_2D", operands, [draw.tensor()], table)


def _transposed_convolution(draw):
    x, count, fields = _image(draw), draw.between(2, 9), _window(draw)
    weights = draw.weights([count, 3, 3, x.shape[-1]])
    grown = [
        size * stride if fields["padding"] == "SAME" else (size - 1) * stride + 3
        for size, stride in zip(x.shape[1:3], (fields["stride_h"], fields["stride_w"]), strict=True)
    ]
    operands = [[x.shape[0], *grown, count], weights, x, draw.bias(x, weights, count)]
    return Operator("TRANSPOSE_CONV", operands, [draw.tensor()], options("TransposeConv", **fields))


def _dense(draw, bits=8):
    x, count = draw.tensor([draw.between(1, 40), draw.pick(6, 64, 1500)]), draw.between(2, 40)
    weights = draw.weights([count, x.shape[1]], 0, draw.pick(True, False), bits)
    table = options("FullyConnected", fused_activation_function=draw.activation())
    table.quantizedBiasType = TensorType.INT64 if bits == 16 else TensorType.FLOAT32
    operands = [x, weights, draw.pick(None, *[draw.bias(x, weights, count)] * 3)]
    return Operator("FULLY_CONNECTED", operands, [draw.tensor()], table)


def _batch_matmul(draw):
    depth, adjoint = draw.between(1, 40), draw.pick(False, True)
    a = draw.tensor([2, 17, depth], 1.0)
    b = draw.tensor([draw.between(1, 2), *[depth, 19][:: -1 if adjoint else 1]], 1.0)
    return Operator("BATCH_MATMUL", [a, b], [draw.tensor()], options("BatchMatMul", adj_y=adjoint))


def _sums_near_ties(draw):
    """Sums so large, and so near half a step, that a factor's last bits decide the result."""
    x, y, count = draw.tensor([1, 1, 1, 1]), draw.tensor(), 2000
    weights = Tensor(
        data=np.zeros([count, 1, 1, 1], draw.dtype), scale=draw.rng.uniform(2e-7, 4e-7)
    )
    ties = (np.arange(40)[:, None] + 0.5) * y.scale / (x.scale * weights.scale)
    sums = (ties + np.arange(-25, 25)).astype(np.int32).ravel()
    bias, table = (
        Tensor(data=sums, scale=x.scale * weights.scale),
        options("Conv2D", **_window(draw)),
    )
    return Operator("CONV_2D", [x, weights, bias], [y], table)


register("CONV_2D_NEAR_TIES", BYTES, _sums_near_ties)
register("CONV_2D", ALL, _convolution)
register("CONV_2D_INT32_BIAS", ["int16"], _convolution, bias="int32")
register("CONV_2D_INT4", SIGNED, _convolution, bits=4)
register("DEPTHWISE_CONV_2D", ALL, _depthwise)
register("DEPTHWISE_CONV_2D_INT4", ["int8"], _depthwise, bits=4)
register("TRANSPOSE_CONV", ALL, _transposed_convolution)
register("FULLY_CONNECTED", ALL, _dense)
register("FULLY_CONNECTED_INT4", SIGNED, _dense, bits=4)
register("FULLY_CONNECTED_16_BIT_WEIGHTS", ["int16"], _dense, bits=16)
register("BATCH_MATMUL", SIGNED, _batch_matmul)


def _pool(draw, name):
    x = _image(draw)
    fields = _window(draw, filter_height=draw.between(1, 5), filter_width=draw.between(1, 4))
    table = options("Pool2D", fused_activation_function=draw.activation(), **fields)
    return Operator(name, [x], [draw.like(x)], table)


def _reduction(draw, name, reach=None):
    x, axes = _image(draw), draw.pick([1, 2], [1, 2], [3], [0, 2])
    if name == "REDUCE_PROD":
        x, axes = draw.tensor([9, draw.between(1, 4), 30], 1.5), [1]
    y = draw.tensor(reach=reach) if reach else draw.like(x)
    return Operator(name, [x, axes], [y], options("Reducer", keep_dims=draw.pick(False, True)))


def _resize(draw, name, kind):
    x, corners, centres = _image(draw), *draw.pick((False, False), (True, False), (False, True))
    table = options(kind, align_corners=corners, half_pixel_centers=centres)
    return Operator(name, [x, [draw.between(1, 23), draw.between(2, 23)]], [draw.like(x)], table)


for _name in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
    register(_name, ALL, _pool, name=_name)
register("MEAN", ALL, _reduction, name="MEAN", reach=2.0)
register("SUM", ALL, _reduction, name="SUM", reach=40.0)
register("REDUCE_PROD", SIGNED, _reduction, name="REDUCE_PROD", reach=2.0)
register("REDUCE_MAX", ALL, _reduction, name="REDUCE_MAX")
register("RESIZE_BILINEAR", ALL, _resize, name="RESIZE_BILINEAR", kind="ResizeBilinear")
register(
    "RESIZE_NEAREST", ALL, _resize, name="RESIZE_NEAREST_NEIGHBOR", kind="ResizeNearestNeighbor"
)


def _rows(draw):
    return draw.tensor([60, draw.pick(2, 10, 67, 300)], draw.pick(0.5, 4.0, 30.0))


def _softmax(draw, widens=False):
    y = Tensor((), "int16", scale=2.0**-16, zero_point=-32768) if widens else draw.fraction(0)
    return Operator("SOFTMAX", [_rows(draw)], [y], options("Softmax", beta=draw.pick(1.0, 0.7)))


def _log_softmax(draw):
    y = Tensor((), draw.dtype, scale=1 / 16, zero_point=draw.info.max)
    return Operator("LOG_SOFTMAX", [_rows(draw)], [y])


def _l2_normalization(draw):
    return Operator("L2_NORMALIZATION", [_rows(draw)], [draw.fraction(-1)], options("L2Norm"))


def _concatenation(draw):
    parts = [draw.tensor([5, 60]) for _ in range(2)]
    table = options("Concatenation", axis=draw.between(0, 1))
    return Operator("CONCATENATION", parts, [draw.pick(draw.like(parts[0]), draw.tensor())], table)


def _pad(draw):
    x = _image(draw)
    return Operator("PAD", [x, [[0, 0], [1, 2], [0, 1], [1, 0]]], [draw.like(x)])


register("SOFTMAX", ALL, _softmax)
register("SOFTMAX_TO_INT16", BYTES, _softmax, widens=True)
register("LOG_SOFTMAX", BYTES, _log_softmax)
register("L2_NORMALIZATION", BYTES, _l2_normalization)
register("CONCATENATION", ["uint8"], _concatenation)
register("PAD", ALL, _pad)
