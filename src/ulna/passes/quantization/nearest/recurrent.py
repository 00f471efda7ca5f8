"""LSTM with integer matrix products and float32 gates. The states stay quantized between steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import FLOAT32, Quantization
from ulna.ops.elementwise import Clamp, cast
from ulna.ops.recurrent import SIGMOID, TANH, Lstm, concat_gates, normalize_gate
from ulna.passes.quantization.contraction import accumulate
from ulna.passes.quantization.conversion import to_real
from ulna.passes.quantization.dynamic_range import dynamic_product, is_worth_quantizing
from ulna.passes.quantization.nearest.normalization import layer_norm_int16
from ulna.passes.quantization.nearest.series import RationalSigmoid, RationalTanh
from ulna.passes.quantization.recurrent import DENSE, concat_weights, is_integer_lstm
from ulna.passes.quantization.scaling import float32_product, rescale
from ulna.passes.quantization.site import Lowered, Site, StoredTensor, is_8_or_16_bit

_APPROXIMATIONS: Mapping[Op, Op] = {SIGMOID: RationalSigmoid(), TANH: RationalTanh()}


def _with_approximations(op: Lstm) -> Lstm:
    return dataclasses.replace(
        op,
        gate_activation=_APPROXIMATIONS.get(op.gate_activation, op.gate_activation),
        candidate_activation=_APPROXIMATIONS.get(op.candidate_activation, op.candidate_activation),
        cell_activation=_APPROXIMATIONS.get(op.cell_activation, op.cell_activation),
    )


def _product(x: StoredTensor, parts: Sequence[StoredTensor]) -> Value:
    weights = concat_weights(parts)
    if weights and x.quantization:
        steps = constant(float32_product(x.scale, weights.scale))
        return cast(accumulate(DENSE, x, weights), FLOAT32) * steps
    if weights and is_worth_quantizing(DENSE, weights):
        return dynamic_product(DENSE, x.value, weights)
    return DENSE(to_real(x), concat_gates([to_real(part) for part in parts]))


def _quantized(real: Value, target: Quantization | None) -> StoredTensor:
    return StoredTensor(rescale(real, 1 / target.scale, target) if target else real, target)


def _gate_normalizer(op: Lstm) -> Callable[[str, Value], Value]:
    """The gates' layer normalization: on int16, whose sums are exact, if `op` has `gate_scales`."""

    def on_integers(gate: str, total: Value) -> Value:
        return layer_norm_int16(_quantized(total, op.gate_quantization(gate)).value)

    return on_integers if op.gate_scales else normalize_gate


def lstm(site: Site[Lstm]) -> Lowered:
    op, (x, hidden, cell, *rest) = site.op, site.operands
    stored, named = op.by_role(rest)
    if any(gate.recurrence.value.rank == 1 for gate in stored.values()):
        return None
    if is_integer_lstm(site):
        op = _with_approximations(op)
    elif any(t.quantization for t in (x, hidden, cell)) or any(
        t.quantization for t in site.results
    ):
        return None
    gates, real = op.by_role([to_real(operand) for operand in rest])
    sequence = _product(x, [gate.weights for gate in stored.values()]) + op.gate_bias(gates)

    def step(input_part: Value, last_hidden: Value, last_cell: Value) -> tuple[Value, Value]:
        recurrences = [gate.recurrence for gate in stored.values()]
        sums = _product(hidden._replace(value=last_hidden), recurrences) + input_part
        before = to_real(cell._replace(value=last_cell))
        output, after = op.advance(gates, sums, before, _gate_normalizer(op))
        if "projection" in named:
            unprojected = _quantized(
                output, op.unprojected if is_8_or_16_bit(op.unprojected) else None
            )
            output = _product(unprojected, [named["projection"]])
            output = output + real["projection_bias"] if "projection_bias" in real else output
            output = Clamp(-op.projection_clip, op.projection_clip)(output)
        return _quantized(output, hidden.quantization).value, _quantized(
            after, cell.quantization
        ).value

    blank = hidden.zero if hidden.quantization else 0
    return op.over_time(step, [hidden.value, cell.value], sequence, real.get("lengths"), blank)
