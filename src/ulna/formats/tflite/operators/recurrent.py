"""The LSTM, RNN and SVDF families. Their states are variable tensors, which they update."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.tflite import options as tables
from ulna.formats.tflite.call import Call, builtin
from ulna.formats.tflite.operators.common import CLAMPS, activated, weights_for
from ulna.formats.tflite.subgraphs import conformed
from ulna.ir.conditions import require
from ulna.ir.nodes import Op, Value
from ulna.ir.types import INT16, Quantization, is_integer
from ulna.ops.contraction import FullyConnected
from ulna.ops.elementwise import Clamp
from ulna.ops.movement import concat, move_axis, reshape
from ulna.ops.quantized import dequantize, reinterpreted
from ulna.ops.rearrange import split
from ulna.ops.recurrent import TANH, Gate, Lstm, Rnn, Svdf


class _Operands(NamedTuple):
    """A layer's operands by position. The first is its input."""

    call: Call
    values: Sequence[Value | None]

    def get(self, position: int) -> Value | None:
        value = self.values[position] if position < len(self.values) else None
        return None if value is None or (value.data is not None and not value.data.size) else value

    def __call__(self, position: int) -> Value:
        if (value := self.get(position)) is None:
            raise ModelError(f"operand {position} is absent, and is not optional")
        return value

    def parameter(self, position: int) -> Value:
        """Weights, or a bias, which is quantized however wide it is."""
        value = self(position)
        if is_integer(value.dtype) and value.dtype.itemsize > 2:
            return reinterpreted(value, self.call.input(position).stated_quantization)
        return weights_for(self(0), value)

    def optional(self, position: int) -> Value | None:
        return self.get(position) and self.parameter(position)

    def state(self, position: int, sequence: Value) -> Value:
        return reshape(self(position), (sequence.shape[1], -1))

    def keep(self, position: int, state: Value) -> None:
        tensor, scope = self.call.input(position), self.call.scope
        if tensor.table.is_variable:
            kept = conformed(reshape(state, self(position).shape), tensor)
            scope.variables.now[scope.variable_name(tensor)] = kept


class _Direction(NamedTuple):
    """Where one direction's operands start. `extra` are the weights of an auxiliary input."""

    weights: int
    states: int
    extra: int | None = None
    reverse: bool = False


def _activation(name: str) -> Op:
    if name == "SIGN_BIT":
        raise UnsupportedError("a recurrent layer cannot have the activation SIGN_BIT")
    return {"NONE": Clamp(), "TANH": TANH, **CLAMPS}[name]


def _time_major(x: Value, already: bool) -> Value:
    """Also its own inverse."""
    require(x.rank == 3, f"expected a sequence of three axes, got {x.type.stored}")
    return x if already else move_axis(x, 1, 0)


def _input_weights(operands: _Operands, way: _Direction, gate: int = 0) -> Value:
    weights = operands.parameter(way.weights + gate)
    if way.extra is None or not operands.get(way.extra + gate):
        return weights
    return concat([dequantize(weights), dequantize(operands.parameter(way.extra + gate))], 1)


def _rnn(activation: str, operands: _Operands, sequence: Value, way: _Direction) -> Value:
    rest = (operands.parameter(way.weights + n) for n in (1, 2))
    given = [sequence, operands.state(way.states, sequence), _input_weights(operands, way), *rest]
    outputs, last = Rnn(way.reverse, activation=_activation(activation)).apply(given).outputs
    operands.keep(way.states, last)
    return outputs


_FIRST_NORM = 20


def _lstm_operator(options: tables.Clipped, operands: _Operands, reverse: bool) -> Lstm:
    activation = _activation(options.fused_activation_function)
    cell_clip, projection_clip = (
        limit if limit > 0 else math.inf for limit in (options.cell_clip, options.proj_clip)
    )
    op = partial(Lstm, reverse, cell_clip=cell_clip, projection_clip=projection_clip)
    if not operands(0).quantization:
        return op(candidate_activation=activation, cell_activation=activation)
    call = operands.call
    between = [call.scope.tensor(n).table.quantization for n in call.table.intermediates]
    require(len(between) in (5, 12), f"expected 5 or 12 intermediates, got {len(between)}")
    if len(between) == 5:
        sums = between[:4]
        unprojected = call.scope.tensor(call.table.intermediates[4]).stated_quantization
    else:
        # Each gate's sum comes with its two products, which Ulna has no need to narrow.
        sums, unprojected = between[::3], Quantization(INT16, 2**-15)
    scales = tuple(float(q.scale[0]) if q and q.scale.size else 0.0 for q in sums)
    return op(
        gate_scales=scales if operands.get(_FIRST_NORM + 1) else None, unprojected=unprojected
    )


def _lstm(options: tables.Clipped, operands: _Operands, sequence: Value, way: _Direction) -> Value:
    """From `way.weights`: 4 weights, 4 recurrences, 3 peepholes, 4 biases and the projection."""

    def gate(n: int, peephole: int | None) -> Gate[Value] | None:
        if not operands.get(way.weights + n):
            return None
        return Gate(
            _input_weights(operands, way, n),
            operands.parameter(way.weights + 4 + n),
            operands.optional(way.weights + 11 + n),
            None if peephole is None else operands.optional(way.weights + 8 + peephole),
            operands.optional(_FIRST_NORM + n) if way.extra is None else None,
        )

    gates = [gate(n, peephole) for n, peephole in enumerate((0, 1, None, 2))]
    hidden, cell = (operands.state(way.states + n, sequence) for n in (0, 1))
    projection, bias = (operands.optional(way.weights + n) for n in (15, 16))
    op = _lstm_operator(options, operands, way.reverse)
    outputs, *states = op.on(sequence, hidden, cell, gates, projection, projection and bias)
    for n, state in enumerate(states):
        operands.keep(way.states + n, state)
    return outputs


