"""The option `preprocess`, beside a plain NumPy account of what it should do."""

import pickle
import time

import numpy as np
import pytest
from PIL import Image

import ulna
from tests.support.command import DEMO, SHAPES, run_command
from tests.support.onnx_text import parsed
from ulna.ir.graph import Graph
from ulna.ir.types import FLOAT32, INT8, UINT8, TensorType
from ulna.runtime.executing import table

SIZE = 20, 28


def identity(shape=(1, *SIZE, 3), dtype=FLOAT32, quantization=None):
    return Graph.trace(lambda x: x, [TensorType(shape, dtype, quantization)])


def random_frame(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def bilinear(image, size):
    for axis, length in enumerate(size):
        extent = image.shape[axis]
        centres = (np.arange(length) + 0.5) * extent / length - 0.5
        weights = [np.interp(centres, range(extent), row) for row in np.eye(extent)]
        image = np.moveaxis(np.tensordot(weights, image, (0, axis)), 0, axis)
    return image


def fitted(image, fit="stretch", align="center", fill=114, crop_fraction=1):
    if fit == "stretch":
        return bilinear(image, SIZE)
    ratios = np.round(np.divide(SIZE, crop_fraction)) / image.shape[:2]
    ratio = ratios.min() if fit == "letterbox" else ratios.max()
    scaled = bilinear(image, [max(1, int(side * ratio + 0.5)) for side in image.shape[:2]])
    gaps = np.abs(np.subtract(SIZE, scaled.shape[:2]))
    top, left = gaps // 2 * (align == "center")
    if fit == "crop":
        return scaled[top : top + SIZE[0], left : left + SIZE[1]]
    return np.pad(
        scaled, [(top, gaps[0] - top), (left, gaps[1] - left), (0, 0)], constant_values=fill
    )


def only_output(model, frame):
    (output,) = model.run(frame).values()
    return output


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "geometry",
    [
        {},
        {"fit": "letterbox"},
        {"fit": "letterbox", "align": "corner", "fill": 0},
        {"fit": "crop", "crop_fraction": 0.875},
    ],
)
def test_frames_of_any_size_need_no_compiling(backend, geometry):
    model = ulna.compile(identity(), backends=[backend], preprocess=geometry | {"std": 1})
    before = model.compilations
    for size in [(45, 80), (80, 45), SIZE, (7, 5), (1, 2), (3, 200), (200, 2)]:
        frame = random_frame(*size, 3)
        wanted = fitted(frame, **geometry)
        np.testing.assert_allclose(only_output(model, frame)[0], wanted, atol=0.52)
    assert model.compilations == before


@pytest.mark.parametrize(("format", "order"), [("bgr", "rgb"), ("rgb", "bgr"), ("bgr", "bgr")])
def test_the_mean_and_std_are_in_the_model_s_order(format, order):
    mean, std, frame = [10, 100, 200], [1, 2, 4], random_frame(*SIZE, 3)
    preprocess = ulna.Preprocess(format=format, order=order, mean=np.array(mean), std=std)
    model = ulna.compile(identity((1, 3, *SIZE)), preprocess=preprocess)
    wanted = (frame[..., :: 1 if format == order else -1] - np.float32(mean)) / std
    np.testing.assert_allclose(only_output(model, frame)[0], wanted.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("dtype", "fields", "encode"),
    [
        (FLOAT32, {}, lambda x: x / 255),
        (FLOAT32, {"mean": 0.5, "std": 0.25}, lambda x: (x / 255 - 0.5) / 0.25),
        (UINT8, {}, lambda x: x),
        (INT8, {}, lambda x: x - 128),
        (INT8, {"mean": 100, "std": 64}, lambda x: np.clip((x - 100) * 2 + 3, -128, 127)),
    ],
)
def test_each_kind_of_input_gets_its_numbers(dtype, fields, encode):
    quantization = None if dtype == FLOAT32 else ulna.Quantization(dtype, 1 / 128, 3)
    model = ulna.compile(identity((*SIZE, 3), dtype, quantization), preprocess=fields)
    frame = random_frame(*SIZE, 3)
    np.testing.assert_allclose(only_output(model, frame), encode(frame.astype(int)), atol=1e-6)


