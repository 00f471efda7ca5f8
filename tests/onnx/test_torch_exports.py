"""Files fresh from both of PyTorch's exporters give PyTorch's own results."""

import pickle
import subprocess

import pytest

from tests.support.onnx_cases import assert_matches
from tests.support.onnx_text import load
from tests.support.resources import ROOT, torch_python

# Recurrent layers are first: see `export` in the script.
NETWORKS = ["Recurrent", "Convolutional", "Transformer"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """One process exports them all, since the exporters take long to import."""
    root, script = tmp_path_factory.mktemp("torch"), ROOT / "tests" / "support" / "torch_models.py"
    subprocess.run([torch_python(), "-I", script, *(root / name for name in NETWORKS)], check=True)
    return root


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.slow
def test_exports_agree_with_pytorch(network, exported):
    runs = pickle.loads((exported / network / "runs.pickle").read_bytes())
    for exporter in ("torchscript", "dynamo"):
        for axes, chosen in (("fixed", runs[:1]), ("dynamic", runs)):
            model = load(exported / network / f"{exporter}-{axes}.onnx")
            for inputs, outputs in chosen:
                for actual, wanted in zip(model.run(*inputs).values(), outputs, strict=True):
                    assert_matches(actual, wanted, rtol=1e-4, atol=1e-5)
            # One compilation for the first size, and one for all the others.
            assert model.compilations <= 2, f"{exporter}, {axes}"
