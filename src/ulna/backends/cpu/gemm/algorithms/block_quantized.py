"""Products whose weights stay as 4-bit or 8-bit codes in blocks, and become floats in registers.

A product of one row, which waits for memory, then reads about a sixth of the bytes of floats. For
many rows, each panel is first decoded into scratch memory, and then multiplied as plain floats.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ulna.backends.codegen.buffers import Buffer
from ulna.backends.codegen.indices import Position
from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.gemm.algorithm import PanelAlgorithm
from ulna.backends.cpu.gemm.kernel import GemmKernel, Sums, Tap, blocked_sums
from ulna.backends.cpu.gemm.panels import in_panels
from ulna.backends.cpu.gemm.problem import BlockGemmProblem
from ulna.backends.cpu.gemm.schedule import GemmSchedule, PackedGemm
from ulna.backends.cpu.irbuilder.function import Variable
from ulna.backends.cpu.irbuilder.memory import Pointer
from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.backends.cpu.kernel import Job, Kernel
from ulna.backends.cpu.machine import Machine
from ulna.ir.dims import Dim, static
from ulna.ir.nodes import Node, Value, constant
from ulna.ir.types import FLOAT32, INT8, INT32, UINT8, UINT16, UINT32, Array, TensorType
from ulna.ops.blocks import BlockProduct
from ulna.ops.movement import concat, move_axis, reshape

# A code counts for this much until its block is scaled, so that no block's sum can overflow.
_CODE_UNIT = 2.0**-18
# Longer blocks are split, so that the error of their sums stays small.
_MAX_BLOCK = 512


def can_keep_codes(node: Node) -> bool:
    """Whether this algorithm takes a `BlockProduct`. If not, the weights are decoded at load."""
    assert isinstance(node.op, BlockProduct)
    x, codes, scales, zeros = node.inputs[:4]
    if any(value.data is None for value in (codes, scales, zeros)) or x.type.size == 0:
        return False
    (columns, depth), block = static(codes.shape), node.op.block
    is_regular = block % 8 == 0 and depth % block == 0
    has_scales = scales.shape == (columns, depth // block) and zeros.shape in ((), scales.shape)
    return is_regular and has_scales and columns > 0 and x.rank > 1 and codes.dtype in (INT8, UINT8)


@dataclass(frozen=True)
class BlockQuantized(PanelAlgorithm):
    """A step of the packed weights has a 32-bit word of codes for each column.

    A fourth operand, `[panel, block, 2, column]`, has the scales divided by `_CODE_UNIT`, and the
    zero points times `-_CODE_UNIT`.
    """

    bits: int
    block: int

    problem_type = BlockGemmProblem
    needs_panels_outer = True

    @classmethod
    def candidates(cls, problem: BlockGemmProblem, machine: Machine) -> Iterator[Self]:
        bits = 4 if int(np.max(np.asarray(problem.weights.data))) - _least_code(problem) < 16 else 8
        block = max(n for n in range(8, _MAX_BLOCK + 1, 8) if problem.block % n == 0)
        dot = machine.isa.float_dot(FLOAT32)
        if isinstance(problem.rows, int) and problem.rows <= machine.core.max_tile_rows:
            dot = replace(dot, temporaries=3)  # A single tile decodes in registers.
        return cls.each_width(problem, machine, dot, bits, block)

    def unrolling(self, machine: Machine, taps: int, tap_depth: Dim, accumulators: int) -> int:
        """A small tile deals a word's codes out to so many sets of accumulators."""
        return min(max(machine.core.independent_sums // accumulators, 1), 32 // self.bits)

    def lower(self, problem: BlockGemmProblem, machine: Machine) -> Value:
        width, least = self.panel_width(machine.isa), _least_code(problem)
        codes, scales, zeros = (
            np.asarray(value.data) for value in (problem.weights, problem.scales, problem.zeros)
        )
        offsets = np.broadcast_to((least - zeros.astype(FLOAT32)) * _CODE_UNIT, scales.shape)
        factors = (scales.astype(FLOAT32) / _CODE_UNIT, offsets)

        def packed(by_column: Array) -> Value:
            return move_axis(in_panels(constant(by_column[None, :, :, None]), 0, width), 1, -1)

        words = packed(_in_words(codes - least, self.bits))
        return PackedGemm.of(problem, self)(
            problem.x,
            reshape(words, (words.shape[0], 1, -1, width, 1)),
            in_panels(problem.bias_or_zeros[None], 0, width),
            concat([packed(each.repeat(problem.block // self.block, 1)) for each in factors], 2),
        )

    def job(self, fusion: Fusion, schedule: GemmSchedule, isa: Isa) -> Job:
        return _BlockKernel(self, fusion, schedule, isa).job()


def _least_code(problem: BlockGemmProblem) -> int:
    """What is subtracted to make the codes unsigned. It must not round a float zero point."""
    least = int(np.min(np.asarray(problem.weights.data)))
    return min(least, 0) if problem.zeros.dtype.kind == "f" else least


def _in_words(codes: Array, bits: int) -> Array:
    codes = np.ascontiguousarray(codes).view(UINT8)
    if bits == 4:
        pairs = codes.view(UINT16)
        codes = (pairs >> 4 | pairs).astype(UINT8)
    return codes.view(UINT32)


class _BlockKernel(GemmKernel):
    needs_all_registers = blocks_own_sums = True

    def __init__(
        self, algorithm: BlockQuantized, fusion: Fusion, schedule: GemmSchedule, isa: Isa
    ) -> None:
        super().__init__(fusion, schedule, isa)
        self.bits, self.block = algorithm.bits, algorithm.block
        layout = TensorType((1, self.op.tap_depth * self.panel_width), FLOAT32)
        self._decoded = Buffer(layout, ring=1).view

    @property
    def _decodes_panels(self) -> bool:
        return self.tile_rows > 1 and self.tiles != 1

    def _one_panel(self, k: Kernel, position: Position, items_done: Dim) -> None:
        if self._decodes_panels:
            self._decode_panel(k, position[-1])
        super()._one_panel(k, position, items_done)

    def _decode_panel(self, k: Kernel, panel: Dim) -> None:
        (view,), lanes, width = self.extra_operands, self.lanes, self.panel_width
        weights = k.reading(self.weights) + self.weights.offset((panel, 0, 0, 0, 0))
        per_word, starts = 32 // self.bits, range(0, width, lanes)
        for block in k.loop(view.shape[1]):
            factors = k.reading(view) + view.offset((panel, block, 0, 0))
            scales, offsets = ([factors.vector(n + v, lanes) for v in starts] for n in (0, width))
            for word in k.loop(self.block // per_word):
                step = block * (self.block // per_word) + word
                for n in range(per_word):
                    row = k.writing(self._decoded) + (step * per_word + n) * width
                    columns = self._decode(weights, step, n, offsets)
                    for start, column, scale in zip(starts, columns, scales, strict=True):
                        row.put(start, column * scale)

    def accumulate(self, k: Kernel, sums: Sums, tap: Tap) -> None:
        if self._decodes_panels:
            blocked = blocked_sums(k, sums, self.op.tap_depth)
            floats = k.writing(self._decoded).for_stepping()
            plain = tap._replace(weights=floats, unroll=4, prefetched=None, blocked=blocked)
            super().accumulate(k, sums, plain)
            blocked.finish()
        else:
            self._accumulate_codes(k, sums, tap)

    def _accumulate_codes(self, k: Kernel, sums: Sums, tap: Tap) -> None:
        (view,), lanes, vectors = self.extra_operands, self.lanes, range(len(sums[0]))
        # A block's own roundings add to those of the sum of blocks, so each counts twice.
        blocked = blocked_sums(k, sums, 2 * view.shape[1])
        for block in blocked.loop(view.shape[1], 2):
            factors = k.reading(view) + view.offset((tap.panel, block, 0, 0))
            offsets = [factors.vector(self.panel_width + v * lanes, lanes) for v in vectors]
            products = self._block_products(k, tap, block, offsets)
            for row, own in zip(sums, products, strict=True):
                for v, (total, product) in enumerate(zip(row, own, strict=True)):
                    total.set(product.fma(factors.vector(v * lanes, lanes), total.get()))
        blocked.finish()

    def _block_products(
        self, k: Kernel, tap: Tap, block: Dim, offsets: list[Vector]
    ) -> list[list[Vector]]:
        """One block's unscaled sums, for each row and vector."""
        lanes, vectors, pinned = self.lanes, range(len(offsets)), self.isa.pinned
        per_word = 32 // self.bits
        words, zero = self.block // per_word, k.constant(0, FLOAT32, lanes)
        sets = [[[Variable(zero) for _ in vectors] for _ in tap.inputs] for _ in range(tap.unroll)]
        for word in k.loop(words):
            step = block * words + word
            self.prefetch(tap, step, 1)
            for n in range(per_word):
                columns = self._decode(tap.weights, step, n, offsets)
                for row, x in zip(sets[n % tap.unroll], tap.inputs, strict=True):
                    factor = x.vector(step * per_word + n)
                    for total, column in zip(row, columns, strict=True):
                        total.set(pinned(column.fma(factor, pinned(total.get()))))
        return [
            [sum((own[m][v].get() for own in sets[1:]), sets[0][m][v].get()) for v in vectors]
            for m in range(len(tap.inputs))
        ]

    def _decode(self, panel: Pointer, step: Dim, n: int, offsets: list[Vector]) -> list[Vector]:
        """Code `n` of each word, less its zero point, so that a zero weight keeps out any input."""
        weights = panel.for_rereading() + step * self.panel_width
        words = [weights.vector(v * self.lanes, self.lanes) for v in range(len(offsets))]
        # A code is masked where it lies. The highest would then be negative, so it is shifted.
        shift, is_highest = n * self.bits, (n + 1) * self.bits == 32
        fields = (x >> shift if is_highest else x & 2**self.bits - 1 << shift for x in words)
        unit = _CODE_UNIT if is_highest else _CODE_UNIT / 2**shift
        return [
            field.bits_as(INT32).to(FLOAT32).fma(unit, offset)
            for field, offset in zip(fields, offsets, strict=True)
        ]
