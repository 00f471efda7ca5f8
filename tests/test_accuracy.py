"""The float32 rules of docs/arithmetic.md, against float64, on every backend."""

import numpy as np
import pytest

import ulna
from tests.cpu.targets import AnyCpu
from tests.support.accuracy import INPUTS, TOLERANCE, WEIGHTS, layer_graph, worst_error
from tests.support.backends import Compiled, compile_on
from tests.support.gpu import as_a_gpu_sees
from tests.support.resources import tosa_environment
from ulna.ir.dims import symbol
from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.ir.types import FLOAT32, INT32, INT64, TensorType
from ulna.ops.blocks import DecodeBlocks
from ulna.ops.contraction import Conv, FullyConnected, MatMul
from ulna.ops.indexing import Scatter
from ulna.ops.movement import full
from ulna.ops.normalization import LayerNorm, Softmax
from ulna.ops.pooling import Pool
from ulna.ops.reduction import Cumulative, Mean, Reduce

SAME = Conv((1, 1), ((1, 1), (1, 1)), (1, 1))
# Where a layer is compiled: the backend, its options, and whether sizes are left open.
# Only the test machines with AVX use Winograd's inner product.
TARGETS = {
    "avx2": (AnyCpu, {"isa": "avx2"}, False),
    "avx512": (AnyCpu, {"isa": "avx512", "threads": 2}, False),
    "sse2": (AnyCpu, {"isa": "generic"}, False),
    "any size": (AnyCpu, {"isa": "avx2"}, True),
    "gpu": ("gpu", {}, False),
    "reference": ("reference", {}, False),
}


def compiled(target, make_graph, shape, open_axes):
    """A function of one array. `make_graph` is given the input's declared shape."""
    if target == "tosa":
        python = tosa_environment("tosa-tools") / "bin" / "python"
        options = {
            "backends": ["tosa", "reference"],
            "backend_options": {"tosa": {"python": python}},
        }
        model = ulna.compile(make_graph(shape), **options)
        return lambda x: next(iter(model.run(x).values()))
    backend, options, is_open = TARGETS[target]
    declared = [symbol(f"n{a}") if is_open and a in open_axes else n for a, n in enumerate(shape)]
    run = compile_on(make_graph(tuple(declared)), backend, **options)
    return lambda x: run(x)[0]


def layer(target, op, shape, weights, bias=None):
    spatial = range(len(shape) - 1)
    return compiled(target, lambda s: layer_graph(op, s, weights, bias), shape, spatial)


def function(target, body, shape):
    def make_graph(declared):
        return Graph.trace(body, [TensorType(declared, FLOAT32)])

    return compiled(target, make_graph, shape, range(len(shape)))


def draw_layer(kind, weights, rng):
    """An operator, its input's shape and its weights, large enough for the fast algorithms."""
    if kind == "3x3":
        inputs, height = int(rng.choice([36, 64, 136])), int(rng.choice([6, 18, 21]))
        drawn = WEIGHTS[weights](rng, rng.standard_normal((43, 3, 3, inputs)))
        return SAME, (1, height, 22, inputs), drawn / 30
    depth = int(rng.choice([172, 256, 2060]))
    return MatMul(), (40, depth), WEIGHTS[weights](rng, rng.standard_normal((211, depth))).T / 30


def assert_within_bound(target, op, shape, weights, rng):
    bias = rng.normal(0, 0.1, len(weights) if op == SAME else weights.shape[1]) * rng.integers(2)
    run = layer(target, op, shape, weights, bias)
    for name, draw in INPUTS.items():
        # WGSL may flush tiny products to zero.
        if target != "gpu" or name != "tiny":
            x = draw(rng, rng.standard_normal(shape)).astype(np.float32)
            (x,) = as_a_gpu_sees([x]) if target == "gpu" else (x,)
            assert worst_error(run(x), op, x, weights, bias) <= TOLERANCE, name


@pytest.mark.parametrize("kind", ["3x3", "dense"])
@pytest.mark.parametrize(("seed", "weights"), list(enumerate(WEIGHTS)))
def test_awkward_inputs_and_weights_keep_the_bound(seed, weights, kind):
    rng = np.random.default_rng(seed)
    assert_within_bound(["avx2", "avx512"][seed % 2], *draw_layer(kind, weights, rng), rng)


@pytest.mark.parametrize("kind", ["3x3", "dense"])
@pytest.mark.parametrize("target", ["sse2", "any size", "gpu", "reference"])
def test_other_targets_keep_the_bound(target, kind):
    rng = np.random.default_rng(len(target))
    assert_within_bound(target, *draw_layer(kind, "some zeros", rng), rng)


