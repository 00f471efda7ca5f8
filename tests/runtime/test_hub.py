import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import ulna
from tests.support.command import SHAPES

huggingface_hub = pytest.importorskip("huggingface_hub")


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """The Hub's files, by repository type, repository, revision and path."""
    files = {}

    def hf_hub_download(repository, file, repo_type, revision):
        path = tmp_path / "snapshot" / file
        path.parent.mkdir(parents=True, exist_ok=True)
        # In the Hub's cache, each file is a link into one folder of blobs.
        blob = tmp_path / "blobs" / file.replace("/", "-")
        blob.parent.mkdir(exist_ok=True)
        blob.write_bytes(files[repo_type, repository, revision, file])
        path.symlink_to(blob)
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    return files


@pytest.mark.parametrize(
    ("address", "key"),
    [
        ("hf://o/r/folder/m.tflite", ("model", "o/r", None, "folder/m.tflite")),
        (Path("hf://o/r@v2/m.tflite"), ("model", "o/r", "v2", "m.tflite")),
        ("hf://o/r@refs%2Fpr%2F1/m.tflite", ("model", "o/r", "refs/pr/1", "m.tflite")),
        ("hf://o/r@refs/pr/1/a/m.tflite", ("model", "o/r", "refs/pr/1", "a/m.tflite")),
        ("hf://o/r/m@2x.tflite", ("model", "o/r", None, "m@2x.tflite")),
        ("hf://datasets/o/r/m.tflite", ("dataset", "o/r", None, "m.tflite")),
        ("hf://spaces/o/r@main/m.tflite", ("space", "o/r", "main", "m.tflite")),
    ],
)
def test_an_address_names_a_file_in_a_repository(remote, address, key):
    remote[key] = SHAPES.read_bytes()
    assert ulna.read(address).layers == ulna.read(SHAPES).layers


@pytest.mark.parametrize("address", ["hf://", "hf://o", "hf://o/r", "hf://datasets/o/r"])
def test_an_address_without_a_file_gets_a_message(remote, address):
    with pytest.raises(ulna.InputError, match="expected hf://owner/repo/file"):
        ulna.read(address)


def test_a_missing_file_or_package_gets_a_message(remote, monkeypatch):
    with pytest.raises(ulna.InputError, match=r"cannot download 'm\.tflite'"):
        ulna.read("hf://o/r/m.tflite")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ulna.InputError, match="pip install 'huggingface_hub"):
        ulna.read("hf://o/r/m.tflite")


@pytest.mark.parametrize("location", ["data/w.bin", "../w.bin", "..\\w.bin"])
def test_external_data_comes_with_the_model(remote, location):
    text = (
        '<ir_version: 8, opset_import: ["": 17]> g (float[9] x) => (float[9] y) { y = Add(x, w) }'
    )
    model, weights = onnx.parser.parse_model(text), np.arange(9, dtype=np.float32)
    tensor = model.graph.initializer.add(name="w", dims=[9], data_type=1, data_location=1)
    tensor.external_data.add(key="location", value=location)
    remote["dataset", "o/r", "v2", "onnx/m.onnx"] = model.SerializeToString()
    remote["dataset", "o/r", "v2", "onnx/data/w.bin"] = weights.tobytes()
    address = "hf://datasets/o/r@v2/onnx/m.onnx"
    if location.startswith(".."):
        with pytest.raises(ulna.ModelError, match="outside"):
            ulna.load(address)
    else:
        np.testing.assert_array_equal(ulna.load(address).run(weights)["y"], weights * 2)
