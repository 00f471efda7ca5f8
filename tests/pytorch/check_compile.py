"""`torch.compile(backend="ulna")` and `ulna.load(program)` are never silently wrong."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import ulna
from tests.pytorch import programs
from tests.pytorch.compiling import compiled, small
from tests.pytorch.settings import COMPILED, QUICK, inference  # noqa: F401

pytest_plugins = ["tests.pytorch.compiling"]


def test_switching_between_training_and_evaluation():
    eager, x = small(), torch.randn(6, 4)
    module = copy.deepcopy(eager)
    fast = compiled(module)
    for is_training in (False, True, False, True, False):
        assert_close(fast.train(is_training)(x), eager.train(is_training)(x))
        assert_close(module.state_dict(), eager.state_dict())


def test_autocast_is_followed():
    module, x = nn.Linear(4, 4), torch.randn(3, 4)
    fast = compiled(module)
    for is_on in (False, True, False, True):
        module.weight.data.neg_()
        with torch.autocast("cpu", torch.bfloat16, enabled=is_on):
            assert_close(fast(x), module(x), **({"atol": 2e-2, "rtol": 2e-2} if is_on else {}))


def test_changed_scalars_and_plain_tensor_attributes():
    class Scaled(nn.Module):
        def forward(self, x):
            return x * self.factor + self.offset

    module, x = Scaled(), torch.randn(4)
    module.offset = torch.tensor(1.0)
    fast = compiled(module)
    for module.factor in (0.5, 1.5, 2.5, 3):
        module.offset.data += 1
        assert_close(fast(x), module(x))


def test_inputs_that_alias_each_other_and_results_that_are_written_to():
    def function(x, y):
        x.add_(1)
        return x * y, torch.ones(3)

    fast = compiled(function)
    for _ in range(2):
        given, expected = torch.arange(4.0), torch.arange(4.0)
        results = fast(given[:3], given[1:])
        assert_close((results, given), (function(expected[:3], expected[1:]), expected))
        results[1].zero_()


def assert_same_effects(function, fast, make_inputs):
    assert_close(programs.effects(fast, make_inputs()), programs.effects(function, make_inputs()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(24))
def test_a_random_program_has_the_effects_that_it_has_in_pytorch(seed):
    programs.check(seed)


def grid():
    return torch.arange(9 * 14.0).reshape(9, 14)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "part", [lambda x, n: x[n : n + 6], lambda x, n: x[n : n + 6, ::2], lambda x, n: x.T[n : n + 6]]
)
def test_a_view_of_a_changed_input_is_taken_from_where_the_input_lies(part, dynamic, logged):
    def function(x):
        x[0] = x.mean()
        return x.chunk(2, 1)[1], x.reshape(1, -1)[:, 3:], x.T.reshape(-1), x.sin()

    fast = compiled(function, dynamic=dynamic)
    for start in (1, 2, 0):
        assert_same_effects(function, fast, lambda n=start: [part(grid(), n)])
    assert not logged()


def test_a_cache_is_updated_in_place_though_a_view_of_it_is_returned(models):
    def function(cache, rows):
        cache[1:3] = rows
        return (cache[: rows.shape[1]],)

    fast = compiled(function, COMPILED, dynamic=True)
    assert_same_effects(function, fast, lambda: [grid()[1:, :5].clone(), torch.ones(2, 5)])
    assert [len(model.outputs) for model in models] == [1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("starts", [(5, 2, 4), (2, 5, 3)])
@pytest.mark.parametrize(
    "write",
    [lambda x: x[1:].mul_(2), lambda x: x.data.add_(1), lambda x: torch._foreach_add_([x], 1)],
)
def test_a_changed_input_may_overlap_another_in_any_call(write, starts, mode, models, logged):
    def function(x, y):
        write(x)
        return x[:, 1:], y + 1

    fast = compiled(function)
    with mode():
        for n in starts:
            assert_same_effects(function, fast, lambda n=n: [(x := grid())[:4], x[n : n + 4]])
    assert "shares memory with another" in logged()
    assert bool(models) == (starts[0] == 5)


def test_a_changed_subclass_may_overlap_another_input():
    fast = compiled(lambda x, y: (x.add_(1), y * 2)[1])
    for overlaps in (False, True):
        first, second, other = torch.zeros(4), torch.zeros(4), torch.zeros(4)
        result = fast(TwoTensor(first, second), second[:] if overlaps else other)
        assert_close(result, torch.full((4,), 2.0 * overlaps))


@pytest.mark.parametrize("view", [lambda x: x[0].unfold(0, 4, 1), lambda x: x[0].expand(3, -1)])
def test_a_changed_input_may_overlap_itself(view, logged):
    def function(x):
        x[0].add_(1)
        return (x * 2,)

    assert_same_effects(function, compiled(function), lambda: [view(grid())])
    assert "overlaps itself" in logged()


def test_a_module_may_assign_to_its_weights_data(logged):
    class Constrained(nn.Linear):
        def forward(self, x):
            self.weight.data = self.weight.data.renorm(2, 0, 0.3)
            return super().forward(x)

    eager, x = Constrained(4, 4), torch.randn(3, 4)
    module = copy.deepcopy(eager)
    assert_close((compiled(module)(x), module.weight), (eager(x), eager.weight))
    assert "AOTAutograd could not trace it" in logged()


def test_as_strided_sees_the_strides_that_follow_from_a_changed_tensor(logged):
    def function(x):
        x.unflatten(-1, (-1, 1)).masked_fill_(x[..., None] > 70, 0)
        return (x.flip(0)[-1:].as_strided((2, 2), (2, 1)) + 1,)

    assert_same_effects(function, compiled(function, dynamic=True), lambda: [grid().T])


def test_an_axis_is_squeezed_if_guards_make_its_size_one():
    class First(nn.Module):
        def forward(self, x):
            return x[::2].unbind()[0] + 1

    x = torch.randn(10, 3)
    program = torch.export.export(First(), (x,), dynamic_shapes=[[torch.export.Dim.AUTO] * 2])
    (result,) = ulna.load(program, **QUICK).run(x).values()
    assert_close(torch.from_numpy(result), x[0] + 1)


def test_caches_that_are_separate_parts_of_one_tensor_run_in_ulna(models, logged):
    def function(keys, values):
        keys[1], values[2] = 7, 8
        return (keys @ values.T,)

    assert_same_effects(function, compiled(function), lambda: grid()[:8].chunk(2))
    assert models and not logged()


def test_results_that_view_one_changed_copy_share_its_memory():
    def function(x):
        flat = x.reshape(1, -1)
        part = flat[:, 1:].mul_(2)
        return flat.detach(), part

    assert_same_effects(function, compiled(function), lambda: [grid().T])


@pytest.mark.filterwarnings("ignore:Use of .* on expanded tensors")
@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda y: y.unfold(1, 2, 3).mul_(2), "unfold"),
        (lambda y: y[1:].as_strided((2, 2), (2, 1))[0].mul_(2), "as_strided"),
        (lambda y: y[:1].expand(3, 14).fill_(3), "expanded"),
        (lambda y: y.fill_(-math.inf)[:1].expand(3, 14)[1].zero_(), "expanded"),
        (lambda y: torch._foreach_mul_([y[:1].expand(3, 14).unbind()[1]], 0.1), "expanded"),
        (lambda y: torch.sin(y[2], out=y[:1].expand(3, 14)[1]), "expanded"),
        (lambda y: y[:1].expand(9, 14).masked_fill_(y == 20, 0), "expanded"),
        (lambda y: y[:1].expand(9, 14).__setitem__(y == 20, 0), "expanded"),
    ],
)
def test_a_write_that_pytorch_cannot_functionalize_is_left_to_it(write, reason, logged):
    class Writing(nn.Module):
        def forward(self, x):
            write(y := x + 1)
            return (y,)

    module = Writing()
    assert_same_effects(module, compiled(module), lambda: [grid()])
    assert reason in logged()
    with pytest.raises(ulna.UnsupportedError, match=reason):
        ulna.load(torch.export.export(module, (grid(),)), **QUICK)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [x.mul_(2).as_strided((2, 2), (2, 1)) + 1],
        lambda x: [x.select_scatter(x[1], 0, 0).as_strided((2, 2), (14, 2)) + 1],
    ],
)
def test_as_strided_sees_the_gaps_of_a_tensor_that_is_changed_or_made(function, logged):
    assert_same_effects(function, compiled(function), lambda: [grid()[:, ::2]])
    assert "a tensor with gaps" in logged()


def test_an_input_whose_negation_is_pending():
    x, fast = torch.randn(4, dtype=torch.complex64), compiled(lambda x: x + 1)
    for given in (x.imag, x.conj().imag):
        assert_close(fast(given), given + 1)
    assert_close(compiled(lambda x: x.conj().imag + 1)(x), 1 - x.imag)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("history", torch.zeros(3, 4))

    def forward(self, x, step):
        self.history[step] = x.mean(0)
        x[:, 1:].mul_(2)
        return self.norm(x) + self.history.sum(0)


def test_changed_inputs_and_buffers_are_written_back(logged):
    eager = Stateful()
    module = copy.deepcopy(eager)
    fast = compiled(module)
    for step in (0, 1, 2, -1):
        x = torch.randn(5, 4)
        given = x.clone()
        assert_close(fast(given, step), eager(x, step))
        assert_close((given, module.state_dict()), (x, eager.state_dict()))
    assert not logged()


WRITES = {
    "index_copy": lambda cache, rows, at: cache.index_copy_(1, torch.arange(at, at + 2), rows),
    "index": lambda cache, rows, at: cache.__setitem__((slice(None), [at, at + 1]), rows),
    "slice": lambda cache, rows, at: cache.__setitem__((slice(None), slice(at, at + 2)), rows),
    "select": lambda cache, rows, at: cache.__setitem__((slice(None), at), rows[:, 0]),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_kv_cache_is_updated_in_place(write, models, logged, monkeypatch):
    # Only a new result is made into a tensor.
    made, from_numpy = [], torch.from_numpy
    monkeypatch.setattr(torch, "from_numpy", lambda x: made.append(x.shape) or from_numpy(x))

    def function(cache, rows, at):
        WRITES[write](cache, rows.tanh(), at)
        return cache[:, : at + 2] @ rows.mT

    fast = compiled(function, COMPILED)
    ours, theirs = torch.zeros(2, 3, 16, 8)
    ours, written = ours.clone(), []
    for at in (2, 4, 6):
        rows = torch.randn(3, 2, 8)
        assert_close((fast(ours, rows, at), ours), (function(theirs, rows, at), theirs))
        written.append(ours._version)
    assert {model.copies for model in models} == {0}
    assert made == [(3, n, 2) for n in (4, 6, 8)]
    assert written == sorted(set(written)) and not logged()


@pytest.mark.parametrize("is_left", [False, True])
def test_a_cache_whose_old_contents_are_read_is_not_overwritten_early(is_left):
    def function(cache, rows):
        old = cache.clone()
        cache[1:3] = rows
        return (old.lgamma() if is_left else old) + cache

    ours, fast = torch.rand(6, 4), compiled(function, {"cache_dir": False})
    theirs = ours.clone()
    for rows in (torch.rand(2, 4), torch.rand(2, 4)):
        assert_close((fast(ours, rows), ours), (function(theirs, rows), theirs))


def test_results_share_memory_and_have_strides_as_in_pytorch():
    def function(x):
        y = x.exp()
        return y, y[1], x.T, (x + 1)[:, ::2], (x * 2).T, x.sum(0).expand(2, 4), x.clone()

    x = torch.randn(3, 4)
    actual, expected = compiled(function)(x), function(x)
    assert_close(actual, expected, check_stride=True)
    owners = [y.untyped_storage().data_ptr() for y in (x, *actual)]
    assert [owners.index(owner) for owner in owners] == [0, 1, 1, 0, 4, 5, 6, 7]


def test_inputs_may_have_any_strides_and_are_not_copied(models):
    module, x = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8)
    fast = compiled(module, {"cache_dir": False}, dynamic=False)
    for given in (x, x.contiguous(memory_format=torch.channels_last), x.transpose(2, 3)):
        assert_close(fast(given), module(given), check_stride=True)
    for given in (x[..., 1::2], x[:1].expand(2, -1, -1, -1)):
        assert_close(fast(given), module(given))
    assert [model.copies for model in models] == [0] * 5
    x.resize_(1000)


GAPS = {
    "cropped": lambda x: x[1:, :-2, 3:],
    "stepped and permuted": lambda x: x[::2, 1::3].permute(2, 0, 1),
    "column": lambda x: x[:, 2:3, -1],
    "expanded": lambda x: x[:, :1, 1:].expand(-1, 3, -1),
    "one element": lambda x: x[1, 2, 3].expand(x.shape),
    "overlapping": lambda x: x[0].unfold(1, 4, 2),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("gaps", GAPS)
def test_inputs_with_gaps_are_read_in_place(gaps, dynamic, models, logged):
    def function(x, y):
        return (x * y).sum(0), x.reshape(-1) + 1

    fast = compiled(function, COMPILED, dynamic=dynamic)
    for shape in ((5, 8, 13), (7, 14, 19))[: 1 + dynamic]:
        x, y = (GAPS[gaps](torch.randn(shape)) for _ in range(2))
        assert_close(fast(x, y), function(x, y))
    assert not logged()
    assert {model.copies for model in models} == {0}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("left", ["unknown", "refused"])
@pytest.mark.parametrize("gaps", GAPS)
def test_views_with_gaps_pass_between_segments_in_place(gaps, left, dynamic, models):
    def function(x, given):
        view, (first, second) = GAPS[gaps](x.exp()), x.sin().split([3, x.shape[2] - 3], 2)
        if left == "unknown":
            other = first.abs().lgamma()
        else:
            other = nn.functional.adaptive_max_pool2d(first, 2, return_indices=True)[1]
        return view * given + other.sum(), second + other.sum(), view

    fast = compiled(function, COMPILED, dynamic=dynamic)
    for shape in ((5, 8, 13), (7, 14, 19))[: 1 + dynamic]:
        x, given = torch.randn(shape), GAPS[gaps](torch.randn(shape))
        assert_close(fast(x, given), function(x, given), atol=1e-3, rtol=1e-5)
    assert len(models) >= 2 and {model.copies for model in models} == {0}


def test_a_view_with_gaps_and_a_size_from_data_passes_in_place(models):
    def function(x):
        rows = x[x[:, 0] > 0]
        columns = rows[:, 1::2]
        return columns * rows.lgamma().sum(1, keepdim=True)

    fast = compiled(function, COMPILED, fullgraph=True)
    for x in (torch.rand(6, 5), -torch.rand(6, 5)):
        assert_close(fast(x), function(x))
    assert [model.copies for model in models] == [0, 0]


def test_a_view_of_a_cache_keeps_its_old_contents_across_segments():
    def function(cache, rows):
        old = cache[:, ::2]
        scale = (old + 1).lgamma()
        before = old * scale
        cache[1:3] = rows * scale.sum()
        return before.lgamma() + before + cache[:, ::2]

    ours, fast = torch.rand(6, 4), compiled(function, COMPILED)
    theirs, rows = ours.clone(), torch.rand(2, 4)
    assert_close((fast(ours, rows), ours), (function(theirs, rows), theirs))


@pytest.mark.parametrize("dynamic", [False, True])
def test_resizing_stays_whole(dynamic, models, logged):
    def function(x):
        resize = nn.functional.interpolate
        return (
            resize(x, (x.shape[2] + 3, 5), mode="bilinear", align_corners=True),
            resize(x, scale_factor=(1.7, 2), mode="bilinear"),
            resize(x, scale_factor=0.6, mode="bicubic", recompute_scale_factor=True),
            resize(x, scale_factor=1.1, mode="bilinear"),
        )

    fast = compiled(function, dynamic=dynamic)
    for shape in ((2, 3, 7, 9), (4, 5, 11, 6))[: 1 + dynamic]:
        x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
        assert_close(fast(x), function(x), check_stride=True)
    operators = [layer.operator for layer in models[0].layers]
    assert sum("upsample" in x for x in operators) == 4 and "_unsafe_index.Tensor" not in operators
    assert not logged()


def test_a_resize_keeps_its_derivative():
    def resize(x):
        return nn.functional.interpolate(x, scale_factor=2, mode="bilinear")

    def function(x, direction):
        return torch.func.jvp(resize, (x,), (direction,))

    x, direction = torch.randn(2, 1, 2, 3, 3).unbind()
    assert_close(compiled(function)(x.clone(), direction.clone()), (resize(x), resize(direction)))


def test_what_needs_gradients_runs_in_pytorch(models, logged):
    module, x = nn.Linear(4, 2), torch.randn(3, 4)
    with torch.enable_grad():
        compiled(module)(x).sum().backward()
    assert_close(module.weight.grad, x.sum(0).expand(2, 4))
    assert not models
    assert "torch.no_grad()" in logged()


def test_a_tangent_is_not_dropped(logged):
    fast, (x, direction) = compiled(lambda x: x.sin() * 2), torch.randn(2, 3)
    fast(x)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(fast(forward_ad.make_dual(x, direction))).tangent
    assert_close(tangent, x.cos() * 2 * direction)
    assert "forward-mode" in logged()


@pytest.fixture
def restored_default_dtype():
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("restored_default_dtype")
@pytest.mark.parametrize("route", ["compile", "export"])
def test_the_default_dtype_decides_how_integers_compare_with_a_float(route, tmp_path):
    class Comparing(nn.Module):
        def forward(self, x):
            return x > 2.0**24, x == 257.0, torch.searchsorted(x, 2.0**24, right=True)

    module, x = Comparing(), torch.tensor([256, 257, 2**24, 2**24 + 1])
    options = {"cache_dir": tmp_path}
    fast = compiled(module, options)
    # The graph is the same each time, so the cache must tell the dtypes apart.
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        torch.set_default_dtype(dtype)
        if route == "compile":
            assert_close(fast(x), module(x))
        else:
            model = ulna.load(torch.export.export(module, (x,)), **options)
            assert_close([*map(torch.from_numpy, model.run(x).values())], module(x))


@pytest.mark.usefixtures("restored_default_dtype")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_integers_are_promoted_to_the_default_dtype(dtype, logged):
    def function(x):
        tenth = 1 / x.shape[0]
        return (
            (
                x / 3,
                x * 0.1,
                x.sqrt(),
                x.sin(),
                x.log2(),
                x**0.3,
                x // 0.7,
                x % 0.7,
                x.atan2(x + 1),
            ),
            (x.clamp(0.1, 7.1), torch.where(x > 3, x, 0.1), x.reciprocal(), x.logsumexp(0)),
            (x * tenth, x > 2**24 + tenth, torch.tensor(0.1, dtype=torch.float32) == tenth),
        )

    torch.set_default_dtype(dtype)
    x, tolerance = torch.tensor([*range(1, 10), 2**24 + 1]), 8 * torch.finfo(dtype).eps
    assert_close(compiled(function, dynamic=True)(x), function(x), rtol=tolerance, atol=0)
    assert not logged()


def at_four(x):
    return x.as_strided((3,), (1,), 4)


OFFSETS = {
    "input": lambda x: at_four(x) + 1,
    "view": lambda x: at_four(x[1:]) + x[:3],
    "copy": lambda x: torch.as_strided_copy(x, (3,), (1,), storage_offset=4) + 1,
    "branch": lambda x: torch.cond(x[0] >= 0, lambda: at_four(x) + 1, lambda: x[:3] * 2),
    "written": lambda x: at_four(x).add_(1) * 2,
    "after a write": lambda x: at_four(x.mul_(2)) + 1,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("use", OFFSETS)
def test_an_offset_in_an_inputs_storage_is_not_taken_from_the_trace(use, dynamic, logged):
    fast = compiled(OFFSETS[use], dynamic=dynamic)
    for start in (2, 3, 0, 1):
        ours, theirs = torch.arange(20.0), torch.arange(20.0)
        expected = OFFSETS[use](theirs[start : start + 12])
        assert_close((fast(ours[start : start + 12]), ours), (expected, theirs))
    assert "storage offset" in logged()
    assert ("a graph runs" in logged()) == ("writ" in use)


@pytest.mark.parametrize("dynamic", [False, True])
def test_other_strided_views_run_in_ulna(dynamic, logged):
    def function(x):
        return x.as_strided((3,), (2,)) + at_four(x * 2)

    fast = compiled(function, dynamic=dynamic)
    for start in (2, 3, 0):
        x = torch.arange(20.0)[start : start + 12]
        assert_close(fast(x), function(x))
    assert not logged()


def test_a_strided_view_may_reach_past_its_operand():
    def function(x):
        return at_four((x * 2)[:3]) + 1

    x = torch.arange(9.0)
    assert_close(compiled(function)(x), function(x))


def test_a_number_beyond_int64():
    fast, x = compiled(lambda x, n: x * n, dynamic=True), torch.randn(3)
    for n in (2, 2**63 + 5):
        assert_close(fast(x, n), x * n)


def test_arithmetic_on_a_python_float_that_varies(logged):
    def function(x, factor):
        return x * (1 / factor) + factor / 3

    fast, x = compiled(function, dynamic=True), torch.randn(3)
    for factor in (0.3, 7.0):
        assert_close(fast(x, factor), function(x, factor))
    assert not logged()


def test_arithmetic_on_sizes(logged):
    def function(x):
        n, m = x.shape
        margin = abs(6 - n) + (n >> 1) + (m << 1) + round(n * 0.5) + torch.sym_sum([n, m, 1])
        return nn.functional.pad(x, (0, margin))

    fast = compiled(function, dynamic=True, fullgraph=True)
    for x in (torch.randn(5, 3), torch.randn(7, 2)):
        assert_close(fast(x), function(x))
    assert not logged()


def test_a_float_or_a_truth_passes_from_pytorch_to_a_segment(models, logged):
    def function(x):
        scale, is_long = x.shape[0] ** -0.5, x.shape[0] > 6
        y = (x * scale).lgamma()
        return y * scale + math.log2(x.shape[0]) + torch.full_like(x, is_long)

    fast = compiled(function, dynamic=True, fullgraph=True)
    for x in (torch.rand(5), torch.rand(7)):
        assert_close(fast(x), function(x))
    assert "a graph runs" not in logged() and "a call ran" not in logged()
    assert "add.Tensor" in {layer.operator for layer in models[-1].layers}


def test_branches_and_loops_run_in_ulna_unless_they_hold_what_it_lacks(models, logged):
    module = nn.Linear(4, 4)

    def function(x, otherwise):
        y = torch.cond(x.sum() > 0, module, otherwise, (x * 2,)).abs()
        return torch.while_loop(lambda y: y.sum() < 100, lambda y: (y * 2,), (y,))[0]

    for otherwise in (lambda x: x.cos(), lambda x: x.lgamma()):
        assert not logged()
        fast = compiled(function, fullgraph=True)
        for x in (torch.rand(3, 4), -torch.rand(3, 4)):
            y = (module if x.sum() > 0 else otherwise)(x * 2).abs()
            assert_close(fast(x, otherwise), y * 2 ** (100 / y.sum()).log2().ceil())
    assert {"higher_order.cond", "higher_order.while_loop"} <= {
        x.operator for x in models[0].layers
    }
    assert "cond runs in PyTorch" in logged() and "lgamma" in logged()


@pytest.mark.parametrize("dynamic", [False, True])
def test_selections_whose_sizes_come_from_data(dynamic, logged):
    def function(x, counts):
        places = torch.searchsorted(counts.cumsum(0), x.abs() * 4, right=True)
        return x.masked_select(x > 0), x.repeat_interleave(counts, 0), places

    fast = compiled(function, fullgraph=True, dynamic=dynamic)
    for counts in ([2, 0, 3, 1], [0, 0, 0, 0], [0, 1, 4, 0, 0]):
        given = torch.randn(len(counts), 3), torch.tensor(counts)
        assert_close(fast(*given), function(*given))
    assert not logged()
    with pytest.raises(RuntimeError, match="negative"):
        fast(torch.randn(4, 3), torch.tensor([2, -1, 3, 1]))


def test_another_device_runs_in_pytorch(logged):
    assert compiled(torch.sin)(torch.ones(3, device="meta")).is_meta
    assert "the device meta" in logged()


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_what_ulna_lacks_is_left_to_pytorch(dynamic, models, logged):
    def function(x):
        y = torch.lgamma(x.exp().T).reshape(x.shape[0], -1) + torch.rand_like(x)
        # This one is refused by its translation, which gives no indices.
        _, z = nn.functional.adaptive_max_pool2d(y.cos()[None], 2, return_indices=True)
        return torch.fft.rfft(y.sin()).abs() * x.shape[1], z + 1

    x, results = torch.randn(3, 4), []
    for each in (compiled(function, dynamic=dynamic), function):
        torch.manual_seed(1)
        results.append(each(x))
    assert_close(*results)
    assert "lgamma runs in PyTorch: Ulna has no such operator" in logged()
    assert "adaptive_max_pool2d runs in PyTorch" in logged()
    assert "random numbers" in logged()
    assert len(models) >= 3


def test_a_bad_index_raises_pytorchs_own_error():
    fast = compiled(nn.Embedding(5, 2))
    with pytest.raises(IndexError):
        fast(torch.tensor([1, 5]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_floats(dtype, logged):
    module, x = small().to(dtype), torch.randn(3, 4, dtype=dtype)
    assert_close(compiled(module)(x), module(x), atol=2e-2, rtol=2e-2)
    assert not logged()


def test_sizes_from_data_and_numbers_that_vary(logged):
    def function(x, count, factor):
        return x[x > 0].sum() * factor, x[:count] * x.shape[0] ** -0.5

    fast = compiled(function, fullgraph=True, dynamic=True)
    for size, count, factor in ((6, 2, 0.5), (9, 4, 1.5)):
        x = torch.randn(size)
        assert_close(fast(x, count, factor), function(x, count, factor))
    assert not logged()


def test_it_follows_pytorchs_threads_and_finds_its_code_in_the_cache(models, tmp_path):
    module, x, before = small(), torch.randn(3, 4), torch.get_num_threads()
    for threads in (1, 2, 1):
        torch.compiler.reset()
        torch.set_num_threads(threads)
        compiled(copy.deepcopy(module), {"cache_dir": tmp_path})(x)
    torch.set_num_threads(before)
    assert [model._engine.context.settings.keywords["threads"] for model in models] == [1, 2, 1]
    assert (models[0].compilations, models[2].compilations) == (1, 0)


def test_a_wrong_option_is_an_error():
    with pytest.raises(Exception, match="max_autotune"):
        compiled(small(), {"max_autotune": True})(torch.randn(3, 4))


def test_an_exported_program_is_decomposed_only_as_far_as_needed():
    module, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(True)), torch.randn(5, 4)
    module.register_forward_hook(lambda _, inputs, y: y.diff())
    program = torch.export.export(module, (x,), dynamic_shapes=[{0: 2 * torch.export.Dim("n") + 1}])
    model, x = ulna.load(program, **QUICK), torch.randn(7, 4)
    expected = module(x)
    module[0].weight.zero_()
    assert model.layers[0].operator == "linear"
    assert_close(torch.from_numpy(*model.run(x).values()), expected)
    with pytest.raises(ulna.InputError, match=r"2 \* n \+ 1"):
        model.run(torch.randn(8, 4))


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.lstm = nn.InstanceNorm1d(5, affine=True), nn.LSTM(4, 3, batch_first=True)

    def forward(self, x):
        y = self.lstm(self.norm(x))[0].abs()
        return torch.while_loop(lambda y: y.sum() < 100, lambda y: (y * 2,), (y,))[0]


def test_loops_and_recurrent_layers_stay_whole(models, logged):
    module, x = Looping().eval(), torch.randn(2, 5, 4)
    model = ulna.load(torch.export.export(module, (x,)), **QUICK)
    assert {"lstm.input", "higher_order.while_loop"} <= {each.operator for each in model.layers}
    assert_close(torch.from_numpy(*model.run(x).values()), module(x), atol=1e-4, rtol=1e-4)
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_close(compiled(lambda x: module.lstm(x), fullgraph=True)(x), module.lstm(x))
    assert models and not logged()


def test_a_module_is_shown_both_routes():
    with pytest.raises(ulna.InputError, match=r"(?s)torch\.compile.*torch\.export"):
        ulna.load(small())
