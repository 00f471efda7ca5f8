"""Softmax and the normalization layers."""

from __future__ import annotations

from typing import Unpack

from ulna.builder.core import BuilderBase, LayerOptions, layer
from ulna.builder.operands import Layout, TensorLike, channel_axis, in_layout, operand, spatial_axes
from ulna.ir.conditions import require
from ulna.ir.nodes import Value
from ulna.ops import normalization
from ulna.ops.movement import check_axis, reshape


def _scale_and_shift(
    x: Value, scale: TensorLike | None, offset: TensorLike | None, axis: int
) -> Value:
    """`x * scale + offset`. Each of the two may be None, a number, or a vector along `axis`."""
    column = (-1,) + (1,) * (x.rank - 1 - axis)
    if scale is not None:
        x *= reshape(operand(scale, x), column)
    return x if offset is None else x + reshape(operand(offset, x), column)


class Normalization(BuilderBase):
    @layer
    def softmax(
        self, x: Value, axis: int = -1, beta: float = 1.0, **_: Unpack[LayerOptions]
    ) -> Value:
        return normalization.Softmax(check_axis(axis, x.rank), beta)(x)

    @layer
    def log_softmax(
        self, x: Value, axis: int = -1, beta: float = 1.0, **_: Unpack[LayerOptions]
    ) -> Value:
        return normalization.LogSoftmax(check_axis(axis, x.rank), beta)(x)

    @layer
    def batch_norm(
        self,
        x: Value,
        scale: TensorLike,
        offset: TensorLike,
        mean: TensorLike,
        variance: TensorLike,
        *,
        epsilon: float = 1e-5,
        layout: Layout = "NHWC",
        **_: Unpack[LayerOptions],
    ) -> Value:
        op = normalization.BatchNormalize(channel_axis(x, layout), epsilon)
        return op(x, *(operand(vector, x) for vector in (scale, offset, mean, variance)))

    @layer
    def instance_norm(
        self,
        x: Value,
        scale: TensorLike | None = None,
        offset: TensorLike | None = None,
        *,
        epsilon: float = 1e-5,
        layout: Layout = "NHWC",
        **_: Unpack[LayerOptions],
    ) -> Value:
        """Normalize each channel of each image to zero mean and unit variance."""
        standard = normalization.LayerNorm(spatial_axes(x, layout), epsilon)(x)
        return _scale_and_shift(standard, scale, offset, channel_axis(x, layout))

    @layer
    def layer_norm(
        self,
        x: Value,
        scale: TensorLike | None = None,
        offset: TensorLike | None = None,
        *,
        epsilon: float = 1e-5,
        **_: Unpack[LayerOptions],
    ) -> Value:
        """Normalize the last axis to zero mean and unit variance."""
        axis = check_axis(-1, x.rank)
        return _scale_and_shift(normalization.LayerNorm((axis,), epsilon)(x), scale, offset, axis)

    @layer
    def l2_norm(
        self, x: Value, axis: int = -1, epsilon: float = 1e-12, **_: Unpack[LayerOptions]
    ) -> Value:
        """`x / sqrt(max(sum(x^2), epsilon))` along `axis`."""
        return normalization.L2Normalize((check_axis(axis, x.rank),), epsilon)(x)

    @layer
    def local_response_norm(
        self,
        x: Value,
        radius: int,
        *,
        alpha: float = 1.0,
        beta: float = 0.5,
        bias: float = 1.0,
        within_channels: bool = False,
        layout: Layout = "NHWC",
        **_: Unpack[LayerOptions],
    ) -> Value:
        """`x / (bias + alpha * sum(x^2)) ^ beta`.

        The sum is over the channels within `radius`, or with `within_channels`, over the pixels
        within `radius` in the same channel.
        """
        require(x.rank > 2 or not within_channels, "the input needs a spatial axis")
        axes = tuple(range(1, x.rank - 1)) if within_channels else (x.rank - 1,)
        op = normalization.LocalResponseNormalize(axes, radius, radius, bias, alpha, beta)
        return in_layout(layout, x, op)
