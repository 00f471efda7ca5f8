"""Exact 8-bit products that are summed in 16 bits, on x86 CPUs that have no VNNI.

Weights that share one scale for a whole tensor are mostly small. A run of `vpmaddubsw` results can
then be added up in int16, and widened to int32 only at its end, which nearly halves the multiplies.

Whatever the inputs, a run's sums lie in a range of 255 times its weights' magnitudes. If those come
to at most 257, the range fits in int16 once it is centred, so each run starts from an offset that
the bias takes back. The parts of weights that do not fit are left to extra steps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.gemm.algorithm import PanelAlgorithm
from ulna.backends.cpu.gemm.kernel import GemmKernel, Sums, Tap
from ulna.backends.cpu.gemm.maddubs import (
    PAIR_LIMIT,
    byte_weights,
    comparable_cycles,
    ranks,
    room_for,
    with_unsigned_inputs,
)
from ulna.backends.cpu.gemm.panels import in_panels
from ulna.backends.cpu.gemm.problem import GemmProblem
from ulna.backends.cpu.gemm.schedule import GemmSchedule, PackedGemm
from ulna.backends.cpu.irbuilder.function import Variable
from ulna.backends.cpu.irbuilder.memory import stack_memory
from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.backends.cpu.kernel import Job, Kernel
from ulna.backends.cpu.machine import Machine
from ulna.ir.dims import Dim
from ulna.ir.nodes import Value, constant
from ulna.ir.types import INT8, INT16, INT32, UINT8, Array
from ulna.ops.movement import reshape

# The inputs in a step, and the vectors of columns in a panel.
_DEPTH, _VECTORS = 4, 2
# Beside the sums: the weights, the inputs and a product.
_WORKING_REGISTERS = 4
_RUN_LIMIT = (2**16 - 1) // 255
_RUN_LENGTHS = (2, 3, 4, 6, 8, 12, 16)
# Larger weights than these, on average, would need extra steps all the time.
_MAX_MEAN_WEIGHT = 22
# The number of extra steps is estimated from about so many panels.
_SAMPLED_PANELS = 3


@dataclass(frozen=True)
class Int16Runs(PanelAlgorithm):
    """A tap's packed weights are its runs, each with its offsets first, and then its extra steps.

    A fourth operand, `[panel, tap, 1 + n]`, has the number of extra steps, and then where in the
    tap each one's inputs begin.
    """

    run_steps: int
    estimate: float = field(default=0, compare=False, repr=False)

    @classmethod
    def candidates(cls, problem: GemmProblem, machine: Machine) -> Iterator[Self]:
        dot, weights = machine.isa.int16_run_dot, byte_weights(problem, machine)
        if not dot or weights is None:
            return
        width, steps = _VECTORS * machine.isa.lanes(INT32), int(problem.tap_depth) // _DEPTH
        stride = math.ceil(weights.shape[1] / width / _SAMPLED_PANELS)
        chosen = weights[:1, np.arange(weights.shape[1]) // width % stride == 0]
        centred = chosen.astype(np.int16) - problem.weight_zero
        if np.abs(centred).mean() > _MAX_MEAN_WEIGHT:
            return
        sample, core = _in_steps(centred, width), machine.core

        def cost(run_steps: int) -> float:
            """A tap's time, in steps."""
            left = sample - _fitted(sample, steps, run_steps)
            extra = left.any(axis=(2, 3)).sum() / len(left)
            widenings = math.ceil(steps / run_steps) + extra + 1
            return float(steps + extra + widenings * core.run_widening_steps)

        least, run_steps = min((cost(n), n) for n in {min(n, steps) for n in _RUN_LENGTHS})
        depth = problem.taps * least * _DEPTH
        if (estimate := comparable_cycles(problem, machine, dot, _VECTORS, depth)) < math.inf:
            yield cls(dot, _VECTORS, run_steps, estimate)

    def cycles(self, problem: GemmProblem, machine: Machine) -> float:
        return self.estimate

    def unrolling(self, machine: Machine, taps: int, tap_depth: Dim, accumulators: int) -> int:
        """A run of up to so many steps is straight code."""
        return machine.core.max_straight_run_multiplies // accumulators

    def lower(self, problem: GemmProblem, machine: Machine) -> Value:
        weights, width = byte_weights(problem, machine), self.panel_width(machine.isa)
        assert weights is not None
        wanted = _in_steps(weights.astype(np.int16) - problem.weight_zero, width)
        packed, table, offsets = _pack(wanted, int(problem.tap_depth), self.run_steps)
        x, bias = with_unsigned_inputs(problem)
        by_panel = offsets.reshape(-1, problem.taps, width).sum(axis=1, dtype=INT32)
        return PackedGemm.of(problem, replace(self, estimate=0))(
            x,
            constant(packed.reshape(-1, problem.taps, *packed.shape[1:])),
            in_panels(reshape(bias, (problem.groups, -1)), 0, width) - constant(by_panel),
            constant(table.reshape(-1, problem.taps, table.shape[1])),
        )

    def job(self, fusion: Fusion, schedule: GemmSchedule, isa: Isa) -> Job:
        return _RunsKernel(fusion, schedule, isa).job()


