"""Recurrent layers. A sequence is `[time, batch, features]`, and a state is `[batch, features]`.

Weights are `[outputs, inputs]`. An activation is any elementwise operator with one operand, and
`Clamp()` means no activation. `lengths` is an optional int32 `[batch]` operand: steps past a
sequence's length leave its state unchanged and output zeros.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ulna.ir.conditions import require, require_equal
from ulna.ir.nodes import Node, Op, Value, constant
from ulna.ir.types import INT16, Quantization
from ulna.ops.closures import captured_by, closed
from ulna.ops.contraction import FullyConnected
from ulna.ops.control import Scan
from ulna.ops.elementwise import Clamp, Unary, where
from ulna.ops.movement import concat, iota, narrow, reshape
from ulna.ops.normalization import LayerNorm
from ulna.ops.rearrange import split
from ulna.ops.reduction import reduce

T = TypeVar("T")
SIGMOID, TANH = Unary("sigmoid"), Unary("tanh")
GATES = ("input", "forget", "candidate", "output")


def scan(
    step: Callable[..., Sequence[Value]], carried: Sequence[Value], scanned: Sequence[Value]
) -> Sequence[Value]:
    """Build a `Scan` from `step(*carried, *elements)`, which may also read outer values."""
    length, count = scanned[0].shape[0], len(carried)
    if length == 1:
        results = step(*carried, *(x[0] for x in scanned))
        return [*results[:count], *(result[None] for result in results[count:])]
    arguments = [Value(x.type) for x in carried]
    arguments += [Value(x.type.with_shape(x.shape[1:])) for x in scanned]
    first = Node.next_serial()
    results = step(*arguments)
    captured = captured_by(results, arguments, first)
    body = closed(arguments + captured, results)
    return Scan(body, length, count, len(scanned)).apply([*carried, *scanned, *captured]).outputs


def concat_gates(parts: Sequence[Value]) -> Value:
    """Concatenate the gates' weights or biases. Constants are folded, for use inside a loop."""
    whole = concat(parts, 0)
    data = [part.data for part in parts if part.data is not None]
    return constant(np.concatenate(data)) if len(data) == len(parts) > 1 else whole


def _rows(weights: Value, start: int, size: int) -> Value:
    part = narrow(weights, 0, start, size)
    return part if weights.data is None else constant(weights.data[start : start + size])


def _clipped(x: Value, limit: float) -> Value:
    return x if limit == math.inf else Clamp(-limit, limit)(x)


class Recurrent(Op):
    """The base of the recurrent layers. `gate_clip` bounds the input of each gate's activation."""

    reverse: bool = False
    gate_clip: float = math.inf

    def over_time(
        self,
        step: Callable[..., Sequence[Value]],
        states: Sequence[Value],
        sequence: Value,
        lengths: Value | None = None,
        blank: float = 0,
    ) -> tuple[Value, ...]:
        """Run `step(element, *states)`, which returns the new states, along `sequence`.

        The first state is the layer's output. Returns that output for every step, followed by the
        final states. Past a sequence's length the output is `blank`.
        """
        require(sequence.rank == 3, "the input must be [time, batch, features]")
        for state in states:
            require(state.rank == 2, "a state must be [batch, features]")
            require_equal(state.shape[0], sequence.shape[1], "a state has another batch size")
        scanned, count = [sequence], len(states)
        if lengths:
            require(lengths.rank == 1, "the lengths must be a vector")
            scanned.append(iota(sequence.shape[0], lengths.dtype, 2) < lengths[:, None])

        def body(*values: Value) -> Sequence[Value]:
            before, (element, *running) = values[:count], values[count:]
            after = step(element, *before)
            if not running:
                return (*after, after[0])
            kept = [where(running[0], new, old) for new, old in zip(after, before, strict=True)]
            return (*kept, where(running[0], after[0], blank))

        *last, outputs = scan(body, states, [x[::-1] if self.reverse else x for x in scanned])
        return (outputs[::-1] if self.reverse else outputs, *last)

    def activated(self, activation: Op, x: Value) -> Value:
        return activation(_clipped(x, self.gate_clip))


class Rnn(Recurrent):
    """`h = activation(weights @ x + recurrence @ h + bias)`. Returns every `h` and the last."""

    activation: Op = TANH

    def decompose(
        self,
        x: Value,
        hidden: Value,
        weights: Value,
        recurrence: Value,
        bias: Value,
        lengths: Value | None = None,
    ) -> Sequence[Value]:
        def step(input_part: Value, hidden: Value) -> list[Value]:
            return [
                self.activated(self.activation, FullyConnected()(hidden, recurrence) + input_part)
            ]

        return self.over_time(step, [hidden], FullyConnected()(x, weights, bias), lengths)


