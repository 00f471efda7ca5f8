"""Writing and reading files, with no package of Arm's."""

import contextlib

import numpy as np
import pytest

import ulna
from tests.support.command import SHAPES, run_command, save_identity, save_onnx
from tests.support.onnx_text import parsed
from tests.tosa import arm
from ulna.ir.graph import Graph, State
from ulna.ir.nodes import Value
from ulna.ir.types import INT64, UINT8, TensorType
from ulna.ops.elementwise import cast
from ulna.ops.indexing import Scatter
from ulna.tosa import schema


def test_the_command_prints_what_the_file_needs(capsys, tmp_path):
    arguments = ["convert", SHAPES, tmp_path / "shapes.tosa"]
    assert "Profiles: pro_int\nExtensions: doubleround" in run_command(capsys, arguments, 0).out
    assert run_command(capsys, [*arguments, "--json"], 0).json["extensions"] == ["doubleround"]


def test_one_error_lists_each_layer_that_tosa_cannot_express(tmp_path):
    nodes = [("Bernoulli", ["x"], "a"), ("Exp", ["a"], "fine"), ("NonZero", ["fine"], "last")]
    source = save_onnx(tmp_path / "model.onnx", nodes, {"x": ("float32", [4])}, ["last"])
    with pytest.raises(ulna.UnsupportedError) as error:
        ulna.write(ulna.read(source), tmp_path / "model.tosa")
    assert str(error.value).splitlines()[1:] == [
        "  'a' (Bernoulli): TOSA has no random numbers",
        "  'last' (NonZero): its sizes or its work are known only at run time",
    ]


def test_a_dynamic_input_takes_the_shape_of_an_option(tmp_path):
    graph = ulna.read(save_identity(tmp_path / "model.onnx", ["length", 2]))
    with pytest.raises(ulna.UnsupportedError, match="input_shapes"):
        ulna.write(graph, tmp_path / "model.tosa")
    ulna.write(graph, tmp_path / "model.tosa", input_shapes={"x": (5, 2)})
    assert ulna.read(tmp_path / "model.tosa").inputs["x"].shape == (5, 2)


def test_a_branch_on_a_dynamic_size_is_settled_by_the_option(tmp_path):
    """PyTorch exports `squeeze` so."""
    text = """
        model (float[batch, 2] x) => (float[] y) <int64[1] zero = {0}, int64[1] one = {1}> {
            size = Shape<end = 1>(x)
            single = Equal(size, one)
            y = If(single) <
                then_branch = squeezed () => (a) { a = Squeeze(x, zero) },
                else_branch = kept () => (b) { b = Identity(x) }
            >
        }"""
    graph = ulna.read(parsed(text).SerializeToString())
    ulna.write(graph, tmp_path / "model.tosa", input_shapes={"x": (1, 2)})
    assert ulna.load(tmp_path / "model.tosa").run(np.float32([[3, 4]]))["y"].tolist() == [3, 4]


def test_an_unsigned_input_stays_so_even_if_nothing_reads_it(tmp_path):
    graph = Graph.trace(lambda x, unread: x + 1, [TensorType((2,), UINT8)] * 2)
    ulna.write(graph, tmp_path / "model.tosa")
    assert [x.dtype for x in ulna.read(tmp_path / "model.tosa").inputs.values()] == [UINT8] * 2


def test_int64_is_narrowed_only_where_it_fits(tmp_path):
    types = [TensorType((3,), INT64)]
    ulna.write(Graph.trace(lambda x: x * 2 + 1, types), tmp_path / "model.tosa")
    result = ulna.load(tmp_path / "model.tosa").run(np.int32([-4, 0, 9]))["0_0"]
    assert result.tolist() == [-7, 1, 19]
    with pytest.raises(ulna.UnsupportedError, match="32 bits"):
        ulna.write(Graph.trace(lambda x: x * x, types), tmp_path / "model.tosa")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_int64_arithmetic_that_could_wrap_is_checked_when_it_runs(dtype, backend, tmp_path):
    graph = Graph.trace(lambda x: cast(x, INT64) * 100, [TensorType((2,), np.dtype(dtype))])
    needs = ulna.write(graph, tmp_path / "model.tosa")
    model = ulna.load(tmp_path / "model.tosa", backends=[backend])
    (info,) = model.inputs
    (result,) = model.run(np.array([-(2**24), 2**24], info.dtype)).values()
    assert result.tolist() == [-100 * 2**24, 100 * 2**24]
    for too_large in (2**25, -(2**25)):
        with pytest.raises(ulna.InputError, match=f"{too_large} is out of range"):
            model.run(np.array([0, too_large], info.dtype))
    arm.validate(tmp_path / "model.tosa", needs)


