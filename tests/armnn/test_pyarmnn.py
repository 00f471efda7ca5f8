"""`ulna.pyarmnn`: one program under both libraries, and what only later releases have."""

import json

import numpy as np
import pytest

import ulna
import ulna.pyarmnn as ann
from tests.armnn.debian import run_script
from tests.armnn.pyarmnn_program import Program, noise
from tests.builder import oracles
from tests.support.resources import model_path


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    theirs, ours = (tmp_path_factory.mktemp(name) for name in ("theirs", "ours"))
    model = model_path("mlperf_ad01_int8.tflite")
    run_script("pyarmnn_program.py", theirs, model)
    Program(ann, ours).main(model)
    return theirs, ours


def assert_close(actual, path):
    """Arm NN computes quantized layers in floats, which may land one step away."""
    for name, wanted in np.load(path).items():
        if name[0] == "y" and not (path.stem.startswith("Lstm") and name == "y0"):  # Its scratch.
            close = {"atol": 1} if wanted.itemsize == 1 else {"atol": 2e-5, "rtol": 2e-5}
            assert (actual[name].shape, actual[name].dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(actual[name] * 1.0, wanted, err_msg=path.stem, **close)


@pytest.mark.slow
def test_every_network_gives_the_same_results(folders):
    theirs, ours = folders
    paths = list(theirs.glob("*.npz"))
    assert len(paths) > 90
    for path in paths:
        assert_close(np.load(ours / path.name), path)


def test_files_from_arm_nns_serializer_give_its_results(folders):
    # It saves SoftReLu as Sigmoid.
    paths = [path for path in folders[0].glob("*.armnn") if path.stem != "SoftReLu"]
    assert len(paths) > 90
    for path in paths:
        model = ulna.load(path, backends=["reference"])
        arrays = np.load(path.with_suffix(".npz"))
        results = model.run({info.name: arrays[info.name] for info in model.inputs})
        assert_close(results, path.with_suffix(".npz"))


def test_names_defaults_and_helpers_are_the_same(folders):
    theirs, ours = (json.loads((folder / "facts.json").read_text()) for folder in folders)
    # Later releases gave convolutions strides of 1, and dropped one data type.
    kinds = ("Convolution2d", "DepthwiseConvolution2d")
    theirs["defaults"] |= {f"{kind}Descriptor.m_Stride{axis}": 1 for kind in kinds for axis in "XY"}
    theirs["enums"] |= {"DataType_QSymmS8": 6, "DataType_QAsymmS8": 7}
    assert set(theirs.pop("classes")) <= set(ours["classes"])
    for key in ("defaults", "enums"):
        assert theirs.pop(key).items() <= ours[key].items()
    assert theirs.items() <= ours.items()


def loaded(network, backends=("CpuAcc", "CpuRef"), options=None):
    runtime = ann.IRuntime(ann.CreationOptions())
    optimized, _ = ann.Optimize(
        network, map(ann.BackendId, backends), runtime.GetDeviceSpec(), options
    )
    return runtime, runtime.LoadNetwork(optimized)[0]


@pytest.fixture
def saved(tmp_path):
    b = ulna.Builder()
    ulna.write(b.build(y=b.relu(b.input("x", [2, 3]), name="rectify")), tmp_path / "relu.armnn")
    parser = ann.IDeserializer()
    network = parser.CreateNetworkFromBinary(str(tmp_path / "relu.armnn"))
    given, wanted = (
        parser.GetNetworkInputBindingInfo(0, "x"),
        parser.GetNetworkOutputBindingInfo(0, "y"),
    )
    return network, given, wanted


def test_outputs_are_filled_in_place_and_inputs_stay_writable(saved):
    network, given, wanted = saved
    (runtime, number), x = loaded(network), noise(6)
    inputs, outputs = ann.make_input_tensors([given], [x]), ann.make_output_tensors([wanted])
    (y,) = ann.workload_tensors_to_ndarray(outputs)
    for _ in range(2):
        x *= -1
        runtime.EnqueueWorkload(number, inputs, outputs)
        np.testing.assert_array_equal(y, x.clip(0).reshape(2, 3))


@pytest.mark.parametrize("flat", [False, True])
def test_a_large_output_is_written_where_it_lies(tmp_path, flat):
    b, path, x = ulna.Builder(), tmp_path / "large.armnn", noise(200, 100)
    ulna.write(b.build(y=b.relu(b.input("x", x.shape))), path)
    parser = ann.IDeserializer()
    runtime, number = loaded(parser.CreateNetworkFromBinary(str(path)))
    wanted = parser.GetNetworkOutputBindingInfo(0, "y")
    if flat:
        wanted[1].SetShape(ann.TensorShape((x.size,)))
    inputs = ann.make_input_tensors([parser.GetNetworkInputBindingInfo(0, "x")], [x])
    outputs = ann.make_output_tensors([wanted])
    for _ in range(2):
        x *= -1
        runtime.EnqueueWorkload(number, inputs, outputs)
        (y,) = ann.workload_tensors_to_ndarray(outputs)
        np.testing.assert_array_equal(y.reshape(x.shape), x.clip(0))


def test_tensors_that_come_again_and_take_turns(saved):
    network, given, wanted = saved
    (runtime, number), outputs = loaded(network), ann.make_output_tensors([wanted])
    arrays = [np.zeros((2, 3), np.float32) for _ in range(2)]
    inputs = [ann.make_input_tensors([given], [x]) for x in arrays]
    for value, which in enumerate([0] * 6 + [1] * 6 + [0, 1]):
        arrays[which][:] = value
        runtime.EnqueueWorkload(number, inputs[which], outputs)
        assert (ann.workload_tensors_to_ndarray(outputs)[0] == value).all()


def test_profiling_and_debugging(saved, capsys, tmp_path):
    network, given, wanted = saved
    tensors = ann.make_input_tensors([given], [noise(2, 3)]), ann.make_output_tensors([wanted])
    runtime, number = loaded(network, ["CpuRef"], ann.OptimizerOptions(False, True))
    profiler = runtime.GetProfiler(number)
    profiler.EnableProfiling(True)
    for _ in range(3):
        runtime.EnqueueWorkload(number, *tensors)
    inference, workloads = ann.get_profiling_data(profiler)
    assert (inference["time_unit"], len(inference["execution_time"])) == ("us", 3)
    assert {(w["backend"], len(w["execution_time"])) for w in workloads.values()} == {("CpuRef", 3)}
    assert "EnqueueWorkload" in profiler.event_log()
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["layerName"] for line in lines] == ["rectify"] * 3
    optimized, messages = ann.Optimize(network, ["GpuFsa", "CpuRef"], runtime.GetDeviceSpec())
    assert "GpuFsa" in messages[0]
    optimized.SerializeToDot(str(tmp_path / "relu.dot"))
    assert "rectify" in (tmp_path / "relu.dot").read_text()


