"""Time the gpu backend against LiteRT and ONNX Runtime on WebGPU, transfers included.

Each engine runs each model in its own process, one at a time, because each bundles its own WebGPU
implementation. An engine is timed only if its outputs agree with those of the model's own engine on
the CPU. If no WebGPU peer agrees, the baseline is PyTorch in eager mode.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import ulna
from benchmarks import common
from benchmarks.catalog import Entry, is_float_model, read_catalog
from benchmarks.engines import as_list
from ulna.backends.gpu import GpuBackend
from ulna.ir.dims import Expr
from ulna.ir.types import Array
from ulna.options import Options
from ulna.tools.outputs.formatting import format_seconds
from ulna.tools.performance.timing import time_interleaved

MODELS = (
    *("mlperf_*_int8.tflite", "mlperf_*_fp32.tflite", "mediapipe_*", "minilm_l6_fp32.onnx"),
    *("coral_mobilenet_*", "st_mobilenet_*", "timm_*"),
)
BATCHES = (1, 32)
Result = dict[str, Any]
BoundCall = Callable[[], Any]


def bind_ulna(path: Path, arrays: Sequence[Array], adapter: str | None) -> BoundCall:
    model = ulna.load(path, backends=["gpu"], backend_options={"gpu": {"adapter": adapter}})
    return partial(model.run, *arrays)


def bind_litert(path: Path, arrays: Sequence[Array], in_float32: bool) -> BoundCall:
    from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator, Options
    from ai_edge_litert.interpreter import Interpreter

    options = Options(HardwareAccelerator.GPU | HardwareAccelerator.CPU)
    options.gpu_options.enforce_f32 = in_float32
    contents = _with_batch(path.read_bytes(), len(arrays[0]))
    output_details = Interpreter(model_content=contents).get_output_details()
    model = CompiledModel.from_buffer(contents, options=options)
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)

    def call() -> list[Array]:
        for buffer, array in zip(inputs, arrays, strict=True):
            buffer.write(array)
        model.run_by_index(0, inputs, outputs)
        return [buffer.read(size, dtype).reshape(shape) for buffer, size, dtype, shape in layouts]

    layouts = [
        (buffer, int(np.prod(details["shape"])), details["dtype"], details["shape"])
        for buffer, details in zip(outputs, output_details, strict=True)
    ]
    return call


def _with_batch(contents: bytes, batch: int) -> bytes:
    """The file with its batch size set, since LiteRT's GPU path compiles for the stored shapes."""
    import flatbuffers
    from ai_edge_litert.schema_py_generated import ModelT

    if batch == 1:
        return contents
    model, builder = ModelT.InitFromPackedBuf(contents), flatbuffers.Builder()
    for tensor in model.subgraphs[0].tensors:
        if tensor.shapeSignature is not None and tensor.shapeSignature[0] == -1:
            tensor.shape, tensor.shapeSignature = [batch, *tensor.shape[1:]], None
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def bind_onnxruntime(path: Path, arrays: Sequence[Array]) -> BoundCall:
    import onnxruntime
    import onnxruntime_ep_webgpu as webgpu

    onnxruntime.register_execution_provider_library("webgpu", webgpu.get_library_path())
    devices = [d for d in onnxruntime.get_ep_devices() if d.ep_name == webgpu.get_ep_name()]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_provider_for_devices(devices[:1], {})
    session = onnxruntime.InferenceSession(path, options)
    if session.get_providers()[0] != webgpu.get_ep_name():
        raise RuntimeError("its WebGPU provider did not start")
    feed = {info.name: array for info, array in zip(session.get_inputs(), arrays, strict=True)}
    return partial(session.run, None, feed)


def bind_pytorch(path: Path, arrays: Sequence[Array], in_float32: bool) -> BoundCall:
    from benchmarks.gpu_torch import bind_torch

    return bind_torch(path, arrays, in_float32)


Engines = dict[str, Callable[[Path, Sequence[Array]], BoundCall]]
WEBGPU: dict[str, Engines] = {
    ".tflite": {
        "LiteRT": partial(bind_litert, in_float32=False),
        "LiteRT f32": partial(bind_litert, in_float32=True),
    },
    ".onnx": {"ONNX Runtime": bind_onnxruntime},
}
EAGER: Engines = {
    "PyTorch": partial(bind_pytorch, in_float32=False),
    "PyTorch f32": partial(bind_pytorch, in_float32=True),
}
COLUMNS = ("Ulna", *(name for engines in (*WEBGPU.values(), EAGER) for name in engines))


def run_engine(bind: Callable[..., BoundCall], entry: Entry, seconds: float) -> Result:
    """Time one engine. `load` is the time from opening the device to the first result."""
    arrays, started = entry.arrays, time.perf_counter()
    call = bind(entry.path, arrays)
    outputs = as_list(call())
    load = time.perf_counter() - started
    median = time_interleaved({"": call}, seconds, rounds=2)[""].median
    return {"load": load, "seconds": median, "outputs": outputs}


