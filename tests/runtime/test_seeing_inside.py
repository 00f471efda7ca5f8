import numpy as np
import pytest

import ulna
from tests.runtime.helpers import RESNET, accumulator, chain, noise, only
from tests.support.resources import model_path

VWW = "mlperf_vww_int8.tflite"


def test_debug_reports_each_output_of_each_layer_on_any_backend():
    reports = {}
    for backend in ("cpu", "reference"):
        model = ulna.load(model_path("mlperf_kws_int8.tflite"), backends=[backend])
        inputs, seen = noise(model), reports.setdefault(backend, [])
        assert np.array_equal(only(model.debug(seen.append, *inputs)), only(model.run(*inputs)))
        assert [(each.layer, each.name) for each in seen] == [
            (layer, name) for layer in model.layers for name in layer.outputs
        ]
    for ours, theirs in zip(*reports.values(), strict=True):
        np.testing.assert_array_equal(ours.data, theirs.data)
        assert ours.quantization.dtype == ours.data.dtype


def test_debug_reports_layers_that_the_optimizer_would_remove():
    graph = chain((2,), negated=lambda v, x: -v, unused=lambda v, x: v * 3, last=lambda v, x: x * 1)
    seen = []
    ulna.compile(graph).debug(seen.append, [1, 2])
    assert [each.data.tolist() for each in seen] == [[-1, -2], [-3, -6], [1, 2]]


def test_debug_advances_the_state_and_profile_does_not():
    model = ulna.compile(accumulator())
    model.debug(print, [1, 1, 1])
    assert model.profile([1, 1, 1])
    assert only(model.run([1, 1, 1])).tolist() == [2, 2, 2]


@pytest.mark.parametrize("backend", ["cpu", "reference", "spy"])
def test_a_profile_covers_the_layers(backend):
    model = ulna.load(model_path(RESNET), backends=[backend])
    kernels = model.profile(*noise(model), repeats=1)
    assert all(kernel.backend == backend and kernel.seconds >= 0 for kernel in kernels)
    convolutions = {layer for layer in model.layers if layer.operator == "CONV_2D"}
    assert convolutions <= {layer for kernel in kernels for layer in kernel.layers}


@pytest.mark.parametrize("file", [RESNET, VWW, "mediapipe_face_detection_short_range.tflite"])
def test_every_layer_is_placed_and_the_arena_is_near_the_peak_of_live_bytes(file):
    model = ulna.load(model_path(file))
    assert [(place.name, place.backend) for place in model.placement] == [
        (layer.name, "cpu") for layer in model.layers
    ]
    assert 0 < model.memory.live <= model.memory.arena <= 1.15 * model.memory.live


def test_one_setting_dumps_the_graphs_even_of_a_cached_model(tmp_path, monkeypatch):
    ulna.load(model_path(RESNET), backends=["spy"])
    monkeypatch.setenv("ULNA_DUMP_DIR", str(tmp_path / "dump"))
    ulna.load(model_path(RESNET), backends=["spy"])
    texts = {path.name: path.read_text() for path in (tmp_path / "dump").rglob("*.txt")}
    assert "Conv(" in texts["00-read.txt"]
    assert any(name.endswith("-spy.txt") and "Conv(" in text for name, text in texts.items())


def test_a_dump_folder_that_cannot_be_made_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ulna.InputError, match="dump_dir"):
        ulna.compile(accumulator(), dump_dir=tmp_path / "file" / "dump")