class Gru(Recurrent):
    """A gated recurrent unit. Returns every hidden state, and the last one.

    The weights and biases have the rows of the update, reset and candidate gates, in that order.
    With `linear_before_reset`, the reset gate multiplies the result of the candidate's recurrent
    matrix product. Otherwise it multiplies the hidden state before that product.
    """

    gate_activation: Op = SIGMOID
    candidate_activation: Op = TANH
    linear_before_reset: bool = False

    def decompose(
        self,
        x: Value,
        hidden: Value,
        weights: Value,
        recurrence: Value,
        bias: Value,
        recurrent_bias: Value,
        lengths: Value | None = None,
    ) -> Sequence[Value]:
        require(recurrence.rank == 2, "the recurrence must be a matrix")
        size = int(recurrence.shape[1])
        require_equal(recurrence.shape[0], 3 * size, "it needs rows for three gates")
        first_rows = 3 * size if self.linear_before_reset else 2 * size
        first = [_rows(value, 0, first_rows) for value in (recurrence, recurrent_bias)]
        second = [_rows(value, 2 * size, size) for value in (recurrence, recurrent_bias)]

        def step(input_part: Value, hidden: Value) -> list[Value]:
            recurrent_part = FullyConnected()(hidden, *first)
            gates = input_part[:, : 2 * size] + recurrent_part[:, : 2 * size]
            update, reset = (self.activated(self.gate_activation, g) for g in split(gates, 2, 1))
            if self.linear_before_reset:
                recurrent_term = reset * recurrent_part[:, 2 * size :]
            else:
                recurrent_term = FullyConnected()(reset * hidden, *second)
            candidate = self.activated(
                self.candidate_activation, input_part[:, 2 * size :] + recurrent_term
            )
            return [candidate + update * (hidden - candidate)]

        return self.over_time(step, [hidden], FullyConnected()(x, weights, bias), lengths)


class Gate(NamedTuple, Generic[T]):
    """The tensors of one gate of an `Lstm`. If `recurrence` is a vector, it is a diagonal matrix.

    `peephole` multiplies the cell state. With `norm`, the gate's sum is layer-normalized and
    multiplied by `norm` before the bias is added.
    """

    weights: T
    recurrence: T
    bias: T | None = None
    peephole: T | None = None
    norm: T | None = None


def normalize_gate(gate: str, total: Value) -> Value:
    return LayerNorm((1,), 1e-8)(total)


