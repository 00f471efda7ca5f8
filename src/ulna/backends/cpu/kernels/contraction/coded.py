"""The inner loop of a product whose weights are decoded as they are read."""

from __future__ import annotations

from functools import partial

from ulna.backends.cpu.kernels.contraction.mending import mend
from ulna.backends.cpu.kernels.contraction.plain import Contraction, Sums, Tap
from ulna.backends.cpu.kernels.kernel import Kernel
from ulna.backends.cpu.prepare.coded import CodedContract
from ulna.backends.cpu.vocabulary.function import Variable
from ulna.backends.cpu.vocabulary.memory import Pointer
from ulna.backends.cpu.vocabulary.vector import Vector
from ulna.ir.dims import Dim
from ulna.ir.types import FLOAT32, INT32, UINT32

# So many sums keep the multipliers busy while each waits for its last product.
_INDEPENDENT = 8


class CodedContraction(Contraction):
    op: CodedContract
    needs_all_registers = True

    def accumulate(self, k: Kernel, sums: Sums, tap: Tap) -> None:
        blocks = self.others[0].shape[1]
        for block in k.loop(blocks):
            factors = self._factors(k, tap, block)
            products = self._block(k, tap, block, len(sums[0]))
            for row, own, x in zip(sums, products, tap.inputs, strict=True):
                inputs = x.vector(self.op.run + block)
                for v, (total, product) in enumerate(zip(row, own, strict=True)):
                    scale, offset = self._scale_and_offset(factors, v)
                    total.set(product.fma(scale, offset.fma(inputs, total.get())))
        witnesses = [x.vector(self.op.run + blocks) for x in tap.inputs]
        weight = partial(self._weight, k, tap)
        mend(k, sums, witnesses, self.op.run, lambda m, n: tap.inputs[m].vector(n), weight)

    def _block(self, k: Kernel, tap: Tap, block: Dim, vectors: int) -> list[list[Vector]]:
        """The products of one block's codes, for each row and vector."""
        op, lanes = self.op, self.lanes
        each = 32 // op.bits
        words = op.block // each
        ways = min(max(_INDEPENDENT // (self.rows * vectors), 1), each)
        zero = k.constant(0, FLOAT32, lanes)
        sums = [[[Variable(zero) for _ in range(vectors)] for _ in tap.inputs] for _ in range(ways)]
        for word in k.loop(words):
            step = block * words + word
            self.fetch_ahead(tap, step, 1)
            for n in range(each):
                codes = [
                    tap.weights.for_rereading().vector(step * op.panel + v * lanes, lanes)
                    for v in range(vectors)
                ]
                shift = n * op.bits
                fields = (
                    x >> shift if n == each - 1 else x & 2**op.bits - 1 << shift for x in codes
                )
                columns = [field.bits_as(INT32).to(FLOAT32) for field in fields]
                for row, x in zip(sums[n % ways], tap.inputs, strict=True):
                    factor = x.vector(step * each + n)
                    for total, column in zip(row, columns, strict=True):
                        total.set(self.isa.pinned(column.fma(factor, self.isa.pinned(total.get()))))
        return [
            [
                sum((way[m][v].get() for way in sums[1:]), sums[0][m][v].get())
                for v in range(vectors)
            ]
            for m in range(self.rows)
        ]

    def _factors(self, k: Kernel, tap: Tap, block: Dim) -> Pointer:
        return k.reading(self.others[0]) + self.others[0].offset((tap.panel, block, 0, 0))

    def _scale_and_offset(self, factors: Pointer, vector: int) -> list[Vector]:
        return [factors.vector(n + vector * self.lanes, self.lanes) for n in (0, self.op.panel)]

    def _weight(self, k: Kernel, tap: Tap, number: Dim, vector: int) -> Vector:
        """A plain weight, times the place value that its input was divided by."""
        op, each = self.op, 32 // self.op.bits
        word = tap.weights.vector(number // each * op.panel + vector * self.lanes, self.lanes)
        shift = k.integer(number % each * op.bits).to(UINT32)
        code: Vector = word >> shift & 2**op.bits - 1
        place = (shift.like(1) << shift).to(FLOAT32).where(shift < 32 - op.bits, 1)
        scale, offset = self._scale_and_offset(self._factors(k, tap, number // op.block), vector)
        return (code.bits_as(INT32).to(FLOAT32) * scale + offset) * place
