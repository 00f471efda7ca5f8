"""The integer LSTMs and SVDF, over several runs, since each carries its state to the next."""

from functools import partial

import numpy as np
import pytest

import ulna
from tests.quantization.files import Draw
from tests.quantization.inspection import assert_reproducible
from tests.support.backends import BACKENDS, assert_same
from tests.support.tflite_files import LiteRT, Operator, Subgraph, Tensor, options, write
from ulna.passes.quantization import conversion, lower

BATCH, INPUTS, CELLS, RUNS = 3, 11, 20, 4


def vector(draw, low, high):
    scale = high / 32767 * draw.rng.uniform(1, 1.5)
    return Tensor(data=(draw.rng.uniform(low, high, CELLS) / scale).astype(np.int16), scale=scale)


def lstm(draw, steps=None, coupled=False, peepholes=False, norms=False, projects=False, clip=0.0):
    x, outputs = draw.tensor([BATCH, *([steps] if steps else []), INPUTS]), 7 if projects else CELLS
    hidden = draw.tensor([BATCH, outputs], 1.0)
    cell = Tensor([BATCH, CELLS], "int16", scale=2.0 ** draw.between(-12, -10))
    hidden.variable = cell.variable = True
    inner = Tensor([0], "int8", scale=1 / 120, zero_point=3) if projects else draw.like(hidden, [0])

    def each(make, present=True, gates=4):
        return [make(n) if present and not (coupled and n == 0) else None for n in range(gates)]

    weights = each(lambda n: draw.weights([CELLS, INPUTS], per_channel=False))
    recurrences = each(lambda n: draw.weights([CELLS, outputs], per_channel=False))
    factors = each(lambda n: vector(draw, 0.5, 1.5), norms)
    standard = Tensor(scale=1 / 1024)
    biases = each(lambda n: draw.bias(*(standard, factors[n]) if norms else (x, weights[n]), CELLS))
    matrix = draw.weights([outputs, CELLS], per_channel=False)
    projection = [matrix, draw.bias(inner, matrix, outputs)] if projects else [None, None]
    peeps = each(lambda n: vector(draw, -0.5, 0.5), peepholes, 3)
    operands = [x, *weights, *recurrences, *peeps, *biases, *projection, hidden, cell, *factors]
    between = [Tensor([0], "int16", scale=draw.rng.uniform(2e-4, 4e-4)) for _ in range(4)]
    name, kind = (
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM") if steps else ("LSTM",) * 2
    )
    table = options(kind, fused_activation_function="TANH", cell_clip=clip)
    return Operator(name, operands, [draw.like(hidden)], table, [*between, inner])


def basic_lstm(draw):
    def fractions(width):
        return Tensor([BATCH, width], "uint8", scale=1 / 128, zero_point=128)

    def state():
        return Tensor([BATCH, CELLS], "int16", scale=2.0**-11)

    # LiteRT has only an optimized kernel for this layer. With so coarse a scale it shifts nothing
    # right, and then its rounding is the reference's on every CPU.
    data = draw.rng.integers(100, 141, [4 * CELLS, INPUTS + CELLS], np.uint8)
    x, weights = fractions(INPUTS), Tensor(data=data, scale=0.019, zero_point=120)
    operands = [x, fractions(CELLS), weights, draw.bias(x, weights, 4 * CELLS), state()]
    results = [fractions(CELLS), state(), fractions(0), Tensor((), "int16", scale=2.0**-12)]
    table = options("LSTM", kernel_type="BASIC", fused_activation_function="TANH")
    return Operator("LSTM", operands, results, table)


