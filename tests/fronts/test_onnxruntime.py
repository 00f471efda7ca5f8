"""The ONNX Runtime front, against ONNX Runtime itself."""

import queue
import shutil

import numpy as np
import onnx
import onnxruntime as theirs
import pytest

import ulna
from tests.support.onnx_cases import assert_matches
from tests.support.onnx_text import parsed
from tests.support.resources import model_path
from ulna import onnxruntime as ours


def model(text):
    proto = parsed(text)
    onnx.helper.set_model_props(proto, {"character": "a\nb"})
    proto.producer_name, proto.doc_string, proto.model_version = "tests", "About it.", 7
    return proto.SerializeToString()


PAIR = model("""pair (float[n, 2] x, int64[n, ?] k, float[2] bias = {10, 20})
    => (float[n, 2] y, int64[n, ?] z) { y = Add(x, bias)  z = Neg(k) }""")
X, K = np.float32([[1, 2], [3, 4]]), np.int64([[1, 2, 3], [4, 5, 6]])


def assert_alike(program, source=PAIR):
    found, expected = (program(e, e.InferenceSession(source)) for e in (ours, theirs))
    np.testing.assert_equal(found, expected)
    # ONNX Runtime's int64 is C's long long, which NumPy prints differently.
    assert len({repr(x).replace(", dtype=int64", "") for x in (found, expected)}) == 1


FEEDS = {
    "arrays": lambda engine: {"x": X, "k": K},
    "lists": lambda engine: {"x": [[1, 2.5]], "k": [[1]]},
    "lists that lose": lambda engine: {"x": [[1, 2]], "k": [[1.9, -1.9]]},
    "lists of arrays": lambda engine: {"x": list(X.astype(float)), "k": list(K)},
    "strided": lambda engine: {"x": X.T, "k": K[:, ::2]},
    "values": lambda engine: {"x": engine.OrtValue.ortvalue_from_numpy(X), "k": K},
    "a default replaced": lambda engine: {"x": X, "k": K, "bias": X[0]},
    "None for a default": lambda engine: {"x": X, "k": K, "bias": None},
    "one name, two sizes": lambda engine: {"x": X, "k": K[:1]},
    "empty": lambda engine: {"x": X[:0], "k": K[:0]},
}


@pytest.mark.parametrize("feed", FEEDS.values(), ids=FEEDS)
def test_every_form_of_input(feed):
    def program(engine, session):
        return [session.run(names, feed(engine)) for names in (None, [], ["z"], ("z", "y", "z"))]

    assert_alike(program)


@pytest.mark.parametrize("file", [None, "mnist.onnx", "silero_vad.onnx"])
def test_metadata(file):
    def program(engine, session):
        ends = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        meta = session.get_modelmeta()
        facts = ["producer_name", "graph_name", "domain", "description", "custom_metadata_map"]
        return (
            [[(arg.name, arg.type, arg.shape) for arg in args] for args in ends],
            [getattr(meta, fact) for fact in facts],
            session.get_provider_options()["CPUExecutionProvider"],
        )

    assert_alike(program, model_path(file) if file else PAIR)


def test_an_output_has_its_real_shape_where_the_file_declares_another():
    source = model("g (float[2, 4] x) => (float[2, 4] y) { y = ReduceMax(x) }")
    assert ours.InferenceSession(source).get_outputs()[0].shape == [1, 1]


def test_a_subclass_may_have_any_attributes():
    class Counting(ours.InferenceSession):
        def __init__(self, source):
            super().__init__(source)
            self.model = self._model = self._inputs = self._run = self.calls = 0

        def run(self, *arguments):
            self.calls += 1
            return super().run(*arguments)

    session = Counting(PAIR)
    np.testing.assert_equal(session.run(["z"], {"x": X, "k": K}), [-K])
    assert session.calls == 1


