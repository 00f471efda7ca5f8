"""Other people's libraries, unedited, in an environment of their own."""

import json
import os
import subprocess
import tempfile

import numpy as np
import pytest

import ulna
from benchmarks.clients import CLIENTS, LINES
from tests.support.resources import ROOT, clients_python, model_path, sample_path


def printed_by(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    done = subprocess.run(
        [clients_python(), *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.slow
def test_a_library_gives_its_usual_results(client):
    program = ["-m", "benchmarks.clients", client, sample_path("yes_1000ms.wav").parent]
    usual = printed_by(*program)
    found = printed_by("-m", "ulna", "exec", "--", clients_python(), *program)
    assert (usual["on_ulna"], found["on_ulna"]) == (False, True)
    (labels, numbers), (usual_labels, usual_numbers) = (
        zip(*each["result"], strict=True) for each in (found, usual)
    )
    assert labels == usual_labels
    assert client != "rapidocr" or labels == LINES
    np.testing.assert_allclose(numbers, usual_numbers, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_optimum_generates_text_with_a_kv_cache(tmp_path):
    program = ["-m", "tests.fronts.programs", "with_optimum", tmp_path]
    found = printed_by("-m", "ulna", "exec", "--", clients_python(), *program)
    assert "cpu" in found["backends"]
    without_binding, with_binding = found["runs"]
    for run in (without_binding, with_binding):
        assert run["tokens"] == found["expected"]["tokens"]
        np.testing.assert_allclose(run["logits"], found["expected"]["logits"], atol=1e-4)


def mnist_scores(brightness):
    image = np.full((1, 1, 28, 28), brightness, np.float32)
    return ulna.load(model_path("mnist.onnx"), backends=["reference"]).run(image)


def test_numba_in_the_same_process():
    found = printed_by("-m", "tests.fronts.programs", "with_numba", model_path("mnist.onnx"))
    expected = [scores for n in (1, 1, 2) for scores in mnist_scores(n).values()]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_ray_worker_compiles_once():
    # The paths of Ray's sockets must be shorter than those that pytest gives.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        found = printed_by(
            "-m", "tests.fronts.programs", "on_ray", model_path("mnist.onnx"), folder
        )
    assert found["addresses"] == ["127.0.0.1"]
    assert sorted(row["id"] for row in found["rows"]) == list(range(12))
    ((_, compilations),) = {tuple(row["facts"]) for row in found["rows"]}
    assert compilations == 1
    for row in found["rows"]:
        ((name, scores),) = mnist_scores(row["id"] / 8).items()
        np.testing.assert_allclose(row[name], scores[0], rtol=1e-4, atol=1e-4)
