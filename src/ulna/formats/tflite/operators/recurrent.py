"""The LSTM, RNN and SVDF families. Their states are variable tensors, which they update."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.tflite import options as tables
from ulna.formats.tflite.context import OperatorContext
from ulna.formats.tflite.operators.common import CLAMPS, apply_activation, weights_for
from ulna.formats.tflite.registry import builtin
from ulna.formats.tflite.scope import as_declared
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

    context: OperatorContext
    values: Sequence[Value | None]

    def get(self, position: int) -> Value | None:
        value = self.values[position] if position < len(self.values) else None
        return None if value is None or (value.data is not None and not value.data.size) else value

    def __call__(self, position: int) -> Value:
        if (value := self.get(position)) is None:
            raise ModelError(f"operand {position} is absent, and is not optional")
        return value

    def parameter(self, position: int) -> Value:
        """Weights or a bias. An int32 or int64 bias keeps its declared quantization."""
        value = self(position)
        if is_integer(value.dtype) and value.dtype.itemsize > 2:
            return reinterpreted(value, self.context.input(position).declared_quantization)
        return weights_for(self(0), value)

    def optional(self, position: int) -> Value | None:
        return self.get(position) and self.parameter(position)

    def state(self, position: int, sequence: Value) -> Value:
        return reshape(self(position), (sequence.shape[1], -1))

    def update_state(self, position: int, state: Value) -> None:
        tensor, scope = self.context.input(position), self.context.scope
        if tensor.table.is_variable:
            kept = as_declared(reshape(state, self(position).shape), tensor)
            scope.variables.current[scope.variable_name(tensor)] = kept


class _Direction(NamedTuple):
    """The operand positions of one direction's first weights, state and auxiliary weights."""

    weights: int
    states: int
    auxiliary_weights: int | None = None
    reverse: bool = False


def _activation(name: str) -> Op:
    if name == "SIGN_BIT":
        raise UnsupportedError("a recurrent layer cannot have the activation SIGN_BIT")
    return {"NONE": Clamp(), "TANH": TANH, **CLAMPS}[name]


def _time_major(x: Value, already: bool) -> Value:
    """Swap the batch and time axes, unless `x` is `already` time-major. It also swaps back."""
    require(x.rank == 3, f"expected a sequence of three axes, got {x.type.stored}")
    return x if already else move_axis(x, 1, 0)


def _input_weights(operands: _Operands, direction: _Direction, gate: int = 0) -> Value:
    weights = operands.parameter(direction.weights + gate)
    if direction.auxiliary_weights is None or not operands.get(direction.auxiliary_weights + gate):
        return weights
    return concat(
        [dequantize(weights), dequantize(operands.parameter(direction.auxiliary_weights + gate))], 1
    )


def _rnn(activation: str, operands: _Operands, sequence: Value, direction: _Direction) -> Value:
    rest = (operands.parameter(direction.weights + n) for n in (1, 2))
    given = [
        sequence,
        operands.state(direction.states, sequence),
        _input_weights(operands, direction),
        *rest,
    ]
    outputs, last = Rnn(direction.reverse, activation=_activation(activation)).apply(given).outputs
    operands.update_state(direction.states, last)
    return outputs


_FIRST_NORM = 20


def _lstm_operator(options: tables.ClipOptions, operands: _Operands, reverse: bool) -> Lstm:
    activation = _activation(options.fused_activation_function)
    cell_clip, projection_clip = (
        limit if limit > 0 else math.inf for limit in (options.cell_clip, options.proj_clip)
    )
    op = partial(Lstm, reverse, cell_clip=cell_clip, projection_clip=projection_clip)
    if not operands(0).quantization:
        return op(candidate_activation=activation, cell_activation=activation)
    context = operands.context
    intermediates = [
        context.scope.tensor(n).table.quantization for n in context.table.intermediates
    ]
    require(
        len(intermediates) in (5, 12), f"expected 5 or 12 intermediates, got {len(intermediates)}"
    )
    if len(intermediates) == 5:
        sums = intermediates[:4]
        unprojected = context.scope.tensor(context.table.intermediates[4]).declared_quantization
    else:
        # Each gate has three intermediates: its sum, then two products, which Ulna keeps in int32.
        sums, unprojected = intermediates[::3], Quantization(INT16, 2**-15)
    scales = tuple(float(q.scale[0]) if q and q.scale.size else 0.0 for q in sums)
    return op(
        gate_scales=scales if operands.get(_FIRST_NORM + 1) else None, unprojected=unprojected
    )


