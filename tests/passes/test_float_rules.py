"""The rewrites keep the float32 rules: no new cancellation, and whole numbers stay exact."""

import numpy as np
import pytest

from tests.passes.helpers import floats, noise
from tests.support.backends import BACKENDS, run
from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.ir.types import FLOAT32
from ulna.ops.contraction import Conv, FullyConnected
from ulna.ops.elementwise import Clamp
from ulna.ops.normalization import BatchNormalize

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
RANDOM = np.random.default_rng(0)
WHOLE = np.float32(RANDOM.integers(-9, 10, (24, 16)))
COUNTS = np.float32(RANDOM.integers(0, 50, (30, 16)))


def computed(function, backend, *arrays):
    return run(Graph.trace(function, [floats(*x.shape) for x in arrays]), arrays, backend)[0]


@pytest.mark.parametrize("divisor", [3, 41, 49, 255])
def test_a_whole_number_product_that_is_divided_is_exact(divisor, backend):
    found = computed(
        lambda x: FullyConnected()(x, constant(WHOLE)) / divisor, backend, COUNTS * divisor
    )
    assert np.array_equal(found, COUNTS @ WHOLE.T)


@pytest.mark.parametrize("divisor", [3, 41, 255])
def test_a_product_of_a_divided_input_is_exact(divisor, backend):
    found = computed(
        lambda x: FullyConnected()(x / divisor, constant(WHOLE)), backend, COUNTS * divisor
    )
    assert np.array_equal(found, COUNTS @ WHOLE.T)


def test_a_product_of_two_inputs_that_is_divided_is_exact(backend):
    found = computed(lambda a, b: (a @ b) / 41, backend, COUNTS * 41, WHOLE.T.copy())
    assert np.array_equal(found, COUNTS @ WHOLE.T)


def test_the_box_mean_of_a_full_mask_is_one(backend):
    box, ones = Conv((1, 1), ((0, 0), (0, 0)), (1, 1)), constant(np.ones((1, 7, 7, 1)), FLOAT32)
    mask = np.full((1, 9, 9, 1), 255, np.float32)
    assert (computed(lambda x: box(x / 255, ones) / 49, backend, mask) == 1).all()


def test_a_fraction_is_added_after_whole_numbers_have_cancelled(backend):
    weights, x = constant([[1, -1]] * 20, FLOAT32), np.full((3, 2), 1e6, np.float32)
    found = computed(lambda x: FullyConnected()(x, weights) + 0.1, backend, x)
    assert (found == np.float32(0.1)).all()


def test_a_clamped_product_over_its_bound_is_one(backend):
    found = computed(lambda x: Clamp(41, 41)(x @ noise(16, 8)) / 41, backend, COUNTS)
    assert (found == 1).all()


def test_a_mask_that_is_scaled_to_one_hot_picks_rows_exactly(backend):
    table = noise(16, 40)
    found = computed(lambda x: (x / 255) @ table, backend, np.eye(16, dtype=np.float32) * 255)
    assert np.array_equal(found, table.data)


@pytest.mark.parametrize("spelling", ["batch norm", "run-time statistics", "arithmetic"])
def test_a_timestamp_is_centred_before_it_is_scaled(spelling, backend):
    mean, weights = np.full(16, 1.7e9, np.float32), noise(16, 8)
    x = mean + COUNTS * 128
    scale, offset, variance = (constant(np.full(16, n), FLOAT32) for n in (1, 0, 3000**2))

    def model(x, given):
        if spelling == "arithmetic":
            return ((x - mean) / 3000) @ weights
        centre = constant(mean) if spelling == "batch norm" else given
        return BatchNormalize(1, 0)(x, scale, offset, centre, variance) @ weights

    wanted = np.float64(COUNTS) * 128 / 3000 @ weights.data
    np.testing.assert_allclose(computed(model, backend, x, mean), wanted, atol=1e-5)
