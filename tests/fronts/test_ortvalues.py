"""The ONNX Runtime front's values, devices, supplied weights and seed."""

import gc

import numpy as np
import onnx
import onnxruntime as theirs
import pytest

import ulna
from tests.support.onnx_text import parsed
from ulna import onnxruntime as ours

DTYPES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "bool"]
X = np.float32([[1, 2], [3, 4]])
ADD = parsed("add (float[n, 2] x) => (float[n, 2] y) { y = Add(x, bias) }")
ADD.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([10, 20]), "bias"))
engines = pytest.mark.parametrize("engine", [ours, theirs], ids=["ulna", "onnxruntime"])


def describe(value):
    methods = ["shape", "data_type", "element_type", "tensor_size_in_bytes", "device_name"]
    methods += ["has_value", "is_tensor", "is_sparse_tensor", "is_tensor_sequence"]
    return {name: getattr(value, name)() for name in [*methods, "__dlpack_device__"]}


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_value_describes_itself(dtype):
    found, expected = (e.OrtValue.ortvalue_from_numpy(X.astype(dtype)) for e in (ours, theirs))
    assert describe(found) == describe(expected)


def test_a_value_of_a_type_that_numpy_lacks():
    bits = np.uint16([0x3F80, 0x4000])
    found, expected = (
        e.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
        for e in (ours, theirs)
    )
    assert describe(found) == describe(expected)
    assert found.numpy().astype(float).tolist() == [1, 2]


@engines
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("as_capsule", [False, True])
def test_dlpack_shares_memory_both_ways(engine, dtype, as_capsule):
    array = X.astype(dtype)
    value = engine.OrtValue.from_dlpack(array.__dlpack__() if as_capsule else array)
    value.update_inplace(np.eye(2, dtype=dtype))
    np.testing.assert_array_equal(array, np.eye(2))
    assert np.from_dlpack(value).ctypes.data == array.ctypes.data == value.data_ptr()


def test_an_array_keeps_a_capsule_s_memory_alive():
    array = ours.OrtValue.from_dlpack(np.full(1 << 20, 7.0).__dlpack__()).numpy()
    gc.collect()
    assert (array == 7).all()


@engines
def test_outputs_pass_through_dlpack(engine):
    session = engine.InferenceSession(ADD.SerializeToString())
    (y,) = session.run_with_ort_values(None, {"x": engine.OrtValue.from_dlpack(X)})
    np.testing.assert_equal(np.from_dlpack(y), [[11, 22], [13, 24]])


@engines
def test_an_update_needs_the_same_size_but_not_the_same_shape(engine):
    value = engine.OrtValue.ortvalue_from_numpy(X.copy())
    value.update_inplace(np.float32([5, 6, 7, 8]))
    with pytest.raises(RuntimeError):
        value.update_inplace(X[0])
    np.testing.assert_equal(value.numpy(), [[5, 6], [7, 8]])


@engines
def test_devices_and_allocators(engine):
    device = engine.OrtDevice.make("cpu", 0)
    facts = device.device_id, device.device_type, device.device_vendor_id, device.device_mem_type
    assert [fact() for fact in facts] == [0, 0, 0, 0]
    allocator, memory_type = engine.OrtAllocatorType.ORT_ARENA_ALLOCATOR, engine.OrtMemType.DEFAULT
    memory = engine.OrtMemoryInfo("Cpu", allocator, 0, memory_type)
    engine.create_and_register_allocator(memory, engine.OrtArenaCfg(0, -1, -1, -1))
    value = engine.OrtValue.ortvalue_from_shape_and_type([3], np.int32, memory_info=memory)
    assert (value.shape(), value.device_name()) == ([3], "cpu")
    (provider,) = engine.get_ep_devices()
    assert provider.ep_name == "CPUExecutionProvider"
    assert provider.device.type == engine.OrtHardwareDeviceType.CPU


@pytest.mark.parametrize(
    "name",
    [
        "OrtAllocatorType",
        "OrtDeviceMemoryType",
        "OrtExecutionProviderDevicePolicy",
        "OrtHardwareDeviceType",
        "OrtMemType",
    ],
)
def test_enums(name):
    found, expected = (getattr(engine, name).__members__ for engine in (ours, theirs))
    assert dict(found) == {key: int(value) for key, value in expected.items()}


@engines
def test_a_session_describes_its_memory(engine):
    options = engine.SessionOptions()
    assert not options.has_providers()
    options.add_provider_for_devices(engine.get_ep_devices(), {})
    session = engine.InferenceSession(ADD.SerializeToString(), options)
    infos = session.get_input_memory_infos() + session.get_output_memory_infos()
    assert [info.name for info in infos] == ["Cpu", "Cpu"]
    assert session.create_ortvalue_from_shape_and_type([2], np.int8, "cpu").element_type() == 3
    assert session._providers == ["CPUExecutionProvider"]


