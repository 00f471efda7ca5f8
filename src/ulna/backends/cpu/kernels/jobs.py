"""Which generator makes a task's kernel."""

from __future__ import annotations

from ulna.backends.cpu.kernels.contraction import Contraction
from ulna.backends.cpu.kernels.depthwise import DepthwiseKernel
from ulna.backends.cpu.kernels.kernel import Job
from ulna.backends.cpu.kernels.loops import loop_job
from ulna.backends.cpu.kernels.ordered import cumulative_job, scatter_job, sort_job
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.prepare.tiled import Contract, Depthwise
from ulna.backends.cpu.schedule.steps import Task
from ulna.ops.indexing import ArgSort, Scatter
from ulna.ops.reduction import Cumulative


def job_for(task: Task, machine: Machine, by_rows: bool = False) -> Job:
    """With `by_rows`, the job's units are the indices of the result's first two axes."""
    node = task.anchor
    if node is None:
        return loop_job(task, machine, by_rows)
    op = node.op
    if isinstance(op, Contract):
        return Contraction(task, machine, by_rows).job()
    if isinstance(op, Depthwise):
        return DepthwiseKernel(task, machine).job()
    if isinstance(op, Scatter):
        return scatter_job(task, node, op)
    if isinstance(op, Cumulative):
        return cumulative_job(task, node, op)
    assert isinstance(op, ArgSort)
    return sort_job(task, node, op)