def svdf(draw):
    rank, memory, x = draw.between(1, 2), 5, draw.tensor([BATCH, INPUTS])
    state = draw.tensor([BATCH, CELLS * memory], dtype="int16")
    state.variable = True
    features = draw.weights([CELLS, INPUTS], per_channel=False)
    times = draw.weights([CELLS, memory], per_channel=False, bits=13)
    operands = [x, features, times, draw.bias(state, times, CELLS // rank), state]
    table = options("SVDF", rank=rank, fused_activation_function="RELU")
    return Operator("SVDF", operands, [draw.tensor()], table)


LAYERS = {
    "one step": lstm,
    "sequence": partial(lstm, steps=9),
    "coupled and clipped": partial(lstm, steps=5, coupled=True, clip=0.9),
    "peepholes": partial(lstm, steps=5, peepholes=True),
    "normalized": partial(lstm, steps=5, norms=True, peepholes=True),
    "projected": partial(lstm, steps=5, projects=True, norms=True),
    "basic": basic_lstm,
    "svdf": svdf,
}


def drawn(name, seed):
    draw = Draw("uint8" if name == "basic" else "int8", seed)
    subgraph = Subgraph([LAYERS[name](draw)])
    return write(subgraph), [[draw.array(x) for x in subgraph.inputs] for _ in range(RUNS)]


def results(data, runs, backend="reference", rounding="nearest"):
    model = ulna.compile(ulna.read(data), backends=[backend], rounding=rounding)
    return [array for arrays in runs for array in model.run(*arrays).values()]


@pytest.mark.parametrize("name", LAYERS)
def test_reference_rounding_gives_litert_bits(name):
    for seed in range(3):
        data, runs = drawn(name, seed)
        litert = LiteRT(data, reference=True)
        wanted = [array for arrays in runs for array in litert.run(*arrays)]
        for pair in zip(results(data, runs, rounding="reference"), wanted, strict=True):
            assert_same(*pair, what=f"seed {seed}")


@pytest.mark.parametrize("name", LAYERS)
def test_nearest_rounding_follows_the_float_layer(name, monkeypatch):
    data, runs = drawn(name, 3)
    assert_reproducible(ulna.read(data), "nearest")
    found = results(data, runs)
    monkeypatch.setattr(
        lower, "lowerings_for", lambda op, rounding, preferred: [conversion.float_fallback]
    )
    for ours, real in zip(found, results(data, runs), strict=True):
        centred = real.astype(np.float64) - np.median(real)
        assert np.linalg.norm(ours.astype(np.float64) - real) <= 0.03 * np.linalg.norm(centred)


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "reference"])
@pytest.mark.parametrize("rounding", ["nearest", "reference"])
@pytest.mark.parametrize("name", LAYERS)
def test_every_backend_gives_the_same_bits(name, rounding, backend):
    data, runs = drawn(name, 4)
    wanted = results(data, runs, rounding=rounding)
    for pair in zip(results(data, runs, backend, rounding), wanted, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("rounding", ["nearest", "reference"])
def test_an_lstm_with_8_bit_products_is_near_litert(rounding):
    """LiteRT's kernel loses the output gate's recurrence, so here that is zero."""
    draw = Draw("int8", 0)
    layer = lstm(draw, coupled=True, norms=True, projects=True)
    operands = layer.inputs
    operands[8].data[...] = 0
    operands[17] = draw.bias(Tensor(scale=2.0**-15), operands[16], 7)
    operands[19].scale = 2.0**-15
    scales = [5e-4, 0.05, 0.02] * 4
    layer.intermediates = [Tensor([0], "int16", scale=scale) for scale in scales]
    data, runs = write(Subgraph([layer])), [[draw.array(operands[0])] for _ in range(RUNS)]
    litert = LiteRT(data)
    wanted = np.array([litert.run(*arrays)[0] for arrays in runs], int)
    assert wanted.std() > 10
    assert np.abs(results(data, runs, BACKENDS[-1], rounding) - wanted).max() <= 3


@pytest.mark.parametrize("rounding", ["nearest", "reference"])
@pytest.mark.parametrize(
    ("name", "position"), [("sequence", 15), ("projected", 17), ("basic", 3), ("svdf", 3)]
)
def test_a_bias_at_the_end_of_int32_saturates_like_a_smaller_one(name, position, rounding):
    def with_bias(size):
        draw = Draw("uint8" if name == "basic" else "int8", 0)
        subgraph = Subgraph([layer := LAYERS[name](draw)])
        bias = layer.inputs[position].data
        bias[...] = np.resize([size, -size], bias.shape)
        runs = [[draw.array(x) for x in subgraph.inputs] for _ in range(RUNS)]
        return results(write(subgraph), runs, BACKENDS[-1], rounding)

    np.testing.assert_equal(with_bias(2**31 - 1), with_bias(2**30 + 2**29))