def test_winograd_keeps_the_bound_on_arm():
    rng = np.random.default_rng(0)
    weights, shape = rng.normal(0, 0.03, (24, 3, 3, 30)), (1, 12, 13, 30)
    run = Compiled(layer_graph(SAME, shape, weights, None), AnyCpu, isa="neon")
    assert any("Winograd" in kernel.name for kernel in run.workload.workload.kernels)
    for name in ("rectified", "outliers", "zero regions", "not finite"):
        x = INPUTS[name](rng, rng.standard_normal(shape)).astype(np.float32)
        assert worst_error(run(x)[0], SAME, x, weights) <= TOLERANCE, name


@pytest.mark.parametrize("share", [0.02, 0.05, 0.15])
@pytest.mark.parametrize("kind", ["3x3", "dense"])
def test_inputs_that_meet_only_an_output_s_smallest_weights(kind, share):
    rng = np.random.default_rng(0)
    op, shape, weights = draw_layer(kind, "heavy tails", rng)
    first = np.abs(weights[0]).sum((0, 1)) if op == SAME else np.abs(weights[:, 0])
    x = np.zeros(shape, np.float32)
    x[..., np.argsort(first)[: int(share * len(first)) + 1]] = 1
    if op == SAME:
        x += (rng.random((*shape[:-1], 1)) < 0.04) * 10 ** rng.uniform(0, 4, (*shape[:-1], 1))
    assert worst_error(layer("avx2", op, shape, weights)(x), op, x, weights) <= TOLERANCE


