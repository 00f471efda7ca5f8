"""What the algorithms that multiply bytes with `vpmaddubsw` share.

That instruction adds pairs of products in 16 bits, and saturates. So they arrange constant weights
at load time, and leave what does not fit to extra steps.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ulna.backends.cpu.gemm.operands import column_sums, recentred
from ulna.backends.cpu.gemm.problem import GemmProblem, centred_range, constant_data
from ulna.backends.cpu.gemm.tile_cost import best_tile_rows, gemm_cycles, panel_widths
from ulna.backends.cpu.irbuilder.target import Dot
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.schedule.base import typical_size
from ulna.ir.dims import product
from ulna.ir.nodes import Value
from ulna.ir.types import INT16, INT32, UINT8, Array
from ulna.ops.elementwise import cast
from ulna.ops.movement import reshape

# A 16-bit sum holds the products of weights of one sign that add up to this.
PAIR_LIMIT = 128
_MIN_TAP_DEPTH = 16


def has_byte_operands(problem: GemmProblem) -> bool:
    itemsize, span = problem.weights.dtype.itemsize, centred_range(problem.x, problem.input_zero)
    return problem.accumulator == INT32 and itemsize == 1 and span[1] - span[0] <= 255


def byte_weights(problem: GemmProblem, machine: Machine) -> Array | None:
    """The weights as `[group, column, tap, input]`, if arranging them at load time may pay."""
    if not machine.isa.saturating_dot or problem.is_depthwise or not has_byte_operands(problem):
        return None
    weights = constant_data(problem.weights)
    if weights is None or not (problem.window or product(weights.shape[:-2]) == 1):
        return None
    if int(problem.tap_depth) < _MIN_TAP_DEPTH or problem.is_memory_bound(machine.core):
        return None
    return weights.reshape(problem.groups, -1, problem.taps, int(problem.tap_depth))


def with_unsigned_inputs(problem: GemmProblem) -> tuple[Value, Value]:
    """The padded input, shifted to be unsigned, and the bias that makes up for the shift."""
    shift = -centred_range(problem.x, problem.input_zero)[0]
    centred = cast(problem.weights, INT16) - problem.weight_zero
    bias = reshape(column_sums(replace(problem, weights=centred)), [-1]) * -shift
    x = recentred(problem.x, UINT8, shift - problem.input_zero)
    return replace(problem, x=x, input_zero=shift).padded_input, bias + (problem.bias or 0)


def comparable_cycles(
    problem: GemmProblem, machine: Machine, dot: Dot, vectors: int, depth: float
) -> float:
    """The time with panels of `vectors` and this `depth`; infinite if a direct GEMM is faster."""

    def cycles(dot: Dot, vectors: int, depth: float) -> float:
        panels = int(problem.columns) / machine.isa.lanes(INT32) / vectors
        panels += machine.core.unused_columns_fraction * (math.ceil(panels) - panels)
        return panels * best_tile_rows(machine, dot, vectors, problem.rows, round(depth))[0]

    usual = machine.isa.integer_dots[0]
    usual_cycles, width = min(
        (gemm_cycles(problem, machine, usual, n), n) for n in panel_widths(problem, machine, usual)
    )
    ratio = cycles(dot, vectors, depth) / cycles(usual, width, typical_size(problem.depth))
    return ratio * usual_cycles if ratio < 1 else math.inf


def room_for(extra_steps: int) -> int:
    """Room for extra steps comes in few sizes, so that more layers share their code."""
    return (1 << extra_steps.bit_length()) - 1


def ranks(ordered: Array) -> Array:
    """For each element, how many equal ones come before it."""
    return np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