def test_a_model_of_one_channel_gets_grey():
    frame = random_frame(*SIZE, 3)
    model = ulna.compile(identity((1, *SIZE, 1), UINT8), preprocess={"format": "bgr"})
    wanted = Image.fromarray(frame[..., ::-1]).convert("L")
    np.testing.assert_allclose(only_output(model, frame)[0, ..., 0], wanted, atol=1)


# Y, U and V of pure red, green and blue in each standard.
PRIMARIES = {
    "bt601": [(81, 90, 240), (145, 54, 34), (41, 240, 110)],
    "bt709": [(63, 102, 240), (173, 42, 26), (32, 240, 118)],
    "jpeg": [(76, 85, 255), (150, 44, 21), (29, 255, 107)],
}


@pytest.mark.parametrize("yuv", PRIMARIES)
def test_nv12_has_its_standard_s_colours(yuv):
    preprocess = {"format": "nv12", "yuv": yuv, "order": "bgr", "fit": "letterbox"}
    model = ulna.compile(identity(dtype=UINT8), preprocess=preprocess)
    for colour, (y, u, v) in zip(np.eye(3)[::-1] * 255, PRIMARIES[yuv], strict=True):
        frame = np.vstack([np.full((36, 64), y), np.tile([u, v], (18, 32))]).astype(np.uint8)
        wanted = fitted(np.broadcast_to(colour, (36, 64, 3)), "letterbox")
        np.testing.assert_allclose(only_output(model, frame)[0], wanted, atol=2)


def test_nv12_keeps_each_plane_in_place():
    luma, chroma = random_frame(30, 50, 1), random_frame(15, 25, 2)
    frame = np.vstack([luma[..., 0], chroma.reshape(15, 50)])
    model = ulna.compile(identity(dtype=UINT8), preprocess={"format": "nv12", "yuv": "jpeg"})
    matrix = [[0, -0.344136, 1.772], [1.402, -0.714136, 0]]
    wanted = np.clip(fitted(luma) + (fitted(chroma) - 128) @ matrix, 0, 255)
    np.testing.assert_allclose(only_output(model, frame)[0], wanted, atol=0.52)
    for shape in [(46, 50), (45, 51)]:
        with pytest.raises(ulna.InputError, match="even"):
            model.run(random_frame(*shape))


@pytest.mark.parametrize("fit", ["stretch", "letterbox", "crop"])
def test_a_box_in_the_input_maps_back_to_the_frame(fit):
    frame = np.zeros((120, 300, 3), np.uint8)
    frame[30:90, 110:200] = 255
    preprocess = {"fit": fit, "fill": 0}
    model = ulna.compile(identity((1, 200, 240, 3), UINT8), preprocess=preprocess)
    rows, columns = np.nonzero(only_output(model, frame)[0, ..., 0] > 127)
    box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    mapping = model.frame_mapping(frame)
    np.testing.assert_allclose(mapping.boxes(box), [110, 30, 200, 90], atol=0.7)
    np.testing.assert_allclose(
        mapping.boxes([box / [240, 200, 240, 200]], True), [mapping.boxes(box)]
    )
    assert mapping.boxes([[-500, -500, 900, 900]]).tolist() == [[0, 0, 300, 120]]
    assert mapping == model.frame_mapping(frame.shape)