def test_options_and_providers(tmp_path):
    options = ours.SessionOptions()
    options.intra_op_num_threads = 1
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("n", 2)
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ours.InferenceSession(PAIR, options, providers)
    assert session.get_providers() == ours.get_available_providers() == ["CPUExecutionProvider"]
    assert session.get_inputs()[0].shape == [2, 2]
    session.set_providers(["CPUExecutionProvider"], [{"backends": "reference"}])
    assert {layer.backend for layer in session.ulna_model.placement} == {"reference"}
    again = ours.InferenceSession(tmp_path / "optimized.onnx")
    np.testing.assert_equal(again.run(["z"], {"x": X, "k": K}), [-K])


def test_enums_and_defaults_are_the_original_s():
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        found, expected = (getattr(engine, name).__members__ for engine in (ours, theirs))
        assert dict(found) == {key: int(value) for key, value in expected.items()}
    for name in ("SessionOptions", "RunOptions"):
        found, expected = (getattr(engine, name)() for engine in (ours, theirs))
        for key in (key for key in dir(expected) if not callable(getattr(expected, key))):
            if not key.startswith("_"):
                assert getattr(found, key) == getattr(
                    getattr(expected, key), "value", getattr(expected, key)
                )
    assert ours.get_device() == theirs.get_device()


def test_bindings_values_and_callbacks():
    def program(engine, session):
        target = engine.OrtValue.ortvalue_from_shape_and_type([2, 2], np.float32)
        binding = session.io_binding()
        binding.bind_cpu_input("x", X)
        binding.bind_input("k", "cpu", 0, np.int64, K.shape, K.ctypes.data)
        binding.bind_ortvalue_output("y", target)
        binding.bind_output("z")
        session.run_with_iobinding(binding)
        feed = {name: engine.OrtValue.ortvalue_from_numpy(x) for name, x in (("x", X), ("k", K))}
        (z,) = session.run_with_ort_values(["z"], feed)
        return binding.copy_outputs_to_cpu(), target.numpy().copy(), z.shape(), z.data_type()

    assert_alike(program)
    done = queue.Queue()
    ours.InferenceSession(PAIR).run_async(["z"], {"x": X, "k": K}, lambda *all: done.put(all), 5)
    np.testing.assert_equal(done.get(timeout=60), ([-K], 5, ""))


def running(feed, names=None):
    return lambda engine: engine.InferenceSession(PAIR).run(names, {"x": X, "k": K} | feed)


def terminated(engine):
    options = engine.RunOptions()
    options.terminate = True
    engine.InferenceSession(PAIR).run(None, {"x": X, "k": K}, options)


LOOKUP = model("lookup (int64[1] i) => (float[1] y) <float[2] t = {1, 2}> { y = Gather(t, i) }")
MISTAKES = {
    "no file": lambda engine: engine.InferenceSession("absent.onnx"),
    "no ONNX": lambda engine: engine.InferenceSession(b"this is not a model"),
    "no source": lambda engine: engine.InferenceSession(3),
    "missing": lambda engine: engine.InferenceSession(PAIR).run(None, {"x": X}),
    "index": lambda engine: engine.InferenceSession(LOOKUP).run(None, {"i": [2]}),
    "unknown input": running({"w": X}),
    "unknown output": running({}, ["w"]),
    "dtype": running({"x": X.astype(float)}),
    "rank": running({"x": X[0]}),
    "size": running({"x": X[:, :1]}),
    "text": running({"x": [["a", "b"]]}),
    "terminated": terminated,
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_raises_what_onnx_runtime_raises(mistake):
    with pytest.raises(Exception) as expected:
        mistake(theirs)
    state = ours.capi.onnxruntime_pybind11_state
    kind = getattr(state, expected.type.__name__, expected.type)
    with pytest.raises(kind) as found:
        mistake(ours)
    assert kind is TypeError or isinstance(found.value, ulna.UlnaError)
    if kind is not expected.type:
        assert str(found.value).split(" : ")[:3] == str(expected.value).split(" : ")[:3]


SCALED = model("scaled (float[n] x, int64 k) => (float[n] y) { f = Cast<to=1>(k)  y = Mul(x, f) }")


@pytest.mark.parametrize("k", [np.array(3), np.array([3]), [3], np.array([3, 4]), [[3]]], ids=str)
def test_a_scalar_input_takes_any_shape(k):
    assert_alike(lambda engine, session: session.run(None, {"x": X[0], "k": k}), SCALED)


def test_silero_takes_its_sample_rate_as_a_vector():
    feed = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array([16000])}
    feed["input"] = np.sin(np.arange(576, dtype=np.float32))[None]
    found, expected = (
        engine.InferenceSession(model_path("silero_vad.onnx")).run(None, feed)
        for engine in (ours, theirs)
    )
    for actual, wanted in zip(found, expected, strict=True):
        assert_matches(actual, wanted, rtol=1e-3, atol=1e-5)