def test_model_options_become_ulnas():
    cpu = ann.BackendOptions(ann.BackendId("CpuAcc"))
    cpu.AddOption(ann.BackendOption("NumberOfThreads", 3))
    options = ann.OptimizerOptions(True, False, False, 0, False, [ann.BackendOptions(cpu)])
    assert options.load_options() == {"threads": 3, "precision": "float16"}


def test_the_onnx_parser():
    path, parser = model_path("mnist.onnx"), ann.IOnnxParser()
    runtime, number = loaded(parser.CreateNetworkFromBinaryFile(str(path)))
    outputs = ann.make_output_tensors([parser.GetNetworkOutputBindingInfo("Plus214_Output_0")])
    inputs = ann.make_input_tensors([parser.GetNetworkInputBindingInfo("Input3")], [noise(28, 28)])
    runtime.EnqueueWorkload(number, inputs, outputs)
    (wanted,) = ulna.load(path).run(noise(28, 28)[None, None]).values()
    np.testing.assert_array_equal(ann.workload_tensors_to_ndarray(outputs)[0], wanted)


def test_each_run_reads_a_strided_array_again():
    path, parser = model_path("mnist.onnx"), ann.IOnnxParser()
    runtime, number = loaded(parser.CreateNetworkFromBinaryFile(str(path)))
    pixels, model = np.zeros((4, 7, 28), np.float32).swapaxes(0, 1), ulna.load(path)
    outputs = ann.make_output_tensors([parser.GetNetworkOutputBindingInfo("Plus214_Output_0")])
    inputs = ann.make_input_tensors([parser.GetNetworkInputBindingInfo("Input3")], [pixels])
    for frame in noise(4, *pixels.shape):
        pixels[...] = frame
        runtime.EnqueueWorkload(number, inputs, outputs)
        (wanted,) = model.run(frame.reshape(1, 1, 28, 28)).values()
        np.testing.assert_array_equal(ann.workload_tensors_to_ndarray(outputs)[0], wanted)


