"""The general loop generator: any run of elementwise, movement, gather and reduction nodes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ulna.backends.codegen.buffers import BufferView
from ulna.backends.codegen.indices import Position, unflatten
from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.kernel import Job, Kernel, units
from ulna.backends.cpu.kernels.evaluator import (
    VectorEvaluator,
    nested,
    operations,
    reduction_loop_nest,
)
from ulna.backends.cpu.kernels.sweep import LoopNest, best_loop_nest
from ulna.backends.cpu.lowering.tiled import typical_size
from ulna.backends.cpu.machine import Machine
from ulna.ir.dims import Dim, product
from ulna.ops.reduction import Reduce

# No part of a row that a thread takes is shorter than this.
_SHORTEST_PART = 2048


def loop_job(fusion: Fusion, machine: Machine, by_rows: bool) -> Job:
    """With `by_rows`, the units are the rows of its images."""
    shape = fusion.value.shape
    shared = min(2, len(shape) - 1) if by_rows else 0
    cost, nest = _choose_sweep(fusion, machine, shared)
    nest = replace(nest, may_repeat=True)
    outer, enough = nest.outer, 1 if machine.threads == 1 else 8 * machine.threads
    parts: Dim = 1
    if not by_rows:
        # Threads share the first axes, and parts of the rows if there are too few of those.
        counts = [typical_size(product(outer[:n])) for n in range(len(outer) + 1)]
        shared = next((n for n, count in enumerate(counts) if count >= enough), len(outer))
        if counts[shared] < enough or typical_size(product(outer)) != product(outer):
            parts = max(
                1, min(enough // counts[shared], typical_size(nest.length) // _SHORTEST_PART)
            )
    space = (*outer[:shared], parts)

    def generate(k: Kernel, begin: Dim, end: Dim) -> None:
        for unit in units(k, begin, end, product(space)):
            *leading, part = unflatten(unit, space)
            for rest in nested(k, outer[shared:]):
                for elements in nest.row(k, (*leading, *rest), part, parts):
                    VectorEvaluator(k, fusion, elements).store()

    names = [node.op.name for node in fusion.nodes if node.op.name != "Reshape"]
    cycles = product(shape) * max(1, round(16 * cost)) // 16
    return Job(
        "Loop " + "+".join(dict.fromkeys(names or ["Copy"])),
        fusion.layers,
        product(space),
        cycles,
        generate,
    )


def _choose_sweep(fusion: Fusion, machine: Machine, unmerged: int) -> tuple[float, LoopNest]:
    def touches(index: Position) -> Iterator[tuple[BufferView, Position]]:
        yield fusion.view, index
        yield from fusion.reads(fusion.value, index)

    shape = fusion.value.shape
    cost, nest = best_loop_nest(machine.isa, shape, touches, operations(fusion), unmerged)
    for node in fusion.nodes:
        if isinstance(node.op, Reduce):
            # Either the lanes are different results, or they are terms of one.
            cost *= typical_size(product(node.inputs[0].shape[axis] for axis in node.op.axes))
            if (along := reduction_loop_nest(machine.isa, fusion, node)[0]) < cost:
                return along, LoopNest(shape, len(shape), 1)
    return cost, nest
