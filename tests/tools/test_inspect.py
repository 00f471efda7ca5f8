import json
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import ulna
from tests.support.command import AWKWARD, SHAPES, STAR, save_identity, save_onnx
from tests.support.resources import model_path, tool_path
from ulna.backends import registry
from ulna.backends.reference import ReferenceBackend
from ulna.ops.contraction import Conv
from ulna.tools.outputs.formatting import printable


@pytest.fixture
def mixed(monkeypatch):
    class Convolver(ReferenceBackend):
        name = "convolver"

        def declines(self, node):
            return None if isinstance(node.op, Conv) else "it only convolves"

    monkeypatch.setitem(registry._registered, Convolver.name, Convolver)
    return (model_path("mnist.onnx"), "--backends", "convolver,reference")


@pytest.fixture
def dense():
    inputs, weights = {"x": ("float32", ["batch", 8])}, {"w": np.ones((8, 3))}
    return save_onnx("dense.onnx", [("MatMul", ["x", "w"], "y")], inputs, ["y"], weights)


def laid_out(path):
    return json.loads(subprocess.check_output([tool_path("dot"), "-Tjson0", path]))


def test_mobilenet_has_its_published_size(ulna_command):
    path = model_path("coral_mobilenet_v2_1.0_224_int8.tflite")
    found = ulna_command("inspect", path, "--json").json
    assert found["multiply_adds"] == pytest.approx(300e6, rel=0.01)
    assert found["inputs"][0]["shape"] == [1, 224, 224, 3]
    assert found["inputs"][0]["quantization"]["zero_point"] == 127
    assert {x["operator"]: x["layers"] for x in found["operators"]}["DEPTHWISE_CONV_2D"] == 17
    assert found["memory"]["arena"] >= found["memory"]["live"]
    assert found["memory"]["constants"] > 3.4e6


def test_figures_are_for_a_batch_of_one_and_wait_for_other_sizes(ulna_command, dense):
    shown = " ".join(ulna_command("inspect", dense).out.split())
    assert "float32[batch, 8]" in shown
    assert "figures are for x [1, 8] multiply-adds 24 weights" in shown
    for shape in (["n"], [1, "n"]):
        assert "give --input-shape" in ulna_command("inspect", save_identity("m.onnx", shape)).out
    found = ulna_command("inspect", dense, "--input-shape", "5,8", "--json").json
    assert found["multiply_adds"] == 5 * 8 * 3


def test_fallbacks_are_shown_with_their_reasons(ulna_command, mixed):
    assert "convolver: it only convolves" in ulna_command("inspect", *mixed).out
    assert "fell back" in ulna_command("run", *mixed).out


def test_drawings_are_coloured_by_backend(ulna_command, mixed):
    ulna_command("inspect", *mixed, "--dot", "before.dot")
    ulna_command("inspect", *mixed, "--dot", "after.dot", "--optimized")
    before, after = laid_out("before.dot"), laid_out("after.dot")
    # The file has 12 layers in a chain, but for one that only reshapes a constant.
    assert (len(before["objects"]), len(before["edges"])) == (11 + 2, 12)
    assert "float32[1, 8, 28, 28]" in str(before["edges"])
    assert "float32[1, 28, 28, 8]" in str(after["edges"])
    convolutions = [box for box in after["objects"] if "<b>Conv</b>" in box["label"]]
    others = {box["fillcolor"] for box in after["objects"] if box not in convolutions}
    assert len(convolutions) == 2
    assert all(box["fillcolor"] not in others and "pads" in box["label"] for box in convolutions)


@pytest.mark.parametrize("name", [AWKWARD[:30], AWKWARD[-25:], "end\\"])
def test_names_stay_text_in_tables_and_drawings(ulna_command, name):
    tool_path("dot")
    path = save_identity("m.onnx", [name], name=name)
    assert printable(name) in ulna_command("inspect", path, "--layers", "--dot", "m.svg").out
    texts = [element.text for element in ElementTree.parse("m.svg").iter()]
    assert printable(name).strip() in [text.strip() for text in texts if text]


def test_the_model_is_not_drawn_over(ulna_command, dense):
    ulna_command("inspect", dense, "--dot", dense, status=2)
    assert list(ulna.read(dense).outputs) == ["y"]


def test_a_profile_covers_the_layers_and_makes_a_trace(ulna_command):
    found = ulna_command("profile", SHAPES, STAR, "--json", "--trace", "t.json").json
    covered = {layer["name"] for kernel in found["kernels"] for layer in kernel["layers"]}
    assert covered == {layer.name for layer in ulna.read(SHAPES).layers}
    slices = [e for e in json.loads(Path("t.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert [event["name"] for event in slices] == [kernel["name"] for kernel in found["kernels"]]
    assert slices[-1]["ts"] + slices[-1]["dur"] == pytest.approx(found["seconds"] * 1e6, abs=0.1)
    assert ulna_command("profile", SHAPES, "--top", 1).out.count("█" * 12) == 1


def test_bench_times_each_engine(ulna_command):
    command = ("bench", SHAPES, "--seconds", 0, "--against", "litert", "--threads", 1)
    timings = ulna_command(*command, "--json").json["timings"]
    assert list(timings) == ["Ulna", "LiteRT"]
    assert all(0 < t["least"] <= t["median"] <= t["p90"] for t in timings.values())
    assert "times the speed of LiteRT" in ulna_command(*command).out


def test_convert_fixes_shapes_and_keeps_the_results(ulna_command, dense):
    ulna_command("convert", dense, "dense.armnn", "--input-shape", "x=2,8")
    (y,) = ulna.load("dense.armnn").run(np.ones((2, 8), np.float32)).values()
    assert y.tolist() == [[8] * 3] * 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("m.txt", ".armnn"),
        ("m.armnn --option colour=red", "colour"),
        ("m.armnn --option path=x", "path"),
    ],
)
def test_convert_says_what_it_cannot_do(ulna_command, arguments, words):
    assert words in ulna_command("convert", SHAPES, *arguments.split(), status=2).err


@pytest.mark.parametrize(("path", "shapes"), [(None, None), ("m.armnn", (1, 32, 32, 3))])
def test_write_checks_its_arguments(path, shapes):
    with pytest.raises(ulna.InputError, match="expected a"):
        ulna.write(ulna.read(SHAPES), path, input_shapes=shapes)


def test_a_missing_shape_is_asked_for_by_its_flag(ulna_command, dense):
    assert "--input-shape" in ulna_command("convert", dense, "dense.tosa", status=2).err


def test_export_writes_here_for_every_instruction_set(ulna_command):
    done = ulna_command("export", SHAPES, "--target", "aarch64-linux")
    assert "neon, neon-dot, neon-i8mm" in done.out
    assert sorted(map(str, Path().iterdir())) == ["shapes_int8.h", "shapes_int8.o"]


def test_a_placement_that_a_run_must_decide_is_no_fallback(ulna_command):
    shown = ulna_command("inspect", model_path("silero_vad.onnx"), "--no-cache").out
    assert "only expected" in shown and "fell back" not in shown
