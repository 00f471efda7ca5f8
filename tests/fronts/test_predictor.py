"""How the callable for Ray turns columns into runs. This needs no Ray."""

import numpy as np
import pytest

import ulna
from tests.support.onnx_text import parsed
from tests.support.resources import model_path
from ulna.ray import Predictor

X = np.arange(6, dtype=np.float32).reshape(3, 2)


def negation(shape, **keywords):
    model = parsed(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Neg(x) }}")
    return Predictor(model.SerializeToString(), **keywords)


@pytest.mark.parametrize("shape", ["n, 2", "1, 2", "2", "n"])
def test_a_batch_of_rows(shape):
    found = negation(shape)({"id": np.arange(3), "x": X})
    np.testing.assert_equal(found, {"id": np.arange(3), "y": -X})


def test_rows_of_different_lengths():
    rows = np.fromiter([X[0], X.ravel()], object)
    found = negation("n, length", inputs=["text"], keep=[])({"id": np.arange(2), "text": rows})
    assert {name: [x.tolist() for x in column] for name, column in found.items()} == {
        "y": [(-row).tolist() for row in rows]
    }


def test_no_row_inherits_another_s_state():
    predictor = Predictor(model_path("tflm_mnist_lstm_fp32.tflite"), inputs=["x"])
    (scores,) = predictor({"x": np.full((2, 28, 28), 0.3, np.float32)}).values()
    np.testing.assert_array_equal(scores[0], scores[1])


@pytest.mark.parametrize(
    ("batch", "message"), [({"z": X}, "columns"), ({"x": X, "y": X}, "replace")]
)
def test_columns_that_are_absent_or_in_the_way(batch, message):
    with pytest.raises(ulna.InputError, match=message):
        negation("n, 2")(batch)
