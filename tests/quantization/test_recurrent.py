"""The float recurrent layers against their textbook loops."""

import numpy as np
import pytest

import ulna
from ulna.ir.dims import symbol
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, INT32, TensorType
from ulna.ops.recurrent import Gate, Gru, Lstm, Rnn

BATCH, INPUTS, CELLS = 3, 5, 4


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def drawer(seed):
    random = np.random.default_rng(seed)
    return lambda *shape: random.normal(0, 0.6, shape).astype(np.float32)


def looped(step, x, states, lengths, reverse):
    outputs, last = np.zeros((*x.shape[:2], states[0].shape[1])), [s.copy() for s in states]
    for row, length in enumerate(lengths):
        for time in range(length)[:: -1 if reverse else 1]:
            for state, new in zip(last, step(x[time, row], *(s[row] for s in last)), strict=True):
                state[row] = new
            outputs[time, row] = last[0][row]
    return [outputs, *last]


def check(build, step, states, time, reverse, draw):
    x, lengths = draw(time, BATCH, INPUTS), np.array([time, 1, (time + 1) // 2], np.int32)
    types = [
        TensorType((symbol("time") if time > 5 else time, BATCH, INPUTS), FLOAT32),
        TensorType((BATCH,), INT32),
        *(TensorType(state.shape, FLOAT32) for state in states),
    ]
    found = ulna.compile(Graph.trace(build, types)).run(x, lengths, *states).values()
    for result, expected in zip(found, looped(step, x, states, lengths, reverse), strict=True):
        np.testing.assert_allclose(result, expected, atol=2e-5)


@pytest.mark.parametrize(("time", "reverse"), [(1, False), (4, False), (4, True), (7, True)])
class TestOverTime:
    def test_rnn(self, time, reverse):
        draw = drawer(0)
        w, r, b = draw(CELLS, INPUTS), draw(CELLS, CELLS), draw(CELLS)

        def build(x, lengths, hidden):
            return Rnn(reverse).apply([x, hidden, *map(constant, (w, r, b)), lengths]).outputs

        def step(x, h):
            return [np.tanh(w @ x + r @ h + b)]

        check(build, step, [draw(BATCH, CELLS)], time, reverse, draw)

    @pytest.mark.parametrize("linear_before_reset", [False, True])
    def test_gru(self, time, reverse, linear_before_reset):
        draw = drawer(1)
        w, r, b, c = draw(3, CELLS, INPUTS), draw(3, CELLS, CELLS), draw(3, CELLS), draw(3, CELLS)

        def build(x, lengths, hidden):
            weights = [constant(np.concatenate(part)) for part in (w, r, b, c)]
            op = Gru(reverse, linear_before_reset=linear_before_reset)
            return op.apply([x, hidden, *weights, lengths]).outputs

        def step(x, h):
            update, reset = sigmoid(w[:2] @ x + r[:2] @ h + b[:2] + c[:2])
            back = reset * (r[2] @ h + c[2]) if linear_before_reset else r[2] @ (reset * h) + c[2]
            return [(1 - update) * np.tanh(w[2] @ x + b[2] + back) + update * h]

        check(build, step, [draw(BATCH, CELLS)], time, reverse, draw)

    @pytest.mark.parametrize("absent", [None, 0, 1])
    def test_lstm_with_peepholes_and_a_projection(self, time, reverse, absent):
        draw = drawer(2)
        w, r, b, p = draw(4, CELLS, INPUTS), draw(4, CELLS, 2), draw(4, CELLS), draw(4, CELLS)
        projection = draw(2, CELLS)

        def build(x, lengths, hidden, cell):
            # Weights that are computed, not constant, must reach the loop as its operands.
            gates = [
                Gate(constant(w[n]), constant(r[n]) + 0, *map(constant, (b[n], p[n])))
                for n in range(4)
            ]
            gates = [None if n == absent else gate for n, gate in enumerate(gates)]
            op = Lstm(reverse, cell_clip=0.7, projection_clip=0.3)
            return op.on(x, hidden, cell, gates, constant(projection), lengths=lengths)

        def step(x, h, c):
            sums = w @ x + r @ h + b
            i, f = sigmoid(sums[:2] + p[:2] * c)
            i, f = {None: (i, f), 0: (1 - f, f), 1: (i, 1 - i)}[absent]
            c = np.clip(f * c + i * np.tanh(sums[2] + p[2] * c), -0.7, 0.7)
            return np.clip(projection @ (sigmoid(sums[3] + p[3] * c) * np.tanh(c)), -0.3, 0.3), c

        check(build, step, [draw(BATCH, 2), draw(BATCH, CELLS)], time, reverse, draw)


def test_an_lstm_gate_of_the_wrong_size_is_named():
    def value(*shape):
        return Value(TensorType(shape, FLOAT32))

    gates = [Gate(value(rows, 5), value(rows, 4)) for rows in (4, 3, 5, 4)]
    with pytest.raises(ulna.UlnaError, match=r"forget\.weights needs a row for each cell"):
        Lstm().on(value(2, 1, 5), value(1, 4), value(1, 4), gates)
