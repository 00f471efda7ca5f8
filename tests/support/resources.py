"""What some tests need from outside the repository: catalog models, samples and programs.

Get each through this module. A test then skips on a machine that lacks it, but fails in CI, which
installs everything. `python -m benchmarks.fetch FOLDER` makes a folder for `ULNA_SHARED`.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.outside import log_outside_use

ROOT = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("ULNA_SHARED", ROOT.parent / "shared")).absolute()
LARGE_MODELS = Path(os.environ.get("ULNA_LARGE_MODELS", ROOT / "build" / "large-models"))


def missing(what):
    """Skip on a machine without `what`; in CI, fail."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not on this machine")


def require(is_present, what):
    """Declare that the running test needs `what`, and end the test unless it `is_present`."""
    log_outside_use(what)
    if not is_present:
        missing(what)


def _existing(path, what):
    require(path.exists(), what)
    return path


def catalog():
    """The catalog's entries by file name. They are in the repository; the files are not."""
    entries = json.loads((ROOT / "benchmarks" / "manifest" / "models.json").read_text())
    return {entry["file"]: entry for entry in entries}


def model_path(file):
    folder = LARGE_MODELS if (LARGE_MODELS / file).exists() else SHARED / "models"
    return _existing(folder / file, f"the catalog model {file}")


def sample_path(file):
    return _existing(SHARED / "samples" / file, f"the sample {file}")


def tool_path(name):
    path = shutil.which(name)
    require(path is not None, f"the program {name}")
    return path


def torch_python():
    """A Python that has PyTorch and onnxscript. They have an environment of their own."""
    path = Path(os.environ.get("ULNA_TORCH_ENV", ROOT / "build" / "torch")) / "bin" / "python"
    return _existing(path, "an environment with PyTorch")


def tosa_environment(package):
    """The environment of one of Arm's TOSA packages, which `.ci/tosa-tools` makes."""
    path = Path(os.environ.get("ULNA_TOSA_TOOLS", ROOT / "build" / "tosa")) / package
    _existing(path / "bin" / "python", f"the package {package}")
    return path


def clients_python():
    """A Python that has libraries built on the other engines, numba and Ray."""
    path = Path(os.environ.get("ULNA_CLIENTS_ENV", ROOT / "build" / "clients")) / "bin" / "python"
    return _existing(path, "an environment from .ci/clients-python")


def torch_models_python():
    """A Python that has Ulna beside PyTorch, timm, torchvision and transformers."""
    folder = os.environ.get("ULNA_TORCH_MODELS_ENV", ROOT / "build" / "torch-models")
    return _existing(Path(folder) / "bin" / "python", "an environment from .ci/torch-models-python")
