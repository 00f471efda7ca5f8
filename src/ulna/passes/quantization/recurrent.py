"""What the recurrent layers' forms share, and SVDF, which differs only in its `Rescale`s."""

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
    are_integer_weights,
    bias_in_steps,
    largest_total,
    weight_zero,
)
from ulna.passes.quantization.conversion import convert
from ulna.passes.quantization.scaling import rescale, rescale_sum
from ulna.passes.quantization.site import Lowered, Site, StoredTensor, is_8_or_16_bit

DENSE = FullyConnected()


def joined_weights(parts: Sequence[StoredTensor]) -> StoredTensor | None:
    """The gates' matrices as one with a scale for each row, if integer arithmetic can use that."""
    if not all(part.value.rank == 2 and are_integer_weights(DENSE, part) for part in parts):
        return None
    if len({(part.value.dtype, weight_zero(part)) for part in parts}) > 1:
        return None
    scales = np.concatenate([np.broadcast_to(p.scale, int(p.value.shape[0])) for p in parts])
    held = Quantization(parts[0].value.dtype, scales, weight_zero(parts[0]), 0)
    return StoredTensor(concat_gates([part.value for part in parts]), held)


def is_integer_lstm(site: Site[Lstm]) -> bool:
    """Whether the input and the states are narrow, and the results are held as the states are."""
    x, hidden, cell = (operand.quantization for operand in site.operands[:3])
    kept = [result.quantization for result in site.results] == [hidden, hidden, cell]
    return kept and all(map(is_8_or_16_bit, (x, hidden, cell)))


def svdf(site: Site[Svdf]) -> Lowered:
    x, state, features, times, *bias = site.operands
    held = state.quantization
    narrow = all(is_8_or_16_bit(t.quantization) for t in (x, state, features, times))
    if not (held and narrow and is_8_or_16_bit(site.results[0].quantization)):
        return None
    offsets = [bias_in_steps(vector, np.array(state.scale * times.scale)) for vector in bias]
    if None in offsets:
        return None

    def scaled(total: Value, largest: float, step: float, target: Quantization) -> Value:
        if site.rounding == "nearest":
            return rescale(total, step / target.scale, target)
        return rescale_sum(total, largest, step / target.scale, target)

    sums, largest = accumulate(DENSE, x, features), largest_total(DENSE, x, features)
    newest = scaled(sums, largest, x.scale * features.scale, held)
    history = StoredTensor(site.op.remembered(state.value, newest, times.value), held)
    # Each unit's sum is that of a dense layer whose weights are its filters' rows, end to end.
    by_unit = times._replace(value=reshape(times.value, (site.results[0].shape[1], -1)))
    largest = largest_total(DENSE, history, by_unit, *offsets)
    dtype = INT32 if largest < 2**31 else INT64
    terms = history.centred(dtype) * times.centred(dtype)
    total = site.op.summed(terms, *(cast(offset, dtype) for offset in offsets if offset))
    remembered = convert(history, site.results[1].quantization, site.rounding)
    result = scaled(total, largest, state.scale * times.scale, site.target)
    return result, reshape(remembered, state.value.shape)
