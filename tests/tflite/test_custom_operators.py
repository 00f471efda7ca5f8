import struct

import numpy as np
import pytest
from flatbuffers.flexbuffers import Dumps

import ulna
from tests.support.tflite_checks import load, numbers, on_each_backend, weights, x, y
from tests.support.tflite_files import Operator, Subgraph, Tensor, one_operator, write
from ulna.formats.tflite.registry import REGISTERED

SAME, VALID = 1, 2


@pytest.fixture(autouse=True)
def _forget_registrations():
    yield
    REGISTERED.clear()


def computed(backend, name, arrays, table=b"", results=1, version=1):
    inputs = [Tensor(array.shape) for array in arrays]
    layer = Operator(name, inputs, [y() for _ in range(results)], table, version=version)
    return list(load(write(Subgraph([layer])), backend).run(*arrays).values())


@on_each_backend
@pytest.mark.parametrize(("padding", "size"), [(VALID, (9, 10)), (SAME, (8, 8))])
def test_transposed_convolution_with_bias(backend, padding, size):
    image, filters, bias = numbers((1, 4, 4, 2)), weights(3, 3, 4, 2).data, weights(3).data
    expected = np.zeros((9, 10, 3)) + bias
    for row, column in np.ndindex(4, 4):
        patch = np.einsum("ohwi,i->hwo", filters, image[0, row, column])
        expected[2 * row : 2 * row + 3, 2 * column : 2 * column + 4] += patch
    expected = expected[: size[0], (padding == SAME) :][:, : size[1]]
    table = struct.pack("<3i", padding, 2, 2)
    (result,) = computed(backend, "Convolution2DTransposeBias", [image, filters, bias], table)
    np.testing.assert_allclose(result[0], expected, atol=1e-5)


@on_each_backend
def test_unpooling_puts_each_maximum_back(backend):
    image, table = numbers((1, 4, 6, 2)), struct.pack("<10i", SAME, 3, 2, 3, 2, *[0] * 5)
    peaks, places = computed(backend, "MaxPoolingWithArgmax2D", [image], table, 2)
    windows = image.reshape(1, 2, 2, 2, 3, 2).transpose(0, 1, 3, 5, 2, 4).reshape(1, 2, 2, 2, 6)
    np.testing.assert_array_equal(peaks, windows.max(-1))
    np.testing.assert_allclose(places, windows.argmax(-1) + 0.1, atol=1e-6)
    (spread,) = computed(backend, "MaxUnpooling2D", [peaks, places], table)
    np.testing.assert_array_equal(spread, np.where(np.isin(image, peaks), image, 0))


# Bilinear sampling gives the same function of any point within it.
RAMP = np.float32(np.arange(5) + 10 * np.arange(4)[:, None])[None, ..., None]
MATRIX = np.float32([[[0.5, 0.25, 0, 1], [-0.5, 1, 0, 0.75], [0, 0, 1, 0], [0, 0, 0, 1]]])


@on_each_backend
def test_sampling(backend):
    points = np.float32([[[[1.5, 2.25], [4.5, 1], [-3, 0]]]])
    (result,) = computed(backend, "Resampler", [RAMP, points])
    np.testing.assert_allclose(result.ravel(), [24, 7, 0], atol=1e-4)
    table = Dumps({"output_height": 2, "output_width": 3})
    (crop,) = computed(backend, "TransformTensorBilinear", [RAMP, MATRIX], table, version=2)
    np.testing.assert_allclose(crop[0, ..., 0], [[8.5, 4, 0], [18.75, 14.25, 9.75]], atol=1e-4)


@on_each_backend
def test_landmarks(backend):
    landmarks = np.float32([[[2, 4, 9]]])
    (moved,) = computed(backend, "TransformLandmarks", [landmarks, MATRIX], version=2)
    np.testing.assert_allclose(moved, [[[3, 3.75, 9]]])
    # The corners of a box of 10 by 5, turned; a crop's corners must land on them.
    corners = np.float32([[[1, 1, 0], [9, 7, 0], [6, 11, 0], [-2, 5, 0]]])
    settings = {"left_rotation_idx": 0, "right_rotation_idx": 1, "subset_idxs": [0, 1, 2, 3]}
    settings |= {"output_width": 16, "output_height": 8, "scale_x": 1.0, "scale_y": 1.0}
    table = Dumps({**settings, "target_rotation_radians": 0.0})
    (matrix,) = computed(backend, "Landmarks2TransformMatrix", [corners], table, version=2)
    crop = np.array([[0, 0, 0, 1], [16, 0, 0, 1], [16, 8, 0, 1], [0, 8, 0, 1]])
    np.testing.assert_allclose((crop @ matrix[0].T)[:, :3], corners[0], atol=1e-4)


SCALE = one_operator("Scale", [x(2, 3), None], [y(rank=2)], Dumps({"factor": 3.0}))


def scale(layer, values, absent):
    assert absent is None
    return values * layer.options["factor"]


@on_each_backend
@pytest.mark.parametrize(
    "definition",
    [{"decompose": scale}, {"compute": scale}, {"compute": scale, "shapes": lambda _, a, b: [a]}],
)
def test_a_registered_operator_runs(backend, definition):
    ulna.register_custom_operator("Scale", **definition)
    np.testing.assert_allclose(
        *load(SCALE, backend).run(numbers((2, 3))).values(), numbers((2, 3)) * 3
    )


def test_a_new_definition_is_not_hidden_by_the_cache(tmp_path):
    for factor in (2, 5):
        ulna.register_custom_operator("Scale", decompose=lambda _, a, b, n=factor: a * n)
        (result,) = ulna.load(SCALE, cache_dir=tmp_path).run(np.ones((2, 3), "float32")).values()
        assert (result == factor).all()


def test_a_function_that_breaks_its_word_is_caught():
    ulna.register_custom_operator("Scale", compute=scale, shapes=lambda *_: [(9, 9)])
    with pytest.raises(ulna.ModelError, match="should give"):
        load(SCALE, "reference").run(numbers((2, 3)))


@pytest.mark.parametrize(("name", "definition"), [("Scale", {}), ("Mfcc", {"compute": scale})])
def test_a_bad_registration_is_refused(name, definition):
    with pytest.raises(ulna.InputError):
        ulna.register_custom_operator(name, **definition)