def _both_ways(
    layer: partial[Value],
    operands: _Operands,
    options: tables.BidirectionalSequenceRNNOptions | tables.BidirectionalSequenceLSTMOptions,
    auxiliary: int,
    ways: Sequence[_Direction],
) -> Sequence[Value]:
    """An auxiliary input joins the input if it has weights, and else is the backward input."""
    first = _time_major(operands(0), options.time_major)
    second = _time_major(operands.get(auxiliary) or operands(0), options.time_major)
    if any(map(operands.get, range(auxiliary + 1, len(operands.values)))):
        first = second = concat([first, second], 2)
    results = [
        _time_major(layer(operands, sequence, way), options.time_major)
        for sequence, way in zip((first, second), ways, strict=True)
    ]
    return [concat(results, 2)] if options.merge_outputs else results


@builtin("RNN", takes_gaps=True)
def rnn(call: Call, x: Value, *rest: Value | None) -> Value:
    activation = call.options(tables.RNNOptions).fused_activation_function
    return _rnn(activation, _Operands(call, (x, *rest)), x[None], _Direction(1, 4))[0]


@builtin("UNIDIRECTIONAL_SEQUENCE_RNN", takes_gaps=True)
def unidirectional_sequence_rnn(call: Call, x: Value, *rest: Value | None) -> Value:
    options, operands = call.options(tables.SequenceRNNOptions), _Operands(call, (x, *rest))
    sequence = _time_major(x, options.time_major)
    outputs = _rnn(options.fused_activation_function, operands, sequence, _Direction(1, 4))
    return _time_major(outputs, options.time_major)


@builtin("BIDIRECTIONAL_SEQUENCE_RNN", takes_gaps=True)
def bidirectional_sequence_rnn(call: Call, x: Value, *rest: Value | None) -> Sequence[Value]:
    options = call.options(tables.BidirectionalSequenceRNNOptions)
    layer = partial(_rnn, options.fused_activation_function)
    ways = _Direction(1, 4, 10), _Direction(5, 8, 11, reverse=True)
    return _both_ways(layer, _Operands(call, (x, *rest)), options, 9, ways)


@builtin("LSTM", takes_gaps=True)
def lstm(call: Call, x: Value, *rest: Value | None) -> Value | Sequence[Value]:
    options, operands = call.options(tables.LSTMOptions), _Operands(call, (x, *rest))
    if options.kernel_type == "FULL":
        return _lstm(options, operands, x[None], _Direction(1, 18))[0]
    if (options.fused_activation_function, options.cell_clip, options.proj_clip) != ("TANH", 0, 0):
        raise UnsupportedError("a basic LSTM has the activation TANH, and no clipping")
    return _basic_lstm(operands)


def _basic_lstm(operands: _Operands) -> Sequence[Value]:
    """One matrix for all gates. It also gives that matrix's operand and its product."""
    both = concat([operands(0), operands(1)], -1)
    matrix, bias = operands.parameter(2), operands.parameter(3)
    sums = FullyConnected()(both, matrix, bias, quantization=operands.call.output(3).quantization)
    x, hidden, cell = (reshape(operands(n), (-1, operands(n).shape[-1])) for n in (0, 1, 4))
    admitted, candidate, kept, shown = (
        Gate(rows[:, : x.shape[1]], rows[:, x.shape[1] :], offsets)
        for rows, offsets in zip(split(matrix, 4, 0), split(bias, 4, 0), strict=True)
    )
    _, hidden, cell = Lstm().on(x[None], hidden, cell, [admitted, kept, candidate, shown])
    hidden, cell = reshape(hidden, operands(1).shape), reshape(cell, operands(4).shape)
    operands.keep(1, hidden)
    operands.keep(4, cell)
    return hidden, cell, both, sums


@builtin("UNIDIRECTIONAL_SEQUENCE_LSTM", takes_gaps=True)
def unidirectional_sequence_lstm(call: Call, x: Value, *rest: Value | None) -> Value:
    options = call.options(tables.UnidirectionalSequenceLSTMOptions)
    operands, sequence = _Operands(call, (x, *rest)), _time_major(x, options.time_major)
    diagonal = options.diagonal_recurrent_tensors
    require(not diagonal or operands(6).rank == 1, "diagonal recurrences must be vectors")
    return _time_major(_lstm(options, operands, sequence, _Direction(1, 18)), options.time_major)


@builtin("BIDIRECTIONAL_SEQUENCE_LSTM", takes_gaps=True)
def bidirectional_sequence_lstm(call: Call, x: Value, *rest: Value | None) -> Sequence[Value]:
    options = call.options(tables.BidirectionalSequenceLSTMOptions)
    ways = _Direction(1, 35, 40), _Direction(18, 37, 44, reverse=True)
    return _both_ways(partial(_lstm, options), _Operands(call, (x, *rest)), options, 39, ways)


@builtin("SVDF", takes_gaps=True)
def svdf(call: Call, x: Value, *rest: Value | None) -> Value:
    options, operands = call.options(tables.SVDFOptions), _Operands(call, (x, *rest))
    parameters = [operands.parameter(n) for n in (1, 2, 3) if n < 3 or operands.get(n)]
    held = call.quantization, operands(4).quantization
    result, state = Svdf(options.rank).apply([x, operands(4), *parameters], held).outputs
    operands.keep(4, state)
    activation = options.fused_activation_function
    # On integers LiteRT demands RELU here, and then does not apply it.
    return result if x.quantization else activated(result, activation)
