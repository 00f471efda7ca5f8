"""The LiteRT front, against LiteRT itself."""

import numpy as np
import pytest
from ai_edge_litert import interpreter as theirs
from ai_edge_litert import schema_py_generated as schema

import ulna
from tests.support.resources import model_path
from tests.support.tflite_files import (
    Operator,
    Subgraph,
    Tensor,
    model_table,
    one_operator,
    options,
    pack,
)
from ulna import litert as ours
from ulna.tools.inputs.noise import noise

KWS, LSTM = "mlperf_kws_int8.tflite", "tflm_mnist_lstm_int8.tflite"


def exact(engine, model, **keywords):
    source = {"model_content": model} if isinstance(model, bytes) else {"model_path": model}
    resolver = engine.OpResolverType.BUILTIN_REF
    interpreter = engine.Interpreter(**source, experimental_op_resolver_type=resolver, **keywords)
    interpreter.allocate_tensors()
    return interpreter


def invoke(interpreter, seed=0):
    random = np.random.default_rng(seed)
    for x in interpreter.get_input_details():
        interpreter.set_tensor(x["index"], noise(x["shape"].tolist(), np.dtype(x["dtype"]), random))
    interpreter.invoke()
    return [interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details()]


def assert_alike(program, model):
    found, expected = (program(exact(engine, model)) for engine in (ours, theirs))
    np.testing.assert_equal(found, expected)
    assert repr(found) == repr(expected)


def doubled(signature=None):
    x, inner, y = Tensor([1, 4], signature=signature), Tensor([1, 4]), Tensor([1, 4])
    inner.signature = y.signature = signature
    layers = [Operator("NEG", [x], [inner]), Operator("ADD", [inner, inner], [y], options("Add"))]
    return pack(model_table(Subgraph(layers)))


@pytest.mark.parametrize("file", [KWS, LSTM])
def test_details_and_results_are_litert_s(file):
    def program(interpreter):
        ends = interpreter.get_input_details(), interpreter.get_output_details()
        named = [x for x in interpreter.get_tensor_details() if x["name"] and x["shape"].all()]
        return ends, named, interpreter.get_signature_list(), invoke(interpreter)

    assert_alike(program, model_path(file))


@pytest.mark.parametrize("preserve", [False, True])
@pytest.mark.parametrize("file", [KWS, LSTM])
def test_inner_tensors_weights_and_variables_can_be_read(file, preserve):
    real = exact(theirs, model_path(file), experimental_preserve_all_tensors=True)
    front = exact(ours, model_path(file), experimental_preserve_all_tensors=preserve)
    layers = real._get_ops_details()
    np.testing.assert_equal(front._get_ops_details(), layers)
    indices = {int(n) for layer in layers for n in (*layer["inputs"], *layer["outputs"]) if n >= 0}
    for seed in range(3):
        np.testing.assert_equal(invoke(front, seed), invoke(real, seed))
        for index in indices:
            np.testing.assert_array_equal(
                front.get_tensor(index), real.get_tensor(index), strict=True
            )


@pytest.mark.parametrize("file", [LSTM, "microwakeword_okay_nabu_int8.tflite"])
def test_a_reset_does_what_litert_s_does(file):
    def program(interpreter):
        results = [invoke(interpreter, seed) for seed in range(4)]
        interpreter.allocate_tensors()
        results.append(invoke(interpreter))
        interpreter.reset_all_variables()
        return [*results, invoke(interpreter)]

    assert_alike(program, model_path(file))


def test_tensor_gives_views_and_get_tensor_copies():
    interpreter = exact(ours, doubled())
    x, y = interpreter.tensor(0), interpreter.tensor(2)
    kept = []
    for value in range(4):
        x()[0] = value
        interpreter.invoke()
        assert y().tolist() == [[-2 * value] * 4]
        kept.append(interpreter.get_tensor(2))
    assert [array[0, 0] for array in kept] == [0, -2, -4, -6]
    given = np.ones((1, 4), np.float32)
    interpreter.set_tensor(0, given)
    given[:] = 7
    interpreter.invoke()
    assert y()[0, 0] == -2


@pytest.mark.parametrize("signature", [None, [-1, 4]])
def test_resizing(signature):
    def program(interpreter):
        results = []
        for rows in (3, 1, 5, 3):
            interpreter.resize_tensor_input(0, [rows, 4], strict=bool(signature))
            interpreter.allocate_tensors()
            results += [
                interpreter.get_tensor_details(),
                [invoke(interpreter, n) for n in range(4)],
            ]
        return results

    assert_alike(program, doubled(signature))


