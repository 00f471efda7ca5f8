"""A module's kernels: which generator makes each, and that none is made twice."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

from ulna.backends.codegen.buffers import BufferView
from ulna.backends.codegen.kernel_key import kernel_key
from ulna.backends.codegen.statements import Fusion, PaddingFill
from ulna.backends.cpu.irbuilder.module import Module
from ulna.backends.cpu.kernel import Job, Launch
from ulna.backends.cpu.kernels.chain import chain_job
from ulna.backends.cpu.kernels.contraction import contraction_job
from ulna.backends.cpu.kernels.depthwise import DepthwiseKernel
from ulna.backends.cpu.kernels.loops import loop_job
from ulna.backends.cpu.kernels.ordered import cumulative_job, scatter_job, sort_job
from ulna.backends.cpu.kernels.padding import padding_job, pattern
from ulna.backends.cpu.kernels.winograd import input_job, output_job
from ulna.backends.cpu.lowering.tiled import Contract, Depthwise
from ulna.backends.cpu.lowering.winograd import WinogradInput, WinogradOutput
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.schedule.chains import Chain
from ulna.ir.nodes import Layer
from ulna.ops.indexing import ArgSort, Scatter
from ulna.ops.reduction import Cumulative


def job_for(fusion: Fusion, machine: Machine, by_rows: bool = False) -> Job:
    """With `by_rows`, the job's units are the indices of `rows_of(task)`."""
    node = fusion.anchor
    if node is None:
        return loop_job(fusion, machine, by_rows)
    op = node.op
    if isinstance(op, Contract):
        return contraction_job(fusion, op, machine, by_rows)
    if isinstance(op, Depthwise):
        return DepthwiseKernel(fusion, machine).job()
    if isinstance(op, WinogradInput):
        return input_job(fusion, node, op, machine, by_rows)
    if isinstance(op, WinogradOutput):
        return output_job(fusion, node, op, machine, by_rows)
    if isinstance(op, Scatter):
        return scatter_job(fusion, node, op)
    if isinstance(op, Cumulative):
        return cumulative_job(fusion, node, op)
    assert isinstance(op, ArgSort)
    return sort_job(fusion, node, op)


class Library:
    def __init__(self, module: Module, machine: Machine) -> None:
        self._module, self._machine = module, machine
        self._made: dict[Hashable, tuple[Launch, list[BufferView]]] = {}

    def launch(self, step: Fusion | PaddingFill | Chain) -> Launch:
        if isinstance(step, PaddingFill):
            return self._for_border(step)
        if isinstance(step, Chain):
            members = [self._for_task(stage.fusion, by_rows=True) for stage in step.stages]
            return chain_job(step, members).build(self._module)
        return self._for_task(step, by_rows=False)

    def _for_border(self, border: PaddingFill) -> Launch:
        key = (border.node.op, border.node.output.type, pattern(border))
        return self._shared(key, [border.view], border.node.origin, lambda: padding_job(border))

    def _for_task(self, fusion: Fusion, by_rows: bool) -> Launch:
        key, places = kernel_key(fusion)
        make = partial(job_for, fusion, self._machine, by_rows)
        return self._shared((key, by_rows), places, fusion.layers, make)

    def _shared(
        self,
        key: Hashable,
        places: list[BufferView],
        layers: tuple[Layer, ...],
        make: Callable[[], Job],
    ) -> Launch:
        if not (made := self._made.get(key)):
            launch = make().build(self._module)
            self._made[key] = launch, places
            return launch
        (job, kernel, needs), earlier = made
        now = dict(zip(earlier, places, strict=True))
        # A place that is not the step's is the kernel's own working memory.
        needs = [
            now.get(n) or replace(n.buffer).view if isinstance(n, BufferView) else n for n in needs
        ]
        return Launch(replace(job, layers=layers), kernel, needs)
