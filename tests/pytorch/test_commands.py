"""The commands take a `.pt2` file, where PyTorch is absent."""

import numpy as np
import pytest

import ulna
from tests.pytorch.samples import read, runs_of
from tests.support.command import run_command


@pytest.fixture
def saved(tmp_path):
    def save(name):
        (path := tmp_path / f"{name}.pt2").write_bytes(read(path.name))
        return path

    return save


def assert_close_to_pytorch(path, name, tolerance):
    model = ulna.load(path, backends=["reference"], cache_dir=False)
    for inputs, expected in runs_of(name):
        for ours, theirs in zip(model.run(*inputs).values(), expected, strict=True):
            assert ours.shape == theirs.shape
            assert np.linalg.norm(ours - theirs) < tolerance * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("name", "suffix"), [("images_core", ".onnx"), ("text", ".onnx"), ("images", ".tflite")]
)
def test_convert(name, suffix, saved, capsys):
    path = saved(name)
    run_command(capsys, ["convert", path, path.with_suffix(suffix)], 0)
    assert_close_to_pytorch(path.with_suffix(suffix), name, 1e-5)


def test_noise_has_sizes_that_the_export_covers(saved, capsys):
    done = run_command(capsys, ["run", saved("guarded")], 0)
    assert "in the shape [6]" in done.out + done.err


@pytest.mark.slow
def test_quantize_profile_and_export(saved, capsys, tmp_path):
    path, quantized = saved("text"), tmp_path / "quantized.onnx"
    run_command(capsys, ["quantize", path, "-o", quantized], 0)
    assert_close_to_pytorch(quantized, "text", 0.1)
    assert "linear" in run_command(capsys, ["profile", path], 0).out
    options = ["--input-shape", "1,5", "--optimize", "size", "-o", tmp_path]
    run_command(capsys, ["export", path, *options], 0)
    assert "text_run" in (tmp_path / "text.h").read_text()
