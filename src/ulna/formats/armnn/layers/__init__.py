"""The translation of each of Arm NN's layers into calls of the `Builder`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from ulna.builder import Builder
from ulna.builder.operands import channels_first
from ulna.errors import UnsupportedError
from ulna.formats.armnn.descriptors import Origins
from ulna.formats.armnn.layers import images, recurrent
from ulna.formats.armnn.layers.context import LayerContext, Translation
from ulna.formats.armnn.tensors import DTYPES, computed_quantization, fixed_shape_of, present
from ulna.ir.conditions import require
from ulna.ir.dims import Shape
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT32, TensorType
from ulna.ops.movement import Slice, move_axis, replaced, transposed
from ulna.ops.normalization import L2Normalize
from ulna.ops.quantized import Convert, reinterpreted

# These layers copy bytes and never requantize, whatever quantization their output declares.
COPYING_LAYERS = {
    "Cast",
    "DepthToSpace",
    "Permute",
    "Reshape",
    "Slice",
    "StridedSlice",
    "Transpose",
}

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

# Ulna's function name for each `operation` of a descriptor, and for each single-operation layer.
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


def _operation(layer: LayerContext) -> str:
    return str(
        layer.descriptor.operation if "descriptor" in layer.table.fields else layer.table.kind
    )


def _unary(layer: LayerContext) -> Value:
    return layer.builder.unary(UNARY[_operation(layer)], layer.x)


def _binary(layer: LayerContext) -> Value:
    return layer.builder.binary(BINARY[_operation(layer)], *layer.operands(2))


def _arg_min_max(layer: LayerContext) -> Value:
    find = layer.builder.arg_max if layer.descriptor.function == "Max" else layer.builder.arg_min
    return find(layer.x, layer.descriptor.axis)


def _batch_matmul(layer: LayerContext) -> Value:
    d, builder, sides = layer.descriptor, layer.builder, []
    for x, layout, transposes, adjoint in zip(
        layer.operands(2),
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


def _fully_connected(layer: LayerContext) -> Value:
    x, weights, bias = layer.weighted()
    require(weights.rank == 2, "the weights must be a matrix")
    weights = weights if layer.descriptor.transpose_weight_matrix else transposed(weights, (1, 0))
    rows = layer.builder.reshape(x, (-1, weights.shape[1]))
    result = layer.builder.fully_connected(rows, weights, bias)
    return layer.builder.reshape(result, layer.shape or result.shape)


def _origins(table: Origins | None) -> list[tuple[int, ...]]:
    return [origin.data for origin in present(table, "a list of origins").view_origins]


def consecutive_origins(parts: Sequence[Value], axis: int) -> list[Shape]:
    """The origins of parts that follow each other along `axis`."""
    starts = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return [replaced((0,) * x.rank, axis, start) for x, start in zip(parts, starts, strict=False)]


def _concat(layer: LayerContext) -> Value:
    origins, axis = _origins(layer.descriptor), layer.descriptor.concat_axis
    parts = layer.operands(len(origins))
    has_axis = parts and all(part.rank > axis for part in parts)
    # If the file does not specify the shapes, its origins are all zero and mean nothing.
    are_unknown = layer.shape is None and not any(map(any, origins))
    if has_axis and (are_unknown or origins == consecutive_origins(parts, axis)):
        return layer.builder.concat(parts, axis)
    return layer.builder.join_views(parts, origins)


def _splitter(layer: LayerContext) -> Sequence[Value]:
    sizes = [view.data for view in layer.descriptor.view_sizes]
    return layer.builder.split_views(layer.x, _origins(layer.descriptor.origins), sizes)


def _pad(layer: LayerContext) -> Value:
    """On a quantized tensor, the file's padding value is a stored integer and not a real number."""
    value, quantization = layer.descriptor.pad_value, layer.x.quantization
    if quantization and quantization.axis is None:
        value = (value - quantization.zero_point) * quantization.scale
    return layer.builder.pad(
        layer.x,
        images.pairs(layer.descriptor.pad_list),
        layer.descriptor.padding_mode.lower(),
        value,
    )


def _quantize(layer: LayerContext) -> Value:
    """This only marks the value. The reader then quantizes it as the output slot declares."""
    return Convert(literal=True)(layer.x) if layer.x.dtype == FLOAT32 else layer.x


def _permute(layer: LayerContext) -> Value:
    """Entry `n` is the destination of axis `n`: the inverse of a transpose's order."""
    destinations = layer.descriptor.dim_mappings
    require(sorted(destinations) == list(range(layer.x.rank)), f"{destinations} is no permutation")
    return transposed(layer.x, map(destinations.index, range(len(destinations))))


def _strided_slice(layer: LayerContext) -> Value:
    d = layer.descriptor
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
    return layer.x[tuple(key)]


def _l2_normalization(layer: LayerContext) -> Value:
    """Normalize over the channels. Arm NN finds them after adding leading axes up to rank 4."""
    x = layer.x
    axis = x.rank - (3 if channels_first(layer.descriptor.data_layout) else 1)
    return L2Normalize((axis,) if axis >= 0 else (), layer.descriptor.eps)(x)


