import numpy as np
import pytest

import ulna
from ulna import Quantization


def test_ties_follow_the_rounding():
    reals, held = [-1.25, -0.25, 0.25, 0.75, 1.25], Quantization("int8", 0.5, 10)
    assert ulna.quantize(reals, held).tolist() == [8, 10, 10, 12, 12]
    assert ulna.quantize(reals, held, "reference").tolist() == [7, 9, 11, 12, 13]


@pytest.mark.parametrize("rounding", ["nearest", "reference"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"])
@pytest.mark.parametrize("scale", [0.5, [0.5] * 5])
def test_it_saturates_and_nan_is_zero(dtype, rounding, scale):
    reals, info = [-np.inf, 1e30, np.nan, 3, 0.24999999], np.iinfo(dtype)
    stored = ulna.quantize(reals, Quantization(dtype, scale, 7, axis=0), rounding)
    assert (stored.dtype, stored.tolist()) == (dtype, [info.min, info.max, 7, 13, 7])


def test_each_position_on_the_axis_has_its_own_scale_and_zero_point():
    held = Quantization("uint8", [0.5, 2], [100, 3], axis=1)
    reals = np.array([[[1, -2, 3], [4, -6, 8]]], np.float32)
    stored = ulna.quantize(reals, held)
    assert stored.tolist() == [[[102, 96, 106], [5, 0, 7]]]
    again = ulna.dequantize(stored, held)
    assert (again.dtype, again.tolist()) == (np.float32, reals.tolist())


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (ulna.quantize, ([1.0], None), "expected a ulna.Quantization, but got None"),
        (ulna.quantize, (["a"], Quantization("int8", 1)), "expected real numbers"),
        (ulna.quantize, ([[1], [2, 3]], Quantization("int8", 1)), "inhomogeneous"),
        (ulna.quantize, ([1.0], Quantization("int8", 1), "up"), "but got 'up'"),
        (ulna.quantize, ([1.0], Quantization("int8", [1, 2], axis=0)), "do not fit the shape"),
        (ulna.dequantize, ([1.5], Quantization("int8", 1)), "expected int8 .* got float64"),
    ],
)
def test_a_mistake_is_explained(function, arguments, message):
    with pytest.raises(ulna.InputError, match=message):
        function(*arguments)