def test_depthwise_weights_as_later_releases_take_them(tmp_path):
    program, x, weights = Program(ann, tmp_path), noise(1, 4, 4, 3), noise(1, 3, 3, 3)
    descriptor = program.describe("DepthwiseConvolution2d", DataLayout="DataLayout_NHWC")
    program.layer("read", "DepthwiseConvolution2d", [descriptor], [x, weights], (1, 2, 2, 3))
    wanted = oracles.conv(x, weights.swapaxes(0, 3), strides=[1, 1], pads=[(0, 0)] * 2, groups=3)
    np.testing.assert_allclose(np.load(tmp_path / "read.npz")["y0"], wanted, atol=1e-5)
    held = descriptor, program.tensor(weights)
    with pytest.raises(RuntimeError, match="both of Arm NN's layouts"):
        program.layer("held", "DepthwiseConvolution2d", held, [x], (1, 2, 2, 3))


def test_mistakes_raise_what_pyarmnn_raises(saved):
    network, given, wanted = saved
    (runtime, number), outputs = loaded(network), ann.make_output_tensors([wanted])
    inputs = ann.make_input_tensors([given], [noise(6)])
    bytes_out = [(wanted[0], ann.Tensor(ann.TensorInfo((2, 3), ann.DataType_QAsymmU8)))]
    loose = ann.INetwork()
    loose.AddOutputLayer(0, name="end")
    for kind, message, mistake in (
        (TypeError, "float32", lambda: ann.make_input_tensors([given], [np.zeros(6)])),
        (ValueError, "6 elements", lambda: ann.make_input_tensors([given], [noise(5)])),
        (
            RuntimeError,
            "id 9",
            lambda: runtime.EnqueueWorkload(number, [(9, inputs[0][1])], outputs),
        ),
        (RuntimeError, "expected the inputs", lambda: runtime.EnqueueWorkload(number, [], outputs)),
        (RuntimeError, "not uint8", lambda: runtime.EnqueueWorkload(number, inputs, bytes_out)),
        (RuntimeError, "no network 5", lambda: runtime.GetProfiler(5)),
        (RuntimeError, "none of the backends", lambda: loaded(network, ["EthosNAcc"])),
        (RuntimeError, "'end' is not connected", lambda: loaded(loose)),
        (RuntimeError, "Cannot read", lambda: ann.ITfLiteParser().CreateNetworkFromBinaryFile("")),
        (AttributeError, "m_StrideX", lambda: setattr(ann.Pooling2dDescriptor(), "m_Stride", 2)),
        (TypeError, "lacks", lambda: loose.AddSoftmaxLayer(ann.PadDescriptor())),
    ):
        with pytest.raises(kind, match=message):
            mistake()
