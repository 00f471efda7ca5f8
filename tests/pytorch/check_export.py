"""Exports that were not decomposed, and exports whose sizes are computed in floats."""

import io
import math
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils._pytree import _register_namedtuple, tree_leaves

import ulna
from tests.pytorch.settings import COMPILED, QUICK, inference  # noqa: F401

AUTO = torch.export.Dim.AUTO


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def saved(program):
    """Ulna cannot ask PyTorch to decompose a file."""
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue()


def assert_agrees(model, module, *inputs):
    actual = [*map(torch.from_numpy, model.run(*inputs).values())]
    assert_close(actual, tree_leaves(module(*inputs)), atol=2e-5, rtol=2e-5, equal_nan=True)


IMAGE, ROWS = (2, 8, 6, 4), (3, 8)
LAYERS = [
    (nn.PixelShuffle(2), IMAGE),
    (nn.PixelShuffle(2), (2, *IMAGE)),
    (nn.PixelUnshuffle(2), IMAGE),
    (nn.ChannelShuffle(2), IMAGE),
    (nn.Unfold((3, 2), (1, 2), (1, 0), (2, 1)), IMAGE),
    (nn.SELU(), ROWS),
    (nn.CELU(0.7), ROWS),
    (nn.RReLU(), ROWS),
    (nn.LogSigmoid(), ROWS),
    (nn.Softshrink(0.3), ROWS),
    (nn.Hardshrink(), ROWS),
    (nn.Threshold(0.1, 2), ROWS),
    (parametrizations.weight_norm(nn.Conv2d(8, 4, 3)), IMAGE),
    (parametrizations.weight_norm(nn.Conv2d(8, 4, 3), dim=2), IMAGE),
    (parametrizations.weight_norm(nn.Linear(8, 4), dim=None), ROWS),
    (parametrizations.spectral_norm(nn.Linear(8, 4)), ROWS),
    (nn.LSTMCell(8, 4), ROWS),
    (nn.GRUCell(8, 4), ROWS, (3, 4)),
    (nn.RNNCell(8, 4, bias=False), ROWS, (3, 4)),
    (nn.RNNCell(8, 4, nonlinearity="relu"), ROWS, (3, 4)),
    (nn.Bilinear(8, 5, 2), ROWS, (3, 5)),
    (nn.CosineSimilarity(), ROWS, (3, 1)),
    (nn.PairwiseDistance(3), ROWS, ROWS),
    (Function(lambda x: (x.movedim((0, 1), (-1, 1)).tile(2, 1), x.swapdims(1, 2).ravel())), IMAGE),
    (Function(lambda x: (x[0].outer(x[1]).clip(0, 1), x.argsort(1, descending=True))), ROWS),
]


@pytest.mark.parametrize("case", LAYERS, ids=lambda case: type(case[0]).__name__)
def test_a_layer_is_read_from_a_file_that_was_not_decomposed(case):
    module, *shapes = case
    inputs = tuple(map(torch.randn, shapes))
    program = torch.export.export(module.eval(), inputs, dynamic_shapes=[{0: AUTO}] * len(shapes))
    model = ulna.load(saved(program), **QUICK)
    assert_agrees(model, module, *(torch.randn(5, *shape[1:]) for shape in shapes))


@pytest.mark.parametrize(
    ("function", "is_traced_again"),
    [
        (lambda x: (x * 2).relu_(), False),
        (lambda x: ((y := x * 2)[0], y.relu_()), True),
        (lambda x: ((y := x * 2)[0].relu_(), y), True),
    ],
)
def test_an_activation_in_place_needs_decomposing_only_if_it_is_seen_twice(
    function, is_traced_again, monkeypatch
):
    x, tables = torch.randn(ROWS), []
    program = torch.export.export(Function(function), (x,))
    decompose = program.run_decompositions
    monkeypatch.setattr(program, "run_decompositions", lambda x: tables.append(x) or decompose(x))
    assert_agrees(ulna.load(program, **QUICK), function, x)
    assert bool(tables) == is_traced_again


def padded_as_same(x):
    margins = [max((math.ceil(n / 2) - 1) * 2 + 3 - n, 0) for n in x.shape[2:]]
    return functional.max_pool2d(functional.pad(x, (0, margins[1], 0, margins[0])), 3, 2)


def resizing(**options):
    return lambda x: functional.interpolate(x, **options)


def to_height(**options):
    return lambda x: functional.interpolate(x, scale_factor=50 / x.shape[2], **options)


IN_FLOATS = {
    "same padding": padded_as_same,
    "root": lambda x: x[:, :, : int(x.shape[2] ** 0.5)] * 2,
    "rounded": lambda x: functional.interpolate(x, (int(x.shape[2] * 0.7), round(x.shape[3] / 3))),
    "bilinear": resizing(scale_factor=0.7, mode="bilinear"),
    "nearest": resizing(scale_factor=(1.3, 2)),
    "recomputed": to_height(mode="bilinear", recompute_scale_factor=True),
}


def exported(function, strict):
    example, sizes = (torch.randn(1, 2, 33, 41),), [{2: AUTO, 3: AUTO}]
    return torch.export.export(Function(function), example, dynamic_shapes=sizes, strict=strict)


@pytest.mark.parametrize("case", IN_FLOATS)
def test_sizes_that_are_computed_in_floats_need_no_further_compiling(case):
    model = ulna.load(exported(IN_FLOATS[case], strict=True), **COMPILED)
    compilations = model.compilations
    # 90 * 0.7 is just under 63.
    for size in ((33, 41), (49, 30), (90, 90)):
        assert_agrees(model, IN_FLOATS[case], torch.randn(1, 2, *size))
    assert model.compilations == compilations


