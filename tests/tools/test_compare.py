import dataclasses
import re

import numpy as np
import pytest

import ulna
from tests.support.command import SHAPES, STAR, save_onnx
from tests.support.resources import model_path, sample_path
from ulna.backends import registry
from ulna.backends.reference import ReferenceBackend
from ulna.ir.rewrite import rewrite
from ulna.ops.contraction import Conv
from ulna.ops.elementwise import Clamp, Unary
from ulna.tools.comparison.minimization import WINDOW_LAYERS, _failing_window, _shrink


@pytest.fixture
def plant(monkeypatch):
    """Makes a backend "faulty": the reference, after `rule` has been applied to its graphs."""

    def register(rule):
        class Faulty(ReferenceBackend):
            name = "faulty"

            def compile(self, graph):
                return super().compile(rewrite(graph, rule))

        monkeypatch.setitem(registry._registered, Faulty.name, Faulty)
        return ("--backends", Faulty.name)

    return register


def miss_zero_point(index):
    def rule(node, uses):
        if isinstance(node.op, Conv) and index in [layer.index for layer in node.origin]:
            return dataclasses.replace(node.op, input_zero=node.op.input_zero + 1)(*node.inputs)
        return None

    return rule


def chain(*operators):
    nodes, last = [], "x"
    for n, kind in enumerate(operators):
        nodes.append((kind, [last, "low", "high"] if kind == "Clip" else [last], f"{kind}{n}"))
        last = f"{kind}{n}"
    inputs = {"x": ("float32", [64])}
    return save_onnx("chain.onnx", nodes, inputs, [last], {"low": -1, "high": 0.2})


def test_a_planted_fault_is_found_at_its_layer(ulna_command, plant):
    model = model_path("mlperf_vww_int8.tflite")
    command = ("compare", model, sample_path("astronaut.png"), *plant(miss_zero_point(6)))
    found = ulna_command(*command, "--json", "--reduce", "--bisect", status=1).json
    name = ulna.read(model).layers[6].name
    assert found["first"]["layer"]["name"] == name
    assert [one["error"] > 0 for one in found["layers"][:7]] == [False] * 6 + [True]
    assert [layer["name"] for layer in found["reduction"]["layers"]] == [name]
    assert found["bisection"]["number"] == 0


def test_the_verdict_is_in_words_too(ulna_command, plant):
    done = ulna_command("compare", SHAPES, STAR, *plant(miss_zero_point(2)), "--reduce", status=1)
    assert "The first layer that diverges is 2, 'conv2' (CONV_2D)." in done.out
    assert "still differs has 1 layer:\n  2, 'conv2'" in done.out


def test_a_long_model_is_shown_round_its_fault(ulna_command, plant):
    def halve_exp(node, uses):
        return node.inputs[0] / 2 if getattr(node.op, "function", "") == "exp" else None

    command = ("compare", chain(*["Sin"] * 20, "Exp", *["Sin"] * 20), *plant(halve_exp))
    for flags, expected in (([], range(15, 25)), (["--layers"], range(41))):
        shown = ulna_command(*command, *flags, status=1).out
        assert re.findall(r"^ *(\d+) ", shown, re.M) == list(map(str, expected))


def test_a_fault_that_exposure_hides_is_cut_out(ulna_command, plant):
    def fuse_wrongly(node, uses):
        fused = isinstance(node.op, Unary) and node.op.function == "exp"
        inner = fused and uses.once(node.inputs[0]) and node.inputs[0].made_by(Unary)
        return node.op(*inner[1]) if inner and inner[0].function == "neg" else None

    path = chain("Sin", "Cos", "Neg", "Exp", "Sin", "Abs")
    command = ("compare", path, *plant(fuse_wrongly))
    assert "no layer does when every tensor is exposed" in ulna_command(*command, status=1).out
    found = ulna_command(*command, "--reduce", "--json", status=1).json
    assert [layer["name"] for layer in found["reduction"]["layers"]] == ["Neg2", "Exp3"]


def amplifier(ending):
    """Subtracting nearly all of `Sin`'s result magnifies its error, though `Sub` is right."""
    nodes = [("Sin", ["x"], "sine"), ("Sub", ["sine", "most"], "rest"), (*ending, "y")]
    np.save("x.npy", np.float32([1]))
    return save_onnx("m.onnx", nodes, {"x": ("float32", [1])}, ["y"], {"most": 0.841}), "x.npy"


def round_sines_up(node, uses):
    return node.op(*node.inputs) + 1e-5 if getattr(node.op, "function", "") == "sin" else None


