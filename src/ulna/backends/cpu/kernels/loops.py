"""The general loop generator: any run of elementwise, movement, gather and reduction nodes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ulna.backends.codegen.indices import Position, unflatten
from ulna.backends.codegen.places import Place
from ulna.backends.codegen.steps import Task
from ulna.backends.cpu.kernels.expression import Expression, nested, operations, reduction_sweep
from ulna.backends.cpu.kernels.kernel import Job, Kernel, units
from ulna.backends.cpu.kernels.sweep import Sweep, best_sweep
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.prepare.tiled import typical
from ulna.ir.dims import Dim, product
from ulna.ops.reduction import Reduce

# No part of a row that a thread takes is shorter than this.
_SHORTEST_PART = 2048


def loop_job(task: Task, machine: Machine, by_rows: bool) -> Job:
    """With `by_rows`, the units are the rows of its images."""
    shape = task.value.shape
    shared = min(2, len(shape) - 1) if by_rows else 0
    cost, sweep = _choose_sweep(task, machine, shared)
    sweep = replace(sweep, may_repeat=True)
    outer, enough = sweep.outer, 1 if machine.threads == 1 else 8 * machine.threads
    parts: Dim = 1
    if not by_rows:
        # Threads share the first axes, and parts of the rows if there are too few of those.
        counts = [typical(product(outer[:n])) for n in range(len(outer) + 1)]
        shared = next((n for n, count in enumerate(counts) if count >= enough), len(outer))
        if counts[shared] < enough or typical(product(outer)) != product(outer):
            parts = max(1, min(enough // counts[shared], typical(sweep.length) // _SHORTEST_PART))
    space = (*outer[:shared], parts)

    def generate(k: Kernel, begin: Dim, end: Dim) -> None:
        for unit in units(k, begin, end, product(space)):
            *leading, part = unflatten(unit, space)
            for rest in nested(k, outer[shared:]):
                for spot in sweep.row(k, (*leading, *rest), part, parts):
                    Expression(k, task, spot).store()

    names = [node.op.name for node in task.nodes if node.op.name != "Reshape"]
    cycles = product(shape) * max(1, round(16 * cost)) // 16
    return Job(
        "Loop " + "+".join(dict.fromkeys(names or ["Copy"])),
        task.layers,
        product(space),
        cycles,
        generate,
    )


def _choose_sweep(task: Task, machine: Machine, unmerged: int) -> tuple[float, Sweep]:
    def touches(index: Position) -> Iterator[tuple[Place, Position]]:
        yield task.place, index
        yield from task.reads(task.value, index)

    shape = task.value.shape
    cost, sweep = best_sweep(machine.isa, shape, touches, operations(task), unmerged)
    for node in task.nodes:
        if isinstance(node.op, Reduce):
            # Either the lanes are different results, or they are terms of one.
            cost *= typical(product(node.inputs[0].shape[axis] for axis in node.op.axes))
            if (along := reduction_sweep(machine.isa, task, node)[0]) < cost:
                return along, Sweep(shape, len(shape), 1)
    return cost, sweep
