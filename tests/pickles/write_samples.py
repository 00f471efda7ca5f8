"""Writes an archive of sample pickles, with the Ulna that is on the path.

    python -m tests.pickles.write_samples tests/pickles/NAME.zip

Run it once for each new version of the format. An archive stands for what people have stored, so
it is never written again.
"""

import dataclasses
import json
import pickle
import sys
import tempfile
import zipfile
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import onnx.parser

import ulna
from tests.support import tflite_files as tflite
from ulna import litert, pyarmnn
from ulna.ir.nodes import Node
from ulna.ops.control import If, While
from ulna.ops.host import define_sizes
from ulna.ops.movement import Reshape
from ulna.ray import Predictor

random = np.random.default_rng(0)
UNCACHED = {"cache_dir": False}


def floats(*shape):
    return random.normal(size=shape).astype(np.float32)


def image_network(batch="batch"):
    b = ulna.Builder()
    x = b.conv(b.input("image", [batch, 8, 8, 3]), floats(4, 3, 3, 3), padding="same", name="stem")
    x = b.pool("max", b.relu(x), 2)
    return b.build(y=b.softmax(b.fully_connected(b.mean(x, [1, 2]), floats(5, 4))))


def many_layers():
    b = ulna.Builder()
    x = b.input("x", ["batch", "height", 6, 4])
    x = b.depthwise_conv(b.gelu(x), floats(1, 3, 3, 4), strides=2, padding="same")
    x = b.concat([b.instance_norm(x), b.l2_norm(b.hard_swish(x))], 3)
    x = b.depth_to_space(b.pad(x, [(0, 0), (1, 1), (0, 1), (0, 0)], mode="reflect"), 2)
    x = b.transpose(b.resize(b.leaky_relu(x, 0.1), (5, 5)), [0, 3, 1, 2])
    return b.build(y=b.log_softmax(b.reverse(x, [2])[:, :, 1:4]), best=b.arg_max(x, 1))


def recurrent():
    b = ulna.Builder()
    gates = [ulna.Gate(floats(3, 2), floats(3, 3), floats(3)) for _ in range(4)]
    return b.build(y=b.lstm(b.input("x", [1, "steps", 2]), floats(1, 3), floats(1, 3), gates)[0])


def quantized():
    b = ulna.Builder()
    x = b.input("x", [1, 4], quantization=ulna.Quantization("int8", 0.05, -3))
    per_channel = ulna.Quantization("int8", [0.01, 0.02], axis=0)
    weights = b.constant(floats(2, 4), quantization=per_channel)
    y = b.fully_connected(x, weights, [120, -40], quantization=ulna.Quantization("int8", 0.1))
    return b.build(y=y)


def counter():
    b = ulna.Builder()
    total = b.state("total", [0.0, 0.0])
    b.update(total, updated := total + b.input("x", [2]))
    return b.build(total=updated)


def control_flow():
    """Doubles `x` until its first element passes 100, perhaps negates it, and reshapes it."""
    b = ulna.Builder()
    x, flag, shape = b.input("x", [6]), b.input("flag", [], "bool"), b.input("shape", [2], "int64")

    def body(function):
        return ulna.Graph.trace(function, [x.type])

    x = b.apply(While(body(lambda v: v[0] < 100), body(lambda v: v * 2)), x)
    x = b.apply(If(body(lambda v: -v), body(lambda v: v + 1)), flag, x)
    return b.build(y=b.layer("Reshape", lambda: Reshape(define_sizes(shape))(x)))


def every_operator():
    """A node of each operator of the first release, whose nth parameter is "parameter n"."""
    try:
        from ulna.pickling.names import STORED

        kinds = {name: resolve_name(text.split()[0]) for name, text in STORED.items()}
        fields = {name: text.split()[1:] for name, text in STORED.items()}
    except ImportError:
        table = Path(__file__).parents[2] / "src/ulna/pickling/first_release.json"
        listed = json.loads(table.read_bytes())
        kinds = {text.split()[0]: resolve_name(place) for place, text in listed.items()}
        fields = {name: kind._parameters for name, kind in kinds.items()}
    outputs, type = {}, ulna.TensorType((), np.dtype("float32"))
    for name, kind in kinds.items():
        if hasattr(kind, "decompose"):
            op = kind(**{field: f"parameter {n}" for n, field in enumerate(fields[name])})
            outputs[name] = Node(op, [], [type]).output
    return ulna.Graph({}, outputs)


