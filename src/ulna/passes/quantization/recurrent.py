"""Helpers for the LSTM lowerings, and SVDF, whose two rounding modes differ only in `Rescale`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.ir.nodes import Value
from ulna.ir.types import INT32, INT64, Quantization
from ulna.ops.contraction import FullyConnected
from ulna.ops.elementwise import cast
from ulna.ops.movement import reshape
from ulna.ops.recurrent import Lstm, Svdf, concat_gates
from ulna.passes.quantization.contraction import (
    accumulate,
    accumulator_bound,
    are_integer_weights,
    quantized_bias,
    weight_zero,
)
from ulna.passes.quantization.conversion import convert
from ulna.passes.quantization.scaling import rescale, rescale_sum
from ulna.passes.quantization.site import Lowered, Site, StoredTensor, is_8_or_16_bit

DENSE = FullyConnected()


def concat_weights(parts: Sequence[StoredTensor]) -> StoredTensor | None:
    """The gates' weights as one matrix with per-row scales, if integer kernels can use that."""
    if not all(part.value.rank == 2 and are_integer_weights(DENSE, part) for part in parts):
        return None
    if len({(part.value.dtype, weight_zero(part)) for part in parts}) > 1:
        return None
    scales = np.concatenate([np.broadcast_to(p.scale, int(p.value.shape[0])) for p in parts])
    quantization = Quantization(parts[0].value.dtype, scales, weight_zero(parts[0]), 0)
    return StoredTensor(concat_gates([part.value for part in parts]), quantization)


def is_integer_lstm(site: Site[Lstm]) -> bool:
    """Whether input and states have 8 or 16 bits, and results are quantized like the states."""
    x, hidden, cell = (operand.quantization for operand in site.operands[:3])
    kept = [result.quantization for result in site.results] == [hidden, hidden, cell]
    return kept and all(map(is_8_or_16_bit, (x, hidden, cell)))


def svdf(site: Site[Svdf]) -> Lowered:
    x, state, features, times, *bias = site.operands
    quantization = state.quantization
    are_8_or_16_bit = all(is_8_or_16_bit(t.quantization) for t in (x, state, features, times))
    if not (quantization and are_8_or_16_bit and is_8_or_16_bit(site.results[0].quantization)):
        return None
    offsets = [quantized_bias(vector, np.array(state.scale * times.scale)) for vector in bias]
    if None in offsets:
        return None

    def scaled(total: Value, largest: float, step: float, target: Quantization) -> Value:
        if site.rounding == "nearest":
            return rescale(total, step / target.scale, target)
        return rescale_sum(total, largest, step / target.scale, target)

    sums, largest = accumulate(DENSE, x, features), accumulator_bound(DENSE, x, features)
    newest = scaled(sums, largest, x.scale * features.scale, quantization)
    history = StoredTensor(site.op.shifted_state(state.value, newest, times.value), quantization)
    # To bound the sums, treat each unit as a dense layer's output, whose weights are the rows of
    # its filters laid end to end.
    by_unit = times._replace(value=reshape(times.value, (site.results[0].shape[1], -1)))
    largest = accumulator_bound(DENSE, history, by_unit, *offsets)
    dtype = INT32 if largest < 2**31 else INT64
    terms = history.centred(dtype) * times.centred(dtype)
    total = site.op.summed(terms, *(cast(offset, dtype) for offset in offsets if offset))
    remembered = convert(history, site.results[1].quantization, site.rounding)
    result = scaled(total, largest, state.scale * times.scale, site.target)
    return result, reshape(remembered, state.value.shape)
