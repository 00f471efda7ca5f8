"""What Arm NN's layers over images compute."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ulna.builder.operands import channels_first, spatial_axes
from ulna.errors import UnsupportedError
from ulna.formats.armnn.layers.site import Meaning, Site
from ulna.formats.armnn.tensors import array_of, present, quantization_of
from ulna.ir.conditions import require
from ulna.ir.dims import ceil_div
from ulna.ir.nodes import Value, constant
from ulna.ops.movement import narrow, pad, reshape, transposed


def pairs(numbers: Sequence[int]) -> list[tuple[int, int]]:
    require(len(numbers) % 2 == 0, f"{list(numbers)} is not a list of pairs")
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def _geometry(site: Site, count: int) -> dict[str, Any]:
    steps = {"strides": site.along("stride", count), "padding": site.pads(count)}
    if "dilation_x" in site.d.fields:
        steps["dilations"] = site.along("dilation", count)
    return {**steps, "layout": site.d.data_layout}


def _convolution(site: Site) -> Value:
    return site.builder.conv(*site.weighted(), **_geometry(site, 2))


def _convolution_3d(site: Site) -> Value:
    """The weights are `[depth, height, width, inputs, outputs]` in either layout."""
    x, weights, bias = site.weighted()
    order = (4, 3, 0, 1, 2) if channels_first(site.d.data_layout) else (4, 0, 1, 2, 3)
    return site.builder.conv(x, transposed(weights, order), bias, **_geometry(site, 3))


def _depthwise(site: Site) -> Value:
    geometry = _geometry(site, 2)
    if site.features.weights_layout_scheme:
        return site.builder.depthwise_conv(*site.weighted(), **geometry)
    if site.table.weights is None:
        x, weights, bias = site.weighted()
        weights = transposed(weights, (2, 3, 1, 0))
        weights = reshape(weights, (1, *weights.shape[:2], -1))
        return site.builder.depthwise_conv(x, weights, bias, **geometry)
    # Old weights have a scale for each output channel, though no one axis counts those.
    array = array_of(site.table.weights)
    require(array.ndim == 4, "the weights need four axes")
    multiplier, inputs, height, width = array.shape
    array = array.transpose(2, 3, 1, 0).reshape(1, height, width, inputs * multiplier)
    quantization = quantization_of(present(site.table.weights.info, "a type"), axis=3)
    bias = site.held("biases") if site.d.bias_enabled else None
    weights = constant(array, quantization=quantization)
    return site.builder.depthwise_conv(site.x, weights, bias, **geometry)


def _transpose_convolution(site: Site) -> Value:
    """The file has no field for the descriptor's output shape, but the output slot has it."""
    x, weights, bias = site.weighted()
    shape, layout, size = site.shape, site.d.data_layout, None
    if shape and len(shape) == x.rank:
        size = [shape[axis] for axis in spatial_axes(x, layout)]
    return site.builder.conv_transpose(x, weights, bias, size=size, **_geometry(site, 2))


def _pooling(site: Site, count: int) -> Value:
    d, x, geometry = site.d, site.x, _geometry(site, count)
    window, axes = site.along("pool", count), spatial_axes(x, d.data_layout)
    require(len(axes) == count, f"it needs {count + 2} axes")
    if not any(geometry["strides"]):
        # No strides ask for one window.
        return site.builder.pool(d.pool_type.lower(), x, layout=d.data_layout)
    result = site.builder.pool(
        d.pool_type.lower(),
        x,
        window,
        counts_padding=d.padding_method == "IgnoreValue",
        rounds_up=d.output_shape_rounding == "Ceiling",
        **geometry,
    )
    # Windows that hold only padding give zero, but the last is dropped if it starts in it.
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


def _resize(site: Site) -> Value:
    d = site.d
    return site.builder.resize(
        site.x,
        (d.target_height, d.target_width),
        "nearest" if getattr(d, "method", None) == "NearestNeighbor" else "linear",
        align_corners=d.align_corners,
        half_pixel=d.half_pixel_centers,
        layout=d.data_layout,
    )


def _normalization(site: Site) -> Value:
    d = site.d
    if d.norm_method_type == "LocalContrast":
        raise UnsupportedError("Arm NN defines no meaning for LocalContrast")
    return site.builder.local_response_norm(
        site.x,
        d.norm_size // 2,
        alpha=d.alpha,
        beta=d.beta,
        bias=d.k,
        within_channels=d.norm_channel_type == "Within",
        layout=d.data_layout,
    )


def _batch_normalization(site: Site) -> Value:
    vectors = map(site.held, ("gamma", "beta", "mean", "variance"))
    return site.builder.batch_norm(site.x, *vectors, epsilon=site.d.eps, layout=site.d.data_layout)


def _instance_normalization(site: Site) -> Value:
    d = site.d
    return site.builder.instance_norm(site.x, d.gamma, d.beta, epsilon=d.eps, layout=d.data_layout)


def _detection(site: Site) -> Sequence[Value]:
    d, (encodings, scores) = site.d, site.operands(2)
    return site.builder.detection_post_process(
        encodings,
        scores,
        site.held("anchors"),
        classes=d.num_classes,
        max_detections=d.max_detections,
        score_threshold=d.nms_score_threshold,
        iou_threshold=d.nms_iou_threshold,
        scales=(d.scale_y, d.scale_x, d.scale_h, d.scale_w),
        classes_per_detection=d.max_classes_per_detection,
        detections_per_class=d.detections_per_class,
        regular=d.use_regular_nms,
    )


LAYERS: dict[str, Meaning] = {
    "BatchNormalization": _batch_normalization,
    "BatchToSpaceNd": lambda s: s.builder.batch_to_space(
        s.x, s.d.block_shape, pairs(s.d.crops), layout=s.d.data_layout
    ),
    "Convolution2d": _convolution,
    "Convolution3d": _convolution_3d,
    "DepthToSpace": lambda s: s.builder.depth_to_space(s.x, s.d.block_size, layout=s.d.data_layout),
    "DepthwiseConvolution2d": _depthwise,
    "DetectionPostProcess": _detection,
    "InstanceNormalization": _instance_normalization,
    "Normalization": _normalization,
    "Pooling2d": partial(_pooling, count=2),
    "Pooling3d": partial(_pooling, count=3),
    "Resize": _resize,
    "ResizeBilinear": _resize,
    "SpaceToBatchNd": lambda s: s.builder.space_to_batch(
        s.x, s.d.block_shape, pairs(s.d.pad_list), layout=s.d.data_layout
    ),
    "SpaceToDepth": lambda s: s.builder.space_to_depth(s.x, s.d.block_size, layout=s.d.data_layout),
    "TransposeConvolution2d": _transpose_convolution,
}
