"""A product in Winograd's paired form. Rows are scaled as they are packed.

After a row's last step is one with its term for each pair, and the scale that its results need.
The tile ends with how many rows failed the guard and must be summed plainly, and their numbers.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

from ulna.backends.codegen.indices import Position, flatten
from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.irbuilder.function import Variable
from ulna.backends.cpu.irbuilder.memory import Pointer, stack_memory
from ulna.backends.cpu.irbuilder.vector import Vector, concat, fold_lanes
from ulna.backends.cpu.kernel import Kernel
from ulna.backends.cpu.kernels.contraction.packed import PackedContraction
from ulna.backends.cpu.kernels.contraction.plain import Sums, Tap, blocked_sums
from ulna.backends.cpu.kernels.contraction.tiling import Pixels
from ulna.backends.cpu.kernels.evaluator import nested
from ulna.backends.cpu.lowering.paired import CLIP, DEPTH, VECTORS
from ulna.backends.cpu.machine import Machine
from ulna.ir.dims import Dim, ceil_div, minimum, product
from ulna.ir.types import BOOL, FLOAT32, INT32, INT64

# A float's exponent, and the lowest bit of it.
_EXPONENT, _DOUBLING = 0xFF << 23, 1 << 23
# So many failed rows are summed together, which hides the multiplier's latency.
_PLAIN_ROWS = 4
# A row that is summed plainly is left unscaled, unless its products might overflow.
_HUGE_SUM, _HUGE_FACTOR = 2.0**80, 2.0**-40


class PairedContraction(PackedContraction):
    needs_all_registers = True

    def __init__(self, fusion: Fusion, machine: Machine, by_rows: bool) -> None:
        assert fusion.anchor
        self.steps = int(product(fusion.anchor.inputs[1].shape[-4:-2])) // DEPTH
        super().__init__(fusion, machine, by_rows, self.steps + 2, DEPTH)
        self.end = self.steps * self.stride

    def by_panels(self) -> bool:
        return True

    def least_block(self) -> int:
        # Each thread scales every block that it works on.
        return max(40 // self.machine.threads, 10)

    def pack(self, k: Kernel, pixel: Pixels, tile: Pointer) -> None:
        listed, failures = (tile + self.end + self.stride).as_type(INT32), Variable(k.constant(0))
        for row in k.loop(self.rows):
            failed = self._scale(k, pixel(row), tile + row * DEPTH)
            listed.put(1 + k.index(failures.get()), k.integer(row).to(INT32))
            failures.set(failures.get() + failed.to(INT64))
        listed.put(0, failures.get().to(INT32))

    def _pieces(self, k: Kernel, pixel: Position) -> Iterator[tuple[Dim, int, Vector]]:
        """A pixel's inputs times their own scales: the first step, how many, and a full vector."""
        run, width = int(self.op.run), 4 * self.lanes
        for tap in nested(k, self.taps):
            x, start = (
                k.reading(self.x) + self.input_offset(pixel, tap),
                flatten(tap, self.taps) * run,
            )
            whole = ((n * width, width) for n in k.loop(run // width))
            for at, lanes in chain(
                whole, [(run - run % width, run % width)] if run % width else []
            ):
                inputs = x.vector(at, lanes) * k.reading(self.others[0]).vector(start + at, lanes)
                zeros = [k.constant(0, FLOAT32, width - lanes)] if lanes < width else []
                yield (start + at) // DEPTH, lanes // DEPTH, concat([inputs, *zeros])

    def _scale(self, k: Kernel, pixel: Position, row: Pointer) -> Vector:
        """Bring a row's mean magnitude to between a half and one, and sum its terms.

        A row that fails the guard is packed again, for the plain sum. Gives whether it failed.
        """
        zeros = k.constant(0, FLOAT32, 4 * self.lanes)
        sizes = Variable(zeros)
        for _, _, inputs in self._pieces(k, pixel):
            sizes.set(sizes.get() + inputs.apply("fabs"))
        total = fold_lanes(sizes.get(), Vector.__add__)
        exponent = (total * (1 / (self.steps * DEPTH))).bits_as(INT32) & _EXPONENT
        exponent = exponent.at_most(_EXPONENT - 3 * _DOUBLING) + _DOUBLING
        factor = Variable((_EXPONENT - _DOUBLING - exponent).bits_as(FLOAT32))
        is_plain = Variable(k.constant(False, BOOL))
        with k.repeat() as again:
            terms, clipped = Variable(zeros), Variable(zeros)
            for first, count, inputs in self._pieces(k, pixel):
                scaled = inputs * factor.get()
                for n, step in enumerate(scaled.split(DEPTH)[:count]):
                    row.put((first + n) * self.stride, step)
                terms.set(
                    scaled.fma(scaled.shuffle(n ^ 1 for n in range(zeros.lanes)), terms.get())
                )
                clipped.set(clipped.get() + scaled.apply("fabs").at_most(CLIP))
            # A scale of zero makes the results of a row of zeros exactly their biases.
            scale = (1 / factor.get()).where(total.differs(0), 0)
            pairs = fold_lanes(terms.get(), Vector.__add__, DEPTH).shuffle((0, 2))
            row.put(self.end, concat([pairs, scale, scale]))
            passes = self._passes(k, clipped.get(), terms.get(), scale) & (total < _HUGE_SUM)
            again.append(~(passes | total.equals(0) | is_plain.get()))
            is_plain.set(is_plain.get() | again[0])
            factor.set(total.like(1).where(total < _HUGE_SUM, _HUGE_FACTOR))
        return is_plain.get()

    def _passes(self, k: Kernel, clipped: Vector, terms: Vector, scale: Vector) -> Vector:
        """Whether a row's own terms outweigh the rounding of the paired sums. False for NaN."""
        slope, least, uneven_terms, room = (k.reading(self.others[3]).vector(n) for n in range(4))
        # Each lane has both terms of a pair twice over. Their sizes bound the partial sums.
        size = fold_lanes(fold_lanes(terms, Vector.__add__, 64).apply("fabs"), Vector.__add__) / 4
        is_dense = fold_lanes(clipped, Vector.__add__) > size.fma(slope, least)
        return is_dense & (scale * (size + uneven_terms) < room)

    def accumulate(self, k: Kernel, sums: Sums, tap: Tap) -> None:
        listed = (tap.inputs[0] + self.end + self.stride).as_type(INT32)
        failures = listed.vector(0)
        with k.when(failures < self.rows):
            self._sum_in_pairs(k, sums, tap)
        with k.when(failures > 0):
            self._sum_plainly(k, sums, tap, listed + 1, k.index(failures, low=1))
        scales, bias = (k.reading(p) + p.offset((tap.panel, 0)) for p in self.others[1:3])
        for row, x in zip(sums, tap.inputs, strict=True):
            for v, total in enumerate(row):
                scale, start = (p.vector(v * self.lanes, self.lanes) for p in (scales, bias))
                total.set(total.get().fma(scale * x.vector(self.end + VECTORS), start))

    def _sum_in_pairs(self, k: Kernel, sums: Sums, tap: Tap) -> None:
        unroll = 1 if self.steps % 2 else 2
        blocked = blocked_sums(k, sums, self.steps * (DEPTH - 1))
        for turn in blocked.loop(self.steps // unroll, unroll * (DEPTH - 1)):
            self.fetch_ahead(tap, turn, unroll * DEPTH)
            for n in range(unroll):
                self._step(sums, tap, turn * unroll + n)
        blocked.finish()
        for row, x in zip(sums, tap.inputs, strict=True):
            for pair, total in enumerate(row):
                total.set(total.get() - x.vector(self.end + pair))

    def _sum_plainly(self, k: Kernel, sums: Sums, tap: Tap, rows: Pointer, count: Dim) -> None:
        """Replace the sums of the `count` listed `rows`. No row's bits depend on its neighbours."""
        totals, lanes, vectors = [t for row in sums for t in row], self.lanes, range(len(sums[0]))
        tile = stack_memory(k, FLOAT32, len(totals) * lanes)
        for n, total in enumerate(totals):
            tile.put(n * lanes, total.get())
        for group in k.loop(ceil_div(count, _PLAIN_ROWS)):
            places = (minimum(group * _PLAIN_ROWS + n, count - 1) for n in range(_PLAIN_ROWS))
            numbers = [k.index(rows.vector(place), self.rows) for place in places]
            inputs = [(tap.inputs[0] + number * DEPTH).for_stepping() for number in numbers]
            plain = [[Variable(k.constant(0, FLOAT32, lanes)) for _ in vectors] for _ in inputs]
            blocked = blocked_sums(k, plain, self.steps * DEPTH)
            for step in blocked.loop(self.steps, DEPTH):
                for n in range(DEPTH):
                    weights = [self._weights(tap, step, n, v) for v in vectors]
                    for row, x in zip(plain, inputs, strict=True):
                        factor = x.vector(step * self.stride + n)
                        for total, column in zip(row, weights, strict=True):
                            total.set(column.fma(factor, total.get()))
            blocked.finish()
            for number, row in zip(numbers, plain, strict=True):
                tile.put(number * len(row) * lanes, concat([total.get() for total in row]))
        for n, total in enumerate(totals):
            total.set(tile.vector(n * lanes, lanes))

    def _step(self, sums: Sums, tap: Tap, step: Dim) -> None:
        """Only in this order do sixteen registers hold it all."""
        pinned, vectors = self.isa.pinned, range(len(sums[0]))
        for pair in range(VECTORS):
            w0, w1 = ([self._weights(tap, step, 2 * pair + n, v) for v in vectors] for n in (0, 1))
            for row, x in zip(sums, tap.inputs, strict=True):
                inputs = x.for_rereading() + (step * self.stride + 2 * pair)
                x0, x1 = (inputs.vector(n).splat(self.lanes) for n in (0, 1))
                for v in (v for v in vectors if v != pair):
                    row[v].set(pinned(x1.fma(w1[v], x0.fma(w0[v], row[v].get()))))
                if pair in vectors:
                    a, b = pinned(pinned(x0) + w1[pair]), pinned(pinned(x1) + w0[pair])
                    row[pair].set(pinned(a.fma(b, pinned(row[pair].get()))))

    def _weights(self, tap: Tap, step: Dim, number: Dim, vector: int) -> Vector:
        first = (step * DEPTH + number) * self.op.panel + vector * self.lanes
        return tap.weights.vector(first, self.lanes)
