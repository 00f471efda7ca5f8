import errno
import gc
import io
import logging
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import ulna
from tests.runtime.helpers import (
    RESNET,
    TINY,
    Spy,
    backend_named,
    floats,
    noise,
    only,
    python,
    taking,
)
from tests.support.resources import model_path
from ulna.runtime.caching import digests, files
from ulna.runtime.caching.cache import Cache
from ulna.runtime.compiling import progress


def compilations(file=TINY, **options):
    """How many a load takes, once its answer is known to be right."""
    model = ulna.load(model_path(file), **{"backends": ["spy"], **options})
    reference = ulna.load(
        model_path(file), backends=["reference"], rounding=options.get("rounding")
    )
    inputs = noise(model)
    np.testing.assert_array_equal(only(model.run(*inputs)), only(reference.run(*inputs)))
    return model.compilations


_LOAD = """
import sys, numpy as np, ulna
model = ulna.load(sys.argv[1], backends=["cpu"], cache_dir=sys.argv[2])
sums = [int(model.run(np.ones((n, 640), np.int8))["Identity"].sum()) // n for n in (1, 2, 3)]
heavy = ["llvmlite", "ml_dtypes", "onnx", "ulna.formats", "ulna.ops", "ulna.passes"]
heavy += ["ulna.backends.cpu.cores", "ulna.backends.cpu.irbuilder"]
print(model.compilations, [name for name in heavy if name in sys.modules], len(model.placement))
print(set(sums))
"""


def test_a_warm_load_neither_parses_nor_compiles_at_any_size(tmp_path):
    cold, warm = (python(_LOAD, model_path(TINY), tmp_path).splitlines() for _ in range(2))
    assert cold[0].startswith("2 ['llvmlite', 'ulna.formats'")
    assert warm == ["0 [] 10", cold[1]]


def test_the_key_has_the_options_the_backend_and_the_source(tmp_path, monkeypatch):
    marked = backend_named("marked", fingerprint=property(lambda self: os.environ["MARK"]))
    for mark, options in [
        ("a", {}),
        ("a", {"rounding": "reference"}),
        ("a", {"rewrite_limit": 7}),
        ("a", {"input_shapes": {"input_1": (2, 640)}}),
        ("a", {"backends": [marked]}),
        ("b", {"backends": [marked]}),
    ]:
        monkeypatch.setenv("MARK", mark)
        assert [compilations(cache_dir=tmp_path, **options) for _ in range(2)] == [1, 0]
    monkeypatch.setattr(digests.ULNA, "_digest", "another version")
    assert compilations(cache_dir=tmp_path) == 1


def test_a_packages_digest_follows_its_content_and_not_its_times(tmp_path, monkeypatch):
    (tmp_path / "inner").mkdir()
    monkeypatch.setitem(sys.modules, "package", type("Package", (), {"__path__": [str(tmp_path)]}))
    found, path = [], tmp_path / "inner" / "module.py"
    for text, when in [("x = 1", 0), ("x = 2", 0), ("x = 1", 5)]:
        path.write_text(text)
        os.utime(path, (when, when))
        found.append(digests.Package("package").digest(Cache(None)))
    assert found[0] == found[2] != found[1]
    upgraded = digests.Package("package")
    path.write_text("x = 333")
    assert upgraded.digest(Cache(None)) is None


def test_the_key_has_the_content_and_not_the_path(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NANOSECONDS", 0)
    options = {"backends": ["spy"], "cache_dir": tmp_path / "cache"}
    path = shutil.copy(model_path(RESNET), tmp_path / "model")
    assert ulna.load(path, **options).compilations == 1
    assert ulna.load(path.read_bytes(), **options).compilations == 0
    status, data = path.stat(), bytearray(path.read_bytes())
    data[100_000] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert ulna.load(path, **options).compilations == 1


def onnx_file(folder, text, weights=None):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')
    folder.mkdir(exist_ok=True)
    if weights is not None:
        (folder / "weights").unlink(missing_ok=True)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="weights")
    return folder / "m.onnx"


def test_the_key_has_the_external_data(tmp_path):
    text = "(float[512] x) => (float[512] y) { y = Add(x, w) }"
    for folder, seed, compiled in [("a", 0, 1), ("a", 0, 0), ("b", 1, 1), ("b", 2, 1)]:
        path = onnx_file(tmp_path / folder, text, weights := floats(512, seed=seed))
        model = ulna.load(path, backends=["spy"], cache_dir=tmp_path / "cache")
        np.testing.assert_array_equal(only(model.run(np.zeros(512, np.float32))), weights)
        assert model.compilations == compiled