@pytest.mark.parametrize("target", TARGETS)
class TestKnownInputs:
    def test_a_no_data_patch_changes_nothing_outside_its_receptive_field(self, target):
        rng = np.random.default_rng(0)
        first, second = (constant(rng.normal(0, 0.1, (32, 3, 3, n)), FLOAT32) for n in (1, 32))
        run = compiled(
            target,
            lambda s: Graph.trace(lambda x: SAME(SAME(x, first), second), [TensorType(s, FLOAT32)]),
            (1, 96, 96, 1),
            (1, 2),
        )
        x = rng.random((1, 96, 96, 1), np.float32)
        clean = run(x).copy()
        x[0, 41:48, 30:39] = 1e9
        difference = run(x) - clean
        difference[0, 39:50, 28:41] = 0
        assert np.abs(difference).max() < 1e-5

    def test_no_pixel_of_a_mask_s_hole_is_marked(self, target):
        x, weights = np.ones((1, 48, 48, 64), np.float32), np.ones((64, 3, 3, 64))
        x[0, 9:38, 7:38] = 0
        y = layer(target, SAME, x.shape, weights)(x)
        np.testing.assert_array_equal(y, SAME.evaluate(x, weights))

    def test_whole_numbers_are_exact_in_one_output_among_others(self, target):
        rng = np.random.default_rng(0)
        for op, shape, weights in (draw_layer(kind, "normal", rng) for kind in ("3x3", "dense")):
            whole = weights[5] if op == SAME else weights[:, 5]
            whole[...] = rng.integers(1, 9, whole.shape)
            x = rng.integers(0, 200, shape).astype(np.float32)
            y = layer(target, op, shape, weights, np.full(256, 3.0)[: 43 if op == SAME else 211])(x)
            np.testing.assert_array_equal(y[..., 5], op.evaluate(x, weights)[..., 5] + 3)

    def test_a_timestamp_stays_out_of_the_outputs_with_a_zero_weight_on_it(self, target):
        rng = np.random.default_rng(0)
        weights = rng.normal(0, 0.05, (256, 512)) * (rng.random((256, 512)) > 0.02)
        x = INPUTS["timestamps"](rng, rng.standard_normal((16, 256))).astype(np.float32)
        y, ignores = layer(target, MatMul(), x.shape, weights)(x), weights[x[0].argmax()] == 0
        assert ignores.any()
        np.testing.assert_allclose(y[:, ignores], (x @ weights)[:, ignores], rtol=0, atol=2e-6)

    def test_one_hot_rows_give_exactly_the_rows_of_a_table(self, target):
        rng = np.random.default_rng(0)
        table = (rng.random((256, 512)) * (rng.random((256, 512)) > 0.03)).astype(np.float32)
        rows = rng.integers(256, size=64)
        y = layer(target, MatMul(), (64, 256), table)(np.eye(256, dtype=np.float32)[rows])
        np.testing.assert_array_equal(y, table[rows])

    @pytest.mark.parametrize("block", [32, 4096])
    def test_a_zero_among_block_quantized_weights_keeps_out_a_huge_input(self, target, block):
        rng = np.random.default_rng(0)
        codes = rng.integers(0, 16, (40, 4096)).astype(np.uint8)
        scales = rng.uniform(1e-3, 2e-3, (40, 4096 // block)).astype(np.float32)
        stored = [constant(each) for each in (codes, scales, np.uint8(8))]

        def make_graph(shape):
            weights = DecodeBlocks(1, block)(*stored)
            return Graph.trace(lambda x: FullyConnected()(x, weights), [TensorType(shape, FLOAT32)])

        x = np.full((3, 4096), 0.1, np.float32)
        x[1, 77], x[2, 5] = 1.7e9, 3e38
        weights = ((codes - np.float32(8)) * scales.repeat(block, 1)).T
        y = compiled(target, make_graph, x.shape, [0])(x)
        assert worst_error(y, MatMul(), x, weights) <= TOLERANCE


def drifting(shape):
    """Terms that a plain float32 sum loses: a 1, and then ones that are under half its last bit."""
    x = np.full(shape, 5e-8, np.float32)
    x.flat[0] = 1
    return x


LONG = 40_000
WHOLE_IMAGE = Pool("add", (200, 200), (1, 1), ((0, 0), (0, 0)), (1, 1))
VALID = Conv((1, 1), ((0, 0), (0, 0)), (1, 1))
# Each gives the sum of all its input's elements as the last element of its result.
LONG_SUMS = {
    "row": ((1, 32 * LONG), Reduce("add", (1,))),
    "all axes": ((500, 70, 37), Reduce("add", (0, 1, 2))),
    "running": ((16_000,), Cumulative("add", 0)),
    "scatter": (
        (LONG,),
        lambda x: Scatter(0, "add")(full((1,), 0, FLOAT32), x, full(x.shape, 0, INT64)),
    ),
    "product of inputs": ((1, LONG), lambda x: MatMul()(x, full((x.shape[1], 40), 1, FLOAT32))),
}
LONG_LAYERS = {
    "dense": (MatMul(), (1, LONG), (LONG, 24)),
    "many taps": (VALID, (1, 90, 90, 1), (24, 90, 90, 1)),
    "deep taps": (VALID, (1, 3, 3, 4000), (24, 3, 3, 4000)),
    "filter": (Conv((1,), ((0, 0),), (1,), 2), (1, 9000, 2), (2, 9000, 1)),
}


@pytest.mark.parametrize("target", [*TARGETS, "tosa"])
class TestLongSums:
    @pytest.mark.parametrize("name", LONG_SUMS)
    def test_a_sum_does_not_drift(self, target, name):
        shape, body = LONG_SUMS[name]
        run = function(target, body, shape)
        for x in (drifting(shape), np.full(shape, 0.1, np.float32)):
            assert run(x).flat[-1] == pytest.approx(x.sum(dtype=np.float64), rel=TOLERANCE)

    @pytest.mark.parametrize("name", LONG_LAYERS)
    def test_a_deep_layer_does_not_drift(self, target, name):
        op, shape, weights = LONG_LAYERS[name]
        x, weights = drifting(shape), np.full(weights, 1.01)
        assert worst_error(layer(target, op, shape, weights)(x), op, x, weights) <= TOLERANCE

    def test_columns_and_pools_do_not_drift(self, target):
        x = drifting((1, 200, 200, 1)).repeat(24, -1)
        wanted = x[..., 0].sum(dtype=np.float64)
        for body in (WHOLE_IMAGE, Reduce("add", (1, 2))):
            np.testing.assert_allclose(function(target, body, x.shape)(x), wanted, rtol=TOLERANCE)

    def test_an_infinity_survives_the_blocks(self, target):
        x = np.ones((3, LONG), np.float32)
        x[0, 5], x[1, [9, -9]] = -np.inf, (np.inf, -np.inf)
        y = function(target, Reduce("add", (1,)), x.shape)(x)
        np.testing.assert_array_equal(y[:, 0], [-np.inf, np.nan, LONG])

    def test_a_long_softmax_sums_to_one(self, target):
        x = np.log(drifting((1, 8 * LONG)))
        y = function(target, Softmax(1), x.shape)(x)
        assert y.sum(dtype=np.float64) == pytest.approx(1, rel=TOLERANCE)


@pytest.mark.parametrize("target", ["avx2", "any size", "reference"])
def test_instance_normalization_of_a_4k_image(target):
    x = np.random.default_rng(0).random((1, 2160, 3840, 1), np.float32) / 10 + 0.8
    x = x * np.float32([1, 0.5, 2])
    wide = x.astype(np.float64)
    wanted = (wide - wide.mean((1, 2))) / np.sqrt(wide.var((1, 2)) + 1e-5)
    assert np.abs(function(target, LayerNorm((1, 2), 1e-5), x.shape)(x) - wanted).max() < 1e-3


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_mean_of_integers_does_not_wrap(backend):
    run = compile_on(Graph.trace(Mean((0,)), [TensorType((4,), INT32)]), backend)
    assert run(np.full(4, 2**30, np.int32))[0] == 2**30
