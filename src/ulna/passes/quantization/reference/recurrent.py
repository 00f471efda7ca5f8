"""LiteRT's integer LSTMs.

A gate's sum is int16 with 3 integer bits (Q3.12), and its activation has none (Q0.15).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import numpy as np

from ulna.ir.nodes import Value
from ulna.ir.types import INT8, INT16, INT32, INT64, UINT8, Array, Quantization, limits
from ulna.ops.elementwise import Clamp, cast, where
from ulna.ops.movement import full
from ulna.ops.rearrange import split
from ulna.ops.recurrent import SIGMOID, TANH, Gate, Lstm, concat_gates
from ulna.ops.reduction import Reduce
from ulna.passes.quantization.contraction import accumulate, accumulator_bound
from ulna.passes.quantization.recurrent import DENSE, concat_weights, is_integer_lstm
from ulna.passes.quantization.reference.fixed_point import Q15, inverse_sqrt, scale_by, shift_right
from ulna.passes.quantization.scaling import (
    ACCUMULATOR,
    dtype_span,
    float32_product,
    largest_elements,
    rescale,
    rescale_sum,
    saturate,
)
from ulna.passes.quantization.site import Lowered, Site, StoredTensor, is_8_or_16_bit
from ulna.passes.quantization.tables import evaluate_function, every_value, look_up

_SUMS = Quantization(INT16, 2**-12)
_UNIT_BYTES = Quantization(UINT8, 2**-7, 128)
_saturated = Clamp(*limits(INT16))


@functools.cache
def _table(is_tanh: bool, integer_bits: int) -> Array:
    function = Q15.tanh if is_tanh else Q15.sigmoid
    return evaluate_function(lambda x: function(x, integer_bits), every_value(INT16).astype(INT32))


def _activated(x: Value, is_tanh: bool, integer_bits: int = 3) -> Value:
    return cast(look_up(cast(x, INT16), _table(is_tanh, integer_bits).astype(INT16)), INT32)


def _normalized(total: Value, norm: StoredTensor, bias: StoredTensor | None) -> Value:
    """Layer normalization, with a mean that has 10 bits of fraction."""
    wide, count = cast(total, INT64), int(total.shape[1])
    mean = Reduce("add", (1,))(wide) * 1024 / count
    variance = (Reduce("add", (1,))(wide * wide) * (2**20 // count) - mean * mean) / 2**20
    guarded = where(variance < 1, max(1, int(float32_product(10000, norm.scale))), variance)
    normalized = scale_by(
        total * 1024 - cast(mean, INT32), *inverse_sqrt(cast(guarded, INT32)), ACCUMULATOR
    )
    # No element is more than sqrt(count) deviations from the mean; 2048 allows for rounding.
    largest = 2048 * math.sqrt(count) * dtype_span(norm.value.dtype) / 2
    dtype = (
        INT32 if largest + (largest_elements(bias.value).max() if bias else 0) < 2**31 else INT64
    )
    weighted = cast(normalized, dtype) * norm.centred(dtype)
    weighted = weighted + cast(bias.value, dtype) if bias else weighted
    return _saturated(rescale(shift_right(weighted, 10), norm.scale * 2**12, ACCUMULATOR, "double"))


class _IntegerLstm:
    """The base of the two LSTM kernels. The gates' matrices are concatenated."""

    def __init__(self, site: Site[Lstm], weights: StoredTensor, recurrence: StoredTensor) -> None:
        self.op, (self.x, self.hidden, self.cell, *rest) = site.op, site.operands
        self.gates, self.named = self.op.by_role(rest)
        self.weights, self.recurrence = weights, recurrence
        self.cell_bits = 15 + round(math.log2(self.cell.scale))
        zeros = full([self.cell.value.shape[1]], 0, INT32)
        biases = [g.bias.value if g.bias and not g.norm else zeros for g in self.gates.values()]
        self.bias = concat_gates(biases)
        self.input_bound = accumulator_bound(DENSE, self.x, weights, self.bias)
        self.recurrent_bound = accumulator_bound(DENSE, self.hidden, recurrence)

    def input_part(self) -> Value:
        """The input's matrix product, plus the biases of the gates without layer normalization."""
        return accumulate(DENSE, self.x, self.weights, self.bias)

    def recurrent_part(self, hidden: Value) -> Value:
        return accumulate(DENSE, self.hidden._replace(value=hidden), self.recurrence)

    def by_gate(self, sums: Value) -> Mapping[str, Value]:
        return dict(zip(self.gates, split(sums, len(self.gates), 1), strict=True))

    def step(self, input_part: Value, hidden: Value, cell: Value) -> tuple[Value, Value]:
        raise NotImplementedError

    def results(self) -> tuple[Value, ...]:
        states, lengths = [self.hidden.value, self.cell.value], self.named.get("lengths")
        return self.op.over_time(
            self.step,
            states,
            self.input_part(),
            lengths.value if lengths else None,
            self.hidden.zero,
        )