def test_the_root_of_a_perfect_square_is_exact():
    model = ulna.load(exported(IN_FLOATS["root"], strict=True), **COMPILED)
    for n in range(2, 60):
        assert_agrees(model, IN_FLOATS["root"], torch.randn(1, 2, n * n, 2))


@pytest.mark.parametrize(
    ("function", "strict", "covered", "refused"),
    [
        (IN_FLOATS["root"], False, 25, 36),
        (IN_FLOATS["rounded"], False, 34, 35),
        (to_height(), False, 33, 34),
        (lambda x: x + 1 if math.ceil(x.shape[2] / 8) > 4 else x * 2, False, 40, 32),
        (lambda x: x + 1 if x.shape[2] / x.shape[3] < 0.9 else x * 2, True, 36, 37),
        (lambda x: x + 1 if x.shape[2] % 3 == 0 else x * 2, True, 36, 37),
        (lambda x: x + 1 if abs(x.shape[2] - x.shape[3]) < 9 else x * 2, False, 49, 50),
        (lambda x: x + 1 if x.shape[2] & (x.shape[2] - 1) else x * 2, False, 63, 64),
        (lambda x: x + 1 if math.log2(x.shape[2]) > 5 else x * 2, True, 34, 32),
    ],
)
def test_a_size_that_breaks_a_guard_is_refused(function, strict, covered, refused):
    model = ulna.load(exported(function, strict), **COMPILED)
    assert_agrees(model, function, torch.randn(1, 2, covered, 41))
    with pytest.raises(ulna.InputError, match="exported for"):
        model.run(torch.randn(1, 2, refused, 41))


def test_a_guard_on_an_integer_input_is_kept():
    class Branching(nn.Module):
        def forward(self, x, n):
            return x * n if n % 2 else x + n

    module, x = Branching(), torch.randn(3)
    program = torch.export.export(module, (x, 5), dynamic_shapes=[None, AUTO])
    model = ulna.load(program, **QUICK)
    assert_agrees(model, module, x, 7)
    with pytest.raises(ulna.InputError, match="exported for"):
        model.run(x, 8)


def sum_and_branch(free, guarded):
    return free.sum() + (guarded + 1 if guarded.shape[0] % 3 == 0 else guarded * 2)


def module_with(forward):
    return type("Module", (nn.Module,), {"forward": forward})()


Pair = namedtuple("Pair", "first second")
_register_namedtuple(Pair, serialized_type_name="tests.Pair")
# Each has a `forward`, and a function from the free and the guarded tensor to its arguments.
SIGNATURES = {
    "variadic": (lambda self, *xs: sum_and_branch(*xs), lambda a, b: ((a, b), {})),
    "keywords": (
        lambda self, **xs: sum_and_branch(xs["a"], xs["b"]),
        lambda a, b: ((), {"b": b, "a": a}),
    ),
    "after a None": (
        lambda self, a, unused, input: sum_and_branch(a, input),
        lambda a, b: ((a, None, b), {}),
    ),
    "punctuation": (
        lambda self, xs: sum_and_branch(xs["a"], xs["Pixel-Values.0"]),
        lambda a, b: (({"a": a, "Pixel-Values.0": b},), {}),
    ),
    "nested": (
        lambda self, xs: sum_and_branch(*xs[0]),
        lambda a, b: (([Pair(a, b)],), {}),
    ),
    "capital second": (lambda self, x, X: sum_and_branch(x, X), lambda a, b: ((a, b), {})),  # noqa: N803
    "capital first": (lambda self, X, x: sum_and_branch(X, x), lambda a, b: ((a, b), {})),  # noqa: N803
    "numbered": (lambda self, x, x_1: sum_and_branch(x_1, x), lambda a, b: ((b, a), {})),
}


def exported_with_signature(forward, arguments, strict=False):
    args, kwargs = arguments(torch.randn(5), torch.randn(6))
    for x in tensors_in((args, kwargs)):
        torch._dynamo.maybe_mark_dynamic(x, 0)
    return torch.export.export(module_with(forward), args, kwargs, strict=strict)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("signature", SIGNATURES)
def test_a_guard_is_kept_for_the_input_that_it_names(signature, strict):
    forward, arguments = SIGNATURES[signature]
    program = exported_with_signature(forward, arguments, strict)
    free, covered, refused = torch.randn(4), torch.randn(9), torch.randn(8)
    sources = [program, saved(program)]
    # PyTorch fails to decompose a program that has a guard on one of `**keywords`.
    if signature != "keywords":
        sources.append(saved(program.run_decompositions()))
    for source in sources:
        model = ulna.load(source, **QUICK)
        (result,) = model.run(*tensors_in(arguments(free, covered))).values()
        assert_close(torch.from_numpy(result), sum_and_branch(free, covered))
        with pytest.raises(ulna.InputError, match="exported for"):
            model.run(*tensors_in(arguments(covered, refused)))


def tensors_in(arguments):
    return [x for x in tree_leaves(arguments) if x is not None]


def test_a_guard_that_may_name_either_of_two_inputs_is_refused():
    program = exported_with_signature(
        lambda self, xs: sum_and_branch(xs["k"], xs["K"]), lambda a, b: (({"k": a, "K": b},), {})
    )
    with pytest.raises(ulna.UnsupportedError, match="strict=True"):
        ulna.load(program, **QUICK)
