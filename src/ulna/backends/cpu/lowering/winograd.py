"""3x3 convolution in Winograd's form: a transform, a batch of matrix products, and a transform.

A tile of `side` by `side` outputs takes `(side + 2)^2` products in place of `9 * side^2`. For
quantized tensors the matrices are scaled to integers, so the result is exact. In floats, a tile's
outputs share their rounding errors, so each tile is checked, and summed directly if it fails.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ulna.backends.codegen.buffers import Contiguity
from ulna.backends.cpu.irbuilder.target import Dot
from ulna.backends.cpu.lowering.magnitudes import UNLUCKY_TERMS, weight_magnitudes
from ulna.backends.cpu.lowering.product import Product, span
from ulna.backends.cpu.lowering.tiled import Tiled, typical_size
from ulna.backends.cpu.machine import Machine
from ulna.ir.dims import is_static, static
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, INT16, INT32, Array, DType, TensorType
from ulna.ops.movement import full, transpose
from ulna.ops.quantized import Recenter

# For integers: what turns three taps into `side + 2`, times `SCALES[side]`. Their interpolation
# points are 0, +-1, +-2 and infinity. The kernels hold the other two matrices.
FILTERS = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]),
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]]),
}
SCALES = {2: 2, 4: 24}
# Floats use these points in place of 1 and 2, which makes the worst error over three times smaller.
NEAR, FAR = 0.75, 1.375
# The most that the input transform multiplies a number's size by.
_GAINS = {2: 4, 4: 100}
# Bytes of weights that come from memory in a cycle.
_BANDWIDTH = 5
# With a greater share of negligible weights, an output fails the guard on most activations.
_MOST_NEGLIGIBLE = 1 / 12
# The guard reads the inputs' scales in whole vectors, of up to so many lanes.
_WIDEST_VECTOR = 16


class Transform(Tiled):
    """Tiles lie in `[image, block, tile, product, channel]`, each block some whole rows of them.

    The last tile of a row or column overlaps the one before. `size` is that of the result.
    """

    side: int
    size: tuple[int, int]
    block_rows: int
    dtype: DType

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.shape, self.dtype)


class WinogradInput(Transform):
    """From a padded image to tiles."""


class WinogradOutput(Transform):
    """From tiles of sums, and a bias, to an image.

    In floats it has four more operands, for its guard and the direct sum: the padded image, the
    plain weights as `[3, 3, input, output]`, each input's scale, and `[3, output]` constants. Those
    are the output's scale, how many of the largest inputs to leave out (as a square root), and the
    bias's credit; see `magnitudes`.
    """

    def operand_contiguity(self, position: int) -> Contiguity:
        return Contiguity.DENSE


def lower_winograd(
    p: Product, machine: Machine, multiply: Callable[[Product, Dot], Value]
) -> Value | None:
    """`p` in Winograd's form, if that is faster. `multiply` lowers the matrix products."""
    plain = (p.window, p.strides, p.dilations, p.groups) == ((3, 3), (1, 1), (1, 1), 1)
    if not plain or p.weights.data is None or not is_static(p.shape[1:]):
        return None
    isa, is_real = machine.isa, p.total == FLOAT32
    if not is_real and (p.total, p.x.dtype.itemsize, p.weights.dtype.itemsize) != (INT32, 1, 1):
        return None
    direct, dot = (
        (isa.float_dot(FLOAT32),) * 2 if is_real else (isa.integer_dots[n] for n in (0, -1))
    )
    direct = (isa.bfloat16_dot() if is_real else isa.matrix_dot) or direct
    weights = p.weights.data.astype(np.float32) - p.weight_zero
    sides = [s for s in FILTERS if s <= min(p.shape[1:3]) and (is_real or _is_exact(p, weights, s))]
    costs = {side: _cycles(p, dot, side, machine) for side in sides}
    if not costs or min(costs.values()) > 0.85 * _cycles(p, direct, 0, machine):
        return None
    side = min(costs, key=costs.__getitem__)
    if is_real:
        if not (guard := _guard_constants(weights, p.bias.data if p.bias else None)):
            return None
        filters = _transformed(weights / guard[1][0, :, None, None, None], _float_filter(side))
    else:
        filters = _transformed(weights, FILTERS[side])
    batch, (height, width, outputs) = p.shape[0], static(p.shape[1:])
    rows = _block_rows(p, dot, side, machine)
    tiles = (
        batch,
        math.ceil(height / side / rows),
        rows * math.ceil(width / side),
        (side + 2) ** 2,
    )
    x = p.x if is_real else Recenter(INT16, -p.input_zero)(p.x)
    x = Product(x, p.weights, None, p.shape, p.total, 0, 0, pads=p.pads).padded
    fixed = (dot, (), (), (), 0, side, (height, width), rows)
    spread = WinogradInput((*tiles, x.shape[-1]), *fixed, dot.inputs)(x)
    by_product = (0, 1, 3, 2, 4)
    shape = tuple((*tiles, outputs)[axis] for axis in by_product)
    packed = constant(filters, dot.weights)
    sums = multiply(Product(transpose(spread, by_product), packed, None, shape, p.total, 0, 0), dot)
    operands = [transpose(sums, by_product), p.bias or full((outputs,), 0, p.total)]
    if is_real:
        assert guard
        operands += [x, transpose(p.weights, (1, 2, 3, 0)), *map(constant, guard)]
    return WinogradOutput(p.shape, *fixed, p.total)(*operands)