@pytest.mark.parametrize(("signature", "loads"), [(None, 4), ([-1, 4], 1)])
def test_a_shape_that_was_seen_is_not_loaded_again(signature, loads, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "ulna.litert.subgraph.load", lambda *a, **k: calls.append(k) or ulna.load(*a, **k)
    )
    interpreter = exact(ours, doubled(signature))
    for rows in [2, 3, 4, 1] * 3:
        interpreter.resize_tensor_input(0, [rows, 4])
        interpreter.allocate_tensors()
        assert invoke(interpreter)[0].shape == (rows, 4)
    assert len(calls) == loads


@pytest.mark.parametrize(("index", "shape"), [(2, [3, 4]), (2, [7]), (1, [3, 4])])
@pytest.mark.parametrize("rows", [1, 3])
def test_an_output_or_an_inner_tensor_may_be_resized_too(index, shape, rows):
    def program(interpreter):
        interpreter.resize_tensor_input(0, [rows, 4])
        interpreter.resize_tensor_input(index, shape)
        before = interpreter.get_output_details()
        interpreter.allocate_tensors()
        return before, interpreter.get_output_details(), invoke(interpreter)

    assert_alike(program, doubled())


@pytest.mark.parametrize("signature", [None, [-1, 4]])
def test_an_input_may_be_resized_to_nothing(signature):
    interpreter = exact(ours, doubled(signature))
    for rows in (2, 0, 3, 0):
        interpreter.resize_tensor_input(0, [rows, 4])
        interpreter.allocate_tensors()
        assert invoke(interpreter)[0].shape == (rows, 4)


def test_an_interpreter_with_custom_operators():
    found, expected = (
        engine.InterpreterWithCustomOps([lambda resolver: None], model_content=doubled())
        for engine in (ours, theirs)
    )
    found.allocate_tensors()
    expected.allocate_tensors()
    np.testing.assert_equal(invoke(found), invoke(expected))
    unknown = one_operator("Mystery", [Tensor([2])], [Tensor([2])])
    with pytest.raises(RuntimeError, match=r"Mystery.*register_custom_operator"):
        ours.InterpreterWithCustomOps(["Register"], model_content=unknown).allocate_tensors()


@pytest.mark.parametrize("name", ["Interpreter", "InterpreterWithCustomOps", "SignatureRunner"])
def test_the_front_has_every_public_member(name):
    front = exact(ours, doubled()) if "Interpreter" in name else getattr(ours, name)
    assert {member for member in dir(getattr(theirs, name)) if member[0] != "_"} <= set(dir(front))


def test_details_of_sparse_and_per_channel_tensors():
    def compressed(values):
        return schema.SparseIndexVector.Int32Vector, schema.Int32VectorT(values)

    levels = [
        schema.DimensionMetadataT(schema.DimensionType.DENSE, 2),
        schema.DimensionMetadataT(1, 0, *compressed([0, 1, 2]), *compressed([2, 0])),
    ]
    sparsity = schema.SparsityParametersT([0, 1], [], levels)
    sparse = Tensor([2, 3], data=np.float32([5, 7]), sparsity=sparsity)
    scaled = Tensor(data=np.ones((2, 3), np.int8), scale=[1, 2])
    layers = [
        Operator("DENSIFY", [sparse], [Tensor([2, 3])]),
        Operator("DEQUANTIZE", [scaled], [Tensor([2, 3])]),
    ]
    found, expected = (
        engine.Interpreter(
            model_content=pack(model_table(Subgraph(layers))),
            experimental_op_resolver_type=engine.OpResolverType.BUILTIN_REF,
            experimental_compress_quantization_zero_points=True,
        ).get_tensor_details()
        for engine in (ours, theirs)
    )
    np.testing.assert_equal(found, expected)


def test_an_output_whose_size_the_data_decides():
    def program(interpreter):
        results = []
        for flags in ([1, 0, 1, 1], [0, 1, 0, 0]):
            interpreter.set_tensor(0, np.array(flags, bool))
            interpreter.invoke()
            results += [interpreter.get_tensor(1), interpreter.get_output_details()[0]["shape"]]
        return results

    assert_alike(program, one_operator("WHERE", [Tensor([4], "bool")], [Tensor([1, 1], "int64")]))


def accumulator():
    """Its signature "add" adds to a variable, and "scale" multiplies it by the input."""

    def subgraph(kind):
        handle, before, x, after = Tensor([], "resource"), Tensor([2]), Tensor([2]), Tensor([2])
        layers = [
            Operator("VAR_HANDLE", [], [handle], options("VarHandle", shared_name="total")),
            Operator("READ_VARIABLE", [handle], [before]),
            Operator(kind.upper(), [before, x], [after], options(kind)),
            Operator("ASSIGN_VARIABLE", [handle, after], []),
        ]
        return Subgraph(layers, [x], [after])

    model = model_table(subgraph("Add"), subgraph("Mul"))
    model.signatureDefs = [
        schema.SignatureDefT(
            [schema.TensorMapT("x", table.inputs[0])],
            [schema.TensorMapT("total", table.outputs[0])],
            key,
            index,
        )
        for index, (key, table) in enumerate(zip(("add", "scale"), model.subgraphs, strict=True))
    ]
    return pack(model)


