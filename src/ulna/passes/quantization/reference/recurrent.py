"""The integer LSTMs. Gates' sums are int16 with 3 integer bits, and open gates have none."""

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
from ulna.passes.quantization.contraction import accumulate, largest_total
from ulna.passes.quantization.recurrent import DENSE, is_integer_lstm, joined_weights
from ulna.passes.quantization.reference.fixed_point import Q15, inverse_root, scale_by, shift_right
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
    standard = scale_by(
        total * 1024 - cast(mean, INT32), *inverse_root(cast(guarded, INT32)), ACCUMULATOR
    )
    # No element is more than sqrt(count) deviations from the mean; 2048 allows for rounding.
    largest = 2048 * math.sqrt(count) * dtype_span(norm.value.dtype) / 2
    dtype = (
        INT32 if largest + (largest_elements(bias.value).max() if bias else 0) < 2**31 else INT64
    )
    weighed = cast(standard, dtype) * norm.centred(dtype)
    weighed = weighed + cast(bias.value, dtype) if bias else weighed
    return _saturated(rescale(shift_right(weighed, 10), norm.scale * 2**12, ACCUMULATOR, "double"))


class _Layer:
    """An LSTM whose matrices are joined."""

    def __init__(self, site: Site[Lstm], weights: StoredTensor, recurrence: StoredTensor) -> None:
        self.op, (self.x, self.hidden, self.cell, *rest) = site.op, site.operands
        self.gates, self.named = self.op.by_role(rest)
        self.weights, self.recurrence = weights, recurrence
        self.cell_bits = 15 + round(math.log2(self.cell.scale))
        zeros = full([self.cell.value.shape[1]], 0, INT32)
        biases = [g.bias.value if g.bias and not g.norm else zeros for g in self.gates.values()]
        self.bias = concat_gates(biases)
        self.largest_given = largest_total(DENSE, self.x, weights, self.bias)
        self.largest_fed_back = largest_total(DENSE, self.hidden, recurrence)

    def given(self) -> Value:
        """The input's products, and the biases that do not wait for normalization."""
        return accumulate(DENSE, self.x, self.weights, self.bias)

    def fed_back(self, hidden: Value) -> Value:
        return accumulate(DENSE, self.hidden._replace(value=hidden), self.recurrence)

    def by_gate(self, sums: Value) -> Mapping[str, Value]:
        return dict(zip(self.gates, split(sums, len(self.gates), 1), strict=True))

    def step(self, given: Value, hidden: Value, cell: Value) -> tuple[Value, Value]:
        raise NotImplementedError

    def results(self) -> tuple[Value, ...]:
        states, lengths = [self.hidden.value, self.cell.value], self.named.get("lengths")
        return self.op.over_time(
            self.step, states, self.given(), lengths.value if lengths else None, self.hidden.zero
        )


class _Unsigned(_Layer):
    """On uint8: both products have one scale, and share an accumulator."""

    def step(self, given: Value, hidden: Value, cell: Value) -> tuple[Value, Value]:
        bias = self.gates["output"].bias
        unit = bias.scale if bias else self.x.scale * np.array(self.weights.scale)
        largest = self.largest_given + self.largest_fed_back
        dtype = INT32 if largest < 2**31 else INT64
        total = cast(self.fed_back(hidden), dtype) + cast(given, dtype)
        sums = self.by_gate(rescale_sum(total, largest, unit * 4096, Quantization(INT16, 1)))
        opened = {name: _activated(total, name == "candidate") for name, total in sums.items()}
        admitted = shift_right(Q15.multiply(opened["input"], opened["candidate"]), 4)
        state = _saturated(admitted + Q15.multiply(opened["forget"], cast(cell, INT32)))
        shown = Q15.multiply(opened["output"], _activated(Q15.shift_left(state, 1), True))
        return saturate(shift_right(shown, 8) + 128, UINT8), cast(state, INT16)


class _Signed(_Layer):
    """On int8: each product is scaled, and then added with saturation."""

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

    def given(self) -> Value:
        return _saturated(self._in_units(super().given(), self.largest_given, self.x, self.weights))

    def _opened(self, name: str, total: Value, cell: Value) -> Value:
        gate: Gate[StoredTensor] = self.gates[name]
        if gate.peephole:
            factor = float32_product(
                2.0 ** (self.cell_bits - 15), gate.peephole.scale, over=self._unit(name)
            )
            seen = rescale(cell * gate.peephole.centred(INT32), factor, ACCUMULATOR, "double")
            total = _saturated(total + seen)
        if gate.norm:
            total = _normalized(total, gate.norm, gate.bias)
        return _activated(total, name == "candidate")

    def step(self, given: Value, hidden: Value, cell: Value) -> tuple[Value, Value]:
        fed_back = self._in_units(
            self.fed_back(hidden), self.largest_fed_back, self.hidden, self.recurrence
        )
        sums, state = self.by_gate(_saturated(fed_back + given)), cast(cell, INT32)
        opened = {n: self._opened(n, total, state) for n, total in sums.items() if n != "output"}
        admitted = (opened.get("input") or 32767 - opened["forget"]) * opened["candidate"]
        state = shift_right(opened["forget"] * state, 15) + shift_right(
            admitted, 15 + self.cell_bits
        )
        state = _clipped(_saturated(state), self.op.cell_clip, self.cell.scale)
        shown = self._opened("output", sums["output"], state) * _activated(
            state, True, self.cell_bits
        )
        return self._projected(shown), cast(state, INT16)

    def _projected(self, shown: Value) -> Value:
        held = self.op.unprojected or self.hidden.quantization
        assert held
        projection, bias = self.named.get("projection"), self.named.get("projection_bias")
        factor = float32_product(2.0**-30, over=held.scale)
        if not projection:
            return rescale(shown, factor, Quantization(INT8, 1, held.zero_point), "double")
        # LiteRT stores this tensor under the negative of its zero point.
        opposite = Quantization(INT16, held.scale, -held.zero_point)
        inner = StoredTensor(
            Clamp(*limits(INT8))(rescale(shown, factor, opposite, "double")), opposite
        )
        product = DENSE, inner, projection, bias.value if bias else None
        factor = float32_product(projection.scale, held.scale, over=self.hidden.scale)
        result = rescale_sum(
            accumulate(*product),
            largest_total(*product),
            factor,
            Quantization(INT8, 1, self.hidden.zero),
        )
        return _clipped(result, self.op.projection_clip, self.hidden.scale)


def _clipped(x: Value, clip: float, scale: float) -> Value:
    """The stored integers within `clip`, which is cut to whole steps. No steps is no clip."""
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
    weights = joined_weights([gate.weights for gate in gates])
    recurrence = joined_weights([gate.recurrence for gate in gates])
    if not (weights and recurrence):
        return None
    if site.operands[0].value.dtype == INT8:
        return _Signed(site, weights, recurrence).results()
    alike = weights.quantization == recurrence.quantization
    return _Unsigned(site, weights, recurrence).results() if alike else None
