import numpy as np
import pytest

import ulna
from tests.runtime.helpers import RESNET, TINY, chain, floats, graph_of, noise, only, python
from tests.support.resources import model_path
from tests.support.tflite_files import (
    Operator,
    Tensor,
    with_signatures,
)
from ulna.ir.dims import symbol
from ulna.ops.host import define_sizes
from ulna.ops.movement import full


def two_inputs():
    return graph_of(lambda a, b: {"sum": a + b, "a": a, "again": a + b}, a=(2, 3), b=(3,))


def test_importing_ulna_imports_nothing_heavy():
    heavy = ["llvmlite", "logging", "ml_dtypes", "ulna.formats", "ulna.ops", "ulna.passes"]
    assert python(f"import sys, ulna; print([m for m in {heavy} if m in sys.modules])") == "[]"


def test_every_public_name_resolves():
    assert all(getattr(ulna, name) for name in dir(ulna))
    assert not hasattr(ulna, "nothing")


def test_inputs_go_in_order_or_by_name_and_results_belong_to_the_caller():
    model, a, b = ulna.compile(two_inputs()), floats(2, 3), floats(3)
    runs = [model.run(a, b), model.run({"b": b, "a": a}), model.run(a.tolist(), b), model.run(a, b)]
    for outputs in runs:
        assert list(outputs) == ["sum", "a", "again"]
        np.testing.assert_array_equal(list(outputs.values()), [a + b, a, a + b])
    arrays = [a, *(array for outputs in runs for array in outputs.values())]
    assert len({array.ctypes.data for array in arrays}) == len(arrays)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((), r"expected 2 inputs, \['a', 'b'\], but got 0"),
        ((floats(2, 3),) * 3, "but got 3"),
        (({"a": floats(2, 3), "c": floats(3)},), r"\['a', 'b'\], but got \['a', 'c'\]"),
        ((floats(3, 2), floats(3)), r"'a' must be float32\[2, 3\], but got float32\[3, 2\]"),
        ((floats(6), floats(3)), r"but got float32\[6\]"),
        ((floats(2, 3), np.zeros(3)), r"'b' must be float32\[3\], but got float64\[3\]"),
        ((floats(2, 3), np.zeros(3, np.int32)), "but got int32"),
        ((floats(2, 3), None), "but got object"),
        ((floats(2, 3), "text"), "but got <U4"),
        (([[1], [2, 3]], floats(3)), "expected an array"),
        ((floats(2, 3), bytes(8)), "takes 12 bytes"),
    ],
)
def test_wrong_inputs_are_explained_before_and_after_a_good_run(inputs, message):
    model = ulna.compile(two_inputs(), backends=["reference"])
    for _ in range(2):
        with pytest.raises(ulna.InputError, match=message):
            model.run(*inputs)
        model.run(floats(2, 3), floats(3))


def test_python_numbers_must_fit_an_integer_input():
    graph = graph_of(lambda x: {"y": x + 1}, np.dtype(np.int8), x=())
    model = ulna.compile(graph, backends=["reference"])
    assert only(model.run(5)) == only(model.run(np.int8(5))) == 6
    for number in (300, 1.5):
        with pytest.raises(ulna.InputError, match="must be int8"):
            model.run(number)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread": 2}, r"expected options from .*'threads'.* but got \['thread'\]"),
        ({"threads": 0}, "threads: expected a whole number from 1 up, but got 0"),
        ({"threads": True}, "threads"),
        ({"rounding": "up"}, r"expected one of \['nearest', 'reference'\], but got 'up'"),
        ({"precision": "int4"}, "precision"),
        ({"isa": "sse"}, "avx2"),
        ({"backends": "cpu"}, "a list"),
        ({"backends": []}, "one or more"),
        ({"backends": ["tpu"]}, "expected names from .*'reference'.* but got 'tpu'"),
        ({"backend_options": {"tpu": {}}}, "but got 'tpu'"),
        ({"backend_options": {"reference": {"fast": 1}}}, r"not \['fast'\]"),
        ({"backend_options": {"reference": 1}}, "dict of dicts"),
        ({"input_shapes": {"a": (2, -3)}}, "shapes by input name"),
        ({"input_shapes": {"c": (2, 3)}}, r"expected names from \['a', 'b'\]"),
        ({"input_shapes": {"a": (4, 3)}}, r"'a' is \[2, 3\], but got \[4, 3\]"),
        ({"outputs": ["summ"]}, r"no tensor 'summ'; the nearest are \['sum'"),
        ({"signature": "encode"}, r"expected one of \[\], but got 'encode'"),
        ({"cache_dir": 3}, "a path"),
        ({"allocator": object()}, "allocate and free"),
    ],
)
def test_wrong_options_are_explained(options, message):
    with pytest.raises(ulna.InputError, match=message):
        ulna.compile(two_inputs(), **options)


