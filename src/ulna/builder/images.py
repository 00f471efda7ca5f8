"""Convolutions, pools and other layers with spatial axes, with channels first or last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias, Unpack

from ulna.builder.core import BuilderBase, LayerOptions, layer
from ulna.builder.operands import (
    Layout,
    TensorLike,
    bias_operand,
    in_layout,
    operand,
    per_axis,
    to_channels_last,
)
from ulna.ir.conditions import require
from ulna.ir.dims import Dim, Shape
from ulna.ir.nodes import Value
from ulna.ops import rearrange
from ulna.ops.contraction import Conv, same_pads
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.detection import DetectionPostProcess
from ulna.ops.movement import Pads, as_dims, transposed
from ulna.ops.pooling import Pool
from ulna.ops.resize import Convention, Method, Resize

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = Literal["valid", "same"] | int | Sequence[int | Sequence[int]]


def _pad_pairs(padding: Padding, count: int) -> Pads:
    """`padding` as a (before, after) pair for each of `count` axes."""
    require(not isinstance(padding, str) or padding == "valid", f"{padding!r} is no padding")
    sides = 0 if isinstance(padding, str) else padding
    each = [sides] * count if isinstance(sides, int) else sides
    require(len(each) == count, f"the padding needs an entry for each of {count} axes")
    return tuple((a, b) for a, b in (per_axis(pair, 2, "padding of an axis") for pair in each))


def _window_geometry(
    x: Value, kernel: Shape, strides: PerAxis, padding: Padding, dilations: PerAxis
) -> tuple[tuple[int, ...], Pads, tuple[int, ...]]:
    """The strides, pads and dilations of a window that slides over the channels-last `x`."""
    count = x.rank - 2
    require(0 < count == len(kernel), f"a window of {list(kernel)} does not fit {x.type}")
    steps, rates = per_axis(strides, count, "strides"), per_axis(dilations, count, "dilations")
    if isinstance(padding, str) and padding == "same":
        return steps, same_pads(x.shape[1:-1], kernel, steps, rates), rates
    return steps, _pad_pairs(padding, count), rates


def tensorflow_resize(
    axes: tuple[int, ...], sizes: Shape, method: Method, align_corners: bool, half_pixel: bool
) -> Resize:
    require(not (align_corners and half_pixel), "align_corners excludes half_pixel")
    if align_corners:
        return Resize(axes, sizes, method, "align_corners", "round_prefer_ceil")
    centred: Convention = "tf_half_pixel_for_nn" if method == "nearest" else "half_pixel"
    return Resize(axes, sizes, method, centred if half_pixel else "asymmetric")


class Images(BuilderBase):
    @layer
    def conv(
        self,
        x: Value,
        weights: TensorLike,
        bias: TensorLike | None = None,
        *,
        strides: PerAxis = 1,
        padding: Padding = "valid",
        dilations: PerAxis = 1,
        groups: int = 1,
        layout: Layout = "NHWC",
        **_: Unpack[LayerOptions],
    ) -> Value:
        """The weights' layout follows `layout`: `[outputs, *kernel, inputs / groups]` for NHWC,
        and `[outputs, inputs / groups, *kernel]` for NCHW.
        """
        w = to_channels_last(operand(weights, x), layout)

        def compute(image: Value) -> Value:
            geometry = _window_geometry(image, w.shape[1:-1], strides, padding, dilations)
            return Conv(*geometry, groups)(image, w, *bias_operand(bias, x, w))

        return in_layout(layout, x, compute)

    @layer
    def depthwise_conv(
        self,
        x: Value,
        weights: TensorLike,
        bias: TensorLike | None = None,
        *,
        strides: PerAxis = 1,
        padding: Padding = "valid",
        dilations: PerAxis = 1,
        layout: Layout = "NHWC",
        **_: Unpack[LayerOptions],
    ) -> Value:
        """Weights are `[1, *kernel, inputs * multiplier]` in either layout."""
        w = operand(weights, x)
        require(w.rank == x.rank and w.shape[0] == 1, "weights must be [1, *kernel, outputs]")
        w = transposed(w, (w.rank - 1, *range(1, w.rank - 1), 0))

        def compute(image: Value) -> Value:
            groups = int(image.shape[-1])
            return self.conv(
                image, w, bias, strides=strides, padding=padding, dilations=dilations, groups=groups
            )

        return in_layout(layout, x, compute)

    @layer
    def conv_transpose(
        self,
        x: Value,
        weights: TensorLike,
        bias: TensorLike | None = None,
        *,
        strides: PerAxis = 1,
        padding: Padding = "valid",
        dilations: PerAxis = 1,
        groups: int = 1,
        size: Sequence[Dim] | None = None,
        layout: Layout = "NHWC",
        **_: Unpack[LayerOptions],
    ) -> Value:
        """The weights have the same layout as in `conv`. `padding` is cropped from the result.

        `size` sets the result's spatial size, by cropping or extending the end of each axis.
        """
        w = to_channels_last(operand(weights, x), layout)

        def compute(image: Value) -> Value:
            same = isinstance(padding, str) and padding == "same"
            kernel, given = w.shape[1:-1], image.shape[1:-1]
            steps, pads, rates = _window_geometry(
                image, kernel, strides, 0 if same else padding, dilations
            )
            wanted = None if size is None else as_dims(size)
            require(len(wanted or given) == len(given), f"the size {size} has another rank")
            if same:
                wanted = wanted or tuple(n * step for n, step in zip(given, steps, strict=True))
                pads = same_pads(wanted, kernel, steps, rates)
            if wanted:
                pads = tuple(
                    (before, (n - 1) * step + (extent - 1) * rate + 1 - before - length)
                    for (before, _), n, extent, step, rate, length in zip(
                        pads, given, kernel, steps, rates, wanted, strict=True
                    )
                )
            return ConvTranspose(steps, pads, rates, groups)(image, w, *bias_operand(bias, x, w))

        return in_layout(layout, x, compute)

    @layer
    def pool(
        self,
        function: Literal["max", "average", "l2"],
        x: Value,
        window: PerAxis | None = None,
        *,
        strides: PerAxis | None = None,
        padding: Padding = "valid",
        dilations: PerAxis = 1,
        counts_padding: bool = False,
        rounds_up: bool = False,
        layout: Layout = "NHWC",
        **_: Unpack[LayerOptions],
    ) -> Value:
        """By default the window is the whole image, and the strides are the window's size.

        `counts_padding` is ONNX's `count_include_pad`, and `rounds_up` is its `ceil_mode`.
        """

        def compute(image: Value) -> Value:
            extent = None if window is None else per_axis(window, image.rank - 2, "window")
            kernel = extent or image.shape[1:-1]
            steps = (extent or 1) if strides is None else strides
            geometry = _window_geometry(image, kernel, steps, padding, dilations)
            return Pool(function, kernel, *geometry, counts_padding, rounds_up)(image)

        return in_layout(layout, x, compute)

    @layer
    def resize(
        self,
        x: Value,
        size: Sequence[Dim],
        method: Method = "linear",
        *,
        align_corners: bool = False,
        half_pixel: bool = False,
        layout: Layout = "NHWC",
        **_: Unpack[LayerOptions],
    ) -> Value:
        """`method` is "nearest", "linear" or "cubic". The two flags are as in TensorFlow."""
        axes = tuple(range(1, x.rank - 1))
        op = tensorflow_resize(axes, as_dims(size), method, align_corners, half_pixel)
        return in_layout(layout, x, op)

    @layer
    def depth_to_space(
        self,
        x: Value,
        block: int,
        *,
        channel_major: bool = False,
        layout: Layout = "NHWC",
        **_: Unpack[LayerOptions],
    ) -> Value:
        """The default is ONNX's DCR mode; `channel_major` selects its CRD mode."""
        return in_layout(layout, x, rearrange.DepthToSpace(block, channel_major))

    @layer
    def space_to_depth(
        self, x: Value, block: int, *, layout: Layout = "NHWC", **_: Unpack[LayerOptions]
    ) -> Value:
        return in_layout(layout, x, rearrange.SpaceToDepth(block))

    @layer
    def batch_to_space(
        self,
        x: Value,
        blocks: Sequence[int],
        crops: Padding = 0,
        *,
        layout: Layout = "NHWC",
        **_: Unpack[LayerOptions],
    ) -> Value:
        pairs = _pad_pairs(crops, len(blocks))
        return in_layout(layout, x, lambda image: rearrange.batch_to_space(image, blocks, pairs))

    @layer
    def space_to_batch(
        self,
        x: Value,
        blocks: Sequence[int],
        padding: Padding = 0,
        *,
        layout: Layout = "NHWC",
        **_: Unpack[LayerOptions],
    ) -> Value:
        pairs = _pad_pairs(padding, len(blocks))
        return in_layout(layout, x, lambda image: rearrange.space_to_batch(image, blocks, pairs))

    @layer
    def detection_post_process(
        self,
        encodings: Value,
        scores: Value,
        anchors: TensorLike,
        *,
        classes: int,
        max_detections: int,
        score_threshold: float = 0.0,
        iou_threshold: float = 0.5,
        scales: tuple[float, float, float, float] = (10.0, 10.0, 5.0, 5.0),
        classes_per_detection: int = 1,
        detections_per_class: int = 100,
        regular: bool = False,
        **_: Unpack[LayerOptions],
    ) -> tuple[Value, ...]:
        """Decode an SSD's boxes and apply non-maximum suppression; per class, if `regular`.

        Returns boxes, classes, scores and their count. `ulna.ops.detection` has the shapes.
        """
        thresholds = score_threshold, iou_threshold
        limits = classes_per_detection, detections_per_class
        op = DetectionPostProcess(max_detections, classes, *thresholds, scales, *limits, regular)
        return op.apply([encodings, scores, operand(anchors, encodings)]).outputs
