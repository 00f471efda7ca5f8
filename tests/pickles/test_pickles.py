"""Stored models open for ever. `write_samples.py` wrote each archive, which never changes."""

import copy
import dataclasses
import importlib
import json
import pickle
import pickletools
import pkgutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ulna
from tests.pickles import write_samples
from tests.runtime.helpers import only, python
from tests.support.onnx_text import parsed
from ulna import pyarmnn
from ulna.ir.nodes import Op
from ulna.pickling import names

HERE = Path(__file__).parent
ARCHIVES = ["release_0.1.0.zip", "format_1.zip"]
MODELS = [
    name.removesuffix(".pickle")
    for name in zipfile.ZipFile(HERE / ARCHIVES[0]).namelist()
    if name.startswith("models/") and name.endswith(".pickle")
]
ADVICE = """A stored pickle no longer opens. If you renamed or moved an operator or a field of one,
update its value in STORED, in src/ulna/pickling/names.py. For any other class, add its old and new
places to MOVED, in src/ulna/pickling/first_release.py. That helps only what a pickle names after a
Model or a Graph; any other class must stay importable from its old place. Never write the archives
again."""
# Bases of operators, and operators that only exist between a pass or writer and its result.
NEVER_STORED = (
    "ulna.backends.",
    "ulna.passes.",
    "ulna.legalization.",
    "ulna.formats.writing.",
    "ulna.ops.resize_by_tensors",
)


def opened(archive, name):
    with zipfile.ZipFile(HERE / archive) as files:
        expected = pickle.loads(files.read(f"{name}.expected"))
        try:
            return pickle.loads(files.read(f"{name}.pickle")), expected
        except Exception as error:
            raise AssertionError(ADVICE) from error


def assert_same(outputs, expected):
    assert list(outputs) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(outputs[name], array, rtol=1e-4, atol=1e-5, strict=True)


def modules_named(pickled):
    texts = {text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)}
    return {text for text in texts if text.startswith("ulna.")}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("archive", ARCHIVES)
def test_a_stored_model_gives_the_results_that_it_gave(archive, name):
    model, (inputs, expected, layers) = opened(archive, name)
    assert modules_named(pickle.dumps(model)) == {"ulna.pickling"}
    assert [layer.name for layer in model.layers] == layers
    assert_same(model.run(*inputs), expected)


@pytest.mark.parametrize("archive", ARCHIVES)
def test_stored_options_still_hold(archive):
    model, _ = opened(archive, "models/options")
    assert {layer.backend for layer in model.placement} == {"reference"}
    assert model.inputs[0].shape == (2, 8, 8, 3)


@pytest.mark.parametrize("archive", ARCHIVES)
def test_stored_graphs_and_the_fronts_objects_work(archive):
    graph, (x, y) = opened(archive, "graph")
    resized = ulna.compile(graph, input_shapes={"x": (2, 4)})
    results = [only(resized.run(np.vstack([x, x])))[1:]]
    results += opened(archive, "predictor")[0]({"x": x}).values()
    results.append(only(opened(archive, "optimized network")[0].model.run(x)))
    spec = pyarmnn.IRuntime(pyarmnn.CreationOptions()).GetDeviceSpec()
    optimized, _ = pyarmnn.Optimize(opened(archive, "network")[0], ["CpuAcc"], spec)
    results.append(only(optimized.model.run(x)))
    interpreter, _ = opened(archive, "interpreter")
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    results.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    np.testing.assert_allclose(results, [y] * 5, rtol=1e-5)


@pytest.mark.parametrize("archive", ARCHIVES)
def test_each_stored_operator_comes_back_with_each_parameter_in_its_place(archive):
    graph, _ = opened(archive, "operators")
    released = json.loads(Path(names.__file__).with_name("first_release.json").read_bytes())
    counts = {name: len(fields) for name, *fields in map(str.split, released.values())}
    assert counts.keys() <= graph.outputs.keys()
    for name, count in counts.items():
        op = graph.outputs[name].node.op
        assert names.stored_as(type(op)), ADVICE
        stored_name, fields = names.stored_as(type(op))
        # An operator that a function has upgraded has a new name, and needs a test of its own.
        if stored_name == name:
            found = [getattr(op, field) for field in fields[:count]]
            assert found == [f"parameter {n}" for n in range(count)], ADVICE


