"""Reading an image file into 8-bit sRGB."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from ulna.errors import InputError
from ulna.ir.types import UINT8, Array

# TIFF tags, and the values of them that matter here.
_BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339
_WHITE_IS_ZERO, _SIGNED = 0, 2
_MAX_12_BITS, _MAX_16_BITS = 4095, 65535


def read_image(path: Path, white_level: float | None = None) -> tuple[Image.Image, list[str]]:
    """The upright image in RGB, or RGBA if it has transparency, and notes on how it was converted.

    `white_level` is the sample value that means white, for files with more than 8 bits per sample.
    """
    try:
        with Image.open(path) as file:
            frames = getattr(file, "n_frames", 1)
            image, notes = _to_8_bits(file, white_level)
        image, profile_notes = _to_srgb(image)
    except UnidentifiedImageError:
        raise InputError(f"{path} is not an image, audio, .npy or .npz file") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from None
    return image, [f"the first of {frames} frames"] * (frames > 1) + notes + profile_notes


def _to_8_bits(file: ImageFile.ImageFile, white: float | None) -> tuple[Image.Image, list[str]]:
    """Pillow's own conversion clips levels at 255, which turns a deeper image white or black."""
    tags = getattr(file, "tag_v2", {})
    # Only the decoder's arguments tell this, and loading the image discards them.
    is_16_bit_colour = any(f"{mode};16" in str(file.tile[:1]) for mode in ("RGB", "RGBA", "LA"))
    image = ImageOps.exif_transpose(file)
    if is_16_bit_colour:
        return _from_high_bytes(image, white)
    is_signed = _SIGNED in tags.get(_SAMPLE_FORMAT, ())
    if not (image.mode.startswith(("I", "F")) or is_signed):
        return image, []
    levels = np.asarray(image).view(np.int8) if image.mode == "L" else np.asarray(image)
    bits = tags.get(
        _BITS_PER_SAMPLE, [16 if levels.itemsize == 2 or file.format in ("PNG", "PPM") else 32]
    )[0]
    is_unsigned = levels.dtype.kind != "f" and not is_signed
    white = white or _white_level(levels, 2**bits - 1 if is_unsigned and bits <= 16 else None)
    grey = _scaled(levels, white)
    grey = 255 - grey if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else grey
    if (clear := image.info.get("transparency")) is not None:
        grey = np.dstack([grey, np.where(levels == clear, 0, 255).astype(UINT8)])
    return Image.fromarray(grey), [f"levels 0 to {white:g}"]


def _white_level(levels: Array, full_scale: int | None) -> float:
    """The level that means white, if only one is plausible. `full_scale` is the type's largest."""
    low, high = float(levels.min()), float(levels.max())
    if low >= 0:
        if levels.dtype.kind == "f" and high <= 1:
            return 1
        if full_scale == _MAX_12_BITS:
            return full_scale
        if high <= 255 and (levels == np.rint(levels)).all():
            return 255
        # Cameras put 10 or 12 bits in 16. A dark image widened from 8 bits has multiples of 257.
        if full_scale and (high > _MAX_12_BITS or not (levels % 257).any()):
            return full_scale
    raise ValueError(
        f"its levels go from {low:g} to {high:g}, and the file does not say which is white; "
        "give --white-level, or the array as a .npy file"
    )


def _from_high_bytes(image: Image.Image, white: float | None) -> tuple[Image.Image, list[str]]:
    """Of a colour image with 16 bits per sample, Pillow keeps only each sample's high byte."""
    if white in (None, _MAX_16_BITS):
        if white or np.asarray(image)[..., :3].max() > _MAX_12_BITS >> 8:
            return image, []
        problem = f"no level is above {_MAX_12_BITS}, so it would be nearly black"
    else:
        problem = "only the top 8 bits of its colours can be read"
    raise ValueError(
        f"it has 16 bits per colour, and {problem}; save it with 8 bits, or give "
        f"--white-level {_MAX_16_BITS} to take it as it is"
    )


def _scaled(levels: Array, white: float) -> Array:
    fractions = np.nan_to_num(levels.astype(np.float64) / white).clip(0, 1)
    return np.asarray(np.rint(fractions * 255), UINT8)


def _to_srgb(image: Image.Image) -> tuple[Image.Image, list[str]]:
    plain = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if not (data := image.info.get("icc_profile")) or image.mode in ("1", "L", "LA", "LAB"):
        return plain, []
    from PIL import ImageCms

    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(data))
        name = ImageCms.getProfileDescription(profile).strip()
        # Copies of sRGB differ by rounding, which would move some pixels by one level.
        if "sRGB" in name:
            return plain, []
        source, srgb = image if image.mode == "CMYK" else plain, ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(source, profile, srgb, outputMode=plain.mode)
    except (OSError, ImageCms.PyCMSError):
        # Image viewers do the same.
        return plain, ["its unusable colour profile ignored"]
    return converted or plain, [f"converted from {name or 'its colour profile'} to sRGB"]