def _in_steps(weights: Array, width: int) -> Array:
    """`[group, column, tap, input]` as `[panel * tap, step, column, input]`.

    A partial last step overlaps the one before, with zeros where it does.
    """
    groups, columns, taps, depth = weights.shape
    whole, steps = depth // _DEPTH * _DEPTH, math.ceil(depth / _DEPTH)
    padded = np.zeros((groups, math.ceil(columns / width) * width, taps, steps * _DEPTH), np.int16)
    padded[:, :columns, :, :whole] = weights[..., :whole]
    padded[:, :columns, :, steps * _DEPTH - (depth - whole) :] = weights[..., whole:]
    # A step's weights move as one word.
    words = padded.view(np.int64).reshape(-1, width, taps * steps).swapaxes(1, 2)
    return np.ascontiguousarray(words).view(np.int16).reshape(-1, steps, width, _DEPTH)


def _unsaturated(weights: Array) -> Array:
    """As much of the weights as fits in int8, and as one `vpmaddubsw` can take."""
    taken: Array = np.clip(weights, -128, 127)
    first, second = taken[..., ::2], taken[..., 1::2]
    second[...] = np.clip(first + second, -PAIR_LIMIT, PAIR_LIMIT) - first
    return taken


def _fitted(wanted: Array, steps: int, run_steps: int) -> Array:
    """As much of the weights as runs over the first `steps` steps can take."""
    taken = _unsaturated(wanted)
    taken[:, steps:] = 0
    pairs = taken.reshape(*taken.shape[:2], -1, 2)
    loads = _run_sums(np.abs(pairs[:, :steps]), run_steps)
    # The weights that come last in a run give way, so the lanes share their extra steps.
    tap, run, lane = (each[:, None] for each in np.nonzero(loads > _RUN_LIMIT))
    step = run * run_steps + np.arange(run_steps)
    crowded = pairs[tap, np.minimum(step, steps - 1), lane] * (step < steps)[..., None]
    sizes = np.abs(crowded)
    before = sizes.reshape(-1, 2 * run_steps).cumsum(axis=1).reshape(sizes.shape) - sizes
    room = np.maximum(_RUN_LIMIT - before, 0)
    at = tuple(each[step < steps] for each in np.broadcast_arrays(tap, step, lane))
    pairs[at] = np.clip(crowded, -room, room)[step < steps]
    return taken


def _run_sums(pairs: Array, run_steps: int) -> Array:
    """`[tap, step, lane, 2]` summed into `[tap, run, lane]`."""
    by_step = pairs[..., 0] + pairs[..., 1]
    sums: Array = by_step[:, ::run_steps].copy()
    for n in range(1, run_steps):
        part = by_step[:, n::run_steps]
        sums[:, : part.shape[1]] += part
    return sums


