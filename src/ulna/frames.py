"""The `preprocess` option, and the geometry of a camera frame within a model's input."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ulna.errors import InputError
from ulna.ir.dims import Dim, maximum, minimum
from ulna.ir.types import Array

_MeanAndStd = tuple[Sequence[float], Sequence[float]]
_CHOICES = {
    "format": ("rgb", "bgr", "nv12"),
    "fit": ("stretch", "letterbox", "crop"),
    "order": ("rgb", "bgr"),
    "align": ("center", "corner"),
    "yuv": ("bt601", "bt709", "jpeg"),
    "layout": (None, "NHWC", "NCHW", "HWC", "CHW"),
}


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """How a uint8 frame of any size becomes a model's image input.

    format: the frame's. "rgb" and "bgr" are [height, width, 3]; "nv12" is [height * 3/2, width].
    fit: "stretch" the frame, "letterbox" it to fit inside the input, or "crop" it to cover that.
    mean, std: the model gets `(pixel - mean) / std`, for pixels from 0 to 255, or to 1 if `std` is
        below 1. Each is a number, or one for each of the model's channels, in its order.
    order: that of the model's channels.
    align: whether a letterboxed or cropped frame is at the "center", or in the top left "corner".
    fill: the grey level round a letterboxed frame.
    crop_fraction: the part of the frame's tighter side that a crop keeps.
    yuv: the colour matrix of an NV12 frame. "jpeg" is BT.601 with the full range.
    input, layout, size: the input's name, its layout, and its height and width, where the model
        leaves them in doubt.
    """

    format: str = "rgb"
    fit: str = "stretch"
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    order: str = "rgb"
    align: str = "center"
    fill: int = 114
    crop_fraction: float = 1.0
    yuv: str = "bt601"
    input: str | None = None
    layout: str | None = None
    size: Sequence[int] | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            is_known = isinstance(value, str | None) and value in choices
            self._check(name, is_known, f"one of {[*filter(None, choices)]}")
        for name in ("mean", "std"):
            if getattr(self, name) is not None:
                numbers = _numbers(getattr(self, name), Real)
                is_valid = len(numbers) in (1, 3) and all(map(math.isfinite, numbers))
                self._check(name, is_valid, "a number, or one for each channel")
                self._check(name, name == "mean" or min(numbers) > 0, "numbers above 0")
                self._set(name, tuple(map(float, numbers)))
        if self.size is not None:
            sides = _numbers(self.size, Integral)
            self._check("size", len(sides) == 2 and min(sides) > 0, "a height and a width")
            self._set("size", tuple(map(int, sides)))
        self._check("fill", isinstance(self.fill, Integral) and 0 <= self.fill <= 255, "0 to 255")
        is_fraction = isinstance(self.crop_fraction, Real) and 0.01 <= self.crop_fraction <= 1
        self._check("crop_fraction", is_fraction, "0.01 to 1")
        self._check("crop_fraction", self.crop_fraction == 1 or self.fit == "crop", 'fit="crop"')
        self._check("input", isinstance(self.input, str | None), "a name")
        self._set("fill", int(self.fill))
        self._set("crop_fraction", float(self.crop_fraction))

    def _check(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            given = getattr(self, name)
            raise InputError(f"preprocess: {name}: expected {expected}, but got {given!r}")

    def _set(self, name: str, value: object) -> None:
        """Keep plain numbers and tuples, whose text is a cache key."""
        object.__setattr__(self, name, value)

    @staticmethod
    def of(given: Preprocess | Mapping[str, Any]) -> Preprocess:
        if isinstance(given, Preprocess):
            return given
        known = [field.name for field in dataclasses.fields(Preprocess)]
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"preprocess: expected keys from {known}, but got {unknown}")
        return Preprocess(**given)

    def frame_size(self, shape: Sequence[Dim]) -> tuple[Dim, Dim]:
        """The height and width of a frame whose array has this shape."""
        return shape[0] // 3 * 2 if self.format == "nv12" else shape[0], shape[1]

    def spans(self, shape: Sequence[Dim]) -> tuple[Span, Span]:
        """Where the rows and the columns of a frame of this shape go. `size` must be set."""
        assert self.size is not None
        height, width = frame = self.frame_size(shape)
        scaled: Sequence[Dim] = self.size
        if self.fit != "stretch":
            rows, columns = (round(side / self.crop_fraction) for side in self.size)
            bound = minimum if self.fit == "letterbox" else maximum
            scaled = (
                bound(rows, maximum(1, (height * columns + width // 2) // width)),
                bound(columns, maximum(1, (width * rows + height // 2) // height)),
            )
        vertical, horizontal = (
            Span(extent, length, self._start(length, side))
            for extent, length, side in zip(frame, scaled, self.size, strict=True)
        )
        return vertical, horizontal

    def _start(self, length: Dim, side: int) -> Dim:
        if self.align == "corner":
            return 0
        return -((length - side) // 2) if self.fit == "crop" else (side - length) // 2


def _numbers(given: Any, kind: type) -> list[Any]:
    """The numbers in `given`, or none if it holds anything else."""
    given = given.tolist() if isinstance(given, np.ndarray) else given
    numbers = list(given) if isinstance(given, list | tuple) else [given]
    return numbers if all(isinstance(number, kind) for number in numbers) else []


def pixel_normalization(
    mean: Sequence[float] | None, std: Sequence[float] | None, stored: _MeanAndStd | None
) -> _MeanAndStd:
    """A user's mean and std, for pixels from 0 to 255. What is not given is as the model stores."""
    other_mean, other_std = stored or ((0,), (1,))
    if std and max(std) < 1:
        if mean and max(mean) > 1:
            raise InputError("a std below 1 is for pixels from 0 to 1, but the mean is above 1")
        # torchvision's convention: the mean and std apply to pixels from 0 to 1.
        return [255 * n for n in mean] if mean else other_mean, [255 * n for n in std]
    if mean and not std and 0 < max(mean) < 1:
        raise InputError("a mean below 1 is for pixels from 0 to 1, and needs a std as well")
    return mean or other_mean, std or other_std


