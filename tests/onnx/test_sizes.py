"""Output sizes and values agree with ONNX Runtime, on static and on dynamic axes."""

import os

import numpy as np
import pytest

from tests.onnx.size_cases import FAMILIES, INT64_MAX, Case, disagreements
from tests.support.backends import BACKENDS
from tests.support.onnx_operator import Operator, normal, session, stored
from tests.support.onnx_text import load

# Raise it for a longer search.
SEEDS = int(os.environ.get("ULNA_SIZE_SEEDS", "24"))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_random_models_agree_with_onnx_runtime(family, backend):
    """The sizes come from the reader, so a compiling backend gets only a few of the models."""
    seeds = SEEDS if backend == "reference" else SEEDS // 12
    counts, found = zip(*(disagreements(family, n, backend) for n in range(seeds)), strict=True)
    assert not [line for lines in found for line in lines]
    assert sum(counts) or backend != "reference"


def assert_agrees_at_every_width(case, widths):
    """Returns the output's widths. All but the first run in shape-generic code."""
    model, peer, found = load(case.model()), session(case.model()), []
    for width in widths:
        x = normal(1, 1, 2, width)
        (actual,), (expected,) = model.run(x).values(), peer.run(None, {"x": x})
        np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)
        found.append(actual.shape[-1])
    return found


@pytest.mark.parametrize(
    ("scale", "widths", "expected"),
    [
        (1.3, [7, 10, 90, 100], [9, 13, 116, 130]),
        (0.7, [3, 10, 90], [2, 7, 63]),
        (1.05, [40, 60, 9, 100], [42, 62, 9, 104]),
    ],
)
def test_a_resized_size_is_a_float32_product(scale, widths, expected):
    case = Case((1, 1, 2, None))
    case.add("Resize", "x", None, [1.0, 1.0, 1.0, scale], mode="linear")
    assert assert_agrees_at_every_width(case, widths) == expected
    for width, size in zip(widths, expected, strict=True):
        assert load(case.model((1, 1, 2, width))).outputs[0].shape[-1] == size


def test_an_axis_that_keeps_its_size_is_not_shifted():
    case = Case((1, 1, 2, None))
    shifted = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "mode": "linear"}
    case.add("Resize", "x", None, None, [1, 1, 4, 5], **shifted)
    assert_agrees_at_every_width(case, [3, 4, 5])


@pytest.mark.parametrize(
    ("transform", "rounding", "old", "new"),
    [
        ("asymmetric", "round_prefer_ceil", 13, 4),
        ("half_pixel", "round_prefer_floor", 14, 9),
        ("half_pixel_symmetric", "ceil", 14, 4),
    ],
)
def test_nearest_ties_fall_as_in_onnx_runtime(transform, rounding, old, new):
    how = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
    Operator("Resize", 19, normal(1, 1, 1, old), None, None, stored([1, 1, 1, new]), **how).check(0)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("name", ["MaxPool", "AveragePool", "LpPool"])
def test_ceil_mode_applies_to_valid_padding(name, symbolic):
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "VALID", "ceil_mode": 1}
    operator = Operator(name, 19, normal(1, 1, 6, 6), **window)
    assert operator.run(symbolic)[0].shape == (1, 1, 3, 3)
    operator.check(symbolic)


@pytest.mark.parametrize("name", ["MaxPool", "AveragePool"])
def test_an_axis_a_little_shorter_than_the_window_gives_one_window(name):
    case = Case((1, 1, 2, None))
    case.add(name, "x", kernel_shape=[2, 2], strides=[2, 2])
    assert assert_agrees_at_every_width(case, [4, 5, 1, 2]) == [2, 2, 1, 1]


@pytest.mark.parametrize("given", [stored, np.int64], ids=["constant", "input"])
def test_a_backward_slice_to_the_largest_integer_runs_to_the_start(given):
    x = np.arange(5, dtype=np.float32)
    for end, expected in ((INT64_MAX, [2, 1, 0]), (0, [2, 1]), (7, [])):
        operator = Operator("Slice", 13, x, stored([2]), given([end]), stored([0]), stored([-1]))
        assert operator.run()[0].tolist() == operator.expected()[0].tolist() == expected
