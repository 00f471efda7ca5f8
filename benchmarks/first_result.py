"""A process that loads one model on one engine, runs it once, and prints the time and memory.

It imports only NumPy and that engine, so that nothing else is measured. `loading` starts it:

    first_result.py JOB_AS_JSON
"""

import importlib
import json
import sys
import time

import numpy as np

LOADING = "loading"


def on_ulna(ulna, job, arrays):
    model = ulna.load(job["model"], threads=job["threads"], **job["options"])
    return model, model.run(*arrays)


def on_litert(litert, job, arrays):
    engine = litert.Interpreter(job["model"], num_threads=job["threads"])
    engine.allocate_tensors()
    for details, array in zip(engine.get_input_details(), arrays, strict=True):
        engine.set_tensor(details["index"], array)
    engine.invoke()
    return engine, [engine.get_tensor(details["index"]) for details in engine.get_output_details()]


def on_onnxruntime(ort, job, arrays):
    options = ort.SessionOptions()
    options.intra_op_num_threads = job["threads"]
    session = ort.InferenceSession(job["model"], options)
    names = [info.name for info in session.get_inputs()]
    return session, session.run(None, dict(zip(names, arrays, strict=True)))


def on_openvino(openvino, job, arrays):
    core = openvino.Core()
    model = core.read_model(job["model"])
    if model.is_dynamic():
        model.reshape({n: openvino.PartialShape(list(x.shape)) for n, x in enumerate(arrays)})
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": job["threads"]}
    compiled = core.compile_model(model, "CPU", options)
    return compiled, compiled(arrays)


PROGRAMS = {
    "Ulna": ("ulna", on_ulna),
    "LiteRT": ("ai_edge_litert.interpreter", on_litert),
    "ONNX Runtime": ("onnxruntime", on_onnxruntime),
    "OpenVINO": ("openvino", on_openvino),
}


def memory(field):
    with open("/proc/self/status") as status:  # noqa: PTH123  # pathlib is an import too.
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - start


def main(job):
    module, program = PROGRAMS[job["engine"]]
    arrays = [np.load(path) for path in job["inputs"]]
    costs = {}
    engine, costs["import"] = timed(importlib.import_module, module)
    print(LOADING, file=sys.stderr, flush=True)
    before = memory("RssAnon")
    _loaded, costs["first"] = timed(program, engine, job, arrays)
    costs |= {"private": memory("RssAnon") - before, "peak": memory("VmHWM")}
    if job["again"]:
        _, costs["again"] = timed(program, engine, job, arrays)
    print(json.dumps(costs))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