def test_a_variant_of_the_session_outlives_the_file(tmp_path):
    (path := tmp_path / "scaled.onnx").write_bytes(SCALED)
    session = ours.InferenceSession(path)
    path.unlink()
    np.testing.assert_equal(session.run(None, {"x": X[0], "k": [3]}), [X[0] * 3])


WEIGHTS = np.arange(600, dtype=np.float32)


@pytest.fixture
def with_external_data(tmp_path):
    proto = parsed("g (float[1] x) => (float[600] y) { y = Mul(x, w) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    (path := tmp_path / "original" / "model.onnx").parent.mkdir()
    onnx.save(proto, path, save_as_external_data=True, location="weights.bin")
    return path


def session_with(engine, source, optimized="", **entries):
    options = engine.SessionOptions()
    options.optimized_model_filepath = str(optimized)
    for key, value in entries.items():
        options.add_session_config_entry(f"session.{key}", str(value))
    return engine.InferenceSession(source, options)


def assert_scales_the_weights(session):
    np.testing.assert_equal(session.run(None, {"x": np.float32([2])}), [2 * WEIGHTS])


@pytest.mark.parametrize("engine", [ours, theirs], ids=["ours", "theirs"])
def test_external_data_is_read_from_the_folder_that_is_set(engine, with_external_data, tmp_path):
    folder = {"model_external_initializers_file_folder_path": with_external_data.parent}
    path = with_external_data.rename(tmp_path / "model.onnx")
    (tmp_path / "weights.bin").write_bytes(bytes(WEIGHTS.nbytes))
    for source in (path.read_bytes(), str(path)):
        assert_scales_the_weights(session_with(engine, source, **folder))


@pytest.mark.parametrize("data_name", ["", "moved.bin"])
def test_an_optimized_model_needs_no_file_of_the_original(with_external_data, tmp_path, data_name):
    entries = {"optimized_model_external_initializers_file_name": data_name}
    session_with(ours, with_external_data, tmp_path / "copy.onnx", **entries)
    shutil.rmtree(with_external_data.parent)
    assert {path.name for path in tmp_path.iterdir()} == {"copy.onnx", data_name} - {""}
    for engine in (ours, theirs):
        assert_scales_the_weights(engine.InferenceSession(str(tmp_path / "copy.onnx")))


def test_an_optimized_model_does_not_overwrite_the_data_of_the_original(with_external_data):
    entries = {"optimized_model_external_initializers_file_name": "weights.bin"}
    with pytest.raises(ulna.InputError, match="would overwrite"):
        session_with(ours, with_external_data, with_external_data.with_name("copy.onnx"), **entries)
    assert_scales_the_weights(ours.InferenceSession(with_external_data))


def test_an_optimized_model_in_the_ort_format_is_refused(tmp_path):
    with pytest.raises(ours.capi.onnxruntime_pybind11_state.NotImplemented):
        session_with(ours, PAIR, tmp_path / "model.ort")
    assert not list(tmp_path.iterdir())
