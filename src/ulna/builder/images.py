"""Layers over images, or over any number of spatial axes, with channels first or last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias, Unpack

from ulna.builder.core import Core, LayerOptions, layer
from ulna.builder.operands import (
    Layout,
    Tensor,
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

Steps: TypeAlias = int | Sequence[int]
Padding: TypeAlias = Literal["valid", "same"] | int | Sequence[int | Sequence[int]]


def _pairs(padding: Padding, count: int) -> Pads:
    """`padding` as a number before and after each axis."""
    require(not isinstance(padding, str) or padding == "valid", f"{padding!r} is no padding")
    sides = 0 if isinstance(padding, str) else padding
    each = [sides] * count if isinstance(sides, int) else sides
    require(len(each) == count, f"the padding needs an entry for each of {count} axes")
    return tuple((a, b) for a, b in (per_axis(pair, 2, "padding of an axis") for pair in each))


def _geometry(
    x: Value, kernel: Shape, strides: Steps, padding: Padding, dilations: Steps
) -> tuple[tuple[int, ...], Pads, tuple[int, ...]]:
    count = x.rank - 2
    require(0 < count == len(kernel), f"a window of {list(kernel)} does not fit {x.type}")
    steps, gaps = per_axis(strides, count, "strides"), per_axis(dilations, count, "dilations")
    if isinstance(padding, str) and padding == "same":
        return steps, same_pads(x.shape[1:-1], kernel, steps, gaps), gaps
    return steps, _pairs(padding, count), gaps


def tensorflow_resize(
    axes: tuple[int, ...], sizes: Shape, method: Method, align_corners: bool, half_pixel: bool
) -> Resize:
    require(not (align_corners and half_pixel), "align_corners excludes half_pixel")
    if align_corners:
        return Resize(axes, sizes, method, "align_corners", "round_prefer_ceil")
    centred: Convention = "tf_half_pixel_for_nn" if method == "nearest" else "half_pixel"
    return Resize(axes, sizes, method, centred if half_pixel else "asymmetric")


class Images(Core):
    @layer
    def conv(
        self,
        x: Value,
        weights: Tensor,
        bias: Tensor | None = None,
        *,
        strides: Steps = 1,
        padding: Padding = "valid",
        dilations: Steps = 1,
        groups: int = 1,
        layout: Layout = "NHWC",
        **_: Unpack[LayerOptions],
    ) -> Value:
        """Weights are laid out as the image is: `[outputs, *kernel, inputs / groups]` in NHWC,
        and `[outputs, inputs / groups, *kernel]` in NCHW.
        """
        w = to_channels_last(operand(weights, x), layout)

        def compute(image: Value) -> Value:
            geometry = _geometry(image, w.shape[1:-1], strides, padding, dilations)
            return Conv(*geometry, groups)(image, w, *bias_operand(bias, x, w))

        return in_layout(layout, x, compute)

    @layer
    def depthwise_conv(
        self,
        x: Value,
        weights: Tensor,
        bias: Tensor | None = None,
        *,
        strides: Steps = 1,
        padding: Padding = "valid",
        dilations: Steps = 1,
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
        weights: Tensor,
        bias: Tensor | None = None,
        *,
        strides: Steps = 1,
        padding: Padding = "valid",
        dilations: Steps = 1,
        groups: int = 1,
        size: Sequence[Dim] | None = None,
        layout: Layout = "NHWC",
        **_: Unpack[LayerOptions],
    ) -> Value:
        """Weights are as `conv`'s. Padding is cut from the result, which `size` cuts or extends
        at the end of each axis.
        """
        w = to_channels_last(operand(weights, x), layout)

        def compute(image: Value) -> Value:
            same = isinstance(padding, str) and padding == "same"
            kernel, given = w.shape[1:-1], image.shape[1:-1]
            steps, pads, gaps = _geometry(image, kernel, strides, 0 if same else padding, dilations)
            wanted = None if size is None else as_dims(size)
            require(len(wanted or given) == len(given), f"the size {size} has another rank")
            if same:
                wanted = wanted or tuple(n * step for n, step in zip(given, steps, strict=True))
                pads = same_pads(wanted, kernel, steps, gaps)
            if wanted:
                pads = tuple(
                    (before, (n - 1) * step + (taps - 1) * gap + 1 - before - length)
                    for (before, _), n, taps, step, gap, length in zip(
                        pads, given, kernel, steps, gaps, wanted, strict=True
                    )
                )
            return ConvTranspose(steps, pads, gaps, groups)(image, w, *bias_operand(bias, x, w))

        return in_layout(layout, x, compute)

    @layer
    def pool(
        self,
        function: Literal["max", "average", "l2"],
        x: Value,
        window: Steps | None = None,
        *,
        strides: Steps | None = None,
        padding: Padding = "valid",
        dilations: Steps = 1,
        counts_padding: bool = False,
        rounds_up: bool = False,
        layout: Layout = "NHWC",
        **_: Unpack[LayerOptions],
    ) -> Value:
        """By default the window is the whole image, and the strides are the window's size."""

        def compute(image: Value) -> Value:
            taps = None if window is None else per_axis(window, image.rank - 2, "window")
            kernel, steps = taps or image.shape[1:-1], (taps or 1) if strides is None else strides
            geometry = _geometry(image, kernel, steps, padding, dilations)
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
        """By "nearest", "linear" or "cubic". The two flags mean what they do in TensorFlow."""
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
        pairs = _pairs(crops, len(blocks))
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
        pairs = _pairs(padding, len(blocks))
        return in_layout(layout, x, lambda image: rearrange.space_to_batch(image, blocks, pairs))

    @layer
    def detection_post_process(
        self,
        encodings: Value,
        scores: Value,
        anchors: Tensor,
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
        """An SSD's boxes, classes, scores and count. See `ulna.ops.detection`."""
        thresholds = score_threshold, iou_threshold
        limits = classes_per_detection, detections_per_class
        op = DetectionPostProcess(max_detections, classes, *thresholds, scales, *limits, regular)
        return op.apply([encodings, scores, operand(anchors, encodings)]).outputs
