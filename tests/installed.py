"""The main jobs, done by an installed Ulna. `.ci/installs` runs this in each new environment."""

import json
import platform
import runpy
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx.parser

import ulna
from ulna.backends.cpu.export import TARGETS
from ulna.formats.onnx.tensors import DTYPE_NAMES
from ulna.ir.types import as_dtype
from ulna.tools.export import export

ROOT = Path(__file__).resolve().parents[1]
DEMO = ROOT / "examples" / "shapes"


def ulna_command(*arguments):
    return subprocess.check_output(["ulna", *arguments], text=True)


def best_label(model, photo, labels):
    (output,) = json.loads(ulna_command("run", model, photo, "-l", labels, "--json"))["outputs"]
    return output["top"][0][0]["label"]


def check_commands(models, samples):
    assert "execute-network" in ulna_command("--help")
    cat = samples / "chelsea.png", samples / "imagenet_labels.txt"
    for _ in ("cold", "warm"):
        assert "cat" in best_label(models / "coral_mobilenet_v2_1.0_224_int8.tflite", *cat)
    for file in ("mlperf_resnet8_fp32.tflite", "tflm_mnist_lstm_int8.tflite", "mnist.onnx"):
        assert "reference on" in ulna_command("compare", models / file, "--backends", "cpu")
    assert "Conv" in ulna_command("profile", DEMO / "shapes_int8.tflite")
    ulna_command("convert", DEMO / "shapes_int8.tflite", "shapes.tosa")
    assert best_label("shapes.tosa", DEMO / "sample.png", DEMO / "labels.txt") == "star"


def check_this_llvm_has_every_instruction_set():
    for target, names in TARGETS.items():
        for isa in names:
            done = export(DEMO / "shapes_int8.tflite", Path(), target=target, isa=isa)
            assert done.object.read_bytes().startswith(b"\x7fELF")


def check_what_onnx_and_ml_dtypes_supply():
    """The standard is asked about an operator that Ulna does not know."""
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> g (float[4] x) => (float[4] y) { y = Novel(x) }'
    )
    with np.testing.assert_raises_regex(ulna.UnsupportedError, "Novel"):
        ulna.load(model.SerializeToString())
    assert all(as_dtype(name).name == name for name in DTYPE_NAMES.values() if name != "string")


def check_beside_numba(model):
    with_numba = runpy.run_path(ROOT / "tests" / "fronts" / "programs.py")["with_numba"]
    reference = ulna.load(model, backends=["reference"])
    images = (np.full((1, 1, 28, 28), brightness, np.float32) for brightness in (1, 1, 2))
    expected = [scores for image in images for scores in reference.run(image).values()]
    np.testing.assert_allclose(with_numba(model), expected, rtol=1e-4, atol=1e-4)


def main(shared):
    assert Path(ulna.__file__).is_relative_to(sys.prefix)
    assert not any(map(shutil.which, ("cc", "gcc", "clang", "as", "ld")))
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        check_commands(shared / "models", shared / "samples")
        check_this_llvm_has_every_instruction_set()
        check_what_onnx_and_ml_dtypes_supply()
        check_beside_numba(shared / "models" / "mnist.onnx")
    packages = (f"{name} {version(name)}" for name in ("llvmlite", "numba", "numpy", "onnx"))
    print(f"Ulna works on Python {platform.python_version()} with {', '.join(packages)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
