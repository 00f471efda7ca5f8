"""Files from `torch.export.save` load without PyTorch, and give its results."""

import io
import pickle
import re
import zipfile
from contextlib import suppress

import numpy as np
import pytest

import ulna
from tests.pytorch.samples import GRAPH, NAMES, WEIGHTS, edited, members_of, read, runs_of
from ulna.formats.pt2 import sizes
from ulna.formats.pt2.archive import pack
from ulna.ir import dims


def load(data, **options):
    return ulna.load(data, **{"backends": ["reference"], "cache_dir": False} | options)


def assert_runs_as_pytorch(model, name):
    for inputs, expected in runs_of(name):
        actual = [x for key, x in model.run(*inputs).items() if not key.endswith(".updated")]
        for ours, theirs in zip(actual, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def with_guard(guard):
    """A sample whose only guard is this one, in which `n` is the length of its input."""
    text = re.sub(r"\bn\b", "L['tokens'].size()[1]", guard)
    return edited("text", GRAPH, lambda document: document.update(guards_code=[text]))


def nodes_of(document, target):
    nodes = document["graph_module"]["graph"]["nodes"]
    return [node for node in nodes if node["target"] == f"torch.ops.aten.{target}"]


@pytest.mark.parametrize("name", NAMES)
def test_a_file_gives_pytorchs_results(name):
    assert_runs_as_pytorch(load(read(f"{name}.pt2")), name)


def test_one_compilation_serves_every_size():
    model = load(read("text_core.pt2"), backends=["cpu"], specialize=False)
    assert_runs_as_pytorch(model, "text_core")
    assert model.compilations == 1
    assert model.inputs[0].shape == ("tokens.0", "tokens.1")
    assert_runs_as_pytorch(pickle.loads(pickle.dumps(model)), "text_core")


def test_a_changed_buffer_is_state_and_a_changed_input_is_an_output():
    model, x = load(read("counter.pt2")), np.float32([1, 2, 3])
    assert model.run(x)["x.updated"].tolist() == [2, 4, 6]
    assert model.state["total"].tolist() == [2, 3, 4]
    assert x.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "shapes", "rule"),
    [
        ("guarded", [(7,), (8,)], "% 3"),
        ("guarded", [(9,), (8,)], r"size\(\)\[0\] > "),
        ("text", [(1, 17)], "16"),
    ],
)
def test_sizes_that_the_export_does_not_cover_are_refused(name, shapes, rule):
    model = load(read(f"{name}.pt2"))
    inputs = [np.zeros(shape, info.dtype) for shape, info in zip(shapes, model.inputs, strict=True)]
    with pytest.raises(ulna.InputError, match=rule):
        model.run(*inputs)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("guard", "lengths"),
    [
        ("abs(n + ((-1)*7)) < 2", {6, 7, 8}),
        ("(n & (-1) + n) == 0", {2, 4, 8, 16}),
        ("(n | 2) ^ 1 == 6", {5, 7}),
        ("3 ** n == 14348907", {15}),
        ("((2 ** n) // (2 ** 12)) > 2", {14, 15, 16}),
        ("((n if n > 12 else 1) % 2) == 0", {14, 16}),
        ("math.ceil(math.log2(torch.sym_float(n))) == 3", {5, 6, 7, 8}),
        ("math.log2(torch.sym_float(n*33554432)) == 29.0", {16}),
        ("math.cos(torch.sym_float(n)) > 0.9 and n / 2 < math.inf", {6, 13}),
        ("max(n / 4, 1.0, 0.5) % 2.0 == 1.0", {2, 3, 4, 12}),
        ("math.trunc(2.5 + (-1)*(n / 2)) == 0", {4, 5, 6}),
        ("cast_symbool_to_symint_guardless(n > 14) == 1", {15, 16}),
        pytest.param(f"max({'n % 7, ' * 2000} 0) == 1", {8, 15}, id="long"),
        ("L['tokens'].stride()[1] == 2", set(range(2, 17))),
    ],
)
def test_a_guard_admits_the_sizes_that_python_would(guard, lengths, backend):
    model, admitted = load(with_guard(guard), backends=[backend], specialize=False), set()
    for n in range(2, 17):
        with suppress(ulna.InputError):
            model.run(np.zeros((1, n), np.int64))
            admitted.add(n)
    assert admitted == lengths


