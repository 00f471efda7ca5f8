"""How a file stores its weights, shapes and entry points, and which files are refused."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import ulna
from tests.support.tflite_checks import (
    Case,
    Given,
    assert_alike,
    case,
    each,
    fed,
    load,
    numbers,
    on_each_backend,
    weights,
    x,
    y,
)
from tests.support.tflite_files import (
    LiteRT,
    Operator,
    Subgraph,
    Tensor,
    model_table,
    one_operator,
    options,
    pack,
    run_litert,
    write,
)
from tests.tflite.test_control_flow import COMPILED_WHOLE, subgraph
from tests.tflite.test_operators import CASES

DENSE = options("FullyConnected")


def nibbles(shape, **fields):
    return Tensor(shape, "int4", numbers([-(-np.prod(shape) // 2)], "uint8"), **fields)


def sparse_blocks():
    """4 by 6, in blocks of 2 by 3, of which two are stored."""

    def dense(size):
        return schema.DimensionMetadataT(schema.DimensionType.DENSE, size)

    kinds = schema.SparseIndexVector
    columns = schema.DimensionMetadataT(
        schema.DimensionType.SPARSE_CSR,
        0,
        kinds.Int32Vector,
        schema.Int32VectorT([0, 1, 2]),
        kinds.Uint8Vector,
        schema.Uint8VectorT([1, 0]),
    )
    layout = schema.SparsityParametersT(
        [0, 1, 2, 3], [0, 1], [dense(2), columns, dense(2), dense(3)]
    )
    return Tensor((4, 6), data=numbers([12]), sparsity=layout)


def behind(name, stored):
    def layers(add, rows):
        decoded = add(name, stored, results=[Tensor(stored.shape)])
        return [add("FULLY_CONNECTED", rows, decoded, None, table=DENSE)]

    return Case(f"{name}-{stored.dtype}", [subgraph(layers, x(2, 6))])


def shuffled(batch):
    """LiteRT has it for batches of 1 and 4, from uint8 to int16, with a workspace as a result."""
    held = {"dtype": "uint8", "scale": 1 / 128, "zero_point": 128}
    matrix = Tensor(data=numbers((8, 32), "uint8", 0, 127), **held)
    bias = Tensor(data=numbers([8], "int32", -999, 999), scale=1 / 128**2)
    results = [Tensor((), "int16", scale=0.0013), Tensor((batch, 32), **held)]
    table = options("FullyConnected", weights_format=1)
    layer = Operator("FULLY_CONNECTED", [Given((batch, 32), **held), matrix, bias], results, table)
    return Case(f"shuffled-{batch}", [Subgraph([layer], outputs=results[:1])])


def crumbs(shape, **fields):
    return Tensor(shape, "int2", numbers([-(-np.prod(shape) // 4)], "uint8"), **fields)


ENCODINGS = [
    shuffled(1),
    shuffled(4),
    behind("DEQUANTIZE", crumbs((3, 6), scale=0.1)),
    case("FULLY_CONNECTED", [x(2, 8, dtype="qint8"), crumbs((3, 8), scale=0.2), None], None, DENSE),
    behind("DEQUANTIZE", Tensor(data=numbers((4, 6), "float16"))),
    behind("DEQUANTIZE", nibbles((3, 6), scale=0.1)),
    behind("DENSIFY", sparse_blocks()),
    case(
        "FULLY_CONNECTED", [x(2, 6, dtype="qint8"), nibbles((3, 6), scale=0.05), None], None, DENSE
    ),
    case(
        "FULLY_CONNECTED",
        [x(2, 6), Tensor(data=numbers((3, 6), "uint8"), scale=0.01), None],
        None,
        DENSE,
        error=0.02,
    ),
    case("EMBEDDING_LOOKUP", [fed([2, 0]), nibbles((3, 8), scale=[0.1, 0.2, 0.3])], y()),
    case(
        "EMBEDDING_LOOKUP",
        [fed([2, 0]), nibbles((3, 64), details=(Tensor(data=numbers((3, 2), "float16")), 32))],
        y(),
    ),
]


@on_each_backend
@each(ENCODINGS)
def test_weights_are_decoded_as_litert_does(case, backend):
    case.check(backend)


def test_a_buffer_after_the_flatbuffer_is_read_in_place():
    model = model_table(Subgraph([Operator("ADD", [x(5), weights(5)], [y()])]))
    model.buffers[1] = schema.BufferT(offset=1024, size=20)
    data = pack(model).ljust(1024, b"\0") + weights(5).data.tobytes()
    assert_alike(load(data, "reference").run(numbers([5])), run_litert(data, [numbers([5])]))
    assert np.shares_memory(ulna.read(data).nodes[0].inputs[1].data, np.frombuffer(data, "B"))
    with pytest.raises(ulna.ModelError, match="cut short"):
        ulna.read(data[:-1])


def convolution(add, image):
    table = options("Conv2D", padding="VALID", stride_h=2, stride_w=1)
    features = add("CONV_2D", image, weights(3, 2, 2, 2), weights(3), table=table)
    first = options("StridedSlice", shrink_axis_mask=1)
    batch = add(
        "STRIDED_SLICE",
        add("SHAPE", features, table=options("Shape", out_type=2), dtype="int32"),
        [0],
        [1],
        [1],
        table=first,
        dtype="int32",
    )
    shape = add("PACK", batch, -1, table=options("Pack", values_count=2), dtype="int32")
    return [add("RESHAPE", features, shape)]


@on_each_backend
@pytest.mark.parametrize("stored", [(1, 4, 4, 2), (1, 1, 1, 2)])
def test_open_sizes_may_change_on_any_call(backend, stored):
    data = write(subgraph(convolution, Tensor(stored, signature=[-1, -1, -1, 2], name="image")))
    model = load(data, backend)
    assert model.default_shapes == {"image": stored} and not ulna.read(data).definitions
    for image in map(numbers, [(1, 4, 4, 2), (3, 7, 5, 2), (1, 4, 4, 2)]):
        assert_alike(model.run(image), run_litert(data, [image], reference=True))


def test_open_sizes_have_names():
    def shapes(*signatures):
        inputs = [
            Tensor((1,) * len(open), signature=open, name=name)
            for name, open in zip("ab", signatures, strict=True)
        ]
        model = load(one_operator("ADD", inputs, [y()]), "reference")
        return [info.shape for info in model.inputs]

    assert shapes([-1, -1, 1], [1]) == [("batch", "a[1]", 1), (1,)]
    assert shapes([-1, 1], [-1, 1]) == [("a[0]", 1), ("b[0]", 1)]
    assert shapes([-1], [1]) == [("a[0]",), (1,)]


def test_a_fixed_input_is_resized_on_request():
    data, image = (
        write(subgraph(convolution, Tensor((1, 4, 4, 2), name="image"))),
        numbers((2, 6, 3, 2)),
    )
    with pytest.raises(ulna.InputError):
        load(data, "reference").run(image)
    model = load(data, "reference", input_shapes={"image": image.shape})
    assert_alike(model.run(image), run_litert(data, [image]))


@pytest.mark.parametrize(
    "layer",
    [
        lambda add, a: [add("RESHAPE", a, [1, 2, 2])],
        lambda add, a: [add("ADD", a, weights(3, 4))],
        lambda add, a: [add("SQUEEZE", a, table=options("Squeeze"))],
    ],
)
def test_a_model_that_is_open_only_in_name_runs_at_its_stored_shape(layer):
    Case("", [subgraph(layer, x(1, 4, signature=[-1, 4]))]).check("reference")


def test_a_signature_has_its_own_subgraph_and_names():
    model = model_table(
        *(subgraph(lambda add, a, b, n=n: [add(n, a, b)], x(2), x(2)) for n in ("ADD", "SUB"))
    )
    ends = (
        [schema.TensorMapT("right", 1), schema.TensorMapT("left", 0)],
        [schema.TensorMapT("gap", 2)],
    )
    model.signatureDefs = [schema.SignatureDefT(*ends, "subtract", 1)]
    data, feed = pack(model), {"left": numbers([2]), "right": numbers([2], seed=1)}
    expected = LiteRT(data).interpreter.get_signature_runner("subtract")(**feed)
    np.testing.assert_equal(load(data, "reference", signature="subtract").run(feed), expected)
    assert ulna.read(data).metadata["signatures"]["subtract"]["outputs"] == {"gap": "t2"}
    with pytest.raises(ulna.InputError, match="subtract"):
        load(data, "reference", signature="add")


def test_tensors_that_share_a_name_stay_apart():
    a, b, result = (Tensor((2,), name="same") for _ in range(3))
    graph = ulna.read(write(Subgraph([Operator("SUB", [a, b], [result])], outputs=[result] * 2)))
    assert [*graph.inputs, *graph.outputs] == ["same", "same_1", "same_2", "same_2_1"]


def test_one_error_lists_every_unsupported_layer():
    kinds = ["FlexErf", "Mystery", "STABLEHLO_SORT", "HASHTABLE_SIZE", "Mystery"]
    layers = [Operator(kind, [x(2)], [Tensor(name=f"layer {n}")]) for n, kind in enumerate(kinds)]
    layers.append(Operator("GATHER", [Tensor((2,), "string"), 0], [Tensor(name="word")]))
    with pytest.raises(ulna.UnsupportedError) as caught:
        ulna.read(write(Subgraph(layers)))
    assert str(caught.value).splitlines()[1:] == [
        "  FlexErf (a TensorFlow operator): 'layer 0'",
        "  Mystery (a custom operator; see ulna.register_custom_operator): 'layer 1', 'layer 4'",
        "  STABLEHLO_SORT: 'layer 2'",
        "  HASHTABLE_SIZE: 'layer 3'",
        "  GATHER on STRING tensors: 'word'",
    ]


@pytest.mark.parametrize(
    ("name", "chip"), [("edgetpu-custom-op", "Edge TPU"), ("ethos-u", "Ethos-U")]
)
def test_a_model_for_an_accelerator_is_named_as_one(name, chip):
    with pytest.raises(ulna.UnsupportedError, match=chip):
        ulna.read(one_operator(name, [x(2)], [y()]))


def test_an_option_that_is_not_read_is_refused():
    table = options("FullyConnected", quant_spec=[1])
    with pytest.raises(ulna.UnsupportedError, match="quant_spec"):
        ulna.read(one_operator("FULLY_CONNECTED", [x(1, 16), weights(4, 16)], [y()], table))


@on_each_backend
def test_an_index_out_of_range_is_an_error(backend):
    model = load(one_operator("GATHER", [weights(3, 2), fed([0])], [y()]), backend)
    for index in (3, -1):
        with pytest.raises(ulna.InputError, match="range"):
            model.run(np.int32([index]))


def test_damage_gives_only_our_own_errors():
    random, refused = np.random.default_rng(0), 0
    cases = [*{case.name.partition("-")[0]: case for case in CASES}.values(), *ENCODINGS]
    for data in (write(*sample.subgraphs) for sample in cases + COMPILED_WHOLE):
        for _ in range(12):
            changed = bytearray(data)
            changed[random.integers(8, len(data))] = random.choice([0, 1, 2, 5, 128, 255])
            try:
                ulna.read(changed[: random.choice([len(data), len(data) // 2], p=[0.9, 0.1])])
            except ulna.UlnaError:
                refused += 1
    assert refused > len(cases)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_a_placeholder_shape_is_not_compiled_for(padding):
    def layers(add, image):
        table = options("Conv2D", padding=padding, stride_h=1, stride_w=1)
        return [add("CONV_2D", image, weights(3, 5, 5, 2), weights(3), table=table)]

    data = write(subgraph(layers, Tensor((1, 1, 1, 2), signature=[-1, -1, -1, 2], name="image")))
    model, image = load(data, "reference"), numbers((1, 8, 9, 2))
    assert model.compilations == 1
    assert bool(model.default_shapes) == (padding == "SAME")
    assert_alike(model.run(image), run_litert(data, [image], reference=True))
    assert model.compilations == 1


@on_each_backend
@pytest.mark.parametrize("name", ["SOFTMAX", "NEG"])
def test_an_input_with_no_rank_takes_any(name, backend):
    """SOFTMAX cannot take the scalar that the file seems to declare."""
    settings = options("Softmax", beta=1.0) if name == "SOFTMAX" else None
    table = model_table(Subgraph([Operator(name, [Tensor()], [Tensor()], settings)]))
    table.subgraphs[0].tensors[0].hasRank = False
    data = pack(table)
    model, litert = load(data, backend), LiteRT(data)
    for shape in ([3], [2, 5], [2, 3, 4], [4, 1]):
        assert_alike(model.run(numbers(shape)), litert.run(numbers(shape)))
    assert load(data, backend, input_shapes={"t0": (2, 5)}).outputs[0].shape == (2, 5)