class _Uint8Lstm(_IntegerLstm):
    """The uint8 kernel: the input and recurrent products have one scale and one accumulator."""

    def step(self, input_part: Value, hidden: Value, cell: Value) -> tuple[Value, Value]:
        bias = self.gates["output"].bias
        unit = bias.scale if bias else self.x.scale * np.array(self.weights.scale)
        largest = self.input_bound + self.recurrent_bound
        dtype = INT32 if largest < 2**31 else INT64
        total = cast(self.recurrent_part(hidden), dtype) + cast(input_part, dtype)
        sums = self.by_gate(rescale_sum(total, largest, unit * 4096, Quantization(INT16, 1)))
        gate_values = {name: _activated(total, name == "candidate") for name, total in sums.items()}
        update = shift_right(Q15.multiply(gate_values["input"], gate_values["candidate"]), 4)
        state = _saturated(update + Q15.multiply(gate_values["forget"], cast(cell, INT32)))
        output = Q15.multiply(gate_values["output"], _activated(Q15.shift_left(state, 1), True))
        return saturate(shift_right(output, 8) + 128, UINT8), cast(state, INT16)


class _Int8Lstm(_IntegerLstm):
    """The int8 kernel: the input and recurrent products are rescaled and added, saturating."""

    def _unit(self, name: str) -> float:
        return float((self.op.gate_quantization(name) if self.gates[name].norm else _SUMS).scale)

    def _in_units(
        self, total: Value, largest: float, x: StoredTensor, weights: StoredTensor
    ) -> Value:
        units = np.repeat([self._unit(name) for name in self.gates], int(self.cell.value.shape[1]))
        factors = float32_product(weights.scale, x.scale) / units.astype(np.float32)
        scaled = rescale_sum(total, largest, factors, ACCUMULATOR)
        # An int16 is added next, and that sum must not overflow either.
        return scaled if largest * factors.max() < 2**30 else Clamp(-(2**30), 2**30)(scaled)

    def input_part(self) -> Value:
        return _saturated(
            self._in_units(super().input_part(), self.input_bound, self.x, self.weights)
        )

    def _gate_value(self, name: str, total: Value, cell: Value) -> Value:
        gate: Gate[StoredTensor] = self.gates[name]
        if gate.peephole:
            factor = float32_product(
                2.0 ** (self.cell_bits - 15), gate.peephole.scale, over=self._unit(name)
            )
            peephole_term = rescale(
                cell * gate.peephole.centred(INT32), factor, ACCUMULATOR, "double"
            )
            total = _saturated(total + peephole_term)
        if gate.norm:
            total = _normalized(total, gate.norm, gate.bias)
        return _activated(total, name == "candidate")

    def step(self, input_part: Value, hidden: Value, cell: Value) -> tuple[Value, Value]:
        recurrent_part = self._in_units(
            self.recurrent_part(hidden), self.recurrent_bound, self.hidden, self.recurrence
        )
        sums, state = self.by_gate(_saturated(recurrent_part + input_part)), cast(cell, INT32)
        gate_values = {
            n: self._gate_value(n, total, state) for n, total in sums.items() if n != "output"
        }
        update = (gate_values.get("input") or 32767 - gate_values["forget"]) * gate_values[
            "candidate"
        ]
        state = shift_right(gate_values["forget"] * state, 15) + shift_right(
            update, 15 + self.cell_bits
        )
        state = _clipped(_saturated(state), self.op.cell_clip, self.cell.scale)
        output = self._gate_value("output", sums["output"], state) * _activated(
            state, True, self.cell_bits
        )
        return self._projected(output), cast(state, INT16)

    def _projected(self, output: Value) -> Value:
        quantization = self.op.unprojected or self.hidden.quantization
        assert quantization
        projection, bias = self.named.get("projection"), self.named.get("projection_bias")
        factor = float32_product(2.0**-30, over=quantization.scale)
        if not projection:
            return rescale(output, factor, Quantization(INT8, 1, quantization.zero_point), "double")
        # LiteRT stores this tensor under the negative of its zero point.
        opposite = Quantization(INT16, quantization.scale, -quantization.zero_point)
        inner = StoredTensor(
            Clamp(*limits(INT8))(rescale(output, factor, opposite, "double")), opposite
        )
        product = DENSE, inner, projection, bias.value if bias else None
        factor = float32_product(projection.scale, quantization.scale, over=self.hidden.scale)
        result = rescale_sum(
            accumulate(*product),
            accumulator_bound(*product),
            factor,
            Quantization(INT8, 1, self.hidden.zero),
        )
        return _clipped(result, self.op.projection_clip, self.hidden.scale)