def _lstm(
    options: tables.ClipOptions, operands: _Operands, sequence: Value, direction: _Direction
) -> Value:
    """One direction of an LSTM.

    Its operands start at `direction.weights`: 4 input weights, 4 recurrent weights, 3 peephole
    weights, 4 biases, and the projection's weights and bias.
    """

    def gate(n: int, peephole: int | None) -> Gate[Value] | None:
        if not operands.get(direction.weights + n):
            return None
        return Gate(
            _input_weights(operands, direction, n),
            operands.parameter(direction.weights + 4 + n),
            operands.optional(direction.weights + 11 + n),
            None if peephole is None else operands.optional(direction.weights + 8 + peephole),
            operands.optional(_FIRST_NORM + n) if direction.auxiliary_weights is None else None,
        )

    gates = [gate(n, peephole) for n, peephole in enumerate((0, 1, None, 2))]
    hidden, cell = (operands.state(direction.states + n, sequence) for n in (0, 1))
    projection, bias = (operands.optional(direction.weights + n) for n in (15, 16))
    op = _lstm_operator(options, operands, direction.reverse)
    outputs, *states = op.on(sequence, hidden, cell, gates, projection, projection and bias)
    for n, state in enumerate(states):
        operands.update_state(direction.states + n, state)
    return outputs


def _bidirectional(
    layer: partial[Value],
    operands: _Operands,
    options: tables.BidirectionalSequenceRNNOptions | tables.BidirectionalSequenceLSTMOptions,
    auxiliary: int,
    directions: Sequence[_Direction],
) -> Sequence[Value]:
    """Run `layer` in both directions.

    An auxiliary input that has weights is concatenated to the input. One that has none is the input
    of the backward direction.
    """
    first = _time_major(operands(0), options.time_major)
    second = _time_major(operands.get(auxiliary) or operands(0), options.time_major)
    if any(map(operands.get, range(auxiliary + 1, len(operands.values)))):
        first = second = concat([first, second], 2)
    results = [
        _time_major(layer(operands, sequence, direction), options.time_major)
        for sequence, direction in zip((first, second), directions, strict=True)
    ]
    return [concat(results, 2)] if options.merge_outputs else results


@builtin("RNN", allows_omitted=True)
def rnn(context: OperatorContext, x: Value, *rest: Value | None) -> Value:
    activation = context.options(tables.RNNOptions).fused_activation_function
    return _rnn(activation, _Operands(context, (x, *rest)), x[None], _Direction(1, 4))[0]


@builtin("UNIDIRECTIONAL_SEQUENCE_RNN", allows_omitted=True)
def unidirectional_sequence_rnn(context: OperatorContext, x: Value, *rest: Value | None) -> Value:
    options, operands = context.options(tables.SequenceRNNOptions), _Operands(context, (x, *rest))
    sequence = _time_major(x, options.time_major)
    outputs = _rnn(options.fused_activation_function, operands, sequence, _Direction(1, 4))
    return _time_major(outputs, options.time_major)


