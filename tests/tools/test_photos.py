import numpy as np
import pytest
from PIL import Image

from tests.support.command import save_identity
from ulna import InputError, Quantization
from ulna.runtime.signature import TensorInfo
from ulna.tools.images import Normalization, photo_as_input, read_photo

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
COLOUR = np.stack([GREY, 255 - GREY, GREY // 2], -1)


def encoded(photo, shape, dtype="uint8", quantization=None, normalization=None):
    info = TensorInfo("x", shape, np.dtype(dtype), quantization)
    return photo_as_input(photo, info, normalization)[0]


def as_seen(image, path, **options):
    image.save(path, **options)
    return encoded(read_photo(path), ("height", "width", 3))


@pytest.mark.parametrize(
    ("array", "path"),
    [
        (GREY, "grey.png"),
        (GREY.astype(np.uint16) * 257, "deep.png"),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), "deep.tiff"),
        (np.float32(GREY / 255), "float.tiff"),
    ],
)
def test_grey_of_any_depth_reads_the_same(array, path):
    assert np.array_equal(as_seen(Image.fromarray(array), path), np.stack([GREY] * 3, -1))


@pytest.mark.parametrize(("mode", "path"), [("P", "a.gif"), ("RGBA", "a.png"), ("CMYK", "a.tiff")])
def test_colour_in_any_mode_reads_the_same(mode, path):
    image = Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert np.array_equal(as_seen(image, path), COLOUR)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_is_white(mode):
    image = Image.new(mode, (2, 2))
    options = {"transparency": 0} if mode == "P" else {}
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
