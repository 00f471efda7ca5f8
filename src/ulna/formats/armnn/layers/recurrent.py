"""The translations of Arm NN's four LSTM layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ulna.builder.operands import TensorLike
from ulna.builder.recurrent import CellActivation
from ulna.formats.armnn.layers.context import LayerContext, Translation
from ulna.formats.armnn.tensors import present, value_of
from ulna.ir.conditions import require
from ulna.ir.nodes import Value, constant
from ulna.ir.types import INT8, Quantization, is_integer
from ulna.ops.recurrent import Gate

GATES = ("input", "forget", "cell", "output")
CELL_ACTIVATIONS: dict[int, CellActivation] = {
    0: "none",
    1: "relu",
    3: "relu6",
    4: "tanh",
    6: "sigmoid",
}


def gate_fields(gate: str) -> Gate[str]:
    """The names of a gate's tensors among a layer's parameters."""
    return Gate(
        f"input_to_{gate}_weights",
        f"recurrent_to_{gate}_weights",
        "cell_bias" if gate == "cell" else f"{gate}_gate_bias",
        None if gate == "cell" else f"cell_to_{gate}_weights",
        f"{gate}_layer_norm_weights",
    )


def _parameter(layer: LayerContext, name: str) -> Value:
    tensor = getattr(present(layer.table.parameters, "the table of weights"), name)
    value = value_of(present(tensor, name))
    # An integer bias's scale follows from the other tensors' scales, so the declared one is
    # ignored.
    plain = name.endswith("bias") and is_integer(value.dtype) and value.data is not None
    return constant(value.data) if plain else value  # type: ignore[arg-type]


def _gates(
    layer: LayerContext, coupled: bool, peephole: bool, norm: bool
) -> list[Gate[TensorLike] | None]:
    def gate(name: str) -> Gate[TensorLike]:
        wanted = zip(gate_fields(name), (True, True, True, peephole, norm), strict=True)
        parts: list[Any] = [_parameter(layer, f) if f and used else None for f, used in wanted]
        return Gate(*parts)

    return [None if coupled and name == "input" else gate(name) for name in GATES]


def _lstm(
    layer: LayerContext, cell_clip: float, projection_clip: float, **more: Any
) -> Sequence[Value]:
    """Returns every step's hidden state, the last one, and the last cell state."""
    d, (x, hidden, cell) = layer.descriptor, layer.operands(3)
    gates = _gates(layer, d.cifg_enabled, d.peephole_enabled, d.layer_norm_enabled)
    if d.projection_enabled:
        more["projection"] = _parameter(layer, "projection_weights")
        if layer.table.parameters.projection_bias:
            more["projection_bias"] = _parameter(layer, "projection_bias")
    clips = {"cell_clip": cell_clip, "projection_clip": projection_clip}
    limits: dict[str, Any] = {name: clip if clip > 0 else math.inf for name, clip in clips.items()}
    return layer.builder.lstm(x, hidden, cell, gates, **limits, **more)


def _activated(layer: LayerContext, time_major: bool = False) -> Sequence[Value]:
    d, number = layer.descriptor, layer.descriptor.activation_func
    require(number in CELL_ACTIVATIONS, f"the activation must be in {list(CELL_ACTIVATIONS)}")
    clips = d.clipping_thres_cell, d.clipping_thres_proj
    return _lstm(layer, *clips, activation=CELL_ACTIVATIONS[number], time_major=time_major)


def _step(layer: LayerContext) -> Sequence[Value]:
    """The Lstm layer, which is one time step. Its first result, a scratch buffer, is zeros here."""
    output, hidden, cell = _activated(layer)
    width = cell.shape[1] * (3 if layer.descriptor.cifg_enabled else 4)
    return layer.builder.full((cell.shape[0], width), 0), hidden, cell, output


def _sequence(layer: LayerContext) -> Sequence[Value]:
    """UnidirectionalSequenceLstm. In early files it has only the last of its three results."""
    output, hidden, cell = _activated(layer, layer.descriptor.time_major)
    return [output] if len(layer.declared) == 1 else [hidden, cell, output]


def _qlstm(layer: LayerContext) -> Sequence[Value]:
    d = layer.descriptor
    output, hidden, cell = _lstm(
        layer,
        d.cell_clip,
        d.projection_clip,
        gate_scales=tuple(getattr(d, f"{gate}_intermediate_scale") for gate in GATES),
        unprojected=Quantization(INT8, d.hidden_state_scale, d.hidden_state_zero_point),
    )
    return hidden, cell, output


def _quantized_lstm(layer: LayerContext) -> Sequence[Value]:
    """The QuantizedLstm layer. Unlike the others, it has the cell state before the hidden state."""
    x, cell, hidden = layer.operands(3)
    gates = _gates(layer, coupled=False, peephole=False, norm=False)
    _, hidden, cell = layer.builder.lstm(x, hidden, cell, gates)
    return cell, hidden


LAYERS: dict[str, Translation] = {
    "Lstm": _step,
    "QLstm": _qlstm,
    "QuantizedLstm": _quantized_lstm,
    "UnidirectionalSequenceLstm": _sequence,
}
