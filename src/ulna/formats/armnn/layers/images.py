"""The translations of Arm NN's layers on images: convolution, pooling, resizing and the like."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ulna.builder.operands import channels_first, spatial_axes
from ulna.errors import UnsupportedError
from ulna.formats.armnn.layers.context import LayerContext, Translation
from ulna.formats.armnn.tensors import array_of, present, quantization_of
from ulna.ir.conditions import require
from ulna.ir.dims import ceil_div
from ulna.ir.nodes import Value, constant
from ulna.ops.movement import narrow, pad, reshape, transposed


def pairs(numbers: Sequence[int]) -> list[tuple[int, int]]:
    require(len(numbers) % 2 == 0, f"{list(numbers)} is not a list of pairs")
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def _geometry(layer: LayerContext, count: int) -> dict[str, Any]:
    steps = {"strides": layer.along("stride", count), "padding": layer.pads(count)}
    if "dilation_x" in layer.descriptor.fields:
        steps["dilations"] = layer.along("dilation", count)
    return {**steps, "layout": layer.descriptor.data_layout}


def _convolution(layer: LayerContext) -> Value:
    return layer.builder.conv(*layer.weighted(), **_geometry(layer, 2))


def _convolution_3d(layer: LayerContext) -> Value:
    """The weights are `[depth, height, width, inputs, outputs]` in either layout."""
    x, weights, bias = layer.weighted()
    order = (4, 3, 0, 1, 2) if channels_first(layer.descriptor.data_layout) else (4, 0, 1, 2, 3)
    return layer.builder.conv(x, transposed(weights, order), bias, **_geometry(layer, 3))


def _depthwise(layer: LayerContext) -> Value:
    geometry = _geometry(layer, 2)
    if layer.features.weights_layout_scheme:
        return layer.builder.depthwise_conv(*layer.weighted(), **geometry)
    if layer.table.weights is None:
        x, weights, bias = layer.weighted()
        weights = transposed(weights, (2, 3, 1, 0))
        weights = reshape(weights, (1, *weights.shape[:2], -1))
        return layer.builder.depthwise_conv(x, weights, bias, **geometry)
    # In the old layout, the output channels are spread over two axes, yet each has its own scale.
    # So the quantization is attached only after the weights are rearranged.
    array = array_of(layer.table.weights)
    require(array.ndim == 4, "the weights need four axes")
    multiplier, inputs, height, width = array.shape
    array = array.transpose(2, 3, 1, 0).reshape(1, height, width, inputs * multiplier)
    quantization = quantization_of(present(layer.table.weights.info, "a type"), axis=3)
    bias = layer.embedded_tensor("biases") if layer.descriptor.bias_enabled else None
    weights = constant(array, quantization=quantization)
    return layer.builder.depthwise_conv(layer.x, weights, bias, **geometry)


def _transpose_convolution(layer: LayerContext) -> Value:
    """The file does not store the descriptor's output shape, so the output slot's shape is used."""
    x, weights, bias = layer.weighted()
    shape, layout, size = layer.shape, layer.descriptor.data_layout, None
    if shape and len(shape) == x.rank:
        size = [shape[axis] for axis in spatial_axes(x, layout)]
    return layer.builder.conv_transpose(x, weights, bias, size=size, **_geometry(layer, 2))


def _pooling(layer: LayerContext, count: int) -> Value:
    d, x, geometry = layer.descriptor, layer.x, _geometry(layer, count)
    window, axes = layer.along("pool", count), spatial_axes(x, d.data_layout)
    require(len(axes) == count, f"it needs {count + 2} axes")
    if not any(geometry["strides"]):
        # Strides of zero mean global pooling.
        return layer.builder.pool(d.pool_type.lower(), x, layout=d.data_layout)
    result = layer.builder.pool(
        d.pool_type.lower(),
        x,
        window,
        counts_padding=d.padding_method == "IgnoreValue",
        rounds_up=d.output_shape_rounding == "Ceiling",
        **geometry,
    )
    # In Arm NN, a window that holds only padding gives zero, and the last window is dropped if it
    # starts in the padding.
    for axis, taps, stride, (before, after) in zip(
        axes, window, geometry["strides"], geometry["padding"], strict=True
    ):
        if max(before, after) >= taps:
            total = int(result.shape[axis])
            first = min(max((before - taps) // stride + 1, 0), total)
            end = max(min(int(ceil_div(x.shape[axis] + before, stride)), total), first)
            margins = (first, max(total - end - 1, 0))
            inner = narrow(result, axis, first, end - first)
            result = pad(inner, [margins if n == axis else (0, 0) for n in range(x.rank)])
    return result


def _resize(layer: LayerContext) -> Value:
    d = layer.descriptor
    return layer.builder.resize(
        layer.x,
        (d.target_height, d.target_width),
        "nearest" if getattr(d, "method", None) == "NearestNeighbor" else "linear",
        align_corners=d.align_corners,
        half_pixel=d.half_pixel_centers,
        layout=d.data_layout,
    )


def _normalization(layer: LayerContext) -> Value:
    d = layer.descriptor
    if d.norm_method_type == "LocalContrast":
        raise UnsupportedError("Arm NN defines no meaning for LocalContrast")
    return layer.builder.local_response_norm(
        layer.x,
        d.norm_size // 2,
        alpha=d.alpha,
        beta=d.beta,
        bias=d.k,
        within_channels=d.norm_channel_type == "Within",
        layout=d.data_layout,
    )


def _batch_normalization(layer: LayerContext) -> Value:
    vectors = map(layer.embedded_tensor, ("gamma", "beta", "mean", "variance"))
    return layer.builder.batch_norm(
        layer.x, *vectors, epsilon=layer.descriptor.eps, layout=layer.descriptor.data_layout
    )


def _instance_normalization(layer: LayerContext) -> Value:
    d = layer.descriptor
    return layer.builder.instance_norm(
        layer.x, d.gamma, d.beta, epsilon=d.eps, layout=d.data_layout
    )


def _detection(layer: LayerContext) -> Sequence[Value]:
    d, (encodings, scores) = layer.descriptor, layer.operands(2)
    return layer.builder.detection_post_process(
        encodings,
        scores,
        layer.embedded_tensor("anchors"),
        classes=d.num_classes,
        max_detections=d.max_detections,
        score_threshold=d.nms_score_threshold,
        iou_threshold=d.nms_iou_threshold,
        scales=(d.scale_y, d.scale_x, d.scale_h, d.scale_w),
        classes_per_detection=d.max_classes_per_detection,
        detections_per_class=d.detections_per_class,
        regular=d.use_regular_nms,
    )


LAYERS: dict[str, Translation] = {
    "BatchNormalization": _batch_normalization,
    "BatchToSpaceNd": lambda layer: layer.builder.batch_to_space(
        layer.x,
        layer.descriptor.block_shape,
        pairs(layer.descriptor.crops),
        layout=layer.descriptor.data_layout,
    ),
    "Convolution2d": _convolution,
    "Convolution3d": _convolution_3d,
    "DepthToSpace": lambda layer: layer.builder.depth_to_space(
        layer.x, layer.descriptor.block_size, layout=layer.descriptor.data_layout
    ),
    "DepthwiseConvolution2d": _depthwise,
    "DetectionPostProcess": _detection,
    "InstanceNormalization": _instance_normalization,
    "Normalization": _normalization,
    "Pooling2d": partial(_pooling, count=2),
    "Pooling3d": partial(_pooling, count=3),
    "Resize": _resize,
    "ResizeBilinear": _resize,
    "SpaceToBatchNd": lambda layer: layer.builder.space_to_batch(
        layer.x,
        layer.descriptor.block_shape,
        pairs(layer.descriptor.pad_list),
        layout=layer.descriptor.data_layout,
    ),
    "SpaceToDepth": lambda layer: layer.builder.space_to_depth(
        layer.x, layer.descriptor.block_size, layout=layer.descriptor.data_layout
    ),
    "TransposeConvolution2d": _transpose_convolution,
}
