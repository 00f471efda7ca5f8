"""Winograd's inner product, for large float GEMMs on cores with separate float adders.

It trades a multiplication for two additions (Winograd, 1968):

    x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1

The last two terms are summed once for each row and once for each column. Half of all pairs are
computed this way, which keeps both kinds of unit busy. It is accurate only if inputs and weights
are of one size (Brent, 1970), so both are scaled by powers of two: the weights at load time, and
each row as it is packed. A row that `inner_product_guard` rejects is summed directly.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np

from ulna.backends.codegen.indices import Position, flatten
from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.cores import Core
from ulna.backends.cpu.gemm import inner_product_guard as guard
from ulna.backends.cpu.gemm.algorithm import PanelAlgorithm
from ulna.backends.cpu.gemm.kernel import RowIndices, Sums, Tap, blocked_sums
from ulna.backends.cpu.gemm.magnitudes import inverse, power_of_two, weight_magnitudes
from ulna.backends.cpu.gemm.packed_inputs import PackedInputsKernel
from ulna.backends.cpu.gemm.panels import in_panels
from ulna.backends.cpu.gemm.problem import GemmProblem, constant_data
from ulna.backends.cpu.gemm.schedule import GemmSchedule, PackedGemm
from ulna.backends.cpu.gemm.tile_cost import direct_cycles
from ulna.backends.cpu.irbuilder.function import Variable
from ulna.backends.cpu.irbuilder.memory import Pointer, stack_memory
from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.irbuilder.vector import Vector, concat, fold_lanes
from ulna.backends.cpu.kernel import Job, Kernel
from ulna.backends.cpu.kernels.iteration import nested
from ulna.backends.cpu.machine import Machine
from ulna.ir.dims import Dim, Expr, ceil_div, minimum, product
from ulna.ir.nodes import Value, constant
from ulna.ir.types import BOOL, FLOAT32, INT32, INT64
from ulna.ops.movement import move_axis, reshape

# A step has two pairs of inputs. Pair `n` uses the identity for vector `n` of the panel.
_DEPTH, _VECTORS = 4, 2
# The bits of a float's exponent, and the lowest of them.
_EXPONENT, _DOUBLING = 0xFF << 23, 1 << 23
# So many rejected rows are summed together, which hides the multiplier's latency.
_DIRECT_ROWS = 4
# A rejected row is left unscaled, unless its products might overflow.
_HUGE_SUM, _HUGE_FACTOR = 2.0**80, 2.0**-40


@dataclass(frozen=True)
class WinogradInnerProduct(PanelAlgorithm):
    """The operator's bias is minus each column's term.

    Its further operands are each input's scale, each column's scale, the layer's own bias, and the
    guard's constants.
    """

    packs_inputs = needs_panels_outer = prefetches_results = True

    @classmethod
    def candidates(cls, problem: GemmProblem, machine: Machine) -> Iterator[Self]:
        isa, core, weights = machine.isa, machine.core, constant_data(problem.weights)
        if not (core.has_separate_adders and isa.has_fma) or isa.bfloat16_dot():
            return
        if problem.accumulator != FLOAT32 or problem.groups > 1 or problem.needs_direct_sum:
            return
        if weights is None or weights.size != problem.columns * problem.depth:
            return
        is_tall = isinstance(problem.rows, Expr) or problem.rows >= core.inner_product_min_rows
        gains = _time_ratio(problem, core) <= core.inner_product_max_ratio
        if is_tall and gains and problem.tap_depth % _DEPTH == 0:
            cycles, latency = core.inner_product_cycles, core.inner_product_latency
            dot = replace(isa.float_dot(FLOAT32), cycles=cycles, latency=latency, temporaries=3)
            yield cls(dot, _VECTORS)

    def cycles(self, problem: GemmProblem, machine: Machine) -> float:
        direct = direct_cycles(problem, machine, machine.isa.float_dot(FLOAT32))
        return _time_ratio(problem, machine.core) * direct

    def min_block_tiles(self, machine: Machine) -> int:
        core = machine.core
        return max(
            core.inner_product_block_tiles // machine.threads, core.inner_product_min_block_tiles
        )

    def unrolling(self, machine: Machine, taps: int, tap_depth: Dim, accumulators: int) -> int:
        return 1 if taps * tap_depth // _DEPTH % 2 else 2

    def lower(self, problem: GemmProblem, machine: Machine) -> Value | None:
        weights = np.ascontiguousarray(constant_data(problem.weights))
        weights = weights.reshape(int(problem.columns), -1)
        bias = problem.bias.data if problem.bias else None
        if not (magnitudes := weight_magnitudes(weights[:, None], bias)):
            return None
        input_scales, column_scales = magnitudes.input_scales.copy(), power_of_two(magnitudes.mean)
        column_scales[magnitudes.mean == 0] = 0
        # Inputs that are all positive would make the rows' terms pile up, so the first input of
        # each pair is negated in every other step.
        input_scales[_DEPTH :: 2 * _DEPTH] *= -1
        input_scales[_DEPTH + 2 :: 2 * _DEPTH] *= -1
        w = np.multiply(weights, inverse(column_scales)[:, None], order="C")
        w *= inverse(input_scales)
        by_pair = [np.einsum("nk,nk->n", w[:, n::_DEPTH], w[:, n + 1 :: _DEPTH]) for n in (0, 2)]
        terms = np.choose(np.arange(len(w)) // machine.isa.lanes(FLOAT32) % _VECTORS, by_pair)
        if (limits := guard.limits(magnitudes, column_scales, terms)) is None:
            return None
        width = self.panel_width(machine.isa)
        by_tap = constant(w.reshape(1, len(w), problem.taps, -1, 1))
        by_column = (constant(-terms), constant(column_scales), problem.bias_or_zeros)
        start, *finish = (in_panels(reshape(x, (1, -1)), 0, width) for x in by_column)
        packed = move_axis(in_panels(by_tap, 0, width), 1, 3)
        return PackedGemm.of(problem, self)(
            problem.padded_input, packed, start, constant(input_scales), *finish, constant(limits)
        )

    def job(self, fusion: Fusion, schedule: GemmSchedule, isa: Isa) -> Job:
        return _InnerProductKernel(fusion, schedule, isa).job()


def _time_ratio(problem: GemmProblem, core: Core) -> float:
    """Its time over the direct GEMM's."""
    packing = core.inner_product_packing / int(problem.columns)
    return (
        core.inner_product_loop_ratio + packing + core.inner_product_finishing / int(problem.depth)
    )


