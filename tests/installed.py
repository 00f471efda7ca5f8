"""The main jobs, done by an installed Ulna. `.ci/installs` runs this in each new environment."""

import json
import os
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
import soundfile
from PIL import Image

import ulna
from ulna.backends.cpu.export import TARGETS
from ulna.formats.onnx.tensors import DTYPE_NAMES
from ulna.ir.types import as_dtype
from ulna.tools.export import export

ROOT = Path(__file__).resolve().parents[1]
DEMO = ROOT / "examples" / "shapes"
SHAPES = DEMO / "shapes_int8.tflite"
PROGRAMS = ROOT / "tests" / "fronts" / "programs.py"


def ulna_command(*arguments, **environment):
    return subprocess.check_output(["ulna", *arguments], text=True, env=os.environ | environment)


def best_label(model, photo, labels, *options, **environment):
    printed = ulna_command("run", model, photo, "-l", labels, "--json", *options, **environment)
    (output,) = json.loads(printed)["outputs"]
    return output["top"][0][0]["label"]


def sees_a_star(model, *options, photo=DEMO / "sample.png", **environment):
    return best_label(model, photo, DEMO / "labels.txt", *options, **environment) == "star"


def onnx_model(graph):
    text = f'<ir_version: 9, opset_import: ["": 18]> {graph}'
    return onnx.parser.parse_model(text).SerializeToString()


def check_commands(models, samples):
    assert "execute-network" in ulna_command("--help")
    cat = samples / "chelsea.png", samples / "imagenet_labels.txt"
    for _ in ("cold", "warm"):
        assert "cat" in best_label(models / "coral_mobilenet_v2_1.0_224_int8.tflite", *cat)
    for file in ("mlperf_resnet8_fp32.tflite", "tflm_mnist_lstm_int8.tflite", "mnist.onnx"):
        assert "reference on" in ulna_command("compare", models / file, "--backends", "cpu")
    assert "Conv" in ulna_command("profile", SHAPES)
    assert "CONV_2D" in ulna_command("inspect", SHAPES)


def check_written_formats_on_every_backend():
    for file in ("shapes.tosa", "shapes.armnn"):
        ulna_command("convert", SHAPES, file)
        assert sees_a_star(file, "--backends", "cpu")
        assert sees_a_star(file, "--backends", "reference")
    assert sees_a_star(SHAPES, "--backends", "gpu")


def check_photos_and_sounds():
    for photo in ("star.jpg", "star.webp"):
        Image.open(DEMO / "sample.png").save(photo, quality=95)
        assert sees_a_star(SHAPES, photo=photo)
    Path("echo.onnx").write_bytes(onnx_model("g (float[n] x) => (float[n] y) { y = Identity(x) }"))
    tone = np.sin(np.arange(1600) / 10) / 2
    for sound in ("tone.wav", "tone.flac"):
        soundfile.write(sound, tone, 16000)
        ulna_command("run", "echo.onnx", sound, "-o", f"{sound}.npz")
        np.testing.assert_allclose(np.load(f"{sound}.npz")["y"], tone, atol=1e-4)


def check_the_hub():
    server = runpy.run_path(ROOT / "tests" / "support" / "file_server.py")
    with server["serving"]({"/owner/repo/resolve/v2/a/m.tflite": SHAPES.read_bytes()}) as address:
        environment = server["hub_environment"](address, Path("hub").absolute())
        assert sees_a_star("hf://owner/repo@v2/a/m.tflite", **environment)


def check_this_llvm_has_every_instruction_set():
    for target, names in TARGETS.items():
        for isa in names:
            done = export(SHAPES, Path(), target=target, isa=isa)
            assert done.object.read_bytes().startswith(b"\x7fELF")


def check_what_onnx_and_ml_dtypes_supply():
    """Ulna looks an operator that it does not know up in the onnx package's schemas."""
    with np.testing.assert_raises_regex(ulna.UnsupportedError, "Novel"):
        ulna.load(onnx_model("g (float[4] x) => (float[4] y) { y = Novel(x) }"))
    assert all(as_dtype(name).name == name for name in DTYPE_NAMES.values() if name != "string")


def check_beside_numba(model):
    with_numba = runpy.run_path(PROGRAMS)["with_numba"]
    reference = ulna.load(model, backends=["reference"])
    images = (np.full((1, 1, 28, 28), brightness, np.float32) for brightness in (1, 1, 2))
    expected = [scores for image in images for scores in reference.run(image).values()]
    np.testing.assert_allclose(with_numba(model), expected, rtol=1e-4, atol=1e-4)


def check_on_ray(model):
    # The paths of Ray's sockets must be short, so it gets a folder of its own.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        command = [sys.executable, "-I", PROGRAMS, "on_ray", model, folder]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout.splitlines()[-1])["rows"]
    assert sorted(row["id"] for row in rows) == list(range(12))
    reference = ulna.load(model, backends=["reference"])
    for row in rows:
        image = np.full((1, 1, 28, 28), row["id"] / 8, np.float32)
        ((name, scores),) = reference.run(image).items()
        np.testing.assert_allclose(row[name], scores[0], rtol=1e-4, atol=1e-4)


def main(shared, with_ray):
    assert Path(ulna.__file__).is_relative_to(sys.prefix)
    assert not any(map(shutil.which, ("cc", "gcc", "clang", "as", "ld")))
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        check_commands(shared / "models", shared / "samples")
        check_written_formats_on_every_backend()
        check_photos_and_sounds()
        check_the_hub()
        check_this_llvm_has_every_instruction_set()
        check_what_onnx_and_ml_dtypes_supply()
        check_beside_numba(shared / "models" / "mnist.onnx")
        if with_ray:
            check_on_ray(shared / "models" / "mnist.onnx")
    packages = (f"{name} {version(name)}" for name in ("llvmlite", "numba", "numpy", "onnx"))
    print(f"Ulna works on Python {platform.python_version()} with {', '.join(packages)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), with_ray="--ray" in sys.argv)
