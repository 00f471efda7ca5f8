"""Large float products on cores whose adders idle beside their multipliers.

Winograd's inner product (1968) trades a multiplication for two additions:

    x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1

The last two terms are summed once for each row and once for each column. Half of all pairs take
this form, which keeps both kinds of unit busy. It is accurate if inputs and weights are of one size
(Brent, 1970), so both are scaled by powers of two: the weights here, and each row as it is run.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.prepare.product import Product, stored
from ulna.backends.cpu.prepare.tiled import Contract, in_panels
from ulna.ir.dims import Expr
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, Array
from ulna.ops.movement import full, move_axis, reshape

# A step has two pairs of inputs. Pair `n` is in Winograd's form for vector `n` of the columns.
DEPTH, VECTORS = 4, 2
# Fewer wait for their weights, whichever the form.
_LEAST_PIXELS = 16
_SAMPLED = 128


class PairedContract(Contract):
    """The bias is each column's term. Then come each input's scale, each column's, and the bias."""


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
    if not (scaled := _equilibrated(weights.reshape(int(columns), -1))):
        return None
    w, input_scales, column_scales = scaled
    lanes = machine.isa.lanes(FLOAT32)
    panel = VECTORS * lanes
    pair = np.arange(len(w)) // lanes % VECTORS
    terms = np.stack([np.einsum("nk,nk->n", w[:, n::DEPTH], w[:, n + 1 :: DEPTH]) for n in (0, 2)])
    steps = in_panels(constant(w.reshape(1, len(w), -1, int(p.run), 1)), 0, panel)
    by_column = (
        constant(-terms[pair, np.arange(len(w))]),
        constant(column_scales),
        p.bias or full((columns,), 0, FLOAT32),
    )
    start, *last = (in_panels(reshape(x, (1, -1)), 0, panel) for x in by_column)
    dot = replace(machine.isa.float_dot(FLOAT32), cycles=0.4, latency=3.3, temporaries=3)
    op = PairedContract(*p.tiling(dot), 1, p.run, p.joins_row, panel)
    return op(p.padded, move_axis(steps, 1, 3), start, constant(input_scales), *last)


def _equilibrated(weights: Array) -> tuple[Array, Array, Array] | None:
    """`[column, input]` weights of about one in size, and the scales of the inputs and columns.

    An error here follows the largest term of any column. So weights with many zeros, which may be
    meant to keep a large input from a small result, are left to the plain product. So are whole
    numbers, whose products it gives exactly.
    """
    sizes = np.abs(weights)
    if not sizes.max() < 1e20 or (weights[0] == np.rint(weights[0])).all():
        return None
    columns = np.ones(len(sizes), np.float32)
    for _ in range(2):
        inputs = _power_of_two(_inverse(columns) @ sizes / len(columns))
        columns = _power_of_two(sizes @ _inverse(inputs) / len(inputs))
    if not _is_dense(sizes, inputs, columns):
        return None
    # Inputs that are all positive would make the rows' terms pile up. Every other one is negative.
    inputs[DEPTH :: 2 * DEPTH] *= -1
    inputs[DEPTH + 2 :: 2 * DEPTH] *= -1
    # No input may overflow as it is scaled.
    largest = max(np.abs(inputs).max(), 2.0**-100)
    inputs, columns = inputs / largest, columns * largest
    scaled = np.multiply(weights, _inverse(columns)[:, None], out=sizes)
    scaled *= _inverse(inputs)
    is_even = np.einsum("nk,nk->n", scaled, scaled).max() <= 64 * len(inputs)
    return (scaled, inputs, columns) if is_even else None


def _is_dense(sizes: Array, inputs: Array, columns: Array) -> bool:
    """Whether each column takes most inputs, and each input reaches most columns, or else none."""
    some_inputs, some_columns = (slice(0, None, len(x) // _SAMPLED | 1) for x in (inputs, columns))
    ignored = sizes[:, some_inputs] < np.outer(columns / 1024, inputs[some_inputs])
    unreached = (sizes[some_columns] == 0) & np.outer(columns[some_columns] > 0, inputs > 0)
    return bool(
        8 * ignored.sum(axis=1).max() <= np.count_nonzero(inputs[some_inputs])
        and 8 * unreached.sum(axis=0).max() <= np.count_nonzero(columns[some_columns])
    )


def _power_of_two(sizes: Array) -> Array:
    """The nearest, but at least 2^-50. Zero stays."""
    _, exponents = np.frexp(np.maximum(sizes, 2.0**-50) * np.float32(0.5**0.5))
    powers: Array = np.ldexp((sizes > 0).astype(np.float32), exponents)
    return powers


def _inverse(scales: Array) -> Array:
    return np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