def _pack(wanted: Array, tap_depth: int, run_steps: int) -> tuple[Array, Array, Array]:
    """For each tap: `[step, column, input]`, the table of extra steps, and its offsets' sums."""
    (taps, _, width, _), steps = wanted.shape, tap_depth // _DEPTH
    taken = _fitted(wanted, steps, run_steps)
    tap, step, extras = _extra_steps(wanted - taken)
    counts, runs = np.bincount(tap, minlength=taps), math.ceil(steps / run_steps)
    room, position = room_for(int(counts.max())), ranks(tap)

    negative = np.maximum(-taken[:, :steps], 0).reshape(taps, steps, -1, 2)
    offsets = (_run_sums(negative, run_steps).astype(INT32) * 255 - 2**15).astype(INT16)
    packed = np.zeros((taps, runs + steps + room, width, _DEPTH), INT8)
    packed[:, : runs + steps : run_steps + 1] = offsets.view(INT8).reshape(taps, runs, width, -1)
    packed[:, np.arange(steps) + np.arange(steps) // run_steps + 1] = taken[:, :steps]
    packed[tap, runs + steps + position] = extras

    table = np.zeros((taps, 1 + room), INT32)
    table[:, 0], table[tap, 1 + position] = counts, np.minimum(step * _DEPTH, tap_depth - _DEPTH)
    return packed, table, offsets.sum(axis=1, dtype=INT32).reshape(taps, width, 2).sum(axis=2)


def _extra_steps(left: Array) -> tuple[Array, Array, Array]:
    """Steps that add up to `left`, ordered by tap: the tap, step and weights of each."""
    places = np.argwhere(left.reshape(*left.shape[:2], -1).any(axis=2))
    left = left[places[:, 0], places[:, 1]]
    rounds = [(places[:0], left[:0])]
    while len(left):
        rounds.append((places, taken := _unsaturated(left)))
        unfinished = (left != taken).any(axis=(1, 2))
        places, left = places[unfinished], (left - taken)[unfinished]
    places, weights = map(np.concatenate, zip(*rounds, strict=True))
    order = np.argsort(places[:, 0], kind="stable")
    return places[order, 0], places[order, 1], weights[order]


class _RunsKernel(GemmKernel):
    needs_all_registers = True

    def accumulate(self, k: Kernel, sums: Sums, tap: Tap) -> None:
        totals, lanes = [total for row in sums for total in row], self.lanes
        if 2 * len(totals) + _WORKING_REGISTERS <= self.isa.registers:
            for parts in self._runs(k, tap, len(sums[0])):
                for total, part in zip(totals, parts, strict=True):
                    total.set(self.isa.pinned(total.get() + self._widened(part)))
            return
        # The 16-bit sums take the registers, so the 32-bit ones wait on the stack.
        waiting = stack_memory(k, INT32, len(totals) * lanes).for_rereading()
        for n, total in enumerate(totals):
            waiting.put(n * lanes, total.get())
        for parts in self._runs(k, tap, len(sums[0])):
            for n, part in enumerate(parts):
                waiting.put(n * lanes, self._widened(part) + waiting.vector(n * lanes, lanes))
        for n, total in enumerate(totals):
            total.set(waiting.vector(n * lanes, lanes))

    def _runs(self, k: Kernel, tap: Tap, vectors: int) -> Iterator[Iterator[Vector]]:
        """The 16-bit sums of each run, and of each extra step."""
        length, steps = self._run_steps, int(self.op.tap_depth) // _DEPTH
        for run in k.loop(steps // length):
            self.prefetch(tap, run, length + 1)
            yield self._run(k, tap, vectors, run, length)
        if rest := steps % length:
            yield self._run(k, tap, vectors, steps // length, rest)
        (view,), regular = self.extra_operands, steps + math.ceil(steps / length)
        if view.shape[-1] > 1:
            table = k.reading(view) + view.offset((tap.panel, tap.number, 0))
            for n in k.loop(k.index(table.vector(0))):
                yield self._products(tap, vectors, regular + n, k.index(table.vector(n + 1)))

    @property
    def _run_steps(self) -> int:
        assert isinstance(self.op.algorithm, Int16Runs)
        return self.op.algorithm.run_steps

    def _run(self, k: Kernel, tap: Tap, vectors: int, run: Dim, count: int) -> Iterator[Vector]:
        """The 16-bit sums of a run that has `count` steps."""
        first, slot = run * self._run_steps, run * (self._run_steps + 1)
        offsets = [each.bits_as(INT16) for each in self._columns(tap, vectors, slot)]
        sums = [Variable(offset) for _ in tap.inputs for offset in offsets]
        for n in k.loop(count, unroll=tap.unroll):
            products = self._products(tap, vectors, slot + 1 + n, (first + n) * _DEPTH)
            for total, product in zip(sums, products, strict=True):
                total.set(self.isa.pinned(total.get() + product))
        return (total.get() for total in sums)

    def _columns(self, tap: Tap, vectors: int, slot: Dim) -> list[Vector]:
        size = self.lanes * _DEPTH
        return [tap.weights.vector(slot * self.step_size + n * size, size) for n in range(vectors)]

    def _products(self, tap: Tap, vectors: int, slot: Dim, start: Dim) -> Iterator[Vector]:
        """One step's sums of pairs, row by row."""
        columns = self._columns(tap, vectors, slot)
        for x in tap.inputs:
            inputs = x.vector(start, 1, INT32).splat(self.lanes).bits_as(UINT8)
            yield from (self.isa.multiply_byte_pairs(inputs, column) for column in columns)

    def _widened(self, sums: Vector) -> Vector:
        return self.isa.multiply_pairs(sums, sums.like(1))
