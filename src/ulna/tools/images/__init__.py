"""Resizing, laying out and normalizing an image to match a model's input."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ulna.arrays import quantize
from ulna.errors import InputError
from ulna.ir.types import INT8, UINT8, Array, is_float
from ulna.runtime.signature import TensorInfo
from ulna.tools.images.files import read_image

LAYOUTS = ("NHWC", "NCHW", "HWC", "CHW", "NHW", "HW")
MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class Normalization(NamedTuple):
    """The model gets `(pixel - mean) / std` for pixels from 0 to 255, perhaps per channel."""

    mean: Sequence[float] = (0,)
    std: Sequence[float] = (255,)

    def __str__(self) -> str:
        mean, std = (",".join(f"{number:.4g}" for number in part) for part in self)
        return f"(pixel - {mean}) / {std}"


def read_photo(path: Path) -> Image.Image:
    """The image as a viewer shows it: upright, in 8-bit RGB, or RGBA if it has transparency."""
    return read_image(path)[0]


def layout_of(shape: Sequence[int | str]) -> str:
    """The layout that an image input's shape implies, such as "NHWC"."""
    for layout in (layout for layout in LAYOUTS if len(layout) == len(shape)):
        sizes = dict(zip(layout, shape, strict=True))
        sides = (sizes["H"], sizes["W"])
        # Without a channel axis, a dynamic size is more likely a batch or a length than a side.
        fits = sizes["C"] in MODES if "C" in sizes else all(isinstance(n, int) for n in sides)
        if fits and 1 not in sides:
            return layout
    raise InputError(
        f"the shape {list(shape)} is not an image's: expected a height, a width and 1, 3 or 4 "
        "channels; give a .npy file instead"
    )


def photo_as_input(
    photo: Image.Image, info: TensorInfo, normalization: Normalization | None = None
) -> tuple[Array, list[str]]:
    """The array for the input `info`, and a description of each step that made it.

    A dynamic height or width is the photo's own. Without a `normalization`, floats go from 0 to 1,
    int8 gets the pixels minus 128, and other integers get the pixels unchanged.
    """
    layout = layout_of(info.shape)
    own = {"N": 1, "H": photo.height, "W": photo.width, "C": 1}
    sizes = own | {a: n for a, n in zip(layout, info.shape, strict=True) if isinstance(n, int)}
    steps = []
    if photo.mode == "RGBA" and sizes["C"] != 4:
        photo = _on_white(photo)
        steps.append("put on white")
    if sizes["C"] == 1:
        steps.append("made grey")
    if photo.size != (size := (sizes["W"], sizes["H"])):
        steps.append(f"resized from {photo.width}x{photo.height} to {size[0]}x{size[1]}")
    resized = photo.convert(MODES[sizes["C"]]).resize(size, Image.Resampling.BILINEAR)
    pixels, encoding = _encode(np.atleast_3d(np.asarray(resized)), info, normalization)
    pixels = pixels.transpose(2, 0, 1) if layout.endswith("CHW") else pixels
    pixels = pixels if "C" in layout else pixels[..., 0]
    steps.append(f"laid out as {layout}")
    if sizes["N"] != 1:
        steps.append(f"repeated {sizes['N']} times")
    return np.broadcast_to(pixels, [sizes[axis] for axis in layout]).copy(), [*steps, encoding]


def _on_white(photo: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo)


def photo_as_frame(photo: Image.Image, format: str = "rgb") -> tuple[Array, list[str]]:
    """The array for a model that has the option `preprocess`, and the steps that made it."""
    if format not in ("rgb", "bgr"):
        raise InputError(f"an image file gives no {format} frame; give a .npy file instead")
    steps = ["put on white"] if photo.mode == "RGBA" else []
    pixels = np.asarray((_on_white(photo) if steps else photo).convert("RGB"))
    frame = np.ascontiguousarray(pixels[..., :: -1 if format == "bgr" else 1])
    return frame, [*steps, f"as a {photo.width}x{photo.height} frame in {format.upper()}"]


def _encode(
    pixels: Array, info: TensorInfo, normalization: Normalization | None
) -> tuple[Array, str]:
    dtype, quantization = info.dtype, info.quantization
    if normalization is None and dtype == INT8:
        return (pixels ^ 0x80).view(INT8), "int8 pixels less 128"
    if normalization is None and not is_float(dtype) and (dtype == UINT8 or not quantization):
        return pixels.astype(dtype), f"{dtype} pixels as they are"
    normalization = normalization or Normalization()
    for part in normalization:
        if len(part) not in (1, pixels.shape[-1]):
            raise InputError(
                f"expected one mean and std, or one for each of {pixels.shape[-1]} channels; "
                f"got {len(part)}"
            )
    reals = (pixels - np.array(normalization.mean)) / np.array(normalization.std)
    if is_float(dtype):
        return reals.astype(dtype), f"{dtype} {normalization}"
    if quantization is None or quantization.axis is not None:
        raise InputError(f"a mean and std need a float or quantized input; this one is {dtype}")
    return quantize(reals, quantization), f"{normalization} quantized to {dtype}"
