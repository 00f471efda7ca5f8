"""Measure the overhead of the LiteRT, ONNX Runtime and PyArmNN compatibility APIs, or *fronts*.

One inference through a front may take 5% or 2 microseconds longer than `model.run`.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import ulna
from benchmarks import common
from benchmarks.catalog import Entry
from benchmarks.engines import as_list
from ulna import litert, onnxruntime, pyarmnn
from ulna.tools.outputs.formatting import format_seconds
from ulna.tools.performance.timing import time_interleaved

ALLOWED_SHARE, ALLOWED_SECONDS = 0.05, 2e-6
# One inference through a front, and the model behind it, so that both run the same code.
Front = tuple[Callable[[], Any], ulna.Model]


def as_litert(entry: Entry, threads: int, copies: bool = True) -> Front:
    """With `copies`, use `set_tensor` and `get_tensor`; otherwise the zero-copy `tensor` views."""
    interpreter = litert.Interpreter(entry.path, num_threads=threads)
    indices = [details["index"] for details in interpreter.get_input_details()]
    inputs = list(zip(indices, entry.arrays, strict=True))
    for index, array in inputs:
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    outputs = [details["index"] for details in interpreter.get_output_details()]

    def call() -> Any:
        for index, array in inputs:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [*map(interpreter.get_tensor, outputs)]

    for index, array in inputs:
        interpreter.tensor(index)()[...] = array
    views = [interpreter.tensor(index) for index in outputs]

    def call_in_place() -> Any:
        interpreter.invoke()
        return [view() for view in views]

    return call if copies else call_in_place, interpreter.ulna_model


def as_onnxruntime(entry: Entry, threads: int) -> Front:
    options = onnxruntime.SessionOptions(intra_op_num_threads=threads)
    session = onnxruntime.InferenceSession(entry.path, options)
    feed = {arg.name: x for arg, x in zip(session.get_inputs(), entry.arrays, strict=True)}
    session.ulna_model.prepare(feed)
    return partial(session.run, None, feed), session.ulna_model


def as_pyarmnn(entry: Entry, threads: int) -> Front:
    parser = pyarmnn.ITfLiteParser()
    network = parser.CreateNetworkFromBinaryFile(str(entry.path))
    given = map(
        partial(parser.GetNetworkInputBindingInfo, 0), parser.GetSubgraphInputTensorNames(0)
    )
    wanted = map(
        partial(parser.GetNetworkOutputBindingInfo, 0), parser.GetSubgraphOutputTensorNames(0)
    )
    inputs = pyarmnn.make_input_tensors(list(given), entry.arrays)
    outputs = pyarmnn.make_output_tensors(list(wanted))
    runtime, options = pyarmnn.IRuntime(), pyarmnn.OptimizerOptions()
    own = pyarmnn.BackendOptions(pyarmnn.BackendId("CpuAcc"))
    own.AddOption(pyarmnn.BackendOption("NumberOfThreads", threads))
    options.m_ModelOptions = [own]
    optimized, _ = pyarmnn.Optimize(network, ["CpuAcc"], runtime.GetDeviceSpec(), options)
    number, _ = runtime.LoadNetwork(optimized)
    results = pyarmnn.workload_tensors_to_ndarray(outputs)
    return lambda: runtime.EnqueueWorkload(number, inputs, outputs) or results, optimized.model


FRONTS = {
    ".tflite": {
        "litert": as_litert,
        "litert views": partial(as_litert, copies=False),
        "pyarmnn": as_pyarmnn,
    },
    ".onnx": {"onnxruntime": as_onnxruntime},
}


def measure(entry: Entry, front: Front, arguments: argparse.Namespace) -> dict[str, Any]:
    call, model = front
    plain = partial(model.clone().run, *entry.arrays)
    np.testing.assert_equal(as_list(call()), as_list(plain()))
    times = time_interleaved({"run": plain, "front": call}, arguments.seconds, arguments.rounds)
    run, added = times["run"].median, times["front"].median - times["run"].median
    return {
        "run": run,
        "added": added,
        "within": added <= max(ALLOWED_SHARE * run, ALLOWED_SECONDS),
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = common.parser_for(__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each call on each model")
    parser.add_argument("--rounds", type=int, default=10)
    arguments, results = parser.parse_args(argv), []
    common.print_row(["model", "front", "model.run", "added", "share", ""])
    for entry in common.select_entries(arguments):
        for name, make in FRONTS[entry.path.suffix].items():
            found = measure(entry, make(entry, arguments.threads), arguments)
            results.append({"file": entry.path.name, "front": name, **found})
            figures = [f"{found['added'] * 1e6:+.1f} us", f"{found['added'] / found['run']:+.1%}"]
            verdict = "" if found["within"] else "too slow"
            common.print_row(
                [entry.path.name, name, format_seconds(found["run"]), *figures, verdict]
            )
    common.save(arguments, {"fronts": results})
    return 0 if all(result["within"] for result in results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