def _clipped(x: Value, clip: float, scale: float) -> Value:
    """Clamp the integers `x` to `clip`, truncated to whole steps. Zero steps means no clipping."""
    greatest = 127 if x.dtype == INT8 else 32767
    limit = 0 if clip == math.inf else int(min(float(float32_product(clip, over=scale)), greatest))
    return Clamp(-limit, limit)(x) if limit else x


def _is_litert_lstm(site: Site[Lstm]) -> bool:
    op, (x, hidden, cell, *rest) = site.op, site.operands
    gates, named = op.by_role(rest)
    functions = (op.gate_activation, op.candidate_activation, op.cell_activation)
    if not is_integer_lstm(site) or functions != (SIGMOID, TANH, TANH) or op.gate_clip < math.inf:
        return False
    if op.unprojected and not (
        is_8_or_16_bit(op.unprojected) and op.unprojected.dtype.itemsize == 1
    ):
        return False
    if not op.gate_scales and any(gate.norm for gate in gates.values()):
        return False
    for role, operand in named.items():
        is_bias = role.endswith("bias") and operand.value.dtype == INT32
        if not (role == "lengths" or is_bias or is_8_or_16_bit(operand.quantization)):
            return False
    exponent = math.log2(cell.scale)
    whole = abs(exponent - round(exponent)) < 1e-3 and -15 <= round(exponent) <= -9
    if not whole or (cell.value.dtype, cell.zero) != (INT16, 0) or "forget" not in gates:
        return False
    if x.value.dtype == hidden.value.dtype == UINT8:
        plain = all(role.endswith((".weights", ".recurrence", ".bias")) for role in named)
        unclipped = len(gates) == 4 and op.cell_clip == math.inf and round(exponent) == -11
        return plain and unclipped and x.quantization == hidden.quantization == _UNIT_BYTES
    return x.value.dtype == hidden.value.dtype == INT8


def lstm(site: Site[Lstm]) -> Lowered:
    if not _is_litert_lstm(site):
        return None
    gates = site.op.by_role(site.operands[3:])[0].values()
    weights = concat_weights([gate.weights for gate in gates])
    recurrence = concat_weights([gate.recurrence for gate in gates])
    if not (weights and recurrence):
        return None
    if site.operands[0].value.dtype == INT8:
        return _Int8Lstm(site, weights, recurrence).results()
    alike = weights.quantization == recurrence.quantization
    return _Uint8Lstm(site, weights, recurrence).results() if alike else None
