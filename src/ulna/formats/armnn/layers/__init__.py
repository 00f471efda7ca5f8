"""What each of Arm NN's layers computes, in the builder's terms."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from ulna.builder import Builder
from ulna.builder.operands import channels_first
from ulna.errors import UnsupportedError
from ulna.formats.armnn.descriptors import Origins
from ulna.formats.armnn.layers import images, recurrent
from ulna.formats.armnn.layers.site import Meaning, Site
from ulna.formats.armnn.tensors import DTYPES, computed_quantization, fixed_shape_of, present
from ulna.ir.conditions import require
from ulna.ir.dims import Shape
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT32, TensorType
from ulna.ops.movement import Slice, move_axis, replaced, transposed
from ulna.ops.normalization import L2Normalize
from ulna.ops.quantized import Convert, reinterpreted

# These copy bytes, whatever quantization their result is said to have.
COPYING = {"Cast", "DepthToSpace", "Permute", "Reshape", "Slice", "StridedSlice", "Transpose"}

ACTIVATIONS: dict[str, Callable[[Builder, Value, float, float], Value]] = {
    "Sigmoid": lambda builder, x, a, b: builder.sigmoid(x),
    "TanH": lambda builder, x, a, b: builder.tanh(x, a, b),
    "Linear": lambda builder, x, a, b: builder.affine(x, a, b),
    "ReLu": lambda builder, x, a, b: builder.relu(x),
    "BoundedReLu": lambda builder, x, a, b: builder.clamp(x, b, a),
    "SoftReLu": lambda builder, x, a, b: builder.softplus(x),
    "LeakyReLu": lambda builder, x, a, b: builder.leaky_relu(x, a),
    "Abs": lambda builder, x, a, b: builder.unary("abs", x),
    "Sqrt": lambda builder, x, a, b: builder.unary("sqrt", x),
    "Square": lambda builder, x, a, b: builder.multiply(x, x),
    "Elu": lambda builder, x, a, b: builder.elu(x, a),
    "HardSwish": lambda builder, x, a, b: builder.hard_swish(x),
    "Gelu": lambda builder, x, a, b: builder.gelu(x),
}

# Ulna's function for each operation of a descriptor, and for each layer that is one operation.
UNARY = {
    name: name.lower() for name in ("Abs", "Exp", "Sqrt", "Rsqrt", "Neg", "Log", "Sin", "Ceil")
}
UNARY |= {"LogicalNot": "not", "Floor": "floor"}
BINARY = {
    "Addition": "add",
    "Subtraction": "sub",
    "Multiplication": "mul",
    "Division": "div",
    "Maximum": "max",
    "Minimum": "min",
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Equal", "Less", "Greater")},
    "SqDiff": "squared_difference",
    "Power": "pow",
    "FloorDiv": "floor_div",
    "NotEqual": "not_equal",
    "LessOrEqual": "less_equal",
    "GreaterOrEqual": "greater_equal",
    "LogicalAnd": "and",
    "LogicalOr": "or",
}
REDUCTIONS = {"Sum": "add", "Max": "max", "Mean": "mean", "Min": "min", "Prod": "mul"}


def _operation(site: Site) -> str:
    return str(site.d.operation if "descriptor" in site.table.fields else site.table.kind)


def _unary(site: Site) -> Value:
    return site.builder.unary(UNARY[_operation(site)], site.x)


def _binary(site: Site) -> Value:
    return site.builder.binary(BINARY[_operation(site)], *site.operands(2))


def _position(site: Site) -> Value:
    find = site.builder.arg_max if site.d.function == "Max" else site.builder.arg_min
    return find(site.x, site.d.axis)


def _batch_matmul(site: Site) -> Value:
    d, builder, sides = site.d, site.builder, []
    for x, layout, transposes, adjoint in zip(
        site.operands(2),
        (d.data_layout_x, d.data_layout_y),
        (d.transpose_x, d.transpose_y),
        (d.adjoint_x, d.adjoint_y),
        strict=True,
    ):
        require(not (transposes and adjoint), "an operand is both transposed and adjoint")
        # With channels last, the matrices are over the two axes before them.
        x = x if channels_first(layout) else move_axis(x, -1, -3)
        sides.append(builder.adjugate(x) if adjoint else x)
    product = builder.matmul(*sides, transpose_a=d.transpose_x, transpose_b=d.transpose_y)
    return product if channels_first(d.data_layout_x) else move_axis(product, -3, -1)


def _fully_connected(site: Site) -> Value:
    x, weights, bias = site.weighted()
    require(weights.rank == 2, "the weights must be a matrix")
    weights = weights if site.d.transpose_weight_matrix else transposed(weights, (1, 0))
    rows = site.builder.reshape(x, (-1, weights.shape[1]))
    result = site.builder.fully_connected(rows, weights, bias)
    return site.builder.reshape(result, site.shape or result.shape)


def _origins(table: Origins | None) -> list[tuple[int, ...]]:
    return [origin.data for origin in present(table, "a list of origins").view_origins]


def in_a_row(parts: Sequence[Value], axis: int) -> list[Shape]:
    """The origins of parts that follow each other along `axis`."""
    starts = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return [replaced((0,) * x.rank, axis, start) for x, start in zip(parts, starts, strict=False)]


def _concat(site: Site) -> Value:
    origins, axis = _origins(site.d), site.d.concat_axis
    parts = site.operands(len(origins))
    has_axis = parts and all(part.rank > axis for part in parts)
    # A file whose sizes are not specified cannot know the origins.
    are_unknown = site.shape is None and not any(map(any, origins))
    if has_axis and (are_unknown or origins == in_a_row(parts, axis)):
        return site.builder.concat(parts, axis)
    return site.builder.join_views(parts, origins)


def _splitter(site: Site) -> Sequence[Value]:
    sizes = [view.data for view in site.d.view_sizes]
    return site.builder.split_views(site.x, _origins(site.d.origins), sizes)


def _pad(site: Site) -> Value:
    """On a quantized tensor, the value to pad with is a stored one."""
    value, quantization = site.d.pad_value, site.x.quantization
    if quantization and quantization.axis is None:
        value = (value - quantization.zero_point) * quantization.scale
    return site.builder.pad(
        site.x, images.pairs(site.d.pad_list), site.d.padding_mode.lower(), value
    )


def _quantize(s: Site) -> Value:
    """The reader goes on to quantize the result as its slot declares."""
    return Convert(literal=True)(s.x) if s.x.dtype == FLOAT32 else s.x


def _permute(site: Site) -> Value:
    """Entry `n` is where axis `n` goes: the inverse of `Transpose`'s order."""
    places = site.d.dim_mappings
    require(sorted(places) == list(range(site.x.rank)), f"{places} is no permutation")
    return transposed(site.x, map(places.index, range(len(places))))