class _InnerProductKernel(PackedInputsKernel):
    """A packed tile has two more steps than the depth needs.

    The first has each row's two terms and the scale that its results need. The second has the
    number of rows that the guard rejected, and then their numbers.
    """

    needs_all_registers = True

    def __init__(self, fusion: Fusion, schedule: GemmSchedule, isa: Isa) -> None:
        assert fusion.anchor
        self.steps = int(product(fusion.anchor.inputs[1].shape[-4:-2])) // _DEPTH
        super().__init__(fusion, schedule, isa, self.steps + 2, _DEPTH)
        self.input_scales, self.column_scales, self.own_bias, self.limits = self.extra_operands
        self.end = self.steps * self.step_stride

    def _rejected(self, tile: Pointer) -> Pointer:
        return (tile + self.end + self.step_stride).as_type(INT32)

    def pack(self, k: Kernel, rows: RowIndices, tile: Pointer) -> None:
        rejected, count = self._rejected(tile), Variable(k.constant(0))
        for row in k.loop(self.tile_rows):
            is_rejected = self._pack_row(k, rows(row), tile + row * _DEPTH)
            rejected.put(1 + k.index(count.get()), k.integer(row).to(INT32))
            count.set(count.get() + is_rejected.to(INT64))
        rejected.put(0, count.get().to(INT32))

    def _scaled_inputs(self, k: Kernel, row: Position) -> Iterator[tuple[Dim, int, Vector]]:
        """Vectors of a row's inputs times their own scales, with their first step and count."""
        op, depth, width = self.op, int(self.op.tap_depth), 4 * self.lanes
        for tap in nested(k, op.taps):
            x = k.reading(self.x) + op.input_offset(self.x, row, tap)
            start, rest = flatten(tap, op.taps) * depth, depth % width
            whole = ((n * width, width) for n in k.loop(depth // width))
            for at, lanes in chain(whole, [(depth - rest, rest)] if rest else []):
                inputs = x.vector(at, lanes) * k.reading(self.input_scales).vector(
                    start + at, lanes
                )
                zeros = [k.constant(0, FLOAT32, width - lanes)] if lanes < width else []
                yield (start + at) // _DEPTH, lanes // _DEPTH, concat([inputs, *zeros])

    def _pack_row(self, k: Kernel, row: Position, packed: Pointer) -> Vector:
        """Scale a row to a mean magnitude of a half to one, store it, and sum its terms.

        If the guard rejects it, it is stored again for the direct sum. Gives whether it was.
        """
        zeros = k.constant(0, FLOAT32, 4 * self.lanes)
        sizes = Variable(zeros)
        for _, _, inputs in self._scaled_inputs(k, row):
            sizes.set(sizes.get() + inputs.apply("fabs"))
        total = fold_lanes(sizes.get(), Vector.__add__)
        exponent = (total * (1 / (self.steps * _DEPTH))).bits_as(INT32) & _EXPONENT
        exponent = exponent.at_most(_EXPONENT - 3 * _DOUBLING) + _DOUBLING
        factor = Variable((_EXPONENT - _DOUBLING - exponent).bits_as(FLOAT32))
        is_rejected = Variable(k.constant(False, BOOL))
        with k.repeat() as again:
            terms, clipped = Variable(zeros), Variable(zeros)
            for first, count, inputs in self._scaled_inputs(k, row):
                scaled = inputs * factor.get()
                for n, step in enumerate(scaled.split(_DEPTH)[:count]):
                    packed.put((first + n) * self.step_stride, step)
                partners = scaled.shuffle(n ^ 1 for n in range(zeros.lanes))
                terms.set(scaled.fma(partners, terms.get()))
                clipped.set(clipped.get() + guard.clipped(scaled))
            # A scale of zero makes the results of a row of zeros exactly their biases.
            scale = (1 / factor.get()).where(total.differs(0), 0)
            pairs = fold_lanes(terms.get(), Vector.__add__, _DEPTH).shuffle((0, 2))
            packed.put(self.end, concat([pairs, scale, scale]))
            passes = guard.passes(k.reading(self.limits), clipped.get(), terms.get(), scale)
            again.append(~(passes & (total < _HUGE_SUM) | total.equals(0) | is_rejected.get()))
            is_rejected.set(is_rejected.get() | again[0])
            factor.set(total.like(1).where(total < _HUGE_SUM, _HUGE_FACTOR))
        return is_rejected.get()

    def accumulate(self, k: Kernel, sums: Sums, tap: Tap) -> None:
        rejected = self._rejected(tap.inputs[0])
        count = rejected.vector(0)
        with k.when(count < len(sums)):
            self._sum_in_pairs(k, sums, tap)
        with k.when(count > 0):
            self._sum_directly(k, sums, tap, rejected + 1, k.index(count, low=1))
        views = (self.column_scales, self.own_bias)
        scales, bias = (k.reading(view) + view.offset((tap.panel, 0)) for view in views)
        for row, x in zip(sums, tap.inputs, strict=True):
            for v, total in enumerate(row):
                scale, start = (each.vector(v * self.lanes, self.lanes) for each in (scales, bias))
                total.set(total.get().fma(scale * x.vector(self.end + _VECTORS), start))

    def _sum_in_pairs(self, k: Kernel, sums: Sums, tap: Tap) -> None:
        # A step adds to each accumulator three times.
        blocked = blocked_sums(k, sums, 3 * self.steps)
        for turn in blocked.loop(self.steps // tap.unroll, 3 * tap.unroll):
            self.prefetch(tap, turn, tap.unroll * _DEPTH)
            for n in range(tap.unroll):
                self._step(sums, tap, turn * tap.unroll + n)
        blocked.finish()
        for row, x in zip(sums, tap.inputs, strict=True):
            for pair, total in enumerate(row):
                total.set(total.get() - x.vector(self.end + pair))

    def _step(self, sums: Sums, tap: Tap, step: Dim) -> None:
        """Sixteen registers suffice only in this order, so it is pinned."""
        pinned, vectors = self.isa.pinned, range(len(sums[0]))
        for pair in range(_VECTORS):
            w0, w1 = ([self._weights(tap, step, 2 * pair + n, v) for v in vectors] for n in (0, 1))
            for row, x in zip(sums, tap.inputs, strict=True):
                inputs = x.for_rereading() + (step * self.step_stride + 2 * pair)
                x0, x1 = (inputs.vector(n).splat(self.lanes) for n in (0, 1))
                for v in (v for v in vectors if v != pair):
                    row[v].set(pinned(x1.fma(w1[v], x0.fma(w0[v], row[v].get()))))
                if pair in vectors:
                    a, b = pinned(pinned(x0) + w1[pair]), pinned(pinned(x1) + w0[pair])
                    row[pair].set(pinned(a.fma(b, pinned(row[pair].get()))))

    def _sum_directly(self, k: Kernel, sums: Sums, tap: Tap, rows: Pointer, count: Dim) -> None:
        """Replace the sums of the `count` listed `rows`. No row's bits depend on its neighbours."""
        totals, lanes, vectors = [t for row in sums for t in row], self.lanes, range(len(sums[0]))
        tile = stack_memory(k, FLOAT32, len(totals) * lanes)
        for n, total in enumerate(totals):
            tile.put(n * lanes, total.get())
        for group in k.loop(ceil_div(count, _DIRECT_ROWS)):
            listed = (minimum(group * _DIRECT_ROWS + n, count - 1) for n in range(_DIRECT_ROWS))
            numbers = [k.index(rows.vector(at), len(sums)) for at in listed]
            inputs = [(tap.inputs[0] + number * _DEPTH).for_stepping() for number in numbers]
            direct = [[Variable(k.constant(0, FLOAT32, lanes)) for _ in vectors] for _ in inputs]
            blocked = blocked_sums(k, direct, self.steps * _DEPTH)
            for step in blocked.loop(self.steps, _DEPTH):
                for n in range(_DEPTH):
                    weights = [self._weights(tap, step, n, v) for v in vectors]
                    for row, x in zip(direct, inputs, strict=True):
                        factor = x.vector(step * self.step_stride + n)
                        for total, column in zip(row, weights, strict=True):
                            total.set(column.fma(factor, total.get()))
            blocked.finish()
            for number, row in zip(numbers, direct, strict=True):
                tile.put(number * len(row) * lanes, concat([total.get() for total in row]))
        for n, total in enumerate(totals):
            total.set(tile.vector(n * lanes, lanes))

    def _weights(self, tap: Tap, step: Dim, number: Dim, vector: int) -> Vector:
        first = (step * _DEPTH + number) * self.panel_width + vector * self.lanes
        return tap.weights.vector(first, self.lanes)
