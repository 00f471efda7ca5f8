import itertools

import numpy as np

from tests.support.tflite_checks import case, numbers, weights, x, y
from tests.support.tflite_files import Tensor, options

BATCH, TIME, INPUTS, CELLS, PROJECTED = 2, 3, 4, 5, 3
_seeds = itertools.count()


def w(*shape):
    return weights(*shape, seed=next(_seeds))


def w8(*shape):
    return Tensor(data=numbers(shape, "int8", -127, 127, next(_seeds)), scale=0.005)


def state(size, **fields):
    return Tensor((BATCH, size), variable=True, **fields)


def sequence(time_major, features=INPUTS):
    return x(*((TIME, BATCH) if time_major else (BATCH, TIME)), features)


def rnn_operands(matrix=w):
    return [matrix(CELLS, INPUTS), matrix(CELLS, CELLS), w(CELLS), state(CELLS)]


def lstm_operands(coupled=False, peepholes=False, projected=False, matrix=w):
    """The 17 parameters, and the two states."""
    outputs = PROJECTED if projected else CELLS

    def per_gate(make, count=4):
        return [None if coupled and n == 0 else make() for n in range(count)]

    parameters = [
        *per_gate(lambda: matrix(CELLS, INPUTS)),
        *per_gate(lambda: matrix(CELLS, outputs)),
        *per_gate(lambda: matrix(CELLS) if peepholes else None, 3),
        *per_gate(lambda: w(CELLS)),
        *([matrix(outputs, CELLS), w(outputs)] if projected else [None, None]),
    ]
    return parameters, [state(outputs), state(CELLS)]


def rnns():
    yield case(
        "RNN",
        [x(BATCH, INPUTS), *rnn_operands()],
        y(),
        options("RNN", fused_activation_function="RELU"),
    )
    table = options("RNN", fused_activation_function="TANH")
    yield case("RNN", [x(BATCH, INPUTS), *rnn_operands(w8)], y(), table, error=0.03)
    for time_major in (False, True):
        fields = {"time_major": time_major, "fused_activation_function": "TANH"}
        inputs = [sequence(time_major), *rnn_operands()]
        yield case("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, y(), options("SequenceRNN", **fields))
        other = sequence(time_major)
        for merged, auxiliary in [
            (False, [None, None, None]),
            # With the batch first, LiteRT ignores an auxiliary input that has no weights.
            (True, [other if time_major else None, None, None]),
            (True, [other, w(CELLS, INPUTS), w(CELLS, INPUTS)]),
        ]:
            table = options("BidirectionalSequenceRNN", merge_outputs=merged, **fields)
            operands = [*inputs, *rnn_operands(), *auxiliary]
            yield case("BIDIRECTIONAL_SEQUENCE_RNN", operands, [y(), y()][merged:], table)


def lstms():
    fields = {"fused_activation_function": "TANH", "cell_clip": 0.6, "proj_clip": 0.2}
    for coupled, peepholes, projected, normalized in [
        (False, False, False, False),
        (True, True, False, False),
        (False, True, True, True),
    ]:
        operands = list(itertools.chain(*lstm_operands(coupled, peepholes, projected)))
        operands += [w(CELLS) for _ in range(4 * normalized)]
        yield case("LSTM", [x(BATCH, INPUTS), *operands], y(), options("LSTM", **fields))
        table = options("UnidirectionalSequenceLSTM", time_major=coupled, **fields)
        yield case("UNIDIRECTIONAL_SEQUENCE_LSTM", [sequence(coupled), *operands], y(), table)
    table = options("UnidirectionalSequenceLSTM", fused_activation_function="RELU")
    operands = [sequence(False), *itertools.chain(*lstm_operands(False, True, True, w8))]
    yield case("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, y(), table, error=0.05)
    for time_major in (False, True):
        (forward, first), (backward, second) = lstm_operands(), lstm_operands(True, True)
        auxiliary = [None] * 9
        if time_major:
            auxiliary = [sequence(True), *(None if n == 4 else w(CELLS, INPUTS) for n in range(8))]
        operands = [sequence(time_major), *forward, *backward, *first, *second, *auxiliary]
        table = options(
            "BidirectionalSequenceLSTM", time_major=time_major, merge_outputs=time_major, **fields
        )
        yield case("BIDIRECTIONAL_SEQUENCE_LSTM", operands, [y(), y()][time_major:], table)
    operands = [
        x(BATCH, INPUTS),
        x(BATCH, CELLS),
        w(4 * CELLS, INPUTS + CELLS),
        w(4 * CELLS),
        x(BATCH, CELLS),
    ]
    table = options("LSTM", kernel_type="BASIC", fused_activation_function="TANH")
    yield case("LSTM", operands, [y() for _ in range(4)], table)


def svdfs():
    table = options("SVDF", rank=2, fused_activation_function="RELU")
    yield case("SVDF", [x(BATCH, INPUTS), w(6, INPUTS), w(6, 3), w(3), state(18)], y(), table)
    yield case(
        "SVDF", [x(BATCH, INPUTS), w8(6, INPUTS), w8(6, 3), None, state(18)], y(), table, error=0.03
    )
    times = Tensor(data=numbers((6, 3), "int16", -9000, 9000), scale=1e-4)
    bias = Tensor(data=np.int32([9000, -70000, 0]), scale=1e-7)
    memory = state(18, dtype="int16", scale=1e-3)
    yield case(
        "SVDF", [x(BATCH, INPUTS, dtype="qint8"), w8(6, INPUTS), times, bias, memory], None, table
    )


CASES = [*rnns(), *lstms(), *svdfs()]
for stateful in CASES:
    stateful.runs = 3
