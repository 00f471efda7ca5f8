"""The tosa backend."""

import os
import signal

import numpy as np
import pytest

import ulna
from tests.support.command import SHAPES
from tests.support.resources import model_path
from tests.tosa import arm
from ulna.backends.tosa.worker import Worker
from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.ir.types import FLOAT32, INT32, TensorType
from ulna.ops.contraction import Conv
from ulna.ops.elementwise import cast, unary
from ulna.ops.indexing import Gather, Scatter

pytestmark = pytest.mark.usefixtures("worker_python")
VECTOR = TensorType((4,), FLOAT32)


@pytest.mark.parametrize(
    "file",
    [
        "mlperf_ad01_int8.tflite",
        "mlperf_resnet8_int8.tflite",
        "coral_mobilenet_v1_0.25_128_uint8.tflite",
        "microwakeword_okay_nabu_int8.tflite",
    ],
)
def test_a_whole_integer_model_gives_the_bits_of_reference_rounding(file):
    model, oracle = (
        ulna.load(model_path(file), backends=[backend], rounding="reference")
        for backend in ("tosa", "reference")
    )
    (info,), rng = model.inputs, np.random.default_rng(0)
    for _ in range(2):
        x = rng.integers(0, 256, [n if isinstance(n, int) else 1 for n in info.shape])
        np.testing.assert_equal(model.run(x.astype(info.dtype)), oracle.run(x.astype(info.dtype)))


def test_it_mixes_with_other_backends(caplog):
    def through_doubles(x):
        return cast(cast(x, "float64") / 3, FLOAT32)

    graph = Graph.trace(lambda x: unary("exp", through_doubles(x * 2)), [VECTOR])
    x = np.arange(4, dtype=FLOAT32)
    result = ulna.compile(graph, backends=["tosa", "cpu"]).run(x)["0"]
    np.testing.assert_allclose(result, np.exp(x * 2 / 3), rtol=1e-6)
    assert "passes on" not in caplog.text
    with pytest.raises(ulna.UnsupportedError, match="float64"):
        ulna.compile(graph, backends=["tosa"]).run(x)


def test_it_says_that_its_rounding_is_tosas():
    with pytest.raises(ulna.UnsupportedError, match=r'rounding is TOSA.*rounding="reference"'):
        ulna.load(SHAPES, backends=["tosa"])


@pytest.mark.parametrize("python", ["no-such-python", "without the package"])
def test_a_missing_package_says_how_to_install_it(python, tmp_path):
    if python == "without the package":
        python = tmp_path / "python"
        python.write_text(f'#!/bin/sh\nexec "{arm.python()}" -S "$@"\n')
        python.chmod(0o700)
    options = {"backends": ["tosa", "cpu"], "backend_options": {"tosa": {"python": str(python)}}}
    with pytest.raises(ulna.UnsupportedError, match="pip install tosa-tools"):
        ulna.compile(Graph.trace(lambda x: x * 2, [VECTOR]), **options)


@pytest.mark.parametrize("depth", [8, 5000])
def test_sums_of_48_bits_can_leave_the_backend(depth):
    weights = constant(np.full((2, 1, 1, depth), 127, np.int8))
    conv = Conv((1, 1), ((0, 0), (0, 0)), (1, 1))
    x = np.full((1, 1, 1, depth), 32767, np.int16)
    graph = Graph.trace(
        lambda x: conv(x, weights, constant(np.int64([0, 5]))), [TensorType(x.shape, x.dtype)]
    )
    (sums,) = ulna.compile(graph, backends=["tosa", "cpu"]).run(x).values()
    assert sums.ravel().tolist() == [32767 * 127 * depth + bias for bias in (0, 5)]


def test_an_index_out_of_range_is_an_error_and_the_next_run_works():
    model = ulna.compile(
        Graph.trace(Gather(), [VECTOR, TensorType((1,), INT32)]), backends=["tosa"]
    )
    x = np.arange(4, dtype=FLOAT32)
    with pytest.raises(ulna.InputError, match="index 9 is out of range"):
        model.run(x, np.array([9], INT32))
    assert model.run(x, np.array([2], INT32))["0"] == 2


def test_the_last_update_of_a_repeated_index_wins():
    graph = Graph.trace(Scatter(), [VECTOR, VECTOR, TensorType((4,), INT32)])
    x = np.arange(4, dtype=FLOAT32)
    result = ulna.compile(graph, backends=["tosa"]).run(x, x + 10, np.int32([3, 0, 3, 0]))["0"]
    assert result.tolist() == [13, 1, 2, 12]


def test_the_worker_reports_a_result_that_tosa_leaves_undefined(tmp_path):
    ulna.write(Graph.trace(Gather(), [VECTOR, TensorType((1,), INT32)]), tmp_path / "m.tosa")
    with pytest.raises(ulna.InputError, match="unpredictable"):
        arm.run_reference_model(tmp_path / "m.tosa", [np.ones(4, FLOAT32), np.int32([9])], [])


def test_a_crashed_worker_is_an_error_and_is_replaced(tmp_path):
    ulna.write(Graph.trace(lambda x: x * 2, [VECTOR]), tmp_path / "double.tosa")
    file, x = (tmp_path / "double.tosa").read_bytes(), np.ones(4, FLOAT32)
    worker = Worker(str(arm.python()))
    worker.start()
    os.kill(worker.process.pid, signal.SIGKILL)
    with pytest.raises(ulna.UnsupportedError, match="crashed"):
        worker.run(file, [x.tobytes()])
    assert worker.run(file, [x.tobytes()]) == [(x * 2).tobytes()]
    worker.close()