def test_an_inherited_error_is_no_fault_while_the_outputs_agree(ulna_command, plant):
    command = ("compare", *amplifier(("Exp", ["rest"])), *plant(round_sines_up), "--reduce")
    found = ulna_command(*command, "--json").json
    rest = found["layers"][1]
    assert rest["error"] > rest["allowed"] and rest["own_error"] == 0
    assert (found["agrees"], found["first"], found["reduction"]) == (True, None, None)
    assert "Inherited rounding errors take 1 " in ulna_command(*command).out


def test_errors_that_add_up_in_the_outputs_blame_no_layer(ulna_command, plant):
    command = ("compare", *amplifier(("Abs", ["rest"])), *plant(round_sines_up), "--reduce")
    shown = ulna_command(*command, status=1).out
    assert "Small errors add up, and pass the allowance at layer 1, 'rest'" in shown
    assert "still differs has 2 layers" in shown


@pytest.mark.parametrize("needed", [{0}, {699}, {300, 303}, {5, 28}, {100, 600}])
def test_windows_find_a_short_fault_in_two_passes_over_the_layers(needed):
    trials = []

    def fails(items):
        trials.append(len(items))
        return needed <= set(items)

    window = _failing_window(range(700), fails)
    assert sum(trials) <= 2 * 700
    if max(needed) - min(needed) >= WINDOW_LAYERS:
        assert window is None
    else:
        assert set(_shrink(window, fails)) == needed


def test_bisection_names_the_rewrite(ulna_command, plant):
    def mishandle_merged_bounds(node, uses):
        is_merged = isinstance(node.op, Clamp) and node.op.low == 0 and node.op.high < 1
        return node.inputs[0] if is_merged else None

    path = chain("Relu", "Relu", "Sin", "Relu", "Clip", "Exp", "Abs", "Relu", "Relu")
    command = ("compare", path, *plant(mishandle_merged_bounds))
    found = ulna_command(*command, "--bisect", "--json", status=1).json["bisection"]
    assert found["rewrite"]["rewrite"] == "merge_clamps"
    assert "Clip4" in [layer["name"] for layer in found["rewrite"]["layers"]]
    ulna_command(*command, "--rewrite-limit", found["number"] - 1)
    ulna_command(*command, "--rewrite-limit", found["number"], status=1)


@pytest.mark.parametrize("against", ["reference", "isa=generic", "threads=1"])
def test_integer_models_are_held_to_the_same_bits(ulna_command, against):
    found = ulna_command("compare", SHAPES, STAR, "--against", against, "--json").json
    assert (found["tolerance"], len(found["layers"])) == (0, 7)


def test_roundings_agree_but_are_not_the_same(ulna_command):
    command = ("compare", SHAPES, STAR, "--against", "rounding=reference")
    assert "It agrees with" in ulna_command(*command).out
    ulna_command(*command, "--tolerance", 0, status=1)


@pytest.mark.parametrize(
    ("file", "engine", "tolerance"),
    [
        ("mlperf_kws_int8.tflite", "litert", 0.05),
        ("mlperf_kws_int8.tflite", "litert --rounding reference", 0),
        ("mlperf_kws_dynrange.tflite", "litert", 0.15),
        ("mlperf_resnet8_fp32.tflite", "litert", 0.001),
        ("mnist.onnx", "onnxruntime", 0.001),
    ],
)
def test_other_engines_are_compared_layer_by_layer(ulna_command, file, engine, tolerance):
    found = ulna_command("compare", model_path(file), "--json", "-a", *engine.split()).json
    assert found["tolerance"] == tolerance
    assert len(found["layers"]) > 10


def test_a_planted_fault_is_found_against_litert(ulna_command, plant):
    def mirror(node, uses):
        if isinstance(node.op, Conv) and node.origin[-1].name == "conv1":
            x, weights, bias = node.inputs
            return node.op(x, weights[:, ::-1], bias)
        return None

    command = ("compare", SHAPES, STAR, "-a", "litert", "--reduce", "--json", *plant(mirror))
    found = ulna_command(*command, status=1).json
    assert found["first"]["tensor"] == found["reduction"]["layers"][0]["name"] == "conv1"


@pytest.mark.parametrize(
    ("against", "words"),
    [("npu", "'npu'"), ("speed=9", "'speed'"), ("isa=z80", "'z80'"), ("onnxruntime", "cannot run")],
)
def test_a_baseline_that_cannot_be_gets_a_message(ulna_command, against, words):
    assert words in ulna_command("compare", SHAPES, "--against", against, status=2).err


def test_equal_nans_do_not_diverge(ulna_command):
    np.save("x.npy", np.linspace(-1, 1, 64, dtype=np.float32))
    assert ulna_command("compare", chain("Log", "Abs"), "x.npy", "--json").json["agrees"]
