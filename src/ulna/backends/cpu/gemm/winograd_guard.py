"""Keeps a float Winograd convolution within the error bound, tile by tile.

An output's rounding error depends on the largest products in its whole tile, but its error bound
depends only on its own terms. Where the error may exceed the bound, as next to an outlier, a NaN or
a region of zeros, the outputs are recomputed by direct convolution.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ulna.backends.codegen.buffers import BufferView
from ulna.backends.codegen.indices import Position
from ulna.backends.cpu.gemm.magnitudes import UNLUCKY_TERMS, weight_magnitudes
from ulna.backends.cpu.irbuilder.function import Variable
from ulna.backends.cpu.irbuilder.vector import Vector, fold_lanes, sum_lanes
from ulna.backends.cpu.kernel import Kernel
from ulna.backends.cpu.kernels.summation import PRODUCT_BLOCK, BlockedSums
from ulna.ir.dims import Dim
from ulna.ir.types import FLOAT32, Array
from ulna.ops.error_bound import ROUNDING, TOLERANCE

# The error stays below this factor * ROUNDING * the norm of a tile's products * sqrt(input
# channels). Rounding errors are independent, and this is about six standard deviations.
_ERROR_FACTOR = 2.0
# Products may be small only because large terms cancelled. So their norm is taken to be at least
# this factor times the norm of the tile's inputs, in units of a typical weight.
_UNCANCELLED = 3.0
# An energy (a sum of squares) this small may have underflowed.
_LEAST_ENERGY = 1e-30
# With a greater fraction of negligible weights, an output would fail the guard on most inputs.
_MAX_NEGLIGIBLE = 1 / 12
# The inputs' scales are read in whole vectors, of up to so many lanes.
_WIDEST_VECTOR = 16


class GuardConstants(NamedTuple):
    """See `magnitudes` for what these mean."""

    input_scales: Array
    # Three rows with a column for each output: its scale, the square root of the number of inputs
    # that the estimate leaves out, and its bias credit.
    by_output: Array

    @property
    def output_scales(self) -> Array:
        """The transformed weights are divided by these, which makes a typical one 1."""
        scales: Array = self.by_output[0]
        return scales


def guard_constants(weights: Array, bias: Array | None) -> GuardConstants | None:
    """For `[output, 3, 3, input]` weights. None if the guard would fail on ordinary inputs."""
    outputs, _, _, inputs = weights.shape
    if not (found := weight_magnitudes(weights.reshape(outputs, 9, inputs), bias)):
        return None
    # The guard looks at 2x2 of the pixels in each output's window.
    counts = sliding_window_view(found.negligible.reshape(outputs, 3, 3), (2, 2), (1, 2))
    negligible = counts.sum(axis=(3, 4)).max(axis=(1, 2))
    is_sparse = negligible > _MAX_NEGLIGIBLE * 4 * inputs + UNLUCKY_TERMS
    if (is_sparse & (found.bias_credit < found.mean * inputs / 8)).any():
        return None
    scales = np.where(found.typical > 0, found.typical, 1)
    by_output = scales, np.sqrt(negligible + UNLUCKY_TERMS), found.bias_credit / scales
    input_scales = np.pad(found.input_scales, (0, -inputs % _WIDEST_VECTOR))
    return GuardConstants(input_scales, np.array(np.minimum(by_output, 1e30), FLOAT32))


def sum_of_squares(values: Sequence[Vector]) -> Vector:
    return reduce(lambda total, x: x.fma(x, total), values[1:], values[0] * values[0])


class TileGuard:
    """Measures the inputs of the tile whose first pixel is at `corner` of the padded image.

    A tile's outputs are divided into quads of 2x2. The four input pixels at a quad's centre are in
    the window of each of its outputs, so their norms give a lower estimate of all four outputs'
    sums of magnitudes.
    """

    def __init__(
        self, k: Kernel, operands: Sequence[BufferView], corner: Position, side: int
    ) -> None:
        self._k, self._corner = k, corner
        self._x, self._weights, self._input_scales, self._constants = operands
        self._inputs = int(self._x.shape[-1])
        sums, energies, border = self._measure(side)
        self._least_sum = fold_lanes(sums, Vector.at_most)
        # The L2 norm over the L1 norm is 1 / sqrt(the effective number of nonzero inputs). It is
        # NaN for a quad of zeros.
        ratios = energies.apply("sqrt") / sums
        self._unevenness = fold_lanes(ratios, lambda a, b: k.isa.float_extreme(a, b, True))
        energy = fold_lanes(energies, Vector.__add__) + border
        self._least_energy = energy.fma(_UNCANCELLED**2, _LEAST_ENERGY)

    def _measure(self, side: int) -> tuple[Vector, Vector, Vector]:
        """The quads' L1 and squared L2 norms, a lane each, and the border's squared L2 norm."""
        k = self._k
        lanes = min(k.isa.lanes(FLOAT32), 1 << (self._inputs - 1).bit_length())
        quads = [
            list(itertools.product((y, y + 1), (x, x + 1)))
            for y, x in itertools.product(range(1, side, 2), repeat=2)
        ]
        # The tile's corner pixels are left out: each affects only the one output whose window has
        # it.
        inner, edges = range(1, side + 1), (0, side + 1)
        border = [*itertools.product(inner, edges), *itertools.product(edges, inner)]
        sums, energies = zip(*(self._norms(pixels, lanes) for pixels in quads), strict=True)
        both = sum_lanes([*sums, *energies]).split(len(quads))
        energy = Variable(k.constant(0, FLOAT32, lanes))
        for values, scale in self._channels(border, lanes):
            halves = sum_of_squares(values[::2]) + sum_of_squares(values[1::2])
            energy.set(halves.fma(scale * scale, energy.get()))
        return both[0], both[1], fold_lanes(energy.get(), Vector.__add__)

    def _norms(self, quad: Sequence[tuple[int, int]], lanes: int) -> tuple[Vector, Vector]:
        """Each lane's part of a quad's L1 and squared L2 norms. All quads at once would spill."""
        total, energy = (Variable(self._k.constant(0, FLOAT32, lanes)) for _ in range(2))
        for values, scale in self._channels(quad, lanes):
            sizes = [value.apply("fabs") for value in values]
            total.set((sizes[0] + sizes[1] + (sizes[2] + sizes[3])).fma(scale, total.get()))
            energy.set(sum_of_squares(values).fma(scale * scale, energy.get()))
        return total.get(), energy.get()

    def _channels(
        self, pixels: Sequence[tuple[int, int]], lanes: int
    ) -> Iterator[tuple[list[Vector], Vector]]:
        """A loop over vectors of channels: their values in each of `pixels`, and their scales."""
        k = self._k
        # The last vector may run on into the next pixel, where its scales are zero. There always is
        # a next pixel, since the tile's corners are not read.
        for step in k.loop(math.ceil(self._inputs / lanes)):
            x = k.reading(self._x) + step * lanes
            scale = k.reading(self._input_scales).vector(step * lanes, lanes)
            yield [x.vector(self._offset(*pixel), lanes) for pixel in pixels], scale

    def _offset(self, row: Dim, column: Dim) -> Dim:
        image, top, left = self._corner
        return self._x.offset((image, top + row, left + column, 0))

    def _constant(self, row: int, outputs: Dim) -> Vector:
        return self._k.reading(self._constants).load(self._constants.offset((row, outputs)))

    def fails(self, energy: Vector, outputs: Dim) -> Vector:
        """Whether any of `outputs` may exceed the error bound, given its products' `energy`."""
        share = self._constant(1, outputs).fma(-self._unevenness, 1).at_least(0)
        terms = share.fma(self._least_sum, self._constant(2, outputs))
        error = _ERROR_FACTOR * ROUNDING / TOLERANCE * math.sqrt(self._inputs + 6)
        # The comparison is false for NaN, and for an energy that has overflowed.
        return (~((energy + self._least_energy) * error**2 < terms * terms)).any()

    def finish_row(
        self, sums: Sequence[Vector], bias: Vector, fails: Vector, row: Dim, outputs: Dim
    ) -> Iterator[Vector]:
        """One row of results: `sums` scaled back, or direct convolution if the tile `fails`."""
        k = self._k
        x, weights = k.reading(self._x), k.reading(self._weights)
        results = [Variable(total.fma(self._constant(0, outputs), bias)) for total in sums]
        with k.when(fails):
            for result in results:
                result.set(bias)
            # A row of the window is one run of inputs, and so are its weights.
            run = 3 * self._inputs
            blocked = BlockedSums(k, results, 3 * run, PRODUCT_BLOCK)
            for y in k.loop(3):
                pixels = x + self._offset(row + y, 0)
                for n in blocked.loop(run):
                    factors = weights.load((y * run + n) * self._weights.shape[-1] + outputs)
                    for column, result in enumerate(results):
                        pixel = pixels.vector(column * self._inputs + n)
                        result.set(factors.fma(pixel, result.get()))
            blocked.finish()
        return (result.get() for result in results)
