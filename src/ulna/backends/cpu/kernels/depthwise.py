"""Depthwise convolution: a few neighbouring outputs at a time, which share their loads.

Integers use the dot-product instruction too. Several taps' inputs are interleaved so that each
lane holds one channel of them all, and one interleaving serves every output that covers it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

from ulna.backends.codegen.indices import unflatten
from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.irbuilder.function import Variable
from ulna.backends.cpu.irbuilder.lanes import lane
from ulna.backends.cpu.irbuilder.vector import Vector, concat
from ulna.backends.cpu.kernel import Job, Kernel, units
from ulna.backends.cpu.kernels.epilogue import finish_tile
from ulna.backends.cpu.kernels.evaluator import operations
from ulna.backends.cpu.kernels.sweep import VectorIndex
from ulna.backends.cpu.lowering.tiled import Depthwise, interleaved_order, tap_groups, zip_order
from ulna.backends.cpu.machine import Machine
from ulna.ir import dims
from ulna.ir.dims import Dim, Expr, product
from ulna.ir.types import is_float

Taps = tuple[tuple[Dim, int], ...]


class DepthwiseKernel:
    def __init__(self, fusion: Fusion, machine: Machine) -> None:
        assert fusion.anchor and isinstance(fusion.anchor.op, Depthwise)
        self.fusion, self.op, self.isa = fusion, fusion.anchor.op, machine.isa
        self.x, self.weights, self.bias = (fusion.views[value] for value in fusion.anchor.inputs)
        self.lanes = self.isa.lanes(self.op.dot.accumulator)
        self.groups = tap_groups(self.op.window, self.op.dot.depth)
        # Enough independent sums to hide the latency, and no more than the registers hold.
        self.together = 1 if self.op.dot.depth > 1 else self.isa.registers - 8

    def job(self) -> Job:
        op = self.op
        vectors = product(op.shape) // self.lanes
        cycles = vectors * (len(self.groups) + operations(self.fusion) + 2) * 2 // 3
        name = f"Depthwise {op.window[0]}x{op.window[1]}"
        numbers = op.dot.accumulator.name if is_float(op.dot.accumulator) else "int8"
        rows = product(op.shape[:2])
        return Job(
            name, self.fusion.layers, rows, cycles, self._generate, op.multiply_adds, numbers
        )

    def _generate(self, k: Kernel, begin: Dim, end: Dim) -> None:
        op, channels = self.op, int(self.op.shape[-1])
        for unit in units(k, begin, end, product(op.shape[:2])):
            image, row = unflatten(unit, op.shape[:2])
            for left, count in self._tiles(k):
                for block in k.loop(math.ceil(channels / op.block)):
                    self._tile(k, image, row, left, count, block)

    def _tiles(self, k: Kernel) -> Iterator[tuple[Dim, int]]:
        """Where each tile of a row begins, and how many vectors it has."""
        width, pixels = self.op.shape[2], self.op.pixels
        most = max(1, min(8, 192 // (len(self.groups) * self.op.dot.depth)))
        if self.op.dot.depth == 1:
            most = min(self.together, 14)
        if isinstance(width, Expr):
            yield from ((tile * most, most) for tile in k.loop(width // most))
            yield from ((width // most * most + n, 1) for n in k.loop(width % most))
            return
        counts = range(1, min(most, width // pixels) + 1)
        count = min(counts, key=lambda n: math.ceil(width / (n * pixels)) * (n + 0.8))
        span = count * pixels
        for tile in k.loop(math.ceil(width / span)):
            left = tile * span
            yield (
                k.index(k.integer(left).at_most(width - span), width - span + 1)
                if width % span
                else left,
                count,
            )

    def _tile(self, k: Kernel, image: Dim, row: Dim, left: Dim, count: int, block: Dim) -> None:
        op, dot, lanes = self.op, self.op.dot, self.lanes
        channel = dims.minimum(block * op.block, op.shape[-1] - op.block)
        # A vector's pixels are neighbours if that makes its loads whole; else a tile apart, which
        # lets the next vector share them.
        adjacent = (
            op.block == op.shape[-1] and op.strides[1] == 1 and (dot.depth == 1 or op.pixels > 4)
        )
        advance, spacing = (op.pixels, 1) if adjacent else (1, count)
        filled = np.arange(op.pixels * op.block)
        last_column = (count - 1) * advance * op.strides[1] + (op.window[1] - 1) * op.dilations[1]

        def position(order: np.ndarray, stride: int) -> tuple[Dim, Dim]:
            pixel = lane(tuple((order // op.block * spacing * stride).tolist()))
            return left * stride + pixel, channel + lane(tuple((order % op.block).tolist()))

        first, loaded_channels = position(filled, op.strides[1])

        def load(tap_row: Dim, column: int) -> Vector:
            at = (
                image,
                row * op.strides[0] + tap_row * op.dilations[0],
                first + min(column, last_column),
                loaded_channels,
            )
            loaded = k.reading(self.x).load(self.x.offset(at))
            return loaded.splat(len(filled)).first(lanes * dot.depth).to(dot.inputs)

        @cache
        def inputs(taps: Taps) -> list[Vector]:
            return _interleave([load(*tap) for tap in taps], dot.depth)

        order = np.array(interleaved_order(self.isa, dot))
        kept = (
            np.arange(len(order)) if len(filled) == len(order) else np.argsort(order)[: len(filled)]
        )
        column, channels = position(order[kept], 1)
        outputs = range(0, count * advance, advance)
        batches = (outputs[n : n + self.together] for n in range(0, count, self.together))
        sums = (s for batch in batches for s in self._sums(k, batch, block, inputs))
        finish_tile(
            k,
            self.fusion,
            count,
            (concat(totals).shuffle(kept.tolist()) for totals in sums),
            lambda n: VectorIndex((image, row, column + n * advance, channels), len(kept)),
        )

    def _sums(
        self, k: Kernel, outputs: Sequence[int], block: Dim, inputs: Callable[[Taps], list[Vector]]
    ) -> list[list[Vector]]:
        op, dot, lanes = self.op, self.op.dot, self.lanes
        # Unless registers are plenty, these are loaded again for each output.
        are_held = len(self.groups) * dot.depth <= self.isa.registers - 20
        weights, bias = (k.reading if are_held else k.writing)(self.weights), k.writing(self.bias)
        if self.together == 1 and not are_held:
            weights, bias = weights.for_rereading(), bias.for_rereading()
        weights, bias = (
            weights + self.weights.offset((block, 0, 0, 0)),
            bias + self.bias.offset((block, 0)),
        )
        start = [bias.vector(n * lanes, lanes) for n in range(dot.depth)]
        sums = [[Variable(total) for total in start] for _ in outputs]
        height, width = op.window
        in_loop = dot.depth == 1 and height > 3
        for top in k.loop(height if in_loop else 1):
            for number, group in enumerate(self.groups[:width] if in_loop else self.groups):
                first, size = (top * width + number) * dot.depth, lanes * dot.depth
                factors = [
                    weights.vector((first + n) * size, size).to(dot.weights)
                    for n in range(dot.depth)
                ]
                for output, totals in zip(outputs, sums, strict=True):
                    columns = output * op.strides[1]
                    taps = tuple((top + y, columns + x * op.dilations[1]) for y, x in group)
                    for total, vector, factor in zip(totals, inputs(taps), factors, strict=True):
                        total.set(dot.add(total.get(), vector, factor))
        return [[total.get() for total in totals] for totals in sums]


def _interleave(vectors: list[Vector], depth: int) -> list[Vector]:
    """`depth` vectors in which each run of `depth` elements has one lane of each of `vectors`."""
    if depth == 1:
        return vectors
    dtype = vectors[0].dtype
    vectors = vectors + vectors[-1:] * (depth - len(vectors))

    def zipped(a: Vector, b: Vector) -> list[Vector]:
        return [a.shuffle(zip_order(a.lanes, a.dtype.itemsize, high), b) for high in (False, True)]

    if depth == 2:
        return zipped(*vectors)
    pair = np.dtype(f"i{2 * dtype.itemsize}")
    halves = zip(zipped(*vectors[:2]), zipped(*vectors[2:]), strict=True)
    return [v.bits_as(dtype) for a, b in halves for v in zipped(a.bits_as(pair), b.bits_as(pair))]
