"""What some tests need from outside the repository: the model catalog, samples and tools."""

import json
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("ULNA_SHARED", ROOT.parent / "shared"))
LARGE_MODELS = Path(os.environ.get("ULNA_LARGE_MODELS", ROOT / "build" / "large-models"))


def missing(what):
    """Skip on a machine without `what`; in CI, which installs everything, fail."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not on this machine")


def catalog():
    """The catalog's entries by file name; none on a machine without it."""
    path = SHARED / "models" / "catalog.json"
    return {entry["file"]: entry for entry in json.loads(path.read_text())} if path.exists() else {}


def model_path(file):
    for folder in (SHARED / "models", LARGE_MODELS):
        if (folder / file).exists():
            return folder / file
    return missing(f"the catalog model {file}")


def sample_path(file):
    path = SHARED / "samples" / file
    return path if path.exists() else missing(f"the sample {file}")


def tool_path(name):
    return shutil.which(name) or missing(f"the program {name}")


def torch_python():
    """A Python that has PyTorch and onnxscript. They have an environment of their own."""
    path = Path(os.environ.get("ULNA_TORCH_ENV", ROOT / "build" / "torch")) / "bin" / "python"
    return path if path.exists() else missing("an environment with PyTorch")


def tosa_environment(package):
    """The environment of one of Arm's TOSA packages, which `.ci/tosa-tools` makes."""
    path = Path(os.environ.get("ULNA_TOSA_TOOLS", ROOT / "build" / "tosa")) / package
    return path if (path / "bin" / "python").exists() else missing(f"the package {package}")


def clients_python():
    """A Python that has libraries built on the other engines, numba and Ray."""
    path = Path(os.environ.get("ULNA_CLIENTS_ENV", ROOT / "build" / "clients")) / "bin" / "python"
    return path if path.exists() else missing("an environment from .ci/clients-python")
