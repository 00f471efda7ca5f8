"""Softmax and the normalizations.

The IR's operators accept any axes, so the layout pass can move transposes through them.
"""

from __future__ import annotations

from ulna.errors import UnsupportedError
from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.registry import operator
from ulna.ir.conditions import require
from ulna.ir.dims import product
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT32, FLOAT64, INT32
from ulna.ops.accumulation import norm
from ulna.ops.elementwise import cast, equal, unary, where, widen
from ulna.ops.movement import Reshape, broadcast_to, check_axis, iota, reshape
from ulna.ops.normalization import (
    BatchNormalize,
    LayerNorm,
    LocalResponseNormalize,
    LogSoftmax,
    RmsNormalize,
    Softmax,
    inverse_deviation,
    moments,
    normalized_groups,
    scaled,
)
from ulna.ops.reduction import ArgExtreme, reduce, sorted_axes


@operator("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: OnnxNode) -> Value:
    x = node.input(0)
    axis = check_axis(node.integer("axis", 1 if node.opset < 13 else -1), x.rank)
    # Before opset 13, all the axes from `axis` on are flattened and normalized together.
    rows = reshape(x, (*x.shape[:axis], product(x.shape[axis:]))) if node.opset < 13 else x
    if node.operator == "Hardmax":
        places = iota(rows.shape[axis], INT32, rows.rank - 1 - axis)
        result = cast(equal(places, ArgExtreme("max", axis, INT32)(rows)), x.dtype)
    else:
        result = (Softmax if node.operator == "Softmax" else LogSoftmax)(axis)(rows)
    return reshape(result, x.shape)


@operator("BatchNormalization")
def _batch_normalization(node: OnnxNode) -> list[Value]:
    x, (scale, offset, mean, variance) = node.input(0), map(node.input, range(1, 5))
    epsilon, momentum = node.real("epsilon", 1e-5), node.real("momentum", 0.9)
    training = node.flag("training_mode")
    if node.opset < 14 and any(map(node.wants, range(1, 5))):
        raise UnsupportedError("training is supported from opset 14")
    require(x.rank, "it needs an axis")
    # With spatial=0 there are statistics for each element, instead of for each channel.
    flat = not node.flag("spatial", True) or x.rank == 1
    rows = reshape(x, (x.shape[0], product(x.shape[1:]))) if flat else x
    running = []
    if training:
        current = [reshape(m, [-1]) for m in moments(widen(rows), (0, *range(2, rows.rank)))]
        running = [
            old * momentum + cast(new, old.dtype) * (1 - momentum)
            for old, new in zip((mean, variance), current, strict=True)
        ]
        mean, variance = current
    vectors = (reshape(v, [v.type.size]) for v in (scale, offset, mean, variance))
    return [reshape(BatchNormalize(1, epsilon)(rows, *vectors), x.shape), *running]


@operator("InstanceNormalization")
def _instance_normalization(node: OnnxNode) -> Value:
    x = node.input(0)
    if image := _group_norm_input(x):
        normal = group_normalized(node, widen(image), int(x.shape[1]))
        return reshape(cast(normal, x.dtype), x.shape)
    normal = LayerNorm(tuple(range(2, x.rank)), node.real("epsilon", 1e-5))(widen(x))
    scale, bias = (reshape(node.input(n), (-1, *[1] * (x.rank - 2))) for n in (1, 2))
    return cast(scaled(normal, scale, bias), x.dtype)


def _group_norm_input(x: Value) -> Value | None:
    """The image that `x` was reshaped from, if this is PyTorch's export of group norm.

    PyTorch reshapes to `[batch, groups, rest]` and applies InstanceNormalization. Normalizing the
    original image instead keeps the channel axis visible to the layout pass.
    """
    made = x.made_by(Reshape)
    if not made or x.rank != 3 or (image := made[1][0]).rank < 3 or image.shape[0] != x.shape[0]:
        return None
    groups, channels = x.shape[1], image.shape[1]
    is_whole = isinstance(groups, int) and groups > 0 and channels % groups == 0
    return image if is_whole and image.type.quantization is None else None


def group_normalized(node: OnnxNode, x: Value, groups: int) -> Value:
    """Group normalization of a channels-first `x`. Inputs 1 and 2 are the scale and bias.

    They have an entry for each channel, or in opset 18 for each group.
    """
    normal = normalized_groups(x, groups, node.real("epsilon", 1e-5))

    def by_channel(entries: Value) -> Value:
        per_channel = broadcast_to(reshape(entries, (groups, -1)), (groups, x.shape[1] // groups))
        return reshape(per_channel, (x.shape[1], *[1] * (x.rank - 2)))

    return scaled(normal, by_channel(node.input(1)), by_channel(node.input(2)))


@operator("GroupNormalization")
def _group_normalization(node: OnnxNode) -> Value:
    x = node.input(0)
    return cast(
        group_normalized(node, _in_stash_type(node, x), node.integer("num_groups")), x.dtype
    )


def _in_stash_type(node: OnnxNode, x: Value) -> Value:
    """`x` in the precision that stash_type asks for the statistics, and at least in float32."""
    return cast(x, FLOAT64) if node.dtype("stash_type", FLOAT32) == FLOAT64 else widen(x)


def _trailing_axes(node: OnnxNode, x: Value) -> tuple[int, ...]:
    return tuple(range(check_axis(node.integer("axis", -1), x.rank), x.rank))


@operator("LayerNormalization")
def _layer_normalization(node: OnnxNode) -> list[Value]:
    x, epsilon = node.input(0), node.real("epsilon", 1e-5)
    wide, axes = _in_stash_type(node, x), _trailing_axes(node, x)
    results = [
        cast(scaled(LayerNorm(axes, epsilon)(wide), node.input(1), node.optional(2)), x.dtype)
    ]
    if node.output_count > 1:
        mean, variance = moments(wide, axes)
        inverse = inverse_deviation(variance, epsilon)
        results += [cast(v, node.dtype("stash_type", FLOAT32)) for v in (mean, inverse)]
    return results


# ONNX Runtime's optimizer writes SimplifiedLayerNormalization into the default domain.
@operator("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_normalization(node: OnnxNode) -> list[Value]:
    x, scale = node.input(0), node.input(1)
    op = RmsNormalize(_trailing_axes(node, x), node.real("epsilon", 1e-5))
    wide = _in_stash_type(node, x)
    results = [cast(scaled(op(wide), scale, None), scale.dtype)]
    if node.wants(1):
        inverse = inverse_deviation(reduce("mean", wide * wide, op.axes), op.epsilon)
        results.append(cast(inverse, node.dtype("stash_type", FLOAT32)))
    return results


@operator("MeanVarianceNormalization")
def _mean_variance_normalization(node: OnnxNode) -> Value:
    x = node.input(0)
    # Before opset 9 this was an experimental operator, with two flags in place of `axes`.
    usual = (0, 1, 2, 3) if node.opset < 9 and node.flag("across_channels") else (0, 2, 3)
    wide, axes = widen(x), sorted_axes(node.integers("axes", usual) or None, x.rank)
    mean, variance = moments(wide, axes)
    if node.opset < 9 and not node.flag("normalize_variance", True):
        return cast(wide - mean, x.dtype)
    deviation = unary("sqrt", variance) + node.real("epsilon", 1e-9)
    return cast((wide - mean) * (1 / deviation), x.dtype)


@operator("LpNormalization")
def _lp_normalization(node: OnnxNode) -> Value:
    x = node.input(0)
    wide, axes = widen(x), (check_axis(node.integer("axis", -1), x.rank),)
    # Dividing by the largest element first keeps the sum of squares in range.
    largest = reduce("max", unary("abs", wide), axes)
    wide /= where(largest > 0, largest, 1)
    length = norm(wide, node.integer("p", 2), axes)
    return cast(wide * where(equal(length, 0), 0, 1 / length), x.dtype)


@operator("LRN")
def _local_response_normalization(node: OnnxNode) -> Value:
    size = node.integer("size")
    require(size > 0, f"the size {size} is not positive")
    bias, alpha, beta = node.real("bias", 1), node.real("alpha", 1e-4), node.real("beta", 0.75)
    op = LocalResponseNormalize((1,), (size - 1) // 2, size // 2, bias, alpha / size, beta)
    return op(node.input(0))