def _strided_slice(site: Site) -> Value:
    d = site.d
    require(len(d.begin) == len(d.end) == len(d.stride), "begin, end and stride differ in length")
    key: list[Any] = []
    for n, (begin, end, stride) in enumerate(zip(d.begin, d.end, d.stride, strict=True)):
        start, stop = None if d.begin_mask >> n & 1 else begin, None if d.end_mask >> n & 1 else end
        if d.ellipsis_mask >> n & 1:
            key.append(...)
        elif d.new_axis_mask >> n & 1:
            key.append(None)
        else:
            key.append(start or 0 if d.shrink_axis_mask >> n & 1 else slice(start, stop, stride))
    require(key.count(...) < 2, "it has two ellipses")
    return site.x[tuple(key)]


def _l2_normalization(site: Site) -> Value:
    """Over the channels of a tensor that is first given four axes, by adding them in front."""
    x = site.x
    axis = x.rank - (3 if channels_first(site.d.data_layout) else 1)
    return L2Normalize((axis,) if axis >= 0 else (), site.d.eps)(x)


def _fill(site: Site) -> Value:
    shape = site.x if site.shape is None else site.shape
    return site.builder.full(shape, site.d.value)


def _scatter(site: Site) -> Value:
    if site.d.axis_enabled:
        raise UnsupportedError("Arm NN defines no meaning for scattering along an axis")
    target, indices, updates = site.operands(3)
    if not site.d.input_enabled:
        shape = target if site.shape is None else site.shape
        target = site.builder.full(shape, 0, updates.type.real.dtype)
    combine: Any = "set" if site.d.function == "Update" else site.d.function.lower()
    return site.builder.scatter_nd(target, indices, updates, combine)


