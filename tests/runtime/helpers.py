"""Small graphs, and backends whose doings a test can watch."""

import os
import subprocess
import sys

import numpy as np

import ulna
import ulna.ops
from tests.support.resources import ROOT
from ulna.backends.interface import Backend, Workload
from ulna.backends.reference import ReferenceBackend
from ulna.errors import InputError
from ulna.ir.dims import substitute
from ulna.ir.graph import Graph, State
from ulna.ir.nodes import Layer, Value, origin
from ulna.ir.types import FLOAT32, TensorType
from ulna.ops.host import collect_definitions

TINY = "mlperf_ad01_int8.tflite"
RESNET = "mlperf_resnet8_fp32.tflite"


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def noise(model, seed=0):
    """Inputs for a model, in its default shapes."""
    rng = np.random.default_rng(seed)
    return [
        rng.normal(0, 30, model.default_shapes.get(x.name, x.shape)).clip(-128, 127).astype(x.dtype)
        for x in model.inputs
    ]


def only(outputs):
    (array,) = outputs.values()
    return array


def graph_of(function, dtype=FLOAT32, **shapes):
    """The graph of `function`, which takes the inputs by name and gives the outputs by name."""
    inputs = {name: Value(TensorType(shape, dtype)) for name, shape in shapes.items()}
    with collect_definitions() as definitions:
        outputs = function(**inputs)
    return Graph(inputs, outputs, definitions=tuple(definitions))


def chain(shape, **functions):
    """One layer for each function, which is given the latest tensor, and the input `x`."""
    x = Value(TensorType(shape, FLOAT32))
    layers = [Layer(n, name, name.upper(), (name,)) for n, name in enumerate(functions)]
    tensors, latest = {}, x
    for layer, function in zip(layers, functions.values(), strict=True):
        with origin(layer):
            latest = tensors[layer.name] = function(latest, x)
    return Graph({"x": x}, {"y": latest}, layers=tuple(layers), tensors=tensors)


def accumulator(shape=(3,)):
    """`y` is the sum of every `x` so far."""
    x, total = (Value(TensorType(shape, FLOAT32)) for _ in range(2))
    y = total + x
    return Graph({"x": x}, {"y": y}, (State("total", total, y, np.zeros(shape, FLOAT32)),))


def dense_file(folder, seed=0, external=False, size=300):
    """An ONNX file for `x @ weights` with any number of rows, and those weights."""
    import onnx.parser

    text = f"g (float[n, {size}] x) => (float[n, {size}] y) {{ y = MatMul(x, w) }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    weights = floats(size, size, seed=seed)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=external, location="model.data")
    return folder / "model.onnx", weights


def python(code, *arguments, **environment):
    """What `code` prints in a process of its own."""
    paths = [str(ROOT / "src"), str(ROOT), *environment.pop("PYTHONPATH", [])]
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))} | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


class SpyWorkload(Workload):
    """The reference's arithmetic behind a bound call, in an arena of four times the arguments."""

    def __init__(self, graph, options):
        self.graph, self.inner = graph, ReferenceBackend(options).compile(graph)

    def run(self, arguments, results, sizes):
        Spy.runs.append([array.ctypes.data for array in (*arguments, *results)])
        assert all(x.flags.c_contiguous and x.flags.aligned for x in (*arguments, *results))
        self.inner.run(arguments, results, sizes)

    def arena_bytes(self, sizes):
        return sum(4 * substitute(value.type.nbytes, sizes) for value in self.graph.arguments)

    def bind(self, arena, sizes):
        assert arena.size == self.arena_bytes(sizes)
        assert arena.ctypes.data % 64 == 0 or not arena.size
        count = len(self.graph.arguments)

        def call(arrays):
            Spy.arenas.append(arena.ctypes.data)
            try:
                self.run(arrays[:count], arrays[count:], sizes)
            except InputError:
                return 7
            return 0

        return call

    def error(self, status):
        return InputError(f"status {status}")

    def close(self):
        Spy.closed.append(id(self))


@ulna.register_backend
class Spy(Backend):
    """Takes every primitive, and records what it compiles, runs and closes."""

    name = "spy"
    graphs, runs, arenas, closed = [], [], [], []

    def declines(self, node):
        return None if node.op.is_primitive else "it is not a primitive"

    def compile(self, graph):
        assert not graph.states
        assert not any(value.node for value in graph.arguments)
        Spy.graphs.append(str(graph))
        return SpyWorkload(graph, self.options)


def backend_named(name, **members):
    """Register a variation on `Spy`."""
    return ulna.register_backend(type(name, (Spy,), {"name": name, **members})).name


def taking(*functions):
    """A `declines` for a backend that has only these elementwise functions."""

    def declines(self, node):
        return None if getattr(node.op, "function", None) in functions else f"only {functions}"

    return declines
