"""The operators that an attention node becomes.

With few queries, `PartialAttention` attends to each split of the keys, and `FusedAttention` merges
those. With many, `FusedAttention` does all the work. Shape-generic code has both, and each run
chooses by its number of queries.
"""

from __future__ import annotations

from ulna.backends.codegen.buffers import Contiguity
from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.attention.operands import record_size
from ulna.backends.cpu.attention.problem import AttentionProblem, can_fuse_attention, problem_of
from ulna.backends.cpu.attention.rows import RowKernel, merge_splits
from ulna.backends.cpu.attention.schedule import (
    RowSchedule,
    TileSchedule,
    schedule_rows,
    schedule_tiles,
    uses_rows,
)
from ulna.backends.cpu.attention.tiles import TileKernel
from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.kernel import Job, Kernel
from ulna.backends.cpu.kernels.iteration import work_items
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.schedule.tiled_op import ScheduledOp
from ulna.ir import dims
from ulna.ir.dims import Dim, Expr, Shape, ceil_div
from ulna.ir.nodes import Node, Value
from ulna.ir.types import FLOAT32, TensorType


def lower_attention(node: Node, machine: Machine) -> Value | None:
    if not can_fuse_attention(node):
        return None
    problem, operands = problem_of(node), node.inputs
    if uses_rows(problem, machine) != 0:
        rows = schedule_rows(problem, machine)
        queries = dims.minimum(problem.queries, rows.max_queries)
        heads = ceil_div(problem.group, rows.heads) * rows.heads
        record = record_size(problem, machine.isa)
        shape = (problem.batch, problem.kv_heads, rows.splits, queries, heads, record)
        operands += (PartialAttention(problem, shape)(*operands),)
    return FusedAttention(problem)(*operands)


class _AttentionOp(ScheduledOp):
    problem: AttentionProblem

    def operand_contiguity(self, position: int) -> Contiguity:
        return Contiguity.ROWS

    @property
    def multiply_adds(self) -> Dim:
        """The count for a profile. It is 0 with a window, where only a run knows the keys used."""
        if self.problem.window:
            return 0
        return self.problem.scores * (self.problem.size + self.problem.value_size)


class PartialAttention(_AttentionOp):
    """The record (see `record_size`) of each query row, for each split of the keys.

    The `shape` is `[batch, KV heads, splits, queries, heads of a group, record]`.
    """

    shape: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.shape, FLOAT32)

    def schedule(self, fusion: Fusion, machine: Machine, by_rows: bool) -> RowSchedule:
        return schedule_rows(self.problem, machine)

    def job(self, fusion: Fusion, schedule: RowSchedule, isa: Isa) -> Job:
        def generate(k: Kernel, begin: Dim, end: Dim) -> None:
            kernel = RowKernel(k, fusion, self.problem, schedule)
            for item in work_items(k, begin, end, None):
                kernel.attend(item)

        is_used = dims.minimum(schedule.work_items, 1)
        return Job(
            "Attention rows", fusion.layers, schedule, generate, self.multiply_adds * is_used
        )


class FusedAttention(_AttentionOp):
    """The result. If there may be few queries, a last operand holds the `PartialAttention`."""

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.problem.shape, FLOAT32)

    def schedule(self, fusion: Fusion, machine: Machine, by_rows: bool) -> TileSchedule:
        return schedule_tiles(self.problem, machine)

    def job(self, fusion: Fusion, schedule: TileSchedule, isa: Isa) -> Job:
        problem = self.problem
        is_tiled = dims.minimum(dims.maximum(problem.queries - schedule.max_merged_queries, 0), 1)

        def merge(k: Kernel, begin: Dim, end: Dim) -> None:
            for item in work_items(k, begin, end, problem.batch):
                merge_splits(k, fusion, problem, item)

        def attend(k: Kernel, begin: Dim, end: Dim) -> None:
            kernel = TileKernel(k, fusion, problem, schedule)
            for item in work_items(k, begin, end, None):
                kernel.attend(item)

        def generate(k: Kernel, begin: Dim, end: Dim) -> None:
            for case, emit in enumerate((merge, attend)):
                if isinstance(is_tiled, Expr):
                    with k.when(k.integer(is_tiled).equals(case)):
                        emit(k, begin, end)
                elif is_tiled == case:
                    emit(k, begin, end)

        return Job("Attention", fusion.layers, schedule, generate, self.multiply_adds * is_tiled)
