"""Debian's Arm NN 20.08, under Debian's Python: `python3 real_armnn.py JOBS.json`.

A job has a `model`, which is run on the arrays in `inputs`; its results go to `results`. With
`save`, Arm NN's serializer writes the network there. What Arm NN refuses goes to `results.error`.

That release's PyArmNN has no serializer and no deserializer, so those are called through ctypes.
"""

import ctypes
import json
import sys
from ctypes import byref, c_void_p
from pathlib import Path

import numpy as np
import pyarmnn as ann
from pyarmnn._generated import pyarmnn as swig

LIBRARY = ctypes.CDLL("libarmnnSerializer.so")
STANDARD = ctypes.CDLL("libstdc++.so.6")
OFSTREAM = "_ZNSt14basic_ofstreamIcSt11char_traitsIcEE"
DTYPES = {
    ann.DataType_Float16: np.float16,
    ann.DataType_Float32: np.float32,
    ann.DataType_QAsymmU8: np.uint8,
    ann.DataType_QAsymmS8: np.int8,
    ann.DataType_QSymmS8: np.int8,
    ann.DataType_QSymmS16: np.int16,
    ann.DataType_Signed32: np.int32,
    ann.DataType_Boolean: np.bool_,
}


def _create(symbol):
    function = LIBRARY[symbol]
    function.restype = c_void_p
    return c_void_p(function())


def save(network, path):
    serializer = _create("_ZN15armnnSerializer11ISerializer9CreateRawEv")
    serialize = LIBRARY["_ZN15armnnSerializer10Serializer9SerializeERKN5armnn8INetworkE"]
    serialize(serializer, c_void_p(int(network.this)))
    stream, out_and_binary = ctypes.create_string_buffer(1024), 16 | 4
    STANDARD[f"{OFSTREAM}C1EPKcSt13_Ios_Openmode"](stream, str(path).encode(), out_and_binary)
    LIBRARY["_ZN15armnnSerializer10Serializer22SaveSerializedToStreamERSo"](serializer, stream)
    STANDARD[f"{OFSTREAM}D1Ev"](stream)


def load(path):
    data = np.fromfile(path, np.uint8)
    start, end = data.ctypes.data, data.ctypes.data + data.size
    vector, unique_pointer = (c_void_p * 3)(start, end, end), (c_void_p * 2)()
    LIBRARY["_ZN17armnnDeserializer12Deserializer23CreateNetworkFromBinaryERKSt6vectorIhSaIhEE"](
        byref(unique_pointer), _create("_ZN17armnnDeserializer13IDeserializer9CreateRawEv"), vector
    )
    # A SWIG object holds its pointer just after the header that every Python object has.
    network = ann.INetwork()
    pointer = c_void_p.from_address(id(network.this) + object.__basicsize__)
    pointer.value = next(address for address in unique_pointer if _is_on_heap(address))
    return network


def _is_on_heap(address):
    """Of a `unique_ptr`'s two words, the other is its deleter, which is in a library."""
    return not ctypes.CDLL(None).dladdr(c_void_p(address), ctypes.create_string_buffer(64))


def run(network, arrays, input_ids, output_ids):
    runtime = ann.IRuntime(ann.CreationOptions())
    optimized, _ = ann.Optimize(network, [ann.BackendId("CpuRef")], runtime.GetDeviceSpec())
    number, _ = runtime.LoadNetwork(optimized)
    inputs = [
        (binding, swig.ConstTensor(runtime.GetInputTensorInfo(number, binding), array.data))
        for binding, array in zip(input_ids, arrays, strict=True)
    ]
    infos = [runtime.GetOutputTensorInfo(number, binding) for binding in output_ids]
    results = [np.zeros(list(info.GetShape()), DTYPES[info.GetDataType()]) for info in infos]
    outputs = [swig.Tensor(info, result.data) for info, result in zip(infos, results, strict=True)]
    runtime.EnqueueWorkload(number, inputs, list(zip(output_ids, outputs, strict=True)))
    return results


def do(job):
    arrays = [np.ascontiguousarray(array) for array in np.load(job["inputs"]).values()]
    if job["model"].endswith(".tflite"):
        parser = ann.ITfLiteParser()
        network = parser.CreateNetworkFromBinaryFile(job["model"])
        inputs, outputs = (
            parser.GetSubgraphInputTensorNames(0),
            parser.GetSubgraphOutputTensorNames(0),
        )
        input_ids = [parser.GetNetworkInputBindingInfo(0, name)[0] for name in inputs]
        output_ids = [parser.GetNetworkOutputBindingInfo(0, name)[0] for name in outputs]
    else:
        network, input_ids, output_ids = load(job["model"]), range(len(arrays)), range(job["count"])
    if job["save"]:
        save(network, job["save"])
    np.savez(job["results"], *run(network, arrays, input_ids, output_ids))


if __name__ == "__main__":
    for job in json.loads(Path(sys.argv[1]).read_text()):
        try:
            do(job)
        except RuntimeError as error:
            Path(job["results"]).with_suffix(".error").write_text(str(error))