@pytest.mark.parametrize(
    "guard",
    [
        "round(n / 7, 1) < 1.0",
        "math.gamma(n) > 3.0",
        "L['other'].size()[0] > 3",
        "L['tokens'].item() > 3",
        pytest.param("n > 3" + " " * (1 << 20), id="too long"),
        pytest.param("-" * 2000 + "n > 3", id="too deep"),
    ],
)
def test_a_guard_that_cannot_be_checked_is_refused(guard):
    with pytest.raises(ulna.UnsupportedError, match="cannot check"):
        load(with_guard(guard))


def test_the_sizes_after_five_layers_with_same_padding_stay_formulas():
    size = side = dims.symbol("side", 1)
    for _ in range(5):
        margin = sizes.apply(sizes.FUNCTIONS["max"], (-(-size // 2) - 1) * 2 + 3 - size, 0)
        assert dims.bounds(margin) == (1, 2)
        size = sizes.apply(sizes.FUNCTIONS["floordiv"], size + margin - 3, 2) + 1
    for n in range(1, 70):
        assert dims.substitute(size, {dims.as_atom(side): n}) == -(-n // 32)


def test_a_write_through_a_view_is_refused_with_the_remedy():
    with pytest.raises(ulna.UnsupportedError, match=r"(?s)zero_.*run_decompositions"):
        load(read("in_place.pt2"))


def test_every_unknown_operator_is_named_at_once():
    def change(document):
        nodes_of(document, "convolution.default")[0]["target"] = "torch.ops.mine.first.default"
        nodes_of(document, "avg_pool2d.default")[0]["target"] = "os.system"

    with pytest.raises(ulna.UnsupportedError, match=r"(?s)mine\.first.*os\.system"):
        load(edited("images_core", GRAPH, change))


def test_no_text_of_a_file_is_evaluated(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"

    def change(document):
        for meta in document["graph_module"]["graph"]["tensor_values"].values():
            for stride in (x for x in meta["strides"] if "as_expr" in x):
                stride["as_expr"]["expr_str"] = code
        document["graph_module"]["graph"]["tensor_values"]["tokens"]["sizes"][0] = {
            "as_expr": {"expr_str": code}
        }

    assert_runs_as_pytorch(load(edited("text", GRAPH, change)), "text")
    with pytest.raises(ulna.UnsupportedError, match="cannot check"):
        load(with_guard(code))
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("fields", "meta", "message"),
    [
        ({"use_pickle": True}, {}, "unpickles nothing"),
        ({"path_name": "../../../model"}, {}, "lacks"),
        ({}, {"storage_offset": {"as_int": 1}}, "does not lie within"),
        ({}, {"storage_offset": {"as_int": -1}}, "does not lie within"),
        ({}, {"strides": [{"as_int": -8}, {"as_int": 1}]}, "does not lie within"),
        ({}, {"dtype": 10}, "complex"),
    ],
)
def test_a_bad_weight_is_refused(fields, meta, message):
    def change(document):
        document["config"]["words.weight"].update(fields)
        document["config"]["words.weight"]["tensor_meta"].update(meta)

    with pytest.raises(ulna.UlnaError, match=message):
        load(edited("text", WEIGHTS, change))


def test_a_stated_shape_is_checked():
    def change(document):
        sizes = document["graph_module"]["graph"]["tensor_values"]["conv2d"]["sizes"]
        sizes[2], sizes[3] = sizes[3], sizes[2]

    with pytest.raises(ulna.ModelError, match=r"'conv2d'.*unlike the file"):
        load(edited("images", GRAPH, change))


def test_other_archives_are_named():
    members, data = members_of("images"), read("images.pt2")
    weight = members["data/weights/weight_0"]
    old = {n: x for n, x in members.items() if n != WEIGHTS} | {"data/weights/model.pt": b"\x80"}
    for changed, message in (
        (pack(old), "before 2.9"),
        (pack({n: x for n, x in members.items() if n != GRAPH}), "AOTInductor"),
        (pack(members | {"data/weights/weight_0": b""}), "meta or fake"),
        (data.replace(weight, weight[::-1]), "checksum"),
        (data[: len(data) // 2], "cut short"),
    ):
        with pytest.raises(ulna.UlnaError, match=message):
            load(changed)


def test_an_archive_that_was_packed_again_with_compression_loads():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in members_of("images").items():
            archive.writestr(member, content)
    assert_runs_as_pytorch(load(file.getvalue()), "images")
