"""Large float products on cores whose adders idle beside their multipliers.

Winograd's inner product (1968) trades a multiplication for two additions:

    x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1

The last two terms are summed once for each row and once for each column. Half of all pairs take
this form, which keeps both kinds of unit busy. It is accurate if inputs and weights are of one size
(Brent, 1970), so both are scaled by powers of two: the weights here, and each row as it is run.
A row that is too sparse or too uneven to keep the error bound is summed plainly.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ulna.backends.cpu.lowering.magnitudes import (
    UNLUCKY_TERMS,
    WeightMagnitudes,
    inverse,
    power_of_two,
    weight_magnitudes,
)
from ulna.backends.cpu.lowering.product import Product, stored
from ulna.backends.cpu.lowering.tiled import Contract, in_panels
from ulna.backends.cpu.machine import Machine
from ulna.ir.dims import Expr
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, Array
from ulna.ops.error_bound import ROUNDING, TOLERANCE
from ulna.ops.movement import full, move_axis, reshape

# A step has two pairs of inputs. Pair `n` is in Winograd's form for vector `n` of the columns.
DEPTH, VECTORS = 4, 2
# Fewer wait for their weights, whichever the form.
_LEAST_PIXELS = 16
# The guard counts no scaled input as more than this, so that a few large ones cannot carry a row.
CLIP = 3.0
# The error stays below this many roundings of the partial sums, times the root of the depth.
_ERROR_SPREAD = 1
# A column whose typical weight is under this share of its mean, or with over that share of
# negligible weights, would fail nearly every row. It must owe its accuracy to its bias.
_LEAST_TYPICAL, _MOST_NEGLIGIBLE = 1 / 16, 1 / 12


class PairedContract(Contract):
    """The bias is each column's term. Then come each input's scale, each column's, and the bias.

    The last operand has the guard's four constants, `a` to `d`. A row with the clipped sum `s`,
    terms of size `t` and the scale `r` passes if `s > a * t + b` and `r * (t + c) < d`.
    """


def paired_product(p: Product, machine: Machine) -> Value | None:
    weights, columns = stored(p.weights), p.shape[-1]
    if not machine.has_spare_adders or weights is None or p.total != FLOAT32 or p.groups > 1:
        return None
    if machine.isa.bfloat16_dot() or weights.size != columns * p.depth or p.run % DEPTH:
        return None
    is_tall = isinstance(p.pixels, Expr) or p.pixels >= _LEAST_PIXELS
    # Its time over the plain product's: the loop, packing the rows, and finishing the sums.
    if not is_tall or 0.83 + 12 / int(columns) + 7 / int(p.depth) > 0.93:
        return None
    weights = weights.reshape(int(columns), -1)
    if not (found := weight_magnitudes(weights[:, None], p.bias.data if p.bias else None)):
        return None
    input_scales, column_scales = found.input_scales.copy(), power_of_two(found.mean)
    column_scales[found.mean == 0] = 0
    # Inputs that are all positive would make the rows' terms pile up. Every other one is negative.
    input_scales[DEPTH :: 2 * DEPTH] *= -1
    input_scales[DEPTH + 2 :: 2 * DEPTH] *= -1
    w = np.multiply(weights, inverse(column_scales)[:, None], order="C")
    w *= inverse(input_scales)
    lanes = machine.isa.lanes(FLOAT32)
    panel = VECTORS * lanes
    pair = np.arange(len(w)) // lanes % VECTORS
    terms = np.stack([np.einsum("nk,nk->n", w[:, n::DEPTH], w[:, n + 1 :: DEPTH]) for n in (0, 2)])
    column_terms = terms[pair, np.arange(len(w))]
    if (guard := _guard_constants(found, column_scales, column_terms)) is None:
        return None
    steps = in_panels(constant(w.reshape(1, len(w), -1, int(p.run), 1)), 0, panel)
    by_column = (
        constant(-column_terms),
        constant(column_scales),
        p.bias or full((columns,), 0, FLOAT32),
    )
    start, *last = (in_panels(reshape(x, (1, -1)), 0, panel) for x in by_column)
    dot = replace(machine.isa.float_dot(FLOAT32), cycles=0.4, latency=3.3, temporaries=3)
    op = PairedContract(*p.tiling(dot), 1, p.run, p.joins_row, panel)
    return op(
        p.padded, move_axis(steps, 1, 3), start, constant(input_scales), *last, constant(guard)
    )


def _guard_constants(found: WeightMagnitudes, scales: Array, terms: Array) -> Array | None:
    """`PairedContract`'s last operand. None if ordinary rows would fail."""
    depth, is_live = len(found.input_scales), scales > 0
    scales, negligible = scales[is_live].astype(np.float64), found.negligible[is_live, 0]
    typical, credit = found.typical[is_live] / scales, found.bias_credit[is_live] / scales
    # A partial sum holds some of the column's term, which may end smaller than it was on the way.
    terms = np.abs(terms[is_live]) + math.sqrt(depth)
    error = _ERROR_SPREAD * ROUNDING / TOLERANCE * math.sqrt(depth)
    is_even = (typical >= _LEAST_TYPICAL) & (negligible <= _MOST_NEGLIGIBLE * depth)
    if not is_even.any():
        return None
    left_out = CLIP * (negligible[is_even].max() + UNLUCKY_TERMS)
    slope, least = (
        error / typical[is_even].min(),
        left_out + error * max((terms / typical)[is_even]),
    )
    uneven_terms, room = terms[~is_even].max(initial=0), credit[~is_even].min(initial=1e30) / error
    # A dense row's clipped sum is about half the depth, and its scale is taken to be about 1.
    if least > depth / 2.5 or room < uneven_terms:
        return None
    return np.array([slope, least, uneven_terms, room], FLOAT32)
