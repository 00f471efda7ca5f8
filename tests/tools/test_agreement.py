import math

import numpy as np
import pytest

from ulna.tools.comparison.agreement import agreement, distance, worst_agreement


def test_floats_are_relative_to_the_norm():
    assert distance(np.float32([3, 4.5]), np.float32([3, 4])) == pytest.approx(0.1)
    assert distance(np.zeros(2), np.zeros(2)) == 0
    assert distance(np.ones(2), np.zeros(2)) == math.inf


def test_integers_are_centred_and_two_steps_are_forgiven():
    expected = np.uint8([200, 200, 200, 250])
    assert distance(expected + np.uint8(2), expected) == 0
    assert distance(np.uint8([200, 200, 200, 243]), expected) == pytest.approx(0.1)
    assert distance(np.full_like(expected, 200), expected) > 0.9
    assert distance(np.int64([0, 0, 4]), np.int64([0, 0, 5])) == pytest.approx(0.2)


def test_nan_and_infinity_must_be_in_the_same_places():
    expected = np.array([np.nan, np.inf, 10])
    assert distance(np.array([np.nan, np.inf, 11]), expected) == pytest.approx(0.1)
    for wrong in ([0, np.inf, 10], [np.nan, -np.inf, 10], [np.nan, np.inf, np.nan]):
        assert distance(np.array(wrong), expected) == math.inf


def test_another_shape_or_dtype_never_agrees():
    assert distance(np.ones((1, 2)), np.ones(2)) == math.inf
    assert distance(np.ones(2, np.float32), np.ones(2)) == math.inf


def test_an_engine_that_doubts_itself_widens_the_allowance():
    actual, expected = np.array([1.1]), np.array([1.0])
    assert not agreement(actual, expected, 0.05).holds
    assert agreement(actual, expected, 0.05, plain=np.array([0.97])).holds
    assert not agreement(actual, expected, 0.05, plain=np.array([np.nan])).holds
    assert not worst_agreement([expected, actual], [expected, expected], 0.05).holds