def test_options_given_to_add_provider_reach_ulna():
    options = ours.SessionOptions()
    options.add_provider("CPUExecutionProvider", {"backends": "reference"})
    session = ours.InferenceSession(ADD.SerializeToString(), options)
    assert {layer.backend for layer in session.ulna_model.placement} == {"reference"}


@engines
def test_a_sequence_passes_from_one_session_to_another(engine):
    pack = parsed("pack (float[2, 2] x) => (seq(float[2, 2]) s) { s = SequenceConstruct(x, x) }")
    join = parsed(
        "join (seq(float[2, 2]) s) => (float[n, 2] y) { y = ConcatFromSequence<axis = 0>(s) }"
    )
    first, second = (engine.InferenceSession(m.SerializeToString()) for m in (pack, join))
    (value,) = first.run_with_ort_values(None, {"x": engine.OrtValue.ortvalue_from_numpy(X)})
    assert (value.is_tensor(), value.is_tensor_sequence()) == (False, True)
    assert (value.data_type(), value.element_type()) == ("seq(tensor(float))", 1)
    binding = second.io_binding()
    binding.bind_ortvalue_input("s", value)
    binding.bind_output("y")
    second.run_with_iobinding(binding)
    np.testing.assert_equal(binding.copy_outputs_to_cpu(), [np.vstack([X, X])])


@pytest.fixture
def with_external_data(tmp_path):
    """`x * scale + bias`, with each of the two weights in a file of its name."""
    model = parsed("f (float[n, 2] x) => (float[n, 2] y) { m = Mul(x, scale)  y = Add(m, bias) }")
    for name, data in (("scale", [2, 2]), ("bias", [10, 20])):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(data), name))
    separate = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, **separate)
    return tmp_path / "model.onnx"


SCALE = np.float32([2, 2]).tobytes()
SUPPLY_BIAS = {
    "shared": lambda options, value: options.add_initializer("bias", value),
    "external": lambda options, value: options.add_external_initializers(["bias"], [value]),
    "file": lambda options, value: options.add_external_initializers_from_files_in_memory(
        ["scale", "bias"], [SCALE, value.numpy().view(np.uint8)], [8, 8]
    ),
}


@engines
@pytest.mark.parametrize("supply", SUPPLY_BIAS.values(), ids=SUPPLY_BIAS)
def test_weights_from_the_options(engine, supply, with_external_data):
    for bias in np.float32([[1, 2], [5, 7]]):
        options, value = engine.SessionOptions(), engine.OrtValue.ortvalue_from_numpy(bias)
        # Otherwise ONNX Runtime may fold the file's weights before it looks at the options.
        options.graph_optimization_level = engine.GraphOptimizationLevel.ORT_DISABLE_ALL
        supply(options, value)
        session = engine.InferenceSession(with_external_data, options)
        np.testing.assert_equal(session.run(None, {"x": X}), [X * 2 + bias])


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [("absent", X[0], "no initializers named"), ("bias", X, r"float\[2\], but .* float32\[2, 2\]")],
)
def test_weights_that_do_not_fit_are_refused(name, array, message, with_external_data):
    options = ours.SessionOptions()
    options.add_external_initializers([name], [ours.OrtValue.ortvalue_from_numpy(array)])
    with pytest.raises(ours.capi._pybind_state.Fail, match=message):
        ours.InferenceSession(with_external_data, options)


def test_set_seed_makes_random_operators_repeatable(monkeypatch):
    monkeypatch.setattr(ours.environment, "_seed", None)
    noise = parsed("noise (float[2, 2] x) => (float[2, 2] y) { y = RandomNormalLike(x) }")

    def two_runs(seed):
        ours.set_seed(seed)
        session = ours.InferenceSession(noise.SerializeToString())
        return [session.run(None, {"x": X})[0].tolist() for _ in range(2)]

    first, second = two_runs(3)
    assert first != second
    assert two_runs(3) == [first, second] != two_runs(4)


MISTAKES = {
    "another device": lambda: ours.OrtValue.ortvalue_from_numpy(X, "cuda"),
    "strided": lambda: ours.OrtValue.from_dlpack(X.T),
    "another width": lambda: ours.OrtValue.ortvalue_from_numpy_with_onnx_type(X, 16),
    "another type": lambda: ours.OrtValue.ortvalue_from_numpy(X).update_inplace(X.astype(int)),
    "null": lambda: ours.IOBinding().bind_input("x", "cpu", 0, np.float32, [2], 0),
    "packed": lambda: ours.IOBinding().bind_input("x", "cpu", 0, 22, [32], X.ctypes.data),
    "no shape": lambda: ours.IOBinding().bind_output("y", buffer_ptr=X.ctypes.data),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_mistakes(mistake):
    with pytest.raises(ulna.UlnaError):
        mistake()
