import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.support.command import save_identity
from ulna import InputError, Quantization
from ulna.runtime.signature import TensorInfo
from ulna.tools.images import Normalization, photo_as_input
from ulna.tools.images.files import read_image

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
COLOUR = np.stack([GREY, 255 - GREY, GREY // 2], -1)


def encoded(photo, shape, dtype="uint8", quantization=None, normalization=None):
    info = TensorInfo("x", shape, np.dtype(dtype), quantization)
    return photo_as_input(photo, info, normalization)[0]


def as_seen(image, path, **options):
    image.save(path, **options)
    return encoded(read_image(path)[0], ("height", "width", 3))


@pytest.mark.parametrize(
    ("array", "path"),
    [
        (GREY, "grey.png"),
        (GREY.astype(np.uint16) * 257, "deep.png"),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), "deep.tiff"),
        (np.float32(GREY / 255), "float.tiff"),
        (np.float32(GREY), "levels.tiff"),
        (np.int32(GREY), "int32.tiff"),
        (np.uint16(GREY), "shallow.png"),
        (np.uint16(GREY), "shallow.tiff"),
        (np.int32(GREY) * 257, "deep.pgm"),
    ],
)
def test_grey_of_any_depth_reads_the_same(array, path):
    assert np.array_equal(as_seen(Image.fromarray(array), path), np.stack([GREY] * 3, -1))


def test_a_dark_image_that_was_widened_from_8_bits_stays_dark():
    seen = as_seen(Image.fromarray(np.uint16(GREY // 20) * 257), "dark.png")
    assert np.array_equal(seen[..., 0], GREY // 20)


def test_a_file_may_say_which_level_is_white():
    levels = np.rint(GREY / 255 * 1023).astype(">u2")
    Path("a.pgm").write_bytes(b"P5 6 4 1023\n" + levels.tobytes())
    assert np.array_equal(np.asarray(read_image("a.pgm")[0])[..., 0], GREY)
    white_is_zero = Image.fromarray(np.uint16(255 - GREY) * 257)
    assert np.array_equal(as_seen(white_is_zero, "a.tiff", tiffinfo={262: 0})[..., 0], GREY)


@pytest.mark.parametrize(
    ("levels", "white", "path"),
    [
        (np.uint16(GREY) * 16, 4080, "12-bit.png"),
        (np.uint16(GREY) * 4, 1020, "10-bit.tiff"),
        (np.int32(GREY) * 257, 65535, "int32.tiff"),
        (np.float32(GREY) / 16, 255 / 16, "float.tiff"),
        (np.where(GREY, np.int32(GREY), -9), 255, "signed.tiff"),
        (np.where(GREY, np.float32(GREY), np.nan), 255, "no-data.tiff"),
    ],
)
def test_unclear_levels_need_a_white_level(ulna_command, levels, white, path):
    Image.fromarray(levels).save(path)
    command = ("run", save_identity("m.onnx", [1, 4, 6, 1], "uint8"), path, "-o", "y.npz")
    assert "give --white-level" in ulna_command(*command, status=2).err
    ulna_command(*command, "--white-level", white)
    assert np.array_equal(np.load("y.npz")["y"][0, ..., 0], GREY)


def save_16_bit_colour(levels):
    """Pillow cannot write these."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
    header = struct.pack(">IIBBBBB", 6, 4, 16, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(f">I{len(x)}sI", len(x) - 4, x, zlib.crc32(x)) for x in chunks)
    Path("deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return "deep.png"


def test_16_bit_colour_must_use_its_high_bits():
    assert np.array_equal(read_image(save_16_bit_colour(np.uint16(COLOUR) * 257))[0], COLOUR)
    with pytest.raises(InputError, match="nearly black"):
        read_image(save_16_bit_colour(np.uint16(COLOUR) * 16))


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    renamed = srgb.replace("sRGB".encode("utf-16-be"), "GRB ".encode("utf-16-be"))
    profile_of_grb = re.sub(b"[rg]XYZ", lambda x: b"rXYZ" if x[0] < b"r" else b"gXYZ", renamed)
    swapped = Image.fromarray(COLOUR[..., [1, 0, 2]])
    seen = as_seen(swapped, "a.png", icc_profile=profile_of_grb)
    assert np.abs(seen - np.int16(COLOUR)).max() <= 1
    photo = Image.fromarray(COLOUR)
    for profile in (srgb, b"damaged"):
        assert np.array_equal(as_seen(photo, "a.png", icc_profile=profile), COLOUR)


@pytest.mark.parametrize(("mode", "path"), [("P", "a.gif"), ("RGBA", "a.png"), ("CMYK", "a.tiff")])
def test_colour_in_any_mode_reads_the_same(mode, path):
    image = Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert np.array_equal(as_seen(image, path), COLOUR)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "I;16"])
def test_what_is_transparent_is_white(mode):
    image = Image.new(mode, (2, 2))
    options = {"transparency": 0} if mode in ("P", "I;16") else {}
    assert (as_seen(image, "clear.png", **options) == 255).all()


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    on_its_side = Image.fromarray(np.rot90(COLOUR))
    assert np.array_equal(as_seen(on_its_side, "turned.png", exif=exif), COLOUR)


def test_each_layout_gets_the_same_pixels():
    photo = Image.fromarray(COLOUR)
    assert np.array_equal(encoded(photo, (2, 4, 6, 3)), [COLOUR] * 2)
    assert np.array_equal(encoded(photo, ("n", 3, 4, 6)), [COLOUR.transpose(2, 0, 1)])
    assert np.array_equal(encoded(photo, (3, "h", "w")), COLOUR.transpose(2, 0, 1))
    for shape in ((1, 1, 4, 6), (1, 4, 6, 1), (1, 4, 6), (4, 6)):
        assert np.array_equal(encoded(Image.fromarray(GREY), shape), GREY.reshape(shape))
    assert np.array_equal(encoded(Image.fromarray(GREY), ("n", 4, 6)), [GREY])
    for shape in ((1, 784), ("batch", 784), ("batch", "length", 768)):
        with pytest.raises(InputError, match="not an image's"):
            encoded(photo, shape)


def test_each_type_gets_its_own_numbers():
    photo, shape = Image.fromarray(GREY), GREY.shape
    assert np.allclose(encoded(photo, shape, "float32"), GREY / 255)
    assert np.array_equal(encoded(photo, shape, "int8"), GREY.astype(int) - 128)
    halves = Quantization("int8", 0.5, 3)
    found = encoded(photo, shape, "int8", halves, Normalization([100], [2]))
    assert np.array_equal(found, np.clip(GREY.astype(int) - 100 + 3, -128, 127))


@pytest.mark.parametrize(("mean", "std"), [("102,51,0", "127.5"), ("0.4,0.2,0", "0.5")])
def test_mean_and_std_come_in_pixels_or_in_fractions(ulna_command, mean, std):
    Image.fromarray(COLOUR).save("a.png")
    path = save_identity("m.onnx", [1, 4, 6, 3])
    ulna_command("run", path, "a.png", "--mean", mean, "--std", std, "-o", "y.npz")
    assert np.allclose(np.load("y.npz")["y"], (COLOUR - np.array([102, 51, 0])) / 127.5, atol=1e-6)
