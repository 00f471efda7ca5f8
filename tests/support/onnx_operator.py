"""One-operator ONNX models, held to ONNX Runtime."""

from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import ulna
from tests.support.backends import BACKENDS
from tests.support.onnx_cases import assert_matches

_random = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return np.asarray(_random.standard_normal(shape), dtype)


def integers(low, high, *shape, dtype=np.int64):
    return np.asarray(_random.integers(low, high, shape), dtype)


def session(model, exact=True):
    """ONNX Runtime on one thread. With `exact`, its integer kernels do not saturate."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    return onnxruntime.InferenceSession(model, options)


class Stored(NamedTuple):
    """An input that the file holds as an initializer."""

    array: np.ndarray


def stored(values, dtype=None):
    return Stored(np.asarray(values, dtype))


class Operator:
    """`name` may have a domain in front. An input is an array, `Stored`, or None if absent."""

    def __init__(self, name, opset, /, *inputs, outputs=1, **attributes):
        self.domain, _, self.name = name.rpartition(".")
        self.opset, self.inputs, self.attributes = opset, inputs, attributes
        wanted = range(outputs) if isinstance(outputs, int) else outputs
        self.outputs = [f"y{n}" if n in wanted else "" for n in range(max(wanted) + 1)]
        self.feed = {f"x{n}": x for n, x in enumerate(inputs) if isinstance(x, np.ndarray)}

    def __str__(self):
        settings = (f"{name}={value}" for name, value in self.attributes.items())
        return "-".join([self.name, str(self.opset), *settings]).replace(" ", "")

    def model(self, symbolic=False, results=()):
        """The file. If `symbolic`, every size above 1 has a name, which equal sizes share.

        Its outputs are declared with the types of `results`, if they are given.
        """

        def declared(name, array):
            shape = [f"n{size}" if symbolic and size > 1 else size for size in array.shape]
            code = helper.np_dtype_to_tensor_dtype(array.dtype)
            return helper.make_tensor_value_info(name, code, shape)

        given = {f"x{n}": x for n, x in enumerate(self.inputs)}
        names = [name if x is not None else "" for name, x in given.items()]
        wanted = list(filter(None, self.outputs))
        graph = helper.make_graph(
            [
                helper.make_node(
                    self.name, names, self.outputs, "", "", self.domain, **self.attributes
                )
            ],
            "one",
            [declared(name, array) for name, array in self.feed.items()],
            list(map(declared, wanted, results)) or [onnx.ValueInfoProto(name=n) for n in wanted],
            [
                numpy_helper.from_array(x.array, n)
                for n, x in given.items()
                if isinstance(x, Stored)
            ],
        )
        versions = {"": self.opset, "com.microsoft": 1, "ai.onnx.ml": 3}
        opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def load(self, symbolic=False, results=(), **options):
        return ulna.load(
            self.model(symbolic, results), backends=BACKENDS[-1:], threads=1, **options
        )

    def run(self, symbolic=False, results=()):
        return list(self.load(symbolic, results).run(self.feed).values())

    def expected(self):
        return session(self.model()).run(None, self.feed)

    def check(self, symbolic):
        expected = self.expected()
        for actual, wanted in zip(self.run(symbolic, expected), expected, strict=True):
            assert_matches(actual, wanted, rtol=1e-4, atol=1e-5)
