"""RNN, GRU and LSTM."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.registry import MICROSOFT, operator
from ulna.ir.conditions import require, require_equal
from ulna.ir.dims import Dim
from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import INT32, Quantization
from ulna.ops.activations import (
    Affine,
    Elu,
    HardSigmoid,
    LeakyRelu,
    ScaledTanh,
    Softplus,
    Softsign,
    ThresholdedRelu,
)
from ulna.ops.elementwise import Clamp, cast, where, widen
from ulna.ops.movement import full, move_axis
from ulna.ops.rearrange import split, stack
from ulna.ops.recurrent import SIGMOID, TANH, Gate, Gru, Lstm, Rnn

# Each activation's constructor, and the defaults of those of alpha and beta that it uses.
_ACTIVATIONS: dict[str, tuple[Callable[..., Op], tuple[float, ...]]] = {
    "relu": (lambda: Clamp(0), ()),
    "tanh": (lambda: TANH, ()),
    "sigmoid": (lambda: SIGMOID, ()),
    "affine": (Affine, (1.0, 0.0)),
    "leakyrelu": (LeakyRelu, (0.01,)),
    "thresholdedrelu": (ThresholdedRelu, (1.0,)),
    "scaledtanh": (ScaledTanh, (1.0, 1.0)),
    "hardsigmoid": (HardSigmoid, (0.2, 0.5)),
    "elu": (Elu, (1.0,)),
    "softsign": (Softsign, ()),
    "softplus": (Softplus, ()),
}
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _activations(node: OnnxNode, usual: Sequence[str], directions: int) -> list[Op]:
    """The activation operators. Each takes the next alpha and beta only if it uses them."""
    names = node.texts("activations", ()) or tuple(usual) * directions
    require(len(names) >= len(usual) * directions, f"each direction needs {len(usual)} activations")
    parameters = [iter(node.reals(f"activation_{name}", ())) for name in ("alpha", "beta")]
    activations = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"there is no activation {name!r}")
        make, defaults = _ACTIVATIONS[name.lower()]
        activations.append(make(*map(next, parameters, defaults)))
    return activations


class _Direction(NamedTuple):
    """The inputs of one direction of an RNN, GRU or LSTM. `x` is time-major."""

    node: OnnxNode
    number: int
    options: dict[str, Any]
    activations: Sequence[Op]
    x: Value
    size: Dim

    @property
    def lengths(self) -> Value | None:
        lengths = self.node.optional(4)
        return lengths and cast(lengths, INT32)

    def parameter(self, position: int) -> Value:
        return widen(self.node.input(position)[self.number])

    def biases(self, gates: int) -> Sequence[Value]:
        """The input bias and the recurrent bias."""
        if self.node.optional(3):
            return split(self.parameter(3), 2, 0)
        return [full([gates * self.size], 0, self.x.dtype)] * 2

    def state(self, position: int) -> Value:
        given = self.node.optional(position)
        if given is None:
            return full((self.x.shape[1], self.size), 0, self.x.dtype)
        return widen(given[:, self.number] if self.node.flag("layout") else given[self.number])


def _layer(
    node: OnnxNode,
    usual: Sequence[str],
    run: Callable[[_Direction], Sequence[Value]],
    axis: int = 2,
) -> list[Value]:
    """Run each direction and stack the results. `axis` of input 2 has the hidden size."""
    x, batch_first = node.input(0), node.flag("layout")
    reversals, clip = node.mapped("direction", _DIRECTIONS, "forward"), node.real("clip", math.inf)
    require(x.rank == node.input(1).rank == node.input(2).rank == 3, "its operands need three axes")
    require_equal(node.input(1).shape[0], len(reversals), "each direction needs weights")
    size, stated = node.input(2).shape[axis], node.integer("hidden_size", None)
    require_equal(size, size if stated is None else stated, "hidden_size must fit the weights")
    activations, count = _activations(node, usual, len(reversals)), len(usual)
    sequence = widen(move_axis(x, 1, 0) if batch_first else x)
    results = []
    for n, reverse in enumerate(reversals):
        options, own = {"reverse": reverse, "gate_clip": clip}, activations[n * count :][:count]
        results.append(run(_Direction(node, n, options, own, sequence, size)))
    every, *last = zip(*results, strict=True)
    joined = [stack(every, 1), *(stack(states, 0) for states in last)]
    if (lengths := node.optional(4)) is not None:
        # As in ONNX Runtime, an empty sequence ends in a zero state instead of its initial one.
        joined[1:] = [where(lengths[:, None] > 0, state, 0) for state in joined[1:]]
    return [cast(move_axis(y, -2, 0) if batch_first else y, x.dtype) for y in joined]


@operator("RNN")
def _rnn(node: OnnxNode) -> list[Value]:
    def run(d: _Direction) -> Sequence[Value]:
        first, second = d.biases(1)
        operands = d.x, d.state(5), d.parameter(1), d.parameter(2), first + second, d.lengths
        return (
            Rnn(activation=d.activations[0], **d.options).apply([*filter(None, operands)]).outputs
        )

    return _layer(node, ["tanh"], run)


@operator("GRU")
def _gru(node: OnnxNode) -> list[Value]:
    def run(d: _Direction) -> Sequence[Value]:
        op = Gru(
            gate_activation=d.activations[0],
            candidate_activation=d.activations[1],
            linear_before_reset=node.flag("linear_before_reset"),
            **d.options,
        )
        operands = d.x, d.state(5), d.parameter(1), d.parameter(2), *d.biases(3), d.lengths
        return op.apply([*filter(None, operands)]).outputs

    return _layer(node, ["sigmoid", "tanh"], run)


def _lstm_direction(
    d: _Direction, weights: Sequence[Value], recurrences: Sequence[Value]
) -> Sequence[Value]:
    """ONNX orders the gates input, output, forget, cell. The cell gate has no peephole."""
    first, second = d.biases(4)
    peepholes = (*split(d.parameter(7), 3, 0), None) if d.node.optional(7) else (None,) * 4
    parts = zip(weights, recurrences, split(first + second, 4, 0), peepholes, strict=True)
    admit, show, forget, candidate = (Gate[Value](*part) for part in parts)
    op = Lstm(
        gate_activation=d.activations[0],
        candidate_activation=d.activations[1],
        cell_activation=d.activations[2],
        **d.options,
    )
    gates = admit, None if d.node.flag("input_forget") else forget, candidate, show
    return op.on(d.x, d.state(5), d.state(6), gates, lengths=d.lengths)


_LSTM_ACTIVATIONS = ("sigmoid", "tanh", "tanh")


@operator("LSTM")
def _lstm(node: OnnxNode) -> list[Value]:
    def run(d: _Direction) -> Sequence[Value]:
        return _lstm_direction(d, split(d.parameter(1), 4, 0), split(d.parameter(2), 4, 0))

    return _layer(node, _LSTM_ACTIVATIONS, run)


@operator("DynamicQuantizeLSTM", domain=MICROSOFT)
def _quantized_lstm(node: OnnxNode) -> list[Value]:
    def gates(direction: int, position: int, scales: int) -> list[Value]:
        """These weights are stored transposed, with per-tensor or per-column scales."""
        weights = node.constant(position)[direction].T
        encoding = (
            np.broadcast_to(node.constant(scales + n)[direction], len(weights)) for n in (0, 1)
        )
        return [
            constant(rows, quantization=Quantization(rows.dtype, scale, zero, 0))
            for rows, scale, zero in zip(
                *(np.split(x, 4) for x in (weights, *encoding)), strict=True
            )
        ]

    def run(d: _Direction) -> Sequence[Value]:
        return _lstm_direction(d, gates(d.number, 1, 8), gates(d.number, 2, 10))

    return _layer(node, _LSTM_ACTIVATIONS, run, axis=1)
