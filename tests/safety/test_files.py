"""Files that are no models, names that are no identifiers, and a cache that is ill used."""

import gzip
import os
import pickle
import signal

import numpy as np
import pytest
from onnx import load_from_string

import ulna
from tests.safety import extremes
from tests.safety.confinement import confined
from tests.support.command import AWKWARD, SHAPES
from tests.support.gpu import require_gpu
from ulna.runtime.caching import files as cache

ONNX = extremes.dense_chain(4)
X = extremes.noise(1, 16)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (b"\x1c\0\0\0TF", "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n\n<!DOCTYPE html>\n<html><title>404</title>", "HTML page"),
        (b"\xef\xbb\xbf<html>", "HTML page"),
        (b'<?xml version="1.0"?><Error>', "XML"),
        (b'{"error": "not found"}', "JSON"),
        (gzip.compress(ONNX), "gzip"),
        (pickle.dumps([1]), "pickle"),
        (b'\x08\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
        (b"Entry not found", "starts with b'Entry not found'"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_file_that_is_no_model_is_named(data, words):
    with pytest.raises(ulna.ModelError, match=words):
        ulna.load(data)


@pytest.mark.parametrize("suffix", ["tflite", "onnx", "armnn", "tosa"])
def test_a_truncated_file_is_called_so(suffix, tmp_path):
    path = SHAPES if suffix == "tflite" else tmp_path / f"model.{suffix}"
    if suffix in ("armnn", "tosa"):
        ulna.write(ulna.read(ONNX), path)
    data = ONNX if suffix == "onnx" else path.read_bytes()
    for tenths in range(1, 10):
        with pytest.raises(ulna.ModelError, match="cut short"):
            ulna.read(data[: len(data) * tenths // 10])


@pytest.mark.parametrize(("backend", "suffix"), [("cpu", ".ll"), ("gpu", ".wgsl")])
def test_names_reach_neither_the_generated_code_nor_a_file_name(backend, suffix, tmp_path):
    if backend == "gpu":
        require_gpu()
    name, proto = f'marker {AWKWARD}"\0 @run', load_from_string(ONNX)
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    proto.graph.input[0].name = proto.graph.node[0].input[0] = proto.graph.node[0].name = name
    model = ulna.load(proto.SerializeToString(), backends=[backend], dump_dir=tmp_path / "dumps")
    model.prepare({name: X.repeat(2, 0).shape})
    for rows in (2, 3, 1):
        result = model.run({name: X.repeat(rows, 0)})["y"]
    np.testing.assert_allclose(result, ulna.load(ONNX).run(X)["y"], rtol=1e-4)
    files = list(tmp_path.rglob("*"))
    code = [path.read_text() for path in files if path.suffix in (suffix, ".s")]
    assert sum(path.suffix == suffix for path in files) >= 2
    assert not any("marker" in text for text in code + [path.name for path in files])


def _result(folder):
    model = ulna.load(ONNX, cache_dir=folder, threads=1)
    return model.run(X)["y"].tolist(), model.compilations


def test_the_cache_survives_a_kill_during_each_write(tmp_path):
    wanted, _ = _result(False)

    def killed(number, announce):
        checksum, calls = cache._checksum, iter(range(number, -1, -1))
        cache._checksum = lambda *given: (
            checksum(*given) if next(calls) else os.kill(os.getpid(), signal.SIGKILL)
        )
        return _result(tmp_path / str(number))

    assert list(confined(killed, [0, 1], 10, lambda signal, stage: signal)) == ["SIGKILL"] * 2
    for folder in tmp_path.iterdir():
        assert list(folder.glob("*-partial"))
        assert [_result(folder), _result(folder)] == [(wanted, 1), (wanted, 0)]


def test_eight_processes_compile_into_one_cache(tmp_path):
    wanted, children = _result(False)[0], []
    for _ in range(8):
        if not (child := os.fork()):
            try:
                os._exit(_result(tmp_path)[0] != wanted)
            finally:
                os._exit(2)
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 8
    assert _result(tmp_path) == (wanted, 0)
    assert not list(tmp_path.glob("*-partial"))