def onnx_file(padding=0):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
        g (float[n, 3] x) => (float[n, 3] y) <float[3] w = {1, 2, 3}> { y = Mul(x, w) }""")
    model.doc_string = " " * padding
    return model.SerializeToString()


def tflite_file():
    x, weights, y = (
        tflite.Tensor([1, 4], name="x"),
        tflite.Tensor(data=floats(3, 4)),
        tflite.Tensor(),
    )
    options = tflite.options("FullyConnected")
    return tflite.one_operator("FULLY_CONNECTED", [x, weights, None], [y], options)


def models(folder):
    """By name, a model and the inputs to try it on."""
    (folder / "large.onnx").write_bytes(onnx_file(300_000))
    (folder / "small.tflite").write_bytes(tflite_file())
    ulna.write(quantized(), folder / "model.tosa")
    ulna.write(image_network(1), folder / "model.armnn")
    codes, images = np.array([[90, -70, 30, 5]], np.int8), floats(2, 8, 8, 3)
    stateful = ulna.compile(counter(), **UNCACHED)
    stateful.run([5, 7])
    read = ulna.read(folder / "small.tflite")
    fixed = {"input_shapes": {"image": (2, 8, 8, 3)}, "outputs": ["stem"]}
    sources = {
        "onnx bytes": (onnx_file(), [floats(2, 3)]),
        "large file": (folder / "large.onnx", [floats(4, 3)]),
        "small file": (folder / "small.tflite", [floats(1, 4)]),
        "tosa file": (folder / "model.tosa", [codes]),
        "armnn file": (folder / "model.armnn", [images[:1]]),
    }
    graphs = {
        "built": (image_network(), {}, [images]),
        "options": (image_network(), {"backends": ["reference"], **fixed}, [images]),
        "many layers": (many_layers(), {}, [floats(2, 7, 6, 4)]),
        "recurrent": (recurrent(), {}, [floats(1, 4, 2)]),
        "quantized": (quantized(), {"rounding": "reference", "threads": 1}, [codes]),
        "control flow": (control_flow(), {}, [np.arange(1, 7, dtype="f"), True, [2, 3]]),
        "read and resized": (read, {"input_shapes": {"x": (3, 4)}}, [floats(3, 4)]),
        "read and changed": (dataclasses.replace(read, metadata={}), {}, [floats(1, 4)]),
        "read tosa": (ulna.read(folder / "model.tosa"), {}, [codes]),
        "read armnn": (ulna.read(folder / "model.armnn"), {}, [images[:1]]),
    }
    return {
        **{name: (ulna.load(source, **UNCACHED), x) for name, (source, x) in sources.items()},
        **{name: (ulna.compile(g, **o, **UNCACHED), x) for name, (g, o, x) in graphs.items()},
        "state": (stateful, [floats(2)]),
    }


def samples(folder):
    for name, (model, inputs) in models(folder).items():
        pickled = pickle.dumps(model)
        layers = [layer.name for layer in model.layers]
        yield f"models/{name}", pickled, (inputs, model.run(*inputs), layers)
    path, x = folder / "small.tflite", floats(1, 4)
    (y,) = ulna.load(path, **UNCACHED).run(x).values()
    network = pyarmnn.ITfLiteParser().CreateNetworkFromBinaryFile(str(path))
    spec = pyarmnn.IRuntime(pyarmnn.CreationOptions()).GetDeviceSpec()
    others = {
        "graph": ulna.read(path),
        "predictor": Predictor(path, **UNCACHED),
        "network": network,
        "optimized network": pyarmnn.Optimize(network, [pyarmnn.BackendId("CpuAcc")], spec)[0],
        "interpreter": litert.Interpreter(model_path=path),
        "operators": every_operator(),
    }
    for name, item in others.items():
        yield name, pickle.dumps(item), (x, y)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        zipfile.ZipFile(sys.argv[1], "x", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name, pickled, expected in samples(Path(folder)):
            archive.writestr(f"{name}.pickle", pickled)
            archive.writestr(f"{name}.expected", pickle.dumps(expected))