def _float_filter(side: int) -> Array:
    """The filter transform. Its rows are scaled so that no output weighs a product by over 1."""
    if side == 2:
        return np.asarray(FILTERS[side] / SCALES[side])
    points = np.array([0, NEAR, -NEAR, FAR, -FAR])
    divisors = (points[:, None] - points + np.eye(5)).prod(axis=1)
    scales = np.maximum(np.abs(points) ** 3, 1) / divisors
    finite: Array = np.vander(points, 3, increasing=True) * scales[:, None]
    return np.vstack([finite, [0, 0, 1]])


def _guard_constants(weights: Array, bias: Array | None) -> tuple[Array, Array] | None:
    """`WinogradOutput`'s last two operands. None if the guard would fail on ordinary inputs."""
    outputs, _, _, inputs = weights.shape
    if not (found := weight_magnitudes(weights.reshape(outputs, 9, inputs), bias)):
        return None
    # The guard looks at 2x2 of the pixels in each output's window.
    counts = sliding_window_view(found.negligible.reshape(outputs, 3, 3), (2, 2), (1, 2))
    negligible = counts.sum(axis=(3, 4)).max(axis=(1, 2))
    is_sparse = negligible > _MOST_NEGLIGIBLE * 4 * inputs + UNLUCKY_TERMS
    if (is_sparse & (found.bias_credit < found.mean * inputs / 8)).any():
        return None
    scales = np.where(found.typical > 0, found.typical, 1)
    constants = scales, np.sqrt(negligible + UNLUCKY_TERMS), found.bias_credit / scales
    input_scales = np.pad(found.input_scales, (0, -inputs % _WIDEST_VECTOR))
    return input_scales, np.array(np.minimum(constants, 1e30), FLOAT32)


def _transformed(weights: Array, filter_matrix: Array) -> Array:
    """`[product, output, input]`. float32 holds the integers here exactly."""
    outputs, _, _, inputs = weights.shape
    taps = weights.transpose(1, 2, 0, 3).reshape(9, -1)
    matrix = np.kron(filter_matrix, filter_matrix).astype(np.float32)
    return (matrix @ taps).reshape(-1, outputs, inputs)


def _is_exact(p: Product, weights: Array, side: int) -> bool:
    """Whether the tiles fit 16 bits, and the sums survive the power of two in their scale."""
    largest = max(map(abs, span(p.x, p.input_zero)))
    gain = np.abs(FILTERS[side]).sum(axis=1).max() ** 2
    fits = max(largest * _GAINS[side], gain * np.abs(weights).max()) < 2**15
    scale = SCALES[side] ** 2
    return bool(
        fits
        and largest * np.abs(weights).sum((1, 2, 3), np.float64).max() * (scale & -scale) < 2**31
    )


def _weight_bytes(p: Product, dot: Dot, products: int) -> int:
    return products * int(p.weights.shape[0] * p.weights.shape[-1]) * dot.weights.itemsize


def _block_rows(p: Product, dot: Dot, side: int, machine: Machine) -> int:
    """Few enough rows of tiles to stay in the cache, and enough to repay reading the weights."""
    height, width, outputs = static(p.shape[1:])
    rows, across, products = math.ceil(height / side), math.ceil(width / side), (side + 2) ** 2
    tile_bytes = products * (int(p.x.shape[-1]) * dot.inputs.itemsize + outputs * 4)
    cached = _weight_bytes(p, dot, products) <= machine.caches.level2 // 2
    wanted = max(machine.caches.level2 // 2 // tile_bytes, 12 if cached else 48)
    if cached and machine.threads > 1:
        # A block is then also what one thread takes through all three steps.
        wanted = min(wanted, max(rows * across // machine.threads, 8))
    if rows * across < 2 * wanted:
        return rows
    least = math.ceil(wanted / across * 0.6)
    return min(range(least, 2 * least + 1), key=lambda n: math.ceil(rows / n) * (n + 0.1))


def _cycles(p: Product, dot: Dot, side: int, machine: Machine) -> float:
    """With a `side` of 0, those of the direct form."""
    height, width, outputs = static(p.shape[1:])
    inputs, lanes = int(p.x.shape[-1]), machine.isa.lanes(dot.accumulator)
    products = (side + 2) ** 2 if side else 9
    tiles = (
        typical_size(p.shape[0]) * math.ceil(height / (side or 1)) * math.ceil(width / (side or 1))
    )
    vectors = math.ceil(outputs / lanes)
    arithmetic = tiles * products * math.ceil(inputs / dot.depth) * vectors * dot.cycles
    weight_bytes = _weight_bytes(p, dot, products)
    streaming = weight_bytes / _BANDWIDTH * (1 if weight_bytes > machine.caches.level2 else 0.25)
    moved = math.ceil(inputs / machine.isa.lanes(dot.inputs)) + 1.5 * vectors
    transforms = tiles * products * moved * 2.5 + 1000 if side else 0
    return max(arithmetic, streaming) + min(arithmetic, streaming) / 4 + transforms