def test_int64_that_cannot_wrap_may_have_any_int32_value(tmp_path):
    graph = Graph.trace(lambda x: x >> 1, [TensorType((1,), INT64)])
    ulna.write(graph, tmp_path / "model.tosa")
    (result,) = ulna.load(tmp_path / "model.tosa").run(np.int32([2**31 - 1])).values()
    assert result.tolist() == [2**30 - 1]


def test_a_scatter_still_refuses_an_index_past_the_end(tmp_path):
    types = [TensorType((size,), np.dtype(np.int32)) for size in (4, 2, 2)]
    ulna.write(Graph.trace(Scatter(), types), tmp_path / "model.tosa")
    with pytest.raises(ulna.InputError, match="out of range"):
        ulna.load(tmp_path / "model.tosa").run([0] * 4, [1, 2], [0, 4])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "float32"])
def test_state_becomes_variables(dtype, tmp_path):
    x, total = (Value(TensorType((2,), np.dtype(dtype))) for _ in range(2))
    initial = np.array([100, -3]).astype(dtype)
    graph = Graph({"x": x}, {"before": total}, (State("total", total, total * 3 + x, initial),))
    ulna.write(graph, tmp_path / "model.tosa")
    model, step = ulna.load(tmp_path / "model.tosa"), np.array([7, 1], dtype)
    for _ in range(9):
        np.testing.assert_array_equal(model.run(step)["before"], initial)
        initial = initial * 3 + step


def operator(kind, inputs, outputs, **attributes):
    number, table = schema.OPERATORS.index(kind) + 1, schema.ATTRIBUTES[kind]
    return schema.Operator(op=number, attribute=table(**attributes), inputs=inputs, outputs=outputs)


def block(name, inputs, outputs, *operators):
    """The tensor `flag` is a bool, `count` is a variable, and all others are one float."""
    names = {*inputs, *(name for each in operators for name in (*each.inputs, *each.outputs))}
    tensors = [
        schema.Tensor(
            name=n, shape=[1], type="BOOL" if n == "flag" else "FP32", variable=n == "count"
        )
        for n in names
    ]
    return schema.Block(
        name=name, operators=operators, tensors=tensors, inputs=inputs, outputs=outputs
    )


def test_a_branch_may_write_a_variable():
    choose = operator("COND_IF", ["flag", "x"], ["y"], then_graph="add", else_graph="keep")
    add = [operator("ADD", ["count", "a"], ["b"]), operator("VARIABLE_WRITE", ["b"], ["count"])]
    blocks = [
        block("main", ["flag", "x"], ["y"], choose),
        block("add", ["a"], ["b"], *add),
        block("keep", ["a"], ["b"], operator("VARIABLE_READ", ["count"], ["b"])),
    ]
    model = ulna.load(schema.encode_file(blocks), backends=["cpu"])
    runs = [
        model.run(np.array([flag]), np.float32([2]))["y"].item() for flag in (True, False, True)
    ]
    assert runs == [2, 2, 4]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (
            operator("COND_IF", ["flag"], ["y"], then_graph="main", else_graph="main"),
            "calls itself",
        ),
        (operator("ADD", ["y", "y"], ["y"]), "nothing computes"),
        (operator("CUSTOM", [], ["y"], operator_name="mine"), "custom operator"),
        (operator("CONST", [], ["y"]), "takes 4 bytes"),
    ],
)
def test_a_wrong_file_is_refused(wrong, message):
    with pytest.raises(ulna.UlnaError, match=message):
        ulna.read(schema.encode_file([block("main", ["flag"], ["y"], wrong)]))


def test_damage_gives_ulnas_own_errors(tmp_path):
    ulna.write(ulna.read(SHAPES), tmp_path / "shapes.tosa")
    data, rng = np.fromfile(tmp_path / "shapes.tosa", np.uint8), np.random.default_rng(0)
    refused = 60
    for _ in range(refused):
        damaged = data.copy()
        damaged[rng.integers(8, data.size, 3)] = rng.integers(0, 256, 3)
        with contextlib.suppress(ulna.UlnaError):
            ulna.read(damaged.tobytes())
            refused -= 1
    assert refused > 10
