"""3x3 convolution in Winograd's form: a transform, a batch of matrix products, and a transform.

A tile of `side` by `side` outputs takes `(side + 2)^2` products in place of `9 * side^2`. The
matrices are scaled to integers, so on quantized tensors the result is exact.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ulna.backends.codegen.places import Order
from ulna.backends.cpu.isa.base import Dot
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.prepare.product import Product, span
from ulna.backends.cpu.prepare.tiled import Tiled, typical
from ulna.ir.dims import is_static, static
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, INT16, INT32, Array, DType, TensorType
from ulna.ops.movement import full, transpose
from ulna.ops.quantized import Recenter

# What turns three taps into `side + 2`, times `SCALES[side]`. The kernels hold the other two.
FILTERS = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]),
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]]),
}
SCALES = {2: 2, 4: 24}
# The most that the input transform multiplies a number's size by.
_GAINS = {2: 4, 4: 100}
# Bytes of weights that come from memory in a cycle.
_BANDWIDTH = 5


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

    In floats it also takes the padded image and the plain weights, as `[3, 3, input, output]`. The
    transforms spread a NaN or an infinity over a tile, so such results are computed again directly.
    """

    def operand_order(self, position: int) -> Order:
        return Order.DENSE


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
    if not np.isfinite(weights).all():
        return None
    sides = [s for s in FILTERS if s <= min(p.shape[1:3]) and (is_real or _is_exact(p, weights, s))]
    costs = {side: _cycles(p, dot, side, machine) for side in sides}
    if not costs or min(costs.values()) > 0.85 * _cycles(p, direct, 0, machine):
        return None
    side = min(costs, key=costs.__getitem__)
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
    filters = constant(_transformed(weights, side, is_real), dot.weights)
    sums = multiply(
        Product(transpose(spread, by_product), filters, None, shape, p.total, 0, 0), dot
    )
    bias = p.bias or full((outputs,), 0, p.total)
    originals = (x, transpose(p.weights, (1, 2, 3, 0))) if is_real else ()
    return WinogradOutput(p.shape, *fixed, p.total)(transpose(sums, by_product), bias, *originals)


def _transformed(weights: Array, side: int, is_real: bool) -> Array:
    """`[product, output, input]`. float32 holds the integers here exactly."""
    matrix = np.kron(FILTERS[side], FILTERS[side]) / (SCALES[side] ** 2 if is_real else 1)
    outputs, _, _, inputs = weights.shape
    taps = weights.transpose(1, 2, 0, 3).reshape(9, -1)
    return (matrix.astype(np.float32) @ taps).reshape(-1, outputs, inputs)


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
    inputs, lanes = int(p.x.shape[-1]), machine.isa.lanes(dot.total)
    products = (side + 2) ** 2 if side else 9
    tiles = typical(p.shape[0]) * math.ceil(height / (side or 1)) * math.ceil(width / (side or 1))
    vectors = math.ceil(outputs / lanes)
    arithmetic = tiles * products * math.ceil(inputs / dot.depth) * vectors * dot.cycles
    weight_bytes = _weight_bytes(p, dot, products)
    streaming = weight_bytes / _BANDWIDTH * (1 if weight_bytes > machine.caches.level2 else 0.25)
    moved = math.ceil(inputs / machine.isa.lanes(dot.inputs)) + 1.5 * vectors
    transforms = tiles * products * moved * 2.5 + 1000 if side else 0
    return max(arithmetic, streaming) + min(arithmetic, streaming) / 4 + transforms
