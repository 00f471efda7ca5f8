"""A complete backend: it adds, subtracts and multiplies float32 tensors, and nothing else.

    pip install . ./examples/plugin
    model = ulna.load("model.tflite", backends=["adder", "cpu"])

Ulna finds it through the entry point in pyproject.toml, and gives the other layers to `cpu`.
"""

from typing import ClassVar

import numpy as np

from ulna.backends.interface import Backend, Workload
from ulna.ops.elementwise import Binary

FUNCTIONS = {"add": np.add, "sub": np.subtract, "mul": np.multiply}


class AdderWorkload(Workload):
    """It keeps nothing between runs, so any number of threads may run it at once."""

    def __init__(self, graph):
        self.graph = graph

    def run(self, arguments, results, sizes):
        arrays = dict(zip(self.graph.arguments, arguments, strict=True))

        def array(value):
            return arrays[value] if value.data is None else value.data

        for node in self.graph.nodes:
            function = FUNCTIONS[node.op.function]
            arrays[node.output] = function(*map(array, node.inputs))
        for result, value in zip(results, self.graph.results, strict=True):
            result[...] = array(value)


class AdderBackend(Backend):
    name = "adder"
    # Set with backend_options={"adder": {"max_rank": 2}}.
    default_options: ClassVar = {"max_rank": 4}

    def declines(self, node):
        """The reason is what users read in `model.placement`."""
        if not (isinstance(node.op, Binary) and node.op.function in FUNCTIONS):
            return f"it has no {node.op.name}"
        if node.output.dtype != np.float32:
            return f"it computes in float32, not {node.output.dtype}"
        if node.output.rank > self.option("max_rank"):
            return f"rank {node.output.rank} is more than {self.option('max_rank')}"
        return None

    def compile(self, graph):
        """`graph` is a run of nodes that were not declined."""
        return AdderWorkload(graph)
