"""Random operators: their distributions, their seeds, and that no draw repeats another."""

import numpy as np
import onnx
import pytest

import ulna
from tests.support.backends import BACKENDS
from tests.support.onnx_operator import Operator, stored

COUNT = 20000
ONES = np.ones(COUNT, np.float32)


@pytest.mark.parametrize(
    ("operator", "mean", "deviation"),
    [
        (Operator("RandomUniform", 7, shape=[COUNT], low=-1.0, high=5.0, seed=1.0), 2, 3**0.5),
        (Operator("RandomNormalLike", 22, ONES, mean=3.0, scale=2.0, seed=2.5), 3, 2),
        (Operator("Bernoulli", 15, ONES * 0.2, seed=3.0), 0.2, 0.4),
        (
            Operator("Multinomial", 7, np.float32([[0, 1.3863]]), sample_size=COUNT, seed=4.0),
            0.8,
            0.4,
        ),
        (Operator("Dropout", 13, ONES, stored(np.float32(0.2)), np.array(True), seed=5), 1, 0.5),
    ],
    ids=str,
)
def test_distribution(operator, mean, deviation):
    (drawn,) = operator.run(symbolic=True)
    assert drawn.mean() == pytest.approx(mean, abs=deviation / 30)
    assert drawn.std() == pytest.approx(deviation, rel=0.03)


def test_a_seed_fixes_the_sequence_of_runs():
    operator = Operator("RandomNormal", 7, shape=[8], seed=7.0)
    model, other = operator.load(), operator.load()
    first, second = (model.run()["y0"] for _ in range(2))
    assert not np.isin(first, second).any()
    np.testing.assert_array_equal(other.run()["y0"], first)
    model.reset()
    np.testing.assert_array_equal(model.run()["y0"], first)


def test_without_a_seed_each_load_differs(tmp_path):
    operator = Operator("RandomNormal", 7, shape=[8])
    first, second = (operator.load(cache_dir=tmp_path).run()["y0"] for _ in range(2))
    assert not np.isin(first, second).any()


def test_dropout_that_does_not_train_keeps_no_state():
    operator = Operator("Dropout", 13, ONES, stored(np.float32(0.2)), stored(False))
    assert ulna.read(operator.model()).states == ()
    np.testing.assert_array_equal(operator.run()[0], ONES)


def test_layers_iterations_and_runs_all_draw_their_own_numbers():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        draws (int64[1] axes) => (float[?, ?] all) {
            three = Constant<value_int = 3>()
            rows = Loop(three, "")<body = step (int64 n, bool going) => (bool on, float[4] row) {
                on = Identity(going)
                row = RandomUniform<shape = [4]>()
            }>
            scanned = Scan(rows)<num_scan_inputs = 1, body = each (float[4] old) => (float[4] new) {
                new = RandomUniformLike(old)
            }>
            one = RandomUniform<shape = [4]>()
            other = RandomUniform<shape = [1, 4]>()
            raised = Unsqueeze(one, axes)
            all = Concat<axis = 0>(rows, scanned, raised, other)
        }
    """)
    loaded = ulna.load(model.SerializeToString(), backends=BACKENDS[-1:])
    drawn = [loaded.run(np.int64([0]))["all"] for _ in range(2)]
    # Any two of 23-bit numbers may meet by chance, but no two rows of four.
    assert len(np.unique(np.concatenate(drawn), axis=0)) == 16
