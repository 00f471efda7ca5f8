"""Resize, its forerunner Upsample, and CenterCropPad."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, get_args

import numpy as np

from ulna.formats.onnx.layout import channels_first, channels_last
from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.registry import operator
from ulna.ir import dims
from ulna.ir.conditions import require
from ulna.ir.dims import Dim, Shape
from ulna.ir.nodes import Value
from ulna.ops.movement import check_axis, narrow, pad
from ulna.ops.resize import Convention, Method, Resize, Rounding


@operator("Upsample", "Resize")
def _resize(node: OnnxNode) -> Value:
    x = node.input(0)
    method: Any = node.choice("mode", get_args(Method), "nearest")
    if node.operator == "Upsample" or node.opset < 11:
        return _early_resize(node, x, method)
    axes = _axes(node, x)
    sizes, scales = _targets(node, [x.shape[axis] for axis in axes])
    convention: Any = node.choice(
        "coordinate_transformation_mode", get_args(Convention), "half_pixel"
    )
    rounding: Any = node.choice("nearest_mode", get_args(Rounding), "round_prefer_floor")
    op = Resize(
        *(axes, sizes, method, convention, rounding, scales),
        divides=True,
        cubic_coefficient=node.real("cubic_coeff_a", -0.75),
        antialias=node.flag("antialias"),
        excludes_outside=node.flag("exclude_outside"),
        regions=_regions(node, len(axes)) if convention == "tf_crop_and_resize" else None,
        fill=node.real("extrapolation_value", 0),
    )
    return _applied(op, x)


def _early_resize(node: OnnxNode, x: Value, method: Method) -> Value:
    """Before opset 11 the nearest element is the next one on an axis that shrinks."""
    listed = node.reals("scales") if node.opset < 9 else node.constant(1).ravel().tolist()
    sizes = _scaled(x.shape, listed)
    steps: dict[Rounding, list[int]] = {"ceil": [], "floor": []}
    for axis, scale in enumerate(listed):
        steps["ceil" if scale < 1 else "floor"].append(axis)
    for rounding, axes in steps.items():
        targets, scales = tuple(sizes[a] for a in axes), tuple(listed[a] for a in axes)
        x = _applied(Resize(tuple(axes), targets, method, "asymmetric", rounding, scales, True), x)
    return x


def _axes(node: OnnxNode, x: Value) -> tuple[int, ...]:
    return tuple(check_axis(axis, x.rank) for axis in node.integers("axes", ()) or range(x.rank))


def _is_given(node: OnnxNode, position: int) -> bool:
    """Files write an absent input as an empty tensor too."""
    value = node.optional(position)
    return value is not None and value.type.size != 0


def _targets(node: OnnxNode, extents: Sequence[Dim]) -> tuple[Shape, tuple[float, ...] | None]:
    """The output's sizes, and the scales if they are not simply the ratios of the sizes."""
    policies = {"stretch": None, "not_larger": min, "not_smaller": max}
    policy = node.mapped("keep_aspect_ratio_policy", policies, "stretch")
    require(_is_given(node, 2) != _is_given(node, 3), "it needs either scales or sizes")
    if _is_given(node, 2):
        scales = tuple(node.constant(2).ravel().tolist())
        return _scaled(extents, scales), scales
    sizes = node.sizes(3) if policy is None else tuple(node.constant(3).ravel().tolist())
    require(len(sizes) == len(extents), f"it needs {len(extents)} sizes, not {len(sizes)}")
    if policy is None:
        return sizes, None
    old = dims.static(extents)
    require(all(old), "an empty axis has no aspect ratio")
    scale = policy(int(size) / extent for size, extent in zip(sizes, old, strict=True))
    return tuple(int(extent * scale + 0.5) for extent in old), (scale,) * len(old)


def _scaled(extents: Sequence[Dim], scales: Sequence[float]) -> Shape:
    require(len(scales) == len(extents), f"it needs {len(extents)} scales, not {len(scales)}")
    require(all(0 < scale < 2**31 for scale in scales), f"the scales {scales} are out of range")
    return tuple(map(_scaled_size, extents, scales))


def _scaled_size(extent: Dim, scale: float) -> Dim:
    """The product is rounded to float32 before its floor, so ten times 0.7 is seven."""
    if isinstance(extent, int):
        return extent if scale == 1 else math.floor(np.float32(extent) * np.float32(scale))
    simple = Fraction(scale).limit_denominator(4096)
    ratio = simple if np.float32(simple) == np.float32(scale) else Fraction(scale)
    return extent * ratio.numerator // ratio.denominator


def _regions(node: OnnxNode, count: int) -> tuple[tuple[float, float], ...]:
    ends = node.constant(1).ravel().tolist()
    require(len(ends) == 2 * count, f"the region needs {2 * count} numbers, not {len(ends)}")
    return tuple(zip(ends[:count], ends[count:], strict=True))


def _applied(op: Resize, x: Value) -> Value:
    """`op` on just the axes that it changes, and with the channels last if they are not."""
    kept = [n for n, axis in enumerate(op.axes) if op.changes(n, x.shape[axis])]
    if not kept:
        return x

    def chosen(entries: Sequence[Any] | None) -> Any:
        return tuple(entries[n] for n in kept) if entries else None

    axes = chosen(op.axes)
    op = replace(op, sizes=chosen(op.sizes), scales=chosen(op.scales), regions=chosen(op.regions))
    if min(axes) < 2:
        return replace(op, axes=axes)(x)
    return channels_first(replace(op, axes=tuple(axis - 1 for axis in axes))(channels_last(x)))


@operator("CenterCropPad")
def _center_crop_pad(node: OnnxNode) -> Value:
    x = node.input(0)
    axes, sizes = _axes(node, x), node.sizes(1)
    require(len(sizes) == len(axes), f"it needs {len(axes)} sizes, not {len(sizes)}")
    for axis, size in zip(axes, sizes, strict=True):
        lacking, spare = (dims.maximum(sign * (size - x.shape[axis]), 0) for sign in (1, -1))
        margins = (lacking // 2, lacking - lacking // 2)
        x = pad(x, [margins if n == axis else (0, 0) for n in range(x.rank)])
        x = narrow(x, axis, spare // 2, size)
    return x