def _cast(site: Site) -> Value:
    """Of the stored numbers: scales play no part."""
    return site.builder.cast(reinterpreted(site.x, None), site.dtype or FLOAT32)


def _stand_in(site: Site) -> Sequence[Value]:
    types = []
    for info in site.declared:
        if info is None or (shape := fixed_shape_of(info)) is None:
            raise UnsupportedError("its outputs' shapes are not specified")
        types.append(TensorType(shape, DTYPES[info.data_type], computed_quantization(info)))
    return site.builder.stand_in(site.inputs, types, site.table.base.name)


def _reduce(site: Site, function: str, axes: Sequence[int]) -> Value:
    return site.builder.reduce(function, site.x, axes or None, site.d.keep_dims)


LAYERS: dict[str, Meaning] = {
    **dict.fromkeys(("ElementwiseUnary", "Abs", "Rsqrt", "Floor"), _unary),
    **dict.fromkeys(
        ("ElementwiseBinary", "Comparison", "LogicalBinary", "Equal", "Greater"), _binary
    ),
    **dict.fromkeys(("Addition", "Subtraction", "Multiplication", "Division"), _binary),
    **dict.fromkeys(("Maximum", "Minimum"), _binary),
    **dict.fromkeys(("Concat", "Merger"), _concat),
    **images.LAYERS,
    **recurrent.LAYERS,
    "Activation": lambda s: ACTIVATIONS[s.d.function](s.builder, s.x, s.d.a, s.d.b),
    "ArgMinMax": _position,
    "BatchMatMul": _batch_matmul,
    "Cast": _cast,
    "ChannelShuffle": lambda s: s.builder.channel_shuffle(s.x, s.d.num_groups, s.d.axis),
    "Dequantize": lambda s: s.builder.dequantize(s.x),
    "Fill": _fill,
    "FullyConnected": _fully_connected,
    "Gather": lambda s: s.builder.gather(s.operands(2)[0], s.inputs[1], s.d.axis),
    "GatherNd": lambda s: s.builder.gather_nd(*s.operands(2)),
    "L2Normalization": _l2_normalization,
    "LogSoftmax": lambda s: s.builder.log_softmax(s.x, s.d.axis, s.d.beta),
    "Mean": lambda s: _reduce(s, "mean", s.d.axis),
    "Merge": lambda s: s.builder.merge(*s.operands(2)),
    "Pad": _pad,
    "Permute": _permute,
    "Prelu": lambda s: s.builder.prelu(*s.operands(2)),
    "Quantize": _quantize,
    "Rank": lambda s: s.builder.rank(s.x),
    "Reduce": lambda s: _reduce(s, REDUCTIONS[s.d.reduce_operation], s.d.v_axis),
    "Reshape": lambda s: s.builder.reshape(s.x, s.d.target_shape),
    "ReverseV2": lambda s: s.builder.reverse(*s.operands(2)),
    "ScatterNd": _scatter,
    "Shape": lambda s: s.builder.shape(s.x),
    "Slice": lambda s: Slice(s.d.begin, s.d.size, (1,) * s.x.rank)(s.x),
    "Softmax": lambda s: s.builder.softmax(s.x, s.d.axis, s.d.beta),
    "Splitter": _splitter,
    "Stack": lambda s: s.builder.stack(s.operands(s.d.num_inputs), s.d.axis),
    "StandIn": _stand_in,
    "StridedSlice": _strided_slice,
    "Switch": lambda s: s.builder.switch(*s.operands(2)),
    "Tile": lambda s: s.builder.tile(s.x, s.d.multiples),
    "Transpose": lambda s: s.builder.transpose(s.x, s.d.dim_mappings),
}
