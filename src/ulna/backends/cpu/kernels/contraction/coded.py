"""The inner loop of a product whose weights are decoded as they are read."""

from __future__ import annotations

from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.irbuilder.function import Variable
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.backends.cpu.kernel import Kernel
from ulna.backends.cpu.kernels.contraction.plain import Contraction, Sums, Tap, blocked_sums
from ulna.backends.cpu.lowering.coded import CODE_UNIT, CodedContract
from ulna.backends.cpu.machine import Machine
from ulna.ir.dims import Dim
from ulna.ir.types import FLOAT32, INT32

# So many sums keep the multipliers busy while each waits for its last product.
_INDEPENDENT = 8


class CodedContraction(Contraction):
    op: CodedContract
    needs_all_registers = True

    def __init__(self, fusion: Fusion, machine: Machine, by_rows: bool) -> None:
        super().__init__(fusion, machine, by_rows)
        self.terms = 0

    def accumulate(self, k: Kernel, sums: Sums, tap: Tap) -> None:
        (place,), lanes, vectors = self.others, self.lanes, range(len(sums[0]))
        # A block's own roundings add to those of the sum of blocks, so each counts twice.
        blocked = blocked_sums(k, sums, 2 * place.shape[1])
        for block in blocked.loop(place.shape[1], 2):
            factors = k.reading(place) + place.offset((tap.panel, block, 0, 0))
            offsets = [factors.vector(self.op.panel + v * lanes, lanes) for v in vectors]
            products = self._block(k, tap, block, offsets)
            for row, own in zip(sums, products, strict=True):
                for v, (total, product) in enumerate(zip(row, own, strict=True)):
                    total.set(product.fma(factors.vector(v * lanes, lanes), total.get()))
        blocked.finish()

    def _block(self, k: Kernel, tap: Tap, block: Dim, offsets: list[Vector]) -> list[list[Vector]]:
        """The products of one block's codes, for each row and vector.

        Zero points come off before multiplying, so a zero weight keeps out even a huge input.
        """
        op, lanes, vectors = self.op, self.lanes, len(offsets)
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
                # A code is masked where it lies. The highest would be negative, so it is shifted.
                shift, is_highest = n * op.bits, n == each - 1
                fields = (x >> shift if is_highest else x & 2**op.bits - 1 << shift for x in codes)
                unit = CODE_UNIT if is_highest else CODE_UNIT / 2**shift
                columns = [
                    field.bits_as(INT32).to(FLOAT32).fma(unit, offset)
                    for field, offset in zip(fields, offsets, strict=True)
                ]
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
