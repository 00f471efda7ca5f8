"""The Python, shell and C examples of every page run, and print what they are shown to."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.language.models import save_random_model
from tests.manual.pages import PAGES, blocks_of
from tests.support.command import SHAPES, STAR, save_onnx
from tests.support.resources import (
    ROOT,
    model_path,
    sample_path,
    tool_path,
    torch_models_python,
    tosa_environment,
)
from tests.support.tflite_files import Operator, Tensor, with_signatures


def copy_of(find, *arguments):
    return lambda path: shutil.copy(find(*arguments), path)


def photos(folder):
    folder.mkdir()
    Image.open(STAR).save(folder / "star.jpg")


def samples(folder):
    folder.mkdir()
    for angle in range(0, 360, 60):
        Image.open(STAR).rotate(angle).save(folder / f"{angle}.png")


def classifier(path):
    weights = {"w": np.random.default_rng(0).normal(size=(8, 3, 3, 3))}
    nodes = [("Conv", ["image", "w"], "maps"), ("GlobalAveragePool", ["maps"], "scores")]
    save_onnx(path, nodes, {"image": ("float32", [1, 3, 32, 32])}, ["scores"], weights)


def image_model(path):
    inputs, weights = {"image": ("float32", ["n", 3, 224, 224])}, {"w": np.ones((2, 3, 1, 1))}
    save_onnx(path, [("Conv", ["image", "w"], "scores")], inputs, ["scores"], weights)


def text_model(path):
    names = ["input_ids", "attention_mask", "token_type_ids"]
    inputs = dict.fromkeys(names, ("int64", ["batch", "length"]))
    save_onnx(path, [("Max", names, "hidden")], inputs, ["hidden"])


def speech_model(path):
    ends = ([Tensor((2,), "int32", name=name)] for name in ("tokens", "logits"))
    path.write_bytes(with_signatures(decode=Operator("NEG", *ends)))


def main_c(path):
    path.write_text(next(block.text for block in blocks_of("guide.md") if block.language == "c"))


# What to put under each name that a page uses.
FILES = {
    "examples/": lambda path: shutil.copytree(ROOT / "examples", path),
    "mobilenet_v2.tflite": copy_of(model_path, "coral_mobilenet_v2_1.0_224_int8.tflite"),
    "cat.png": copy_of(sample_path, "chelsea.png"),
    "imagenet_labels.txt": copy_of(sample_path, "imagenet_labels.txt"),
    "photos/": photos,
    "samples/": samples,
    "classifier.onnx": classifier,
    **dict.fromkeys(
        ["model.tflite", "keyword_spotting_int8.tflite", "mobilenet_v2_int8.tflite"],
        copy_of(Path, SHAPES),
    ),
    "model.onnx": image_model,
    "smollm2.gguf": save_random_model,
    "minilm.onnx": text_model,
    "speech.tflite": speech_model,
    "input.txt": lambda path: path.write_text("0 " * 32 * 32 * 3),
    "app.py": lambda path: path.write_text("import tflite_runtime.interpreter"),
    "main.c": main_c,
}
PROGRAMS = ("cc", "aarch64-linux-gnu-gcc")
EXAMPLES = {
    page: "".join(x.text for x in blocks_of(page) if x.language in ("python", "sh", "console"))
    for page in PAGES
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * ("import torch" in examples))
        for page, examples in EXAMPLES.items()
        if examples
    ],
)
def test_a_page_can_be_followed(page, tmp_path):
    for name, make in FILES.items():
        if name in EXAMPLES[page]:
            make(tmp_path / name)
    for program in set(PROGRAMS) & set(EXAMPLES[page].split()):
        tool_path(program)
    programs, environment = [Path(sys.executable).parent], dict(os.environ)
    if page == "tosa.md":
        programs.append(tosa_environment("ethos-u-vela") / "bin")
        environment["ULNA_TOSA_PYTHON"] = str(tosa_environment("tosa-tools") / "bin" / "python")
    environment["PATH"] = os.pathsep.join([*map(str, programs), os.environ["PATH"]])
    environment["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT / "src", ROOT)))
    python = torch_models_python() if "import torch" in EXAMPLES[page] else sys.executable
    command = [python, "-m", "tests.manual.follow", page]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