def _fill(layer: LayerContext) -> Value:
    shape = layer.x if layer.shape is None else layer.shape
    return layer.builder.full(shape, layer.descriptor.value)


def _scatter(layer: LayerContext) -> Value:
    if layer.descriptor.axis_enabled:
        raise UnsupportedError("Arm NN defines no meaning for scattering along an axis")
    target, indices, updates = layer.operands(3)
    if not layer.descriptor.input_enabled:
        shape = target if layer.shape is None else layer.shape
        target = layer.builder.full(shape, 0, updates.type.real.dtype)
    combine: Any = (
        "set" if layer.descriptor.function == "Update" else layer.descriptor.function.lower()
    )
    return layer.builder.scatter_nd(target, indices, updates, combine)


def _cast(layer: LayerContext) -> Value:
    """Cast the stored numbers, ignoring any quantization."""
    return layer.builder.cast(reinterpreted(layer.x, None), layer.dtype or FLOAT32)


def _stand_in(layer: LayerContext) -> Sequence[Value]:
    types = []
    for info in layer.declared:
        if info is None or (shape := fixed_shape_of(info)) is None:
            raise UnsupportedError("its outputs' shapes are not specified")
        types.append(TensorType(shape, DTYPES[info.data_type], computed_quantization(info)))
    return layer.builder.stand_in(layer.inputs, types, layer.table.base.name)


def _reduce(layer: LayerContext, function: str, axes: Sequence[int]) -> Value:
    return layer.builder.reduce(function, layer.x, axes or None, layer.descriptor.keep_dims)


LAYERS: dict[str, Translation] = {
    **dict.fromkeys(("ElementwiseUnary", "Abs", "Rsqrt", "Floor"), _unary),
    **dict.fromkeys(
        ("ElementwiseBinary", "Comparison", "LogicalBinary", "Equal", "Greater"), _binary
    ),
    **dict.fromkeys(("Addition", "Subtraction", "Multiplication", "Division"), _binary),
    **dict.fromkeys(("Maximum", "Minimum"), _binary),
    **dict.fromkeys(("Concat", "Merger"), _concat),
    **images.LAYERS,
    **recurrent.LAYERS,
    "Activation": lambda layer: ACTIVATIONS[layer.descriptor.function](
        layer.builder, layer.x, layer.descriptor.a, layer.descriptor.b
    ),
    "ArgMinMax": _arg_min_max,
    "BatchMatMul": _batch_matmul,
    "Cast": _cast,
    "ChannelShuffle": lambda layer: layer.builder.channel_shuffle(
        layer.x, layer.descriptor.num_groups, layer.descriptor.axis
    ),
    "Dequantize": lambda layer: layer.builder.dequantize(layer.x),
    "Fill": _fill,
    "FullyConnected": _fully_connected,
    "Gather": lambda layer: layer.builder.gather(
        layer.operands(2)[0], layer.inputs[1], layer.descriptor.axis
    ),
    "GatherNd": lambda layer: layer.builder.gather_nd(*layer.operands(2)),
    "L2Normalization": _l2_normalization,
    "LogSoftmax": lambda layer: layer.builder.log_softmax(
        layer.x, layer.descriptor.axis, layer.descriptor.beta
    ),
    "Mean": lambda layer: _reduce(layer, "mean", layer.descriptor.axis),
    "Merge": lambda layer: layer.builder.merge(*layer.operands(2)),
    "Pad": _pad,
    "Permute": _permute,
    "Prelu": lambda layer: layer.builder.prelu(*layer.operands(2)),
    "Quantize": _quantize,
    "Rank": lambda layer: layer.builder.rank(layer.x),
    "Reduce": lambda layer: _reduce(
        layer, REDUCTIONS[layer.descriptor.reduce_operation], layer.descriptor.v_axis
    ),
    "Reshape": lambda layer: layer.builder.reshape(layer.x, layer.descriptor.target_shape),
    "ReverseV2": lambda layer: layer.builder.reverse(*layer.operands(2)),
    "ScatterNd": _scatter,
    "Shape": lambda layer: layer.builder.shape(layer.x),
    "Slice": lambda layer: Slice(
        layer.descriptor.begin, layer.descriptor.size, (1,) * layer.x.rank
    )(layer.x),
    "Softmax": lambda layer: layer.builder.softmax(
        layer.x, layer.descriptor.axis, layer.descriptor.beta
    ),
    "Splitter": _splitter,
    "Stack": lambda layer: layer.builder.stack(
        layer.operands(layer.descriptor.num_inputs), layer.descriptor.axis
    ),
    "StandIn": _stand_in,
    "StridedSlice": _strided_slice,
    "Switch": lambda layer: layer.builder.switch(*layer.operands(2)),
    "Tile": lambda layer: layer.builder.tile(layer.x, layer.descriptor.multiples),
    "Transpose": lambda layer: layer.builder.transpose(layer.x, layer.descriptor.dim_mappings),
}
