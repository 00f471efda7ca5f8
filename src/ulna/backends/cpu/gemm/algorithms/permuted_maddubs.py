"""Exact 8-bit products with `vpmaddubsw`, on x86 CPUs that have no VNNI.

That instruction adds pairs of products in 16 bits, and saturates unless their weights offset each
other. So each lane shuffles every window of 16 inputs into an order of its own, in which they do.
`permutation_search` finds those orders at load time. Weights that still do not fit are left to
extra steps on the same window.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.gemm.algorithm import PanelAlgorithm
from ulna.backends.cpu.gemm.interleaving import interleaved_order
from ulna.backends.cpu.gemm.kernel import GemmKernel, Sums, Tap
from ulna.backends.cpu.gemm.maddubs import (
    byte_weights,
    comparable_cycles,
    ranks,
    room_for,
    with_unsigned_inputs,
)
from ulna.backends.cpu.gemm.panels import in_panels
from ulna.backends.cpu.gemm.permutation_search import (
    COLUMNS,
    WINDOW,
    PermutedSteps,
    arrange,
    extra_steps,
)
from ulna.backends.cpu.gemm.problem import GemmProblem
from ulna.backends.cpu.gemm.schedule import GemmSchedule, PackedGemm
from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.irbuilder.vector import concat
from ulna.backends.cpu.kernel import Job, Kernel
from ulna.backends.cpu.machine import Machine
from ulna.ir.dims import Dim
from ulna.ir.nodes import Value, constant
from ulna.ir.types import INT32, UINT8, Array
from ulna.ops.indexing import take
from ulna.ops.movement import reshape

# The number of extra steps is estimated from about so many windows.
_SAMPLED_WINDOWS = 64


class _Windows(NamedTuple):
    """A layer's weights as `[panel * tap, window, lane, input, column]`.

    `starts` says where each window begins in a tap. The last overlaps the one before, and has only
    `rest` new inputs.
    """

    weights: Array
    starts: Array
    rest: int


@dataclass(frozen=True)
class PermutedMaddubs(PanelAlgorithm):
    """In each step of the packed weights, a vector of byte permutations precedes the weights.

    The regular steps take a tap's whole windows in turn. A fourth operand, `[panel, tap, 1 + n]`,
    has the number of extra steps, and then where in the tap each one's window begins.
    """

    # What `candidates` worked out, for `cycles` and `lower`.
    estimate: float = field(default=0, compare=False, repr=False)
    windows: _Windows | None = field(default=None, compare=False, repr=False)

    @classmethod
    def candidates(cls, problem: GemmProblem, machine: Machine) -> Iterator[Self]:
        isa, weights = machine.isa, byte_weights(problem, machine)
        if weights is None:
            return
        centred = weights[:, _column_order(int(problem.columns), isa)].astype(np.int16)
        centred -= problem.weight_zero
        windows = _in_windows(problem, centred, isa.lanes(INT32))
        every = windows.weights.reshape(-1, *windows.weights.shape[2:])
        sample = every[:: len(every) // _SAMPLED_WINDOWS | 1]
        for dot in isa.permuted_dots:
            steps = math.ceil(int(problem.tap_depth) / dot.depth)
            depth = problem.taps * (steps + extra_steps(sample, dot.depth) * len(windows.starts))
            estimate = comparable_cycles(problem, machine, dot, COLUMNS, depth * dot.depth)
            if estimate < math.inf:
                yield cls(dot, COLUMNS, estimate, windows)

    def cycles(self, problem: GemmProblem, machine: Machine) -> float:
        return self.estimate

    def unrolling(self, machine: Machine, taps: int, tap_depth: Dim, accumulators: int) -> int:
        return 1

    def lower(self, problem: GemmProblem, machine: Machine) -> Value:
        assert self.windows
        x, bias = with_unsigned_inputs(problem)
        order = constant(_column_order(int(problem.columns), machine.isa))
        packed, extra = _pack(self.windows, self.dot.depth, int(problem.tap_depth))
        return PackedGemm.of(problem, replace(self, windows=None))(
            x,
            constant(packed.reshape(-1, problem.taps, *packed.shape[1:])),
            in_panels(
                take(reshape(bias, (problem.groups, -1)), order, 1),
                0,
                self.panel_width(machine.isa),
            ),
            constant(extra.reshape(-1, problem.taps, extra.shape[1])),
        )

    def job(self, fusion: Fusion, schedule: GemmSchedule, isa: Isa) -> Job:
        return _PermutedKernel(fusion, schedule, isa).job()


def _column_order(columns: int, isa: Isa) -> Array:
    """Whole panels are in the order that a pack to 16 bits undoes, which saves a permutation."""
    order, in_panel = np.arange(columns), interleaved_order(isa, isa.integer_dots[-1])
    whole = order[: columns - columns % len(in_panel)].reshape(-1, len(in_panel))
    whole[:] = whole[:, in_panel]
    return order


def _in_windows(problem: GemmProblem, weights: Array, lanes: int) -> _Windows:
    depth, columns, width = int(problem.tap_depth), int(problem.columns), COLUMNS * lanes
    count = math.ceil(depth / WINDOW)
    rest = depth - (count - 1) * WINDOW
    shape = (problem.groups, math.ceil(columns / width) * width, problem.taps, count * WINDOW)
    padded = np.zeros(shape, np.int16)
    padded[:, :columns, :, : depth - rest] = weights[..., : depth - rest]
    padded[:, :columns, :, -rest:] = weights[..., -rest:]
    padded = padded.reshape(-1, COLUMNS, lanes, problem.taps, count, WINDOW)
    windows = np.stack([padded[:, n].transpose(0, 2, 3, 1, 4) for n in range(COLUMNS)], -1)
    starts = np.minimum(np.arange(count) * WINDOW, depth - WINDOW)
    return _Windows(windows.reshape(-1, *windows.shape[2:]), starts, rest)


def _pack(windows: _Windows, depth: int, tap_depth: int) -> tuple[Array, Array]:
    """For each tap: `[step, permutation and weights, depth]`, and the table of extra steps."""
    taps, count, lanes = windows.weights.shape[:3]
    per_window, whole = WINDOW // depth, tap_depth // WINDOW
    steps = _arranged(windows, depth)
    order = _regular_first(steps.windows, count, whole, per_window)
    tap, window = np.divmod(steps.windows[order], count)
    position, extra = ranks(tap), np.bincount(tap) - whole * per_window
    room = whole * per_window + room_for(int(extra.max()))
    starts = np.zeros((taps, room), np.int32)
    starts[tap, position] = windows.starts[window]
    table = np.column_stack([extra.astype(np.int32), starts[:, whole * per_window :]])
    packed = np.zeros((taps, room, 1 + COLUMNS, depth // 4, lanes, 2), np.int16)
    for n, part in enumerate((steps.permutations, *np.moveaxis(steps.weights, -1, 0))):
        # An instruction takes two neighbouring slots from each half of a lane's slots.
        pairs = np.ascontiguousarray(part).view(np.int16).reshape(len(order), lanes, 2, -1)
        packed[tap, position, n] = pairs.transpose(0, 3, 1, 2)[order]
    return packed.view(np.int8).reshape(taps, room, (1 + COLUMNS) * lanes, depth), table


def _arranged(windows: _Windows, depth: int) -> PermutedSteps:
    """The steps of all windows. A last window with few new inputs takes fewer than the others."""
    taps, count = windows.weights.shape[:2]
    numbers, parts = np.arange(taps * count).reshape(taps, count), []
    cut = count - (windows.rest <= WINDOW - depth)
    for chosen, inputs in ((slice(cut), WINDOW), (slice(cut, None), windows.rest)):
        if (weights := windows.weights[:, chosen]).size:
            steps = arrange(weights.reshape(-1, *weights.shape[2:]), depth, inputs)
            parts.append(steps._replace(windows=numbers[:, chosen].ravel()[steps.windows]))
    return PermutedSteps(*map(np.concatenate, zip(*parts, strict=True)))


def _regular_first(windows: Array, count: int, whole: int, per_window: int) -> Array:
    """An order of the steps, given each one's window, that puts a tap's regular steps first.

    A tap has `count` windows. The regular steps are the first `per_window` of each `whole` one.
    """
    by_window = np.argsort(windows, kind="stable")
    is_extra = windows % count >= whole
    is_extra[by_window] |= ranks(windows[by_window]) >= per_window
    return np.lexsort((windows, is_extra, windows // count))


class _PermutedKernel(GemmKernel):
    def column_order(self, columns: int) -> Sequence[int]:
        return tuple(_column_order(columns, self.isa).tolist())

    def accumulate(self, k: Kernel, sums: Sums, tap: Tap) -> None:
        (view,), per_window = self.extra_operands, WINDOW // self.op.dot.depth
        regular = self.op.tap_depth // WINDOW * per_window
        for step in k.loop(regular):
            self.prefetch(tap, step, 1)
            self._step(sums, tap, step, step // per_window * WINDOW)
        if view.shape[-1] > 1:
            table = k.reading(view) + view.offset((tap.panel, tap.number, 0))
            for n in k.loop(k.index(table.vector(0))):
                self._step(sums, tap, regular + n, k.index(table.vector(n + 1)))

    def _step(self, sums: Sums, tap: Tap, step: Dim, start: Dim) -> None:
        dot, size = self.op.dot, self.isa.vector_bytes
        # A step has so many registers of permutations, and as many for each vector of columns.
        each = self.lanes * dot.depth // size
        count = each * (1 + len(sums[0]))
        # Those that the free registers cannot hold are loaded again for each row.
        free = self.isa.registers - len(sums) * len(sums[0]) - 2 * each - 1
        held = tap.weights + step * self.step_size
        sources = [held.for_rereading() if count - n > free else held for n in range(count)]
        for row, x in zip(sums, tap.inputs, strict=True):
            window = x.vector(start, WINDOW)
            loads = (source.vector(n * size, size) for n, source in enumerate(sources))
            permutations = (next(loads).bits_as(UINT8) for _ in range(each))
            inputs = concat([self.isa.shuffle_bytes(window, order) for order in permutations])
            for total in row:
                column = concat([next(loads) for _ in range(each)])
                total.set(dot.add(total.get(), inputs, column))
