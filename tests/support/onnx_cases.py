"""ONNX's own node cases. Making them takes long, so they are kept under build/."""

import os
import pickle
import warnings
from functools import cache
from importlib.metadata import version
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.support.resources import ROOT

RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomUniform"}
RANDOM |= {"RandomNormalLike", "RandomUniformLike"}


class Case(NamedTuple):
    name: str
    operators: frozenset
    model: bytes
    inputs: list
    outputs: list
    rtol: float
    atol: float


@cache
def node_cases():
    """The deterministic cases of the default domain whose ends are all numeric tensors.

    ONNX 1.24 has 2,128 by the strictest reading. 13 more are kept: 11 that import the preview
    domain and have no node of it, and 2 of Dropout that trains with a ratio of zero.
    """
    path = ROOT / "build" / f"onnx-{version('onnx')}-node-cases.pickle"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps([tuple(case) for case in _generate()]))
        partial.replace(path)
    return [Case(*fields) for fields in pickle.loads(path.read_bytes())]


def _generate():
    import onnx
    from onnx.backend.test.loader import load_model_tests

    def array(item):
        is_proto = isinstance(item, onnx.TensorProto)
        return onnx.numpy_helper.to_array(item) if is_proto else np.asarray(item)

    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    for case in cases:
        graph = case.model.graph
        operators = frozenset(node.op_type for node in graph.node)
        kinds = {end.type.tensor_type.elem_type for end in (*graph.input, *graph.output)}
        if kinds & {onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING} or operators & RANDOM:
            continue
        if any(node.domain for node in graph.node):
            continue
        inputs, outputs = ([array(item) for item in items] for items in case.data_sets[0])
        if case.name.startswith("test_training_dropout") and "zero_ratio" not in case.name:
            continue
        model = case.model.SerializeToString()
        yield Case(case.name, operators, model, inputs, outputs, case.rtol, case.atol)


def assert_matches(actual, expected, rtol=1e-3, atol=1e-7):
    """Floats are close, with `atol` scaled by the largest value; all else is equal."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    if expected.dtype == ml_dtypes.bfloat16:
        rtol = max(rtol, 2**-6)
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol * largest)