def test_the_option_is_in_the_cache_s_key_and_in_pickles(tmp_path):
    frame, scores = np.asarray(Image.open(DEMO / "sample.png").convert("RGB"))[:, 5:], {}
    for fit in ["stretch", "letterbox"]:
        options = {"preprocess": ulna.Preprocess(fit=fit), "cache_dir": tmp_path}
        first = ulna.load(SHAPES, **options)
        scores[fit] = only_output(first, frame).tolist()
        assert first.compilations == 1
        for again in (ulna.load(SHAPES, **options), pickle.loads(pickle.dumps(first))):
            assert (only_output(again, frame).tolist(), again.compilations) == (scores[fit], 0)
            assert again.frame_mapping(frame) == first.frame_mapping(frame)
    first.prepare({"image": frame.shape})
    fixed = ulna.load(SHAPES, input_shapes={"image": frame.shape}, **options)
    assert fixed.inputs[0].shape == frame.shape
    for model in (first, fixed):
        assert only_output(model, frame).tolist() == scores["letterbox"]


TWO_IMAGES = """g (float[n,3,h,w] a, float[n,3,h,w] b) => (float[n,3,h,w] y) { y = Sub(a, b) }"""


def test_one_of_several_dynamic_inputs():
    source, frame = parsed(TWO_IMAGES).SerializeToString(), random_frame(*SIZE, 3)
    model = ulna.load(source, preprocess={"input": "b", "size": SIZE, "std": 1})
    found = model.run(np.zeros((1, 3, *SIZE), np.float32), frame)["y"]
    np.testing.assert_array_equal(-found[0].transpose(1, 2, 0), frame)


@pytest.mark.parametrize(
    ("preprocess", "message"),
    [
        ("nv12", "a Preprocess or a dict"),
        ({"colour": "rgb"}, "expected keys"),
        ({"fit": "zoom"}, "fit: expected one of"),
        ({"std": 0}, "above 0"),
        ({"mean": [1, 2]}, "one for each channel"),
        ({"crop_fraction": 0.5}, 'fit="crop"'),
        ({}, "exactly one input"),
        ({"input": "c"}, "'c' to be an input"),
        ({"input": "a"}, "give its `size`"),
    ],
)
def test_what_is_wrong_is_named(preprocess, message):
    with pytest.raises(ulna.InputError, match=message):
        ulna.load(parsed(TWO_IMAGES).SerializeToString(), preprocess=preprocess)


def test_the_command_gives_a_photo_as_a_frame(capsys):
    arguments = ["run", SHAPES, DEMO / "sample.png", "--json"]
    plain = run_command(capsys, arguments, 0).json
    framed = run_command(capsys, [*arguments, "--preprocess", "format=bgr fit=crop"], 0).json
    assert framed["outputs"] == plain["outputs"]
    refused = run_command(capsys, [*arguments, "--preprocess", "format=nv12"], 2)
    assert "give a .npy file" in refused.err


@pytest.mark.slow
def test_a_frame_size_that_recurs_is_specialized_in_the_background(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "PAYBACK", 0)
    model = ulna.load(SHAPES, preprocess={"fit": "letterbox"}, cache_dir=tmp_path)
    frame = np.asarray(Image.open(DEMO / "sample.png").resize((160, 90)))
    wanted, deadline = only_output(model, frame), time.monotonic() + 100
    while model.compilations == 1 and time.monotonic() < deadline:
        time.sleep(0.001)
        model.run(frame)
    assert model.compilations == 2
    for _ in range(20):
        np.testing.assert_array_equal(only_output(model, frame), wanted)


def test_a_border_that_equals_a_convolution_s_padding():
    """Passes may merge the two, though the border's width is a formula."""
    preprocess = {"fit": "letterbox", "fill": 0}
    model, plain = ulna.load(SHAPES, preprocess=preprocess), ulna.load(SHAPES)
    pixels = ulna.compile(identity((1, 32, 32, 3), INT8), preprocess=preprocess)
    for size in [(160, 90), (50, 70)]:
        frame = np.asarray(Image.open(DEMO / "sample.png").resize(size))
        wanted = only_output(plain, only_output(pixels, frame))
        np.testing.assert_array_equal(only_output(model, frame), wanted)
    assert model.compilations <= 1