class Span(NamedTuple):
    """On one axis, a frame's `extent` pixels become `length` pixels of the input, from `start`."""

    extent: Dim
    length: Dim
    start: Dim


class FrameMapping(NamedTuple):
    """Maps a model's coordinates back to the frame: `(point - offset) * scale`.

    Every pair here is x and then y, and sizes are in pixels.
    """

    offset: tuple[int, int]
    scale: tuple[float, float]
    input_size: tuple[int, int]
    frame_size: tuple[int, int]

    @staticmethod
    def of(preprocess: Preprocess, frame: Array | Sequence[int]) -> FrameMapping:
        shape = _numbers(getattr(frame, "shape", frame), Integral)
        if len(shape) not in (2, 3) or min(preprocess.frame_size(shape)) < 1:
            raise InputError("expected a frame, or the shape of its array")
        assert preprocess.size is not None
        y, x = preprocess.spans([*map(int, shape)])
        return FrameMapping(
            (int(x.start), int(y.start)),
            (int(x.extent) / int(x.length), int(y.extent) / int(y.length)),
            (preprocess.size[1], preprocess.size[0]),
            (int(x.extent), int(y.extent)),
        )

    def points(self, points: ArrayLike, normalized: bool = False) -> Array:
        """The frame's pixels for `[..., 2]` points: the input's pixels, or fractions of it."""
        given = _with_last_axis(points, 2) * (self.input_size if normalized else (1, 1))
        return np.asarray((given - self.offset) * self.scale, np.float32)

    def boxes(self, boxes: ArrayLike, normalized: bool = False) -> Array:
        """As `points`, for `[..., 4]` as left, top, right and bottom. They are cut to the frame."""
        given = _with_last_axis(boxes, 4)
        corners = self.points(given.reshape(-1, 2), normalized)
        return np.clip(corners, 0, np.array(self.frame_size, np.float32)).reshape(given.shape)


def _with_last_axis(given: ArrayLike, size: int) -> Array:
    array = np.asarray(given, np.float64)
    array = array.reshape(0, size) if array.shape == (0,) else array
    if array.shape[-1:] != (size,):
        raise InputError(f"expected {size} coordinates on the last axis, but got {array.shape}")
    return array