def test_every_operator_has_a_stored_name_that_lists_all_its_fields():
    for package in ("ulna.ops", "ulna.formats", "ulna.tosa", "ulna.builder"):
        path = importlib.import_module(package).__path__
        for module in pkgutil.walk_packages(path, f"{package}."):
            # Those need PyTorch, and define no operator.
            if not module.name.endswith(("pt2.from_torch", "pt2.functionalization")):
                importlib.import_module(module.name)
    kinds = Op.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
    missing = [
        " ".join([f"{kind.__module__}.{kind.__qualname__}", *kind._parameters])
        for kind in kinds
        if kind.__module__.startswith("ulna.") and not kind.__module__.startswith(NEVER_STORED)
        if all(each.__module__.startswith(NEVER_STORED) for each in kind.__subclasses__())
        if set((names.stored_as(kind) or ("", ["?"]))[1]) != set(kind._parameters)
    ]
    assert not missing, "Add or update these values in STORED, in src/ulna/pickling/names.py."


def test_an_old_pickle_opens_in_a_new_process_after_its_classes_are_renamed():
    code = """
import pickle, sys, zipfile, ulna.ops.activations as home
import ulna.formats.onnx.reader, ulna.formats.tflite.reader
from ulna.pickling import names
from tests.pickles.test_pickles import assert_same
kind = vars(home).pop(names.STORED["hard_swish"].rpartition(".")[2])
home.Renamed, names.STORED["hard_swish"] = kind, f"{home.__name__}.Renamed"
files = zipfile.ZipFile(sys.argv[1])
inputs, expected, _ = pickle.loads(files.read("models/many layers.expected"))
graph_model = pickle.loads(files.read("models/many layers.pickle"))
assert_same(graph_model.run(*inputs), expected)
"""
    python(code, HERE / ARCHIVES[0])


DEFERRED = "g (float[2, 3] x, int64[1] axes) => (float[] y) { y = ReduceSum<keepdims=0>(x, axes) }"


def test_a_graph_that_was_read_pickles_in_every_format(tmp_path):
    codes, ones = np.array([[90, -70, 30, 5]], np.int8), np.ones((2, 3), np.float32)
    ulna.write(write_samples.quantized(), tmp_path / "a.tosa")
    ulna.write(write_samples.quantized(), tmp_path / "a.armnn")
    for source, inputs, can_change in [
        (write_samples.onnx_file(), [ones], True),
        (write_samples.tflite_file(), [codes.astype(np.float32)], True),
        (tmp_path / "a.tosa", [codes], True),
        (tmp_path / "a.armnn", [codes], True),
        (parsed(DEFERRED), [ones, [1]], False),
    ]:
        graph = ulna.read(source)
        for each in [graph, dataclasses.replace(graph)][: 1 + can_change]:
            model = ulna.compile(each, backends=["reference"])
            again = pickle.loads(pickle.dumps(model))
            assert_same(again.run(*inputs), model.run(*inputs))
            assert (again.metadata.keys(), again.layers) == (model.metadata.keys(), model.layers)


class Triple(Op):
    first: Op

    def decompose(self, x):
        return self.first(x) * 3


def test_a_programs_own_operator_is_stored_by_its_class():
    from ulna.ops.activations import LeakyRelu

    b = ulna.Builder()
    model = ulna.compile(b.build(y=b.apply(Triple(LeakyRelu(0.5)), b.input("x", [2]))))
    assert modules_named(pickle.dumps(model)) == {"ulna.pickling"}
    assert only(copy.deepcopy(model).run([-2, 2])).tolist() == [-3, 6]


def test_a_pickle_from_a_later_release_is_refused_clearly():
    with pytest.raises(ulna.UnsupportedError, match="upgrade"):
        ulna.pickling.restore("model", ulna.pickling.VERSION + 1, {})
