"""The two transforms of a Winograd convolution. Each works on a vector of channels at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ulna.backends.codegen.indices import Position, unflatten
from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.irbuilder.function import Variable
from ulna.backends.cpu.irbuilder.memory import stack_memory
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.backends.cpu.kernel import Job, Kernel, units
from ulna.backends.cpu.kernels.epilogue import finish_tile
from ulna.backends.cpu.kernels.evaluator import VectorEvaluator, operations
from ulna.backends.cpu.kernels.sweep import LoopNest, VectorIndex
from ulna.backends.cpu.kernels.winograd_guard import TileGuard, sum_of_squares
from ulna.backends.cpu.lowering.winograd import FAR, NEAR, SCALES, Transform
from ulna.backends.cpu.machine import Machine
from ulna.ir import dims
from ulna.ir.dims import Dim, Shape, product
from ulna.ir.nodes import Node
from ulna.ir.types import INT32, UINT32


def _spread(d: Sequence[Vector]) -> list[Vector]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    if not d[0].is_float:
        a, b, c, e = d[2].fma(-4, d[4]), d[1].fma(-4, d[3]), d[4] - d[2], d[3] - d[1]
        first, last = (d[0] - d[2]).fma(4, c), e.fma(-4, d[5] - d[3])
        return [first, a + b, a - b, e.fma(2, c), e.fma(-2, c), last]
    first, last = (
        d[n].fma((NEAR * FAR) ** 2, d[n + 2].fma(-(NEAR**2) - FAR**2, d[n + 4])) for n in (0, 1)
    )
    middle = []
    for point, other in ((NEAR, FAR), (FAR, NEAR)):
        even, odd = (d[n].fma(-(other**2), d[n + 2]) for n in (2, 1))
        middle += [odd.fma(point, even), odd.fma(-point, even)]
    return [first, *middle, last]


def _gather(m: Sequence[Vector]) -> list[Vector]:
    total, difference = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + total, difference - m[3]]
    far_total, far_difference = m[3] + m[4], m[3] - m[4]
    if not m[0].is_float:
        return [
            m[0] + total + far_total,
            far_difference.fma(2, difference),
            far_total.fma(4, total),
            m[5].fma(4, far_difference.fma(8, difference)),
        ]
    return [
        far_total.fma(FAR**-3, m[0] + total),
        far_difference.fma(FAR**-2, difference * NEAR),
        far_total.fma(FAR**-1, total * NEAR**2),
        difference.fma(NEAR**3, far_difference + m[5]),
    ]


def _unscaled(x: Vector, side: int) -> Vector:
    """Integers carry the filters' scale. Its odd part has an inverse modulo 2^32."""
    scale = SCALES[side] ** 2
    even = scale & -scale
    if scale > even:
        x = (x.bits_as(UINT32) * pow(scale // even, -1, 2**32)).bits_as(INT32)
    return x >> even.bit_length() - 1


class _Tile(NamedTuple):
    number: Position
    top: Dim
    left: Dim
    # How many of its rows the tiles above it have given already.
    covered: Dim


def _space(op: Transform, by_rows: bool) -> Shape:
    blocks = math.ceil(op.size[0] / op.side / op.block_rows)
    return (op.shape[0], blocks, 1 if by_rows else op.block_rows)


def _tiles(k: Kernel, op: Transform, by_rows: bool, begin: Dim, end: Dim) -> Iterator[_Tile]:
    (height, width), side, space = op.size, op.side, _space(op, by_rows)
    across = math.ceil(width / side)
    for unit in units(k, begin, end, product(space)):
        image, block, first = unflatten(unit, space)
        for more in k.loop(op.block_rows if by_rows else 1):
            row = (block * op.block_rows + first + more) * side
            top = dims.minimum(row, height - side)
            for column in k.loop(across):
                number = (image, block, (first + more) * across + column)
                yield _Tile(number, top, dims.minimum(column * side, width - side), row - top)


def input_job(fusion: Fusion, node: Node, op: Transform, machine: Machine, by_rows: bool) -> Job:
    x, span = fusion.views[node.inputs[0]], op.side + 2
    channels = LoopNest(op.shape[-1:], 0, machine.isa.lanes(op.dtype))

    def generate(k: Kernel, begin: Dim, end: Dim) -> None:
        for tile in _tiles(k, op, by_rows, begin, end):
            for elements in channels.row(k, ()):

                def load(
                    y: int, column: int, tile: _Tile = tile, elements: VectorIndex = elements
                ) -> Vector:
                    index = (tile.number[0], tile.top + y, tile.left + column, *elements.index)
                    return k.reading(x).load(x.offset(index))

                columns = [_spread([load(y, n) for y in range(span)]) for n in range(span)]
                for y, row in enumerate(zip(*columns, strict=True)):
                    for n, value in enumerate(_spread(row)):
                        at = VectorIndex(
                            (*tile.number, y * span + n, *elements.index), elements.lanes
                        )
                        VectorEvaluator(k, fusion, at, value).store()

    cycles = product(op.shape) * 3 // channels.width
    return Job("Winograd input", fusion.layers, product(_space(op, by_rows)), cycles, generate)


def _along_row(first: Position, channels: VectorIndex, column: Dim) -> VectorIndex:
    return VectorIndex((*first[:2], first[2] + column, *channels.index), channels.lanes)


def output_job(fusion: Fusion, node: Node, op: Transform, machine: Machine, by_rows: bool) -> Job:
    sums, bias, *guarding = (fusion.views[value] for value in node.inputs)
    span = op.side + 2
    lanes = 2 * machine.isa.lanes(op.dtype)

    def generate(k: Kernel, begin: Dim, end: Dim) -> None:
        halfway = stack_memory(k, op.dtype, op.side * span * lanes)
        for tile in _tiles(k, op, by_rows, begin, end):
            corner = (tile.number[0], tile.top, tile.left)
            guard = TileGuard(k, guarding, corner, op.side) if guarding else None
            for elements in LoopNest(op.shape[-1:], 0, lanes).row(k, ()):
                energy = Variable(k.constant(0, op.dtype, elements.lanes))
                for place in k.loop(span):
                    at = [(*tile.number, y * span + place, *elements.index) for y in range(span)]
                    products = [k.reading(sums).load(sums.offset(index)) for index in at]
                    for y, value in enumerate(_gather(products)):
                        halfway.put((y * span + place) * lanes, value)
                    if guard:
                        energy.set(energy.get() + sum_of_squares(products))
                start = k.reading(bias).load(bias.offset(elements.index))
                fails = guard and guard.fails(energy.get(), *elements.index)
                # Two tiles round differently, so a row that they share is left to the first.
                for down in k.between(dims.minimum(tile.covered, op.side), op.side, op.side):
                    row = [
                        halfway.vector((down * span + n) * lanes, elements.lanes)
                        for n in range(span)
                    ]
                    if guard and fails:
                        totals = guard.finish_row(_gather(row), start, fails, down, *elements.index)
                    else:
                        totals = (_unscaled(value, op.side) + start for value in _gather(row))
                    first = (tile.number[0], tile.top + down, tile.left)
                    finish_tile(k, fusion, op.side, totals, partial(_along_row, first, elements))

    cycles = product(op.shape) * (12 + operations(fusion)) // lanes
    return Job("Winograd output", fusion.layers, product(_space(op, by_rows)), cycles, generate)