@pytest.mark.parametrize("source", ["no/such/model.onnx", ".", "a\0b", 7, b"", "hf://owner/repo"])
def test_what_is_no_model_is_refused(source):
    with pytest.raises(ulna.UlnaError):
        ulna.load(source)


def test_a_path_is_no_graph():
    with pytest.raises(ulna.InputError, match="expected a graph"):
        ulna.compile("model.onnx")


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        (lambda model: list(ulna.walk(model)), "a graph"),
        (lambda model: model.debug(*noise(model)), "a callback"),
        (lambda model: model.run(), "1 input,"),
        (lambda model: ulna.register_backend(model), "a subclass of Backend"),
        (lambda model: ulna.Quantization(0.5, 3), "a type of numbers"),
        (lambda model: ulna.map_memory(b"ab", (2,), "uint9"), "a type of numbers"),
    ],
)
def test_a_wrong_kind_of_argument_is_explained(mistake, expected):
    with pytest.raises(ulna.UlnaError, match=f"expected {expected}"):
        mistake(ulna.load(model_path(TINY)))


def test_a_model_loads_from_a_path_bytes_or_a_graph():
    path = model_path(TINY)
    models = [ulna.load(str(path)), ulna.load(path.read_bytes()), ulna.compile(ulna.read(path))]
    (name, shape, dtype, quantization), inputs = models[0].inputs[0], noise(models[0])
    assert (name, shape[1], dtype, quantization.zero_point) == ("input_1", 640, np.int8, 89)
    assert isinstance(shape[0], str)
    first, *others = (only(model.run(*inputs)) for model in models)
    np.testing.assert_array_equal(others, [first, first])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_result_that_cannot_be_allocated_is_refused(backend, monkeypatch):
    monkeypatch.setenv("ULNA_MEMORY_BYTES", str(1 << 62))
    graph = graph_of(lambda n: {"y": full(define_sizes(n), 1, "int8")}, np.dtype("int64"), n=(3,))
    for sizes in ([1 << 16] * 3, [0, 1 << 40, 1 << 40]):
        model = ulna.compile(graph, backends=[backend])
        for _ in range(2):
            with pytest.raises(ulna.UnsupportedError, match=r"memory|limit"):
                model.run(sizes)
            assert only(model.run([1, 2, 3])).shape == (1, 2, 3)


def test_any_tensors_can_be_the_outputs_with_shapes_fixed():
    graph = chain((symbol("n"), 2), twice=lambda v, x: v * 2, more=lambda v, x: v + 1)
    model = ulna.compile(graph, outputs=["more", "twice"], input_shapes={"x": [3, 2]})
    assert [(y.name, y.shape) for y in model.outputs] == [("more", (3, 2)), ("twice", (3, 2))]
    x = floats(3, 2)
    np.testing.assert_array_equal(list(model.run(x).values()), [x * 2 + 1, x * 2])
    with pytest.raises(ulna.InputError, match=r"must be float32\[3, 2\]"):
        model.run(floats(4, 2))


def test_a_file_is_read_again_for_shapes_that_it_does_not_declare():
    path = model_path("mediapipe_face_landmark.tflite")
    graph = ulna.read(path)
    (name,), first = graph.inputs, next(y for y in graph.layers if y.operator == "CONV_2D")
    model = ulna.load(path, input_shapes={name: (1, 96, 128, 3)}, outputs=first.outputs)
    assert only(model.run(floats(1, 96, 128, 3))).shape == (1, 48, 64, 16)


def test_any_signature_of_a_file_can_be_loaded():
    names = ["NEG", "SQUARE"]
    layers = {name: Operator(name, [Tensor((2,), name="x")], [Tensor((2,))]) for name in names}
    file = with_signatures(**layers)
    models = [ulna.load(file, signature=name) for name in (None, *names)]
    assert [only(model.run([2, 3])).tolist() for model in models] == [[-2, -3], [-2, -3], [4, 9]]
    resized = ulna.load(file, signature="SQUARE", input_shapes={"x": [1]})
    assert only(resized.run([5])) == 25


def test_default_shapes_are_compiled_at_load():
    model = ulna.load(model_path(RESNET), cache_dir=False)
    assert model.compilations == 1
    model.run(*noise(model))
    assert model.compilations == 1


def test_an_onnx_model_proto_is_a_source():
    from tests.support.onnx_text import parsed

    proto = parsed("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    for model in (ulna.load(proto), ulna.compile(ulna.read(proto))):
        assert only(model.run([1, -2])).tolist() == [-1, 2]
    with pytest.raises(ulna.InputError, match="ModelProto, but got a GraphProto"):
        ulna.load(proto.graph)
