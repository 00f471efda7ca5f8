"""The LSTM layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, Unpack

from ulna.builder.core import BuilderBase, LayerOptions, layer
from ulna.builder.operands import TensorLike, bias_operand, operand, scaled_bias
from ulna.ir.conditions import require
from ulna.ir.nodes import Op, Value
from ulna.ir.types import Quantization, TensorType
from ulna.ops.elementwise import Clamp
from ulna.ops.movement import transpose
from ulna.ops.recurrent import GATES, SIGMOID, TANH, Gate, Lstm

CellActivation = Literal["none", "relu", "relu6", "tanh", "sigmoid"]
ACTIVATIONS: dict[CellActivation, Op] = {
    "none": Clamp(),
    "relu": Clamp(0),
    "relu6": Clamp(0, 6),
    "tanh": TANH,
    "sigmoid": SIGMOID,
}
# In an integer LSTM, a layer-normalized gate is a fixed-point number with a scale of 1/1024.
_LAYER_NORM_ONE = 1024


def _gate(gate: Gate[TensorLike], x: Value) -> Gate[Value]:
    weights, recurrence = operand(gate.weights, x), operand(gate.recurrence, x)
    peephole, norm = (None if t is None else operand(t, x) for t in (gate.peephole, gate.norm))
    if norm and norm.quantization and gate.bias is not None:
        bias = [scaled_bias(gate.bias, norm.quantization.scale / _LAYER_NORM_ONE)]
    else:
        bias = bias_operand(gate.bias, x, weights)
    return Gate(weights, recurrence, next(iter(bias), None), peephole, norm)


class Recurrent(BuilderBase):
    @layer
    def lstm(
        self,
        x: Value,
        hidden: TensorLike,
        cell: TensorLike,
        gates: Sequence[Gate[TensorLike] | None],
        *,
        projection: TensorLike | None = None,
        projection_bias: TensorLike | None = None,
        activation: CellActivation = "tanh",
        cell_clip: float = math.inf,
        projection_clip: float = math.inf,
        time_major: bool = False,
        gate_scales: tuple[float, ...] | None = None,
        unprojected: Quantization | None = None,
        **_: Unpack[LayerOptions],
    ) -> tuple[Value, ...]:
        """Returns the hidden state of every step, the last hidden state and the last cell state.

        `x` is `[batch, time, features]`, or `[batch, features]` for one step. `gates` are the
        input, forget, candidate and output gates. If the input gate is None, it is computed as
        `1 - forget` (CIFG).

        Two parameters apply only to quantized LSTMs. `gate_scales` are the scales of the four
        gates' sums before layer normalization, and `unprojected` is the quantization of the
        hidden state before the projection.
        """
        require(len(gates) == len(GATES), f"the gates must be {GATES}")
        require(activation in ACTIVATIONS, f"the activation must be in {list(ACTIVATIONS)}")
        require(x.rank in (2, 3), "the input needs two axes or three")
        op = Lstm(
            candidate_activation=ACTIVATIONS[activation],
            cell_activation=ACTIVATIONS[activation],
            cell_clip=cell_clip,
            projection_clip=projection_clip,
            gate_scales=gate_scales,
            unprojected=unprojected,
        )
        projected = []
        if projection is not None:
            matrix = operand(projection, x)
            source = Value(TensorType((), unprojected.dtype, unprojected)) if unprojected else x
            projected = [matrix, *bias_operand(projection_bias, source, matrix)]
        order = (0, 1, 2) if time_major or x.rank == 2 else (1, 0, 2)
        sequence = x[None] if x.rank == 2 else transpose(x, order)
        states = operand(hidden, x), operand(cell, x)
        outputs, *last = op.on(sequence, *states, [g and _gate(g, x) for g in gates], *projected)
        return (last[0] if x.rank == 2 else transpose(outputs, order), *last)