class Lstm(Recurrent):
    """Long short-term memory. Returns every hidden state, the last one, and the last cell state.

    Many operands are optional, so make a node with `on`, which lists those that are present in
    `roles`. If the input gate or the forget gate is absent, it is 1 minus the other (CIFG).

    Two parameters are for quantized LSTMs. `gate_scales` are the scales of the gates' sums before
    layer normalization, in the order of `GATES`. `unprojected` is the quantization of the hidden
    state before the projection.
    """

    gate_activation: Op = SIGMOID
    candidate_activation: Op = TANH
    cell_activation: Op = TANH
    cell_clip: float = math.inf
    projection_clip: float = math.inf
    gate_scales: tuple[float, ...] | None = None
    unprojected: Quantization | None = None
    roles: tuple[str, ...] = ()

    def on(
        self,
        x: Value,
        hidden: Value,
        cell: Value,
        gates: Sequence[Gate[Value] | None],
        projection: Value | None = None,
        projection_bias: Value | None = None,
        lengths: Value | None = None,
    ) -> tuple[Value, ...]:
        """Make a node. `gates` are in the order of `GATES`. Results are quantized as the states."""
        named = {"projection": projection, "projection_bias": projection_bias, "lengths": lengths}
        for name, gate in zip(GATES, gates, strict=True):
            named |= {f"{name}.{part}": v for part, v in (gate._asdict() if gate else {}).items()}
        present = {role: value for role, value in named.items() if value}
        op = dataclasses.replace(self, roles=tuple(present))
        quantizations = (hidden.quantization, hidden.quantization, cell.quantization)
        return op.apply([x, hidden, cell, *present.values()], quantizations).outputs

    def by_role(self, operands: Sequence[T]) -> tuple[dict[str, Gate[T]], Mapping[str, T]]:
        """Sort the operands that follow the states: into gates by name, and all of them by role."""
        named = dict(zip(self.roles, operands, strict=True))
        gates: dict[str, Gate[T]] = {}
        for name in GATES:
            parts = {
                part: named[role] for part in Gate._fields if (role := f"{name}.{part}") in named
            }
            if parts:
                require({"weights", "recurrence"} <= parts.keys(), f"the {name} gate lacks weights")
                gates[name] = Gate(**parts)
        enough = len(gates) >= 3 and {"candidate", "output"} <= gates.keys()
        require(enough, "only the input gate or the forget gate may be absent")
        return gates, named

    def decompose(self, x: Value, hidden: Value, cell: Value, *rest: Value) -> Sequence[Value]:
        gates, named = self.by_role(rest)
        require(cell.rank == 2, "a state must be [batch, features]")
        for role, value in named.items():
            if "." in role:
                ranks = {"weights": [2], "recurrence": [1, 2]}.get(role.partition(".")[2], [1])
                require(value.rank in ranks, f"{role} has the wrong rank")
                require_equal(value.shape[0], cell.shape[1], f"{role} needs a row for each cell")
        weights = concat_gates([gate.weights for gate in gates.values()])
        recurrence = concat_gates([gate.recurrence for gate in gates.values()])

        def step(input_part: Value, hidden: Value, cell: Value) -> tuple[Value, Value]:
            if recurrence.rank == 1:
                recurrent_part = concat([hidden] * len(gates), 1) * recurrence
            else:
                recurrent_part = FullyConnected()(hidden, recurrence)
            output, cell = self.advance(gates, recurrent_part + input_part, cell)
            return self._projected(output, named), cell

        sequence = FullyConnected()(x, weights, self.gate_bias(gates))
        return self.over_time(step, [hidden, cell], sequence, named.get("lengths"))

    def gate_quantization(self, name: str) -> Quantization:
        scale = dict(zip(GATES, self.gate_scales or (), strict=False)).get(name, 0)
        require(scale > 0, f"the layer-normalized {name} gate of an integer LSTM needs a scale")
        return Quantization(INT16, scale)

    def gate_bias(self, gates: Mapping[str, Gate[Value]]) -> Value:
        """The matrix product's bias: zeros for a gate that has none or is normalized."""
        weights = gates["output"].weights
        zeros = constant(np.zeros(int(weights.shape[0]), weights.dtype))
        return concat_gates([g.bias if g.bias and not g.norm else zeros for g in gates.values()])

    def advance(
        self,
        gates: Mapping[str, Gate[Value]],
        sums: Value,
        cell: Value,
        normalize_gate: Callable[[str, Value], Value] = normalize_gate,
    ) -> tuple[Value, Value]:
        """The hidden state before any projection, and the next cell state, from the gates' sums."""
        totals = dict(zip(gates, split(sums, len(gates), 1), strict=True))

        def gate_value(name: str, cell: Value) -> Value:
            gate, total = gates[name], totals[name]
            if gate.peephole:
                total += cell * gate.peephole
            if gate.norm:
                total = normalize_gate(name, total) * gate.norm
                total = total + gate.bias if gate.bias else total
            activation = self.candidate_activation if name == "candidate" else self.gate_activation
            return self.activated(activation, total)

        early = {name: gate_value(name, cell) for name in gates if name != "output"}
        input_gate = early.get("input") or 1 - early["forget"]
        kept = early.get("forget") or 1 - input_gate
        cell = _clipped(kept * cell + input_gate * early["candidate"], self.cell_clip)
        return gate_value("output", cell) * self.cell_activation(cell), cell

    def _projected(self, x: Value, named: Mapping[str, Value]) -> Value:
        if "projection" not in named:
            return x
        operands = [named[role] for role in ("projection", "projection_bias") if role in named]
        return _clipped(FullyConnected()(x, *operands), self.projection_clip)


class Svdf(Op):
    """One step of an SVDF layer: a filter over the features, followed by a filter over time.

    `x` is `[batch, inputs]`, `features` is `[filters, inputs]` and `times` is `[filters, memory]`.
    `state` is `[batch, filters * memory]`, oldest first. Each output unit is the sum of `rank`
    filters. Returns the units and the next state.
    """

    rank: int

    def shifted_state(self, state: Value, newest: Value, times: Value) -> Value:
        """Shift `newest` into the state, dropping the oldest step: `[batch, filters, memory]`."""
        require(newest.rank == times.rank == 2, "the input and the weights must be matrices")
        history = reshape(state, (newest.shape[0], *times.shape))
        return concat([history[:, :, 1:], newest[:, :, None]], 2)

    def summed(self, terms: Value, *bias: Value) -> Value:
        """Each unit's sum of `[batch, filters, memory]` terms."""
        batch, filters, memory = terms.shape
        require(self.rank > 0 and filters % self.rank == 0, "the rank must divide the filters")
        by_unit = reshape(terms, (batch, filters // self.rank, self.rank * memory))
        return sum(bias, reduce("add", by_unit, [2], keep=False))

    def decompose(
        self, x: Value, state: Value, features: Value, times: Value, *bias: Value
    ) -> tuple[Value, Value]:
        history = self.shifted_state(state, FullyConnected()(x, features), times)
        return self.summed(history * times, *bias), reshape(history, state.shape)
