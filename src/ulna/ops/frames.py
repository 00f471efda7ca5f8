"""Resizing a camera frame and converting its colours, in ordinary operators.

Resizing is bilinear, between pixel centres and without antialiasing, as OpenCV's `INTER_LINEAR` is.
It reads only the pixels that it needs, so its time hardly depends on the frame's size.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ulna.frames import Preprocess, Span
from ulna.ir.dims import Dim, symbol
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, INT32, UINT8, TensorType
from ulna.ops.assumptions import Assume
from ulna.ops.elementwise import Clamp, as_value, cast, maximum, minimum
from ulna.ops.indexing import Gather
from ulna.ops.movement import Windows, iota, narrow, pad, reshape
from ulna.ops.quantized import Rescale

# Each matrix's shares of red and blue in luma, and whether it uses all of 0 to 255.
_YUV = {
    "bt601": (0.299, 0.114, False),
    "bt709": (0.2126, 0.0722, False),
    "jpeg": (0.299, 0.114, True),
}
_LUMA = (0.299, 0.587, 0.114)


def frame_type(format: str) -> TensorType:
    # Each plane must have a pair of pixels in a row.
    width = symbol("frame_width", 4 if format == "nv12" else 2)
    if format == "nv12":
        return TensorType((symbol("frame_rows", 3), width), UINT8)
    return TensorType((symbol("frame_height", 1), width, 3), UINT8)


def fitted_pixels(frame: Value, preprocess: Preprocess, channels: int) -> Value:
    """The frame as uint8 `[*preprocess.size, channels]`, in the model's order of colours."""
    assert preprocess.size is not None
    spans = preprocess.spans(frame.shape)
    pairs = list(zip(spans, preprocess.size, strict=True))
    if is_padded := preprocess.fit == "letterbox":
        axes = [_Axis(span, 0, span.length) for span in spans]
    else:
        axes = [_Axis(span, -span.start, side) for span, side in pairs]
    if preprocess.format == "nv12":
        pixels = _from_nv12(frame, axes, preprocess, channels)
    else:
        pixels = _resized(frame, axes)
        if channels == 1:
            shares = _LUMA[:: -1 if preprocess.format == "bgr" else 1]
            first, *others = (narrow(pixels, 2, n, 1) * share for n, share in enumerate(shares))
            pixels = sum(others, first)
    pixels = Rescale("float", UINT8)(pixels, constant(1, FLOAT32))
    if is_padded:
        pads = [(span.start, side - span.length - span.start) for span, side in pairs]
        pixels = pad(pixels, [*pads, (0, 0)], preprocess.fill)
    is_reversed = channels == 3 and preprocess.format not in ("nv12", preprocess.order)
    return pixels[..., ::-1] if is_reversed else pixels


class _Axis(NamedTuple):
    """The `visible` pixels from `first` on, of a `span` of the scaled frame."""

    span: Span
    first: Dim
    visible: Dim

    def positions(self, extent: Dim) -> Value:
        """Where each pixel's centre lies in a plane of `extent` pixels."""
        step = as_value(extent, FLOAT32) / self.span.length
        centres = (iota(self.visible, FLOAT32) + self.first + 0.5) * step - 0.5
        return minimum(maximum(centres, 0), extent - 1)


def _resized(plane: Value, axes: Sequence[_Axis]) -> Value:
    """A uint8 `[height, width, channels]`, resized into float32.

    Two neighbours in a row are gathered together, since they are adjacent in memory.
    """
    height, width, channels = plane.shape
    y, x = axes[0].positions(height), axes[1].positions(width)
    top, bottom, left = _index(y, height), _index(y + 1, height), _index(x, width - 1)
    pairs = Windows(1, 2 * channels, int(channels))(reshape(plane, (height, width * channels)))
    upper, lower = (cast(Gather(0)(pairs, row[:, None], left), FLOAT32) for row in (top, bottom))
    blended = _between(upper, lower, (y - cast(top, FLOAT32))[:, None, None])
    first, second = (narrow(blended, 2, start, channels) for start in (0, channels))
    return _between(first, second, (x - cast(left, FLOAT32))[:, None])


def _index(position: Value, extent: Dim) -> Value:
    """In this form, generated code knows that the index needs no check."""
    return Clamp(0)(minimum(cast(position, INT32), extent - 1))


def _between(a: Value, b: Value, weight: Value) -> Value:
    return a + (b - a) * weight


def _from_nv12(frame: Value, axes: Sequence[_Axis], preprocess: Preprocess, channels: int) -> Value:
    """The planes are resized first, so that only the small image changes its colours."""
    half_height, half_width = frame.shape[0] // 3, frame.shape[1] // 2
    for size, factor in zip(frame.shape, (3, 2), strict=True):
        frame = Assume(-(size % factor), "an NV12 frame's height and width are even")(frame)
    planes = reshape(frame, (3 * half_height, 2 * half_width, 1))
    red, blue, is_full = _YUV[preprocess.yuv]
    luma = _resized(narrow(planes, 0, 0, 2 * half_height), axes)
    luma = luma if is_full else Clamp(0)(luma - 16) * (255 / 219)
    if channels == 1:
        return luma
    pairs = reshape(narrow(planes, 0, 2 * half_height, half_height), (half_height, half_width, 2))
    chroma = _resized(pairs, axes) - 128
    gain, green = 2 if is_full else 2 * 255 / 224, 1 - red - blue
    from_u = (0, -gain * (1 - blue) * blue / green, gain * (1 - blue))
    from_v = (gain * (1 - red), -gain * (1 - red) * red / green, 0)
    step = -1 if preprocess.order == "bgr" else 1
    u, v = (
        narrow(chroma, 2, n, 1) * constant(weights[::step], FLOAT32)
        for n, weights in enumerate((from_u, from_v))
    )
    return luma + u + v
