"""Running the `ulna` command in this process, and small models to run it on."""

import json
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support.resources import ROOT
from ulna.cli import main

DEMO = ROOT / "examples" / "shapes"
SHAPES, STAR, LABELS = (DEMO / name for name in ("shapes_int8.tflite", "sample.png", "labels.txt"))
# Terminal markup and escapes, and what means something to dot, JSON, HTML and a file system.
AWKWARD = '[bold red]a[/x] :cat: "q" \\N <b>&{|} ../../é\x1b[2J\n'


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def lines(self):
        """As strict JSON, which has no NaN."""
        return [json.loads(line, parse_constant=pytest.fail) for line in self.out.splitlines()]

    @property
    def json(self):
        (only,) = self.lines
        return only


def run_command(capsys, arguments, status):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    done = Done(stop.value.code, *capsys.readouterr())
    assert done.status == status, done
    return done


def save_onnx(path, nodes, inputs, outputs, constants=None):
    """`nodes` are `(operator, inputs, output)`, and `inputs` are `{name: (dtype, shape)}`."""
    graph = helper.make_graph(
        [helper.make_node(kind, reads, [name], name) for kind, reads, name in nodes],
        "model",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(t)), shape)
            for name, (t, shape) in inputs.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.float32(x), name) for name, x in (constants or {}).items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def save_identity(path, shape, dtype="float32", name="y"):
    return save_onnx(path, [("Identity", ["x"], name)], {"x": (dtype, shape)}, [name])