@builtin("BIDIRECTIONAL_SEQUENCE_RNN", allows_omitted=True)
def bidirectional_sequence_rnn(
    context: OperatorContext, x: Value, *rest: Value | None
) -> Sequence[Value]:
    options = context.options(tables.BidirectionalSequenceRNNOptions)
    layer = partial(_rnn, options.fused_activation_function)
    directions = _Direction(1, 4, 10), _Direction(5, 8, 11, reverse=True)
    return _bidirectional(layer, _Operands(context, (x, *rest)), options, 9, directions)


@builtin("LSTM", allows_omitted=True)
def lstm(context: OperatorContext, x: Value, *rest: Value | None) -> Value | Sequence[Value]:
    options, operands = context.options(tables.LSTMOptions), _Operands(context, (x, *rest))
    if options.kernel_type == "FULL":
        return _lstm(options, operands, x[None], _Direction(1, 18))[0]
    if (options.fused_activation_function, options.cell_clip, options.proj_clip) != ("TANH", 0, 0):
        raise UnsupportedError("a basic LSTM has the activation TANH, and no clipping")
    return _basic_lstm(operands)


def _basic_lstm(operands: _Operands) -> Sequence[Value]:
    """The BASIC kernel, which has one weight matrix for all gates.

    After the two states, it outputs that matrix's concatenated input and the gates' sums.
    """
    both = concat([operands(0), operands(1)], -1)
    matrix, bias = operands.parameter(2), operands.parameter(3)
    sums = FullyConnected()(
        both, matrix, bias, quantization=operands.context.output(3).quantization
    )
    x, hidden, cell = (reshape(operands(n), (-1, operands(n).shape[-1])) for n in (0, 1, 4))
    input_gate, candidate, forget_gate, output_gate = (
        Gate(rows[:, : x.shape[1]], rows[:, x.shape[1] :], offsets)
        for rows, offsets in zip(split(matrix, 4, 0), split(bias, 4, 0), strict=True)
    )
    _, hidden, cell = Lstm().on(
        x[None], hidden, cell, [input_gate, forget_gate, candidate, output_gate]
    )
    hidden, cell = reshape(hidden, operands(1).shape), reshape(cell, operands(4).shape)
    operands.update_state(1, hidden)
    operands.update_state(4, cell)
    return hidden, cell, both, sums


@builtin("UNIDIRECTIONAL_SEQUENCE_LSTM", allows_omitted=True)
def unidirectional_sequence_lstm(context: OperatorContext, x: Value, *rest: Value | None) -> Value:
    options = context.options(tables.UnidirectionalSequenceLSTMOptions)
    operands, sequence = _Operands(context, (x, *rest)), _time_major(x, options.time_major)
    diagonal = options.diagonal_recurrent_tensors
    require(not diagonal or operands(6).rank == 1, "diagonal recurrences must be vectors")
    return _time_major(_lstm(options, operands, sequence, _Direction(1, 18)), options.time_major)


@builtin("BIDIRECTIONAL_SEQUENCE_LSTM", allows_omitted=True)
def bidirectional_sequence_lstm(
    context: OperatorContext, x: Value, *rest: Value | None
) -> Sequence[Value]:
    options = context.options(tables.BidirectionalSequenceLSTMOptions)
    directions = _Direction(1, 35, 40), _Direction(18, 37, 44, reverse=True)
    return _bidirectional(
        partial(_lstm, options), _Operands(context, (x, *rest)), options, 39, directions
    )


@builtin("SVDF", allows_omitted=True)
def svdf(context: OperatorContext, x: Value, *rest: Value | None) -> Value:
    options, operands = context.options(tables.SVDFOptions), _Operands(context, (x, *rest))
    parameters = [operands.parameter(n) for n in (1, 2, 3) if n < 3 or operands.get(n)]
    quantizations = context.quantization, operands(4).quantization
    result, state = Svdf(options.rank).apply([x, operands(4), *parameters], quantizations).outputs
    operands.update_state(4, state)
    activation = options.fused_activation_function
    # LiteRT's integer kernel requires the activation to be RELU, but does not apply it.
    return result if x.quantization else apply_activation(result, activation)