def test_the_stages_of_a_model_with_sizes_from_data_are_cached(tmp_path):
    path = onnx_file(tmp_path, "(float[4] x) => (int64[1,N] y) { i = NonZero(x) y = Add(i, i) }")
    models = []
    for _ in range(2):
        models.append(ulna.load(path, backends=["spy"], cache_dir=tmp_path / "cache"))
        for x, y in [([1, 0, 1, 0], [0, 4]), ([0, 1, 1, 1], [2, 4, 6]), ([0, 0, 0, 1], [6])]:
            assert only(models[-1].run(x)).tolist() == [y]
    assert [bool(model.compilations) for model in models] == [True, False]


def test_generic_code_and_prepared_shapes_are_cached(tmp_path):
    path = onnx_file(tmp_path, "(float[N] x) => (float[N] y) { y = Mul(x, x) }")
    for prepared, compiled in [(2, 2), (2, 0), (3, 1)]:
        model = ulna.load(path, backends=["spy"], cache_dir=tmp_path)
        model.prepare({"x": (prepared,)})
        for size in (1, 2, 3):
            np.testing.assert_array_equal(only(model.run(x := floats(size))), x * x)
        assert model.compilations == compiled


def test_a_graph_that_a_run_chose_is_cached_for_its_settings(tmp_path, monkeypatch):
    def load():
        return ulna.load(model_path("silero_vad.onnx"), backends=["spy"], cache_dir=tmp_path)

    def speech(model, samples, rate):
        return model.run(floats(1, samples), floats(2, 1, 128), np.array(rate))["stateN"]

    cold = load()
    wide, narrow = speech(cold, 576, 16000), speech(cold, 288, 8000)
    with monkeypatch.context() as patch:
        patch.delattr("ulna.formats.importer_for")
        warm = load()
        np.testing.assert_array_equal([speech(warm, 576, 16000) for _ in range(2)], [wide] * 2)
        assert {place.backend for place in warm.placement} == {"spy"}
    assert set(warm.optimized_graph().backends.values()) == {"spy"}
    np.testing.assert_array_equal(speech(warm, 288, 8000), narrow)
    assert (cold.compilations, warm.compilations) == (2, 0)


def test_placement_is_a_guess_only_until_some_process_has_run_the_model(tmp_path):
    text = "(float[2,2] x, int64[1] a) => (float[2] y) { y = ReduceSum<keepdims=0>(x, a) }"
    options = {"backends": [backend_named("idle", declines=taking()), "spy"]}
    cold = ulna.load(path := onnx_file(tmp_path, text), cache_dir=tmp_path, **options)
    assert "only expected" in cold.placement[0].reason
    cold.run([[1, 2], [3, 4]], [0])
    assert cold.placement[0].backend == "spy"
    assert ulna.load(path, cache_dir=tmp_path, **options).placement == cold.placement


def test_a_cached_choice_is_not_used_for_other_settings(tmp_path):
    text = "(float[2,2] x, int64[1] a) => (float[2] y) { y = ReduceSum<keepdims=0>(x, a) }"
    path = onnx_file(tmp_path, text)
    for axis, sums in [(0, [4, 6]), (0, [4, 6]), (1, [3, 7]), (0, [4, 6])]:
        model = ulna.load(path, backends=["spy"], cache_dir=tmp_path)
        assert only(model.run([[1, 2], [3, 4]], [axis])).tolist() == sums


def test_a_model_on_two_backends_is_cached(tmp_path):
    options = {"backends": [backend_named("sums", declines=taking("add")), "reference"]}
    assert [compilations(RESNET, cache_dir=tmp_path, **options) for _ in range(2)] == [1, 0]