def test_signature_runners_share_the_file_s_variables():
    interpreter = exact(ours, accumulator())
    assert interpreter.get_signature_list()["scale"] == {"inputs": ["x"], "outputs": ["total"]}
    add, scale = map(interpreter.get_signature_runner, ("add", "scale"))
    totals = [run(x=np.float32([2, 3]))["total"].tolist() for run in (add, add, scale, add, scale)]
    assert totals == [[2, 3], [4, 6], [8, 18], [10, 21], [20, 63]]
    with pytest.raises(ValueError, match="signature_key"):
        interpreter.get_signature_runner()
    with pytest.raises(ValueError, match="expected the inputs"):
        add(y=np.float32([2, 3]))


def test_a_signature_runner_resizes_itself():
    def program(interpreter):
        runner = interpreter.get_signature_runner()
        ((name, x),) = runner.get_input_details().items()
        random = np.random.default_rng(0)
        results = [runner(**{name: noise([n, 4], np.dtype(x["dtype"]), random)}) for n in (2, 3, 2)]
        return results, runner.get_input_details(), runner.get_output_details()

    model = schema.ModelT.InitFromPackedBuf(doubled([-1, 4]))
    ends = [schema.TensorMapT("x", 0)], [schema.TensorMapT("y", 2)]
    model.signatureDefs = [schema.SignatureDefT(*ends, "serving_default", 0)]
    assert_alike(program, pack(model))


@pytest.mark.parametrize(
    ("backends", "ours_first"), [("CpuAcc", "cpu"), ("CpuRef,CpuAcc", "reference")]
)
def test_arm_nn_s_delegate_selects_backends(backends, ours_first):
    given = {"backends": backends, "logging-severity": "info"}
    delegate = ours.load_delegate("/usr/lib/libarmnnDelegate.so.29", given)
    interpreter = exact(ours, doubled(), experimental_delegates=[delegate])
    assert {layer.backend for layer in interpreter.ulna_model.placement} == {ours_first}
    np.testing.assert_equal(invoke(interpreter), invoke(exact(theirs, doubled())))


@pytest.mark.parametrize(
    "arguments", [["libedgetpu.so.1"], ["libarmnnDelegate.so", {"backends": "EthosNAcc"}]]
)
def test_another_delegate_is_missing(arguments):
    with pytest.raises(ValueError, match=r"libedgetpu|EthosNAcc"):
        ours.load_delegate(*arguments)


def plus_constant():
    return one_operator("ADD", [Tensor([2]), np.float32([1, 2])], [Tensor([2])], options("Add"))


MISTAKES = {
    "no model": lambda engine: engine.Interpreter(),
    "no file": lambda engine: engine.Interpreter("absent.tflite"),
    "no TFLite": lambda engine: engine.Interpreter(model_content=b"this is not a model"),
    "cut short": lambda engine: engine.Interpreter(model_content=doubled()[:60]),
    "threads": lambda engine: engine.Interpreter(model_content=doubled(), num_threads=0),
    "unallocated": lambda engine: engine.Interpreter(model_content=doubled()).invoke(),
    "dtype": lambda engine: exact(engine, doubled()).set_tensor(0, np.ones((1, 4))),
    "shape": lambda engine: exact(engine, doubled()).set_tensor(0, np.ones(4, np.float32)),
    "index": lambda engine: exact(engine, doubled()).get_tensor(99),
    "resize index": lambda engine: exact(engine, doubled()).resize_tensor_input(9, [2, 4]),
    "negative size": lambda engine: exact(engine, doubled()).resize_tensor_input(0, [-1, 4]),
    "strict output": lambda engine: exact(engine, doubled()).resize_tensor_input(2, [2, 4], True),
    "constant": lambda engine: exact(engine, plus_constant()).resize_tensor_input(1, [3]),
    "subgraph": lambda engine: exact(engine, doubled()).get_tensor_details(3),
    "operator": lambda engine: exact(engine, doubled())._get_op_details(2),
    "strict": lambda engine: exact(engine, doubled()).resize_tensor_input(0, [2, 4], True),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_raises_what_litert_raises(mistake):
    with pytest.raises((ValueError, RuntimeError)) as expected:
        mistake(theirs)
    with pytest.raises(expected.type) as found:
        mistake(ours)
    assert isinstance(found.value, ulna.UlnaError)