def time_engines(engines: Engines, entry: Entry, seconds: float, result: Result) -> float | None:
    """Add each engine's times, or its failure, to `result`. Returns the best time, if any."""
    times = []
    for name, bind in engines.items():
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures = process.submit(run_engine, bind, entry, seconds).result()
        except Exception as error:
            result["faults"][name] = common.first_line(error)
            continue
        if (found := entry.check(figures.pop("outputs"))).holds:
            result["engines"][name] = figures
            times.append(figures["seconds"])
        else:
            wrong = f"wrong: error {found.error:.3g}, allowed {found.allowed:.3g}"
            result["faults"][name] = f"{wrong}, in {format_seconds(figures['seconds'])}"
    return min(times, default=None)


def measure(entry: Entry, batch: int, adapter: str | None, seconds: float) -> Result:
    inputs = [{**each, "shape": [batch, *each["shape"][1:]]} for each in entry.inputs]
    entry = dataclasses.replace(entry, inputs=inputs)
    if batch > 1:
        entry.inputs = [{**x, "fill": "noise"} if x["fill"] == "photo" else x for x in inputs]
    result: Result = {"file": entry.path.name, "batch": batch, "engines": {}, "faults": {}}
    if ours := time_engines({"Ulna": partial(bind_ulna, adapter=adapter)}, entry, seconds, result):
        if not is_float_model(entry.numbers):
            # The peers compute a quantized model in floats, so allow them a dynamic-range model's
            # error.
            entry = dataclasses.replace(entry, numbers="dynamic-range")
        for baseline, engines in (("WebGPU", WEBGPU[entry.path.suffix]), ("PyTorch", EAGER)):
            if theirs := time_engines(engines, entry, seconds, result):
                return result | {"baseline": baseline, "ratio": theirs / ours}
    return result


def allows_batches(entry: Entry) -> bool:
    return all(isinstance(x.shape[0], Expr) for x in ulna.read(entry.path).inputs.values())


def cells(result: Result) -> list[str]:
    engines = result["engines"]
    times = [
        format_seconds(engines[name]["seconds"])
        if name in engines
        else ("fails" if name in result["faults"] else "-")
        for name in COLUMNS
    ]
    ratio = f"{result['ratio']:.2f}x" if "ratio" in result else "-"
    load = format_seconds(engines["Ulna"]["load"]) if "Ulna" in engines else "-"
    return [result["file"], str(result["batch"]), *times, ratio, load]


def summarize(results: Sequence[Result]) -> None:
    for batch, baseline in itertools.product(BATCHES, ("WebGPU", "PyTorch")):
        members = [result for result in results if result["batch"] == batch]
        if ratios := [each["ratio"] for each in members if each.get("baseline") == baseline]:
            mean = f"geometric mean {statistics.geometric_mean(ratios):.2f}x"
            print(f"Batch {batch}, beside {baseline}: {mean} on {len(ratios)} of {len(members)}")
    loads = [
        result["engines"]["Ulna"]["load"]
        for result in results
        if "Ulna" in result["engines"] and result["batch"] == 1
        if "mobilenetv2" in result["file"].replace("_", "")
    ]
    if loads:
        print(f"The slowest MobileNetV2 gave its first result in {format_seconds(max(loads))}")
    for result in results:
        for engine, fault in result["faults"].items():
            print(f"{engine} on {result['file']} at batch {result['batch']}: {fault}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="CATALOG_FOLDER")
    parser.add_argument("--only", action="append", metavar="GLOB", help="files; repeatable")
    parser.add_argument("--adapter", help="part of the name of Ulna's adapter")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each engine and model")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args(argv)
    entries = read_catalog(arguments.folders, arguments.only or MODELS)
    if not entries:
        raise SystemExit("no catalog.json in these folders lists such a model")
    adapter = GpuBackend(
        Options(backend_options={"gpu": {"adapter": arguments.adapter}})
    ).device_name
    if adapter is None or adapter.endswith("software)"):
        raise SystemExit(f"this needs a real GPU, but the adapter is {adapter}")
    print(adapter)
    common.print_row(["model", "batch", *COLUMNS, "ratio", "Ulna's load"])
    results = []
    for entry in entries:
        for batch in BATCHES if allows_batches(entry) else BATCHES[:1]:
            results.append(measure(entry, batch, arguments.adapter, arguments.seconds))
            common.print_row(cells(results[-1]))
    summarize(results)
    if arguments.json:
        arguments.json.write_text(json.dumps({"adapter": adapter, "models": results}, indent=1))
    return int(any("Ulna" in result["faults"] for result in results))


if __name__ == "__main__":
    sys.exit(main())
