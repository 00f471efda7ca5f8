import importlib
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import ulna
from tests.support.command import DEMO, SHAPES
from tests.support.resources import ROOT, model_path, sample_path
from ulna.tools.peers import LiteRT


def run_example(script, *arguments):
    command = [sys.executable, ROOT / "examples" / script, *arguments]
    return subprocess.check_output(command, text=True).splitlines()


def test_the_demo_model_knows_new_drawings_in_litert_too(monkeypatch):
    monkeypatch.syspath_prepend(DEMO)
    images, classes = importlib.import_module("drawing").examples(40, np.random.default_rng(7))
    model = ulna.load(SHAPES)
    for image, expected in zip((images ^ 0x80).view(np.int8)[:, None], classes, strict=True):
        assert model.run(image)["scores"].argmax() == expected
        assert LiteRT(SHAPES).run([image])[0].argmax() == expected


def test_a_little_training_beats_chance_before_and_after_quantizing():
    lines = run_example("shapes/train.py", "--steps", "200", "--folder", ".")
    in_float, in_int8 = (float(re.search(r"([\d.]+)%", line)[1]) for line in lines)
    assert min(in_float, in_int8) > 40


def test_the_detector_draws_a_box_round_the_cat():
    model, photo = model_path("ssd_mobilenet_v1_coco_uint8.tflite"), sample_path("chelsea.png")
    lines = run_example("detect.py", model, photo, "--labels", sample_path("coco_labels.txt"))
    assert lines[0].startswith("cat ")
    left, top, right, bottom = map(int, re.findall(r"\d+", lines[0].partition(" at ")[2]))
    before, after = (np.asarray(Image.open(path).convert("RGB")) for path in (photo, "boxes.png"))
    middle = (top + bottom) // 2
    assert (after[middle, left : left + 2] != before[middle, left : left + 2]).any()
    assert (after[middle, (left + right) // 2] == before[middle, (left + right) // 2]).all()


def test_the_kitten_is_nearest_to_the_cat():
    # A machine that has this model can reach the hub that it came from.
    model_path("minilm_l6_fp32.onnx")
    ranked = [line.split(maxsplit=1) for line in run_example("embed.py")]
    assert "kitten" in ranked[1][1]
    assert "bank" in ranked[-1][1]
    assert float(ranked[1][0]) > 0.5 > float(ranked[2][0])


@pytest.mark.slow
def test_whisper_hears_yes():
    # A machine that has this model can reach the hub.
    model_path("minilm_l6_fp32.onnx")
    assert run_example("transcribe.py", sample_path("yes_1000ms.wav")) == ["Yes."]