def test_an_unseeded_generator_starts_afresh_on_each_load(tmp_path):
    path = onnx_file(tmp_path, "(float[8] x) => (float[8] y) { y = RandomUniformLike(x) }")
    first, second = (ulna.load(path, backends=["spy"], cache_dir=tmp_path) for _ in range(2))
    assert (first.compilations, second.compilations) == (1, 0)
    assert not np.array_equal(only(first.run(floats(8))), only(second.run(floats(8))))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data + b"\0",
        lambda data: data[:40] + b"\xff" * 8 + data[48:],
        lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:],
    ],
)
def test_damaged_entries_are_built_again(damage, tmp_path):
    compilations(cache_dir=tmp_path)
    # Weights that are still in memory are not read from the disk.
    gc.collect()
    for path in list(tmp_path.iterdir()):
        data = damage(path.read_bytes().ljust(201))
        path.unlink()
        path.write_bytes(data)
        path.chmod(0o600)
    assert [compilations(cache_dir=tmp_path) for _ in range(2)] == [1, 0]


def test_an_entry_under_another_name_is_not_used(tmp_path):
    Cache(tmp_path).store("a", "code")
    Cache(tmp_path)._path("a").rename(Cache(tmp_path)._path("b"))
    assert Cache(tmp_path).load("b") is None


@pytest.mark.linux
def test_the_cache_is_private_and_not_trusted_otherwise(tmp_path, caplog):
    folder = tmp_path / "cache"
    Cache(folder).store("key", "code")
    (entry,) = folder.iterdir()
    assert [path.stat().st_mode & 0o777 for path in (folder, entry)] == [0o700, 0o600]
    for path, private in ((folder, 0o700), (entry, 0o600)):
        for others in (0o020, 0o002):
            path.chmod(private | others)
            with caplog.at_level(logging.WARNING, "ulna"):
                assert Cache(folder).load("key") is None
        path.chmod(private)
    assert caplog.text.count("other users can write") == 4
    assert Cache(folder).load("key") == "code"


def test_a_load_survives_a_cache_that_cannot_be_made_or_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert compilations(cache_dir=tmp_path / "file" / "cache") == 1

    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files, "_checksum", full)
    assert compilations(cache_dir=tmp_path / "full") == 1
    assert not list((tmp_path / "full").iterdir())


def test_the_least_recently_used_entries_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("ULNA_CACHE_BYTES", "35000")
    store = Cache(tmp_path)
    killed, foreign = tmp_path / "killed.ulna-partial", tmp_path / "notes.txt"
    for path in (killed, foreign):
        path.write_bytes(bytes(50_000))
        os.utime(path, (0, 0))
    for age, key in enumerate("abc"):
        store.store(key, bytes(10_000))
        os.utime(store._path(key), (age, age))
    store.load("a")
    store.store("d", bytes(10_000))
    store.store("e", bytes(40_000))
    assert [key for key in "abcde" if store.has(key)] == ["a", "c", "d"]
    assert (killed.exists(), foreign.exists()) == (False, True)


def test_large_arrays_come_back_aligned_and_read_only_and_are_checked(tmp_path):
    weights, cache = floats(100_001), Cache(tmp_path)
    assert cache.store("key", ["code", weights[:3], weights])
    stored = cache.load("key")
    np.testing.assert_array_equal(stored[2], weights)
    assert stored[2].ctypes.data % 64 == 0
    assert not stored[2].flags.writeable
    del stored
    pack = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    data = bytearray(pack.read_bytes())
    data[-200_000] ^= 1
    pack.write_bytes(data)
    assert cache.load("key") is None
    assert cache.store("key", [weights])
    np.testing.assert_array_equal(cache.load("key")[0], weights)


def test_readers_see_whole_entries_while_many_write(tmp_path, caplog):
    def write_and_read(n):
        Cache(tmp_path).store("key", np.full(50_000, n))
        return len(set(Cache(tmp_path).load("key")))

    with ThreadPoolExecutor(8) as pool, caplog.at_level(logging.WARNING, "ulna"):
        assert set(pool.map(write_and_read, range(40))) == {1}
    assert not caplog.text
    assert not list(tmp_path.glob("*-partial"))


def test_a_compilation_needs_only_write_of_standard_error(monkeypatch):
    monkeypatch.setattr(sys, "stderr", SimpleNamespace(write=len))
    assert compilations(cache_dir=False) == 1


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compilation_shows_progress_on_a_terminal(is_terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_SECONDS", 0.001)
    compile = Spy.compile

    def slow(backend, graph):
        while is_terminal and not screen.getvalue():
            time.sleep(0.001)
        return compile(backend, graph)

    monkeypatch.setattr(Spy, "compile", slow)
    compilations(cache_dir=False)
    assert ("Compiling the model" in screen.getvalue()) == is_terminal
    assert screen.getvalue().endswith(" \r") == is_terminal
