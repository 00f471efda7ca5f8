"""Kernels in which the order of elements matters: scatter, cumulative reductions and sorting."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ulna.backends.codegen.buffers import Buffer
from ulna.backends.codegen.indices import Position, unflatten
from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.irbuilder import float16
from ulna.backends.cpu.irbuilder.function import Variable
from ulna.backends.cpu.irbuilder.memory import Pointer
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.backends.cpu.kernel import Job, Kernel
from ulna.backends.cpu.kernels.arithmetic import binary
from ulna.backends.cpu.kernels.evaluator import VectorEvaluator
from ulna.backends.cpu.kernels.iteration import nested, row_vectors, work_items
from ulna.backends.cpu.kernels.summation import REDUCTION_BLOCK, BlockedSums
from ulna.backends.cpu.schedule.loop_nest import VectorIndex
from ulna.backends.cpu.schedule.loops import LoopSchedule, SortSchedule
from ulna.ir.dims import Dim
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT32, INT64, TensorType, is_half, limits
from ulna.ops.indexing import ArgSort, Scatter
from ulna.ops.movement import replaced
from ulna.ops.reduction import Cumulative, identity_of


def _operands(fusion: Fusion) -> tuple[Value, ...]:
    assert fusion.anchor
    return fusion.anchor.inputs


def scatter_job(fusion: Fusion, op: Scatter, schedule: LoopSchedule) -> Job:
    """The tensor that is updated has already been written to the result's buffer."""
    (x, updates, *indices), view = _operands(fusion), fusion.view
    indexed_end = op.axis + max(index.rank for index in indices)

    def generate(k: Kernel, _begin: Dim, _end: Dim) -> None:
        result = k.writing(view)
        for outer in nested(k, schedule.nest.outer):
            row = VectorEvaluator(k, fusion, VectorIndex(outer, 1))
            found = row.positions(
                indices, outer[op.axis : indexed_end], x.shape[op.axis :], op.wraps
            )
            for elements in row_vectors(k, schedule.nest, outer):
                index = elements.index
                offset = view.offset((*index[: op.axis], *found, *index[indexed_end:]))
                new = VectorEvaluator(k, fusion, elements).at(updates, index)
                if op.combine != "set":
                    old = float16.widen(result.load(offset, elements.mask))
                    new = float16.narrow(binary(op.combine, old, float16.widen(new)), x.dtype)
                result.store(offset, new, elements.mask)

    return Job("Scatter", fusion.layers, schedule, generate)


def cumulative_job(fusion: Fusion, op: Cumulative, schedule: LoopSchedule) -> Job:
    (x,), view, nest = _operands(fusion), fusion.view, schedule.nest
    dtype, length = FLOAT32 if is_half(x.dtype) else x.dtype, x.shape[op.axis]

    def scan(k: Kernel, elements: VectorIndex) -> None:
        total = Variable(k.constant(identity_of(op.function, dtype), dtype, elements.lanes))
        blocked = BlockedSums(k, [total], length if op.function == "add" else 0, REDUCTION_BLOCK)
        for position in blocked.loop(length):
            index = replaced(elements.index, op.axis, position)
            term = float16.widen(VectorEvaluator(k, fusion, elements).at(x, index))
            total.set(binary(op.function, total.get(), term))
            result = float16.narrow(blocked.so_far(0), x.dtype)
            k.writing(view).store(view.offset(index), result, elements.mask)

    def generate(k: Kernel, begin: Dim, end: Dim) -> None:
        for item in work_items(k, begin, end, schedule.work_items):
            for rest in nested(k, nest.outer[op.axis :]):
                for elements in row_vectors(k, nest, (*unflatten(item, x.shape[: op.axis]), *rest)):
                    scan(k, elements)

    return Job("Cumulative", fusion.layers, schedule, generate)


def sort_job(fusion: Fusion, op: ArgSort, schedule: SortSchedule) -> Job:
    """Maps each row to int64 keys that have the same order as its elements, and sorts those."""
    (x,), view = _operands(fusion), fusion.view
    rows, length = x.shape[:-1], x.shape[-1]
    # For each row, two arrays of (key, position) pairs that the merge sort alternates between.
    work = Buffer(TensorType((*rows, 2, length, 2), INT64)).view

    def generate(k: Kernel, begin: Dim, end: Dim) -> None:
        for item in work_items(k, begin, end, schedule.work_items):
            row = unflatten(item, rows)
            pairs = k.writing(work) + item * length * 4

            def key(position: Dim, row: Position = row) -> Vector:
                at = VectorIndex((*row, position), 1)
                ascending = _sort_key(VectorEvaluator(k, fusion, at).at(x, at.index))
                return ~ascending if op.descending else ascending

            if schedule.by_insertion:
                _keep_least(k, pairs, key, length, op.count)
            else:
                for position in k.loop(length):
                    pairs.put(2 * position, key(position))
                    pairs.put(2 * position + 1, k.integer(position))
                pairs += _merge_sort(k, pairs, length)
            for rank in k.loop(op.count):
                k.writing(view).put(view.offset((*row, rank)), pairs.vector(2 * rank + 1))

    return Job("Sort", fusion.layers, schedule, generate)


def _sort_key(x: Vector) -> Vector:
    x = float16.widen(x)
    if not x.is_float:
        return x.to(INT64) ^ -(2**63) if x.dtype.name == "uint64" else x.to(INT64)
    # Adding zero makes -0 equal to 0. Negative floats order backward as integers.
    signed = np.dtype(f"i{x.dtype.itemsize}")
    bits, greatest = (x + 0.0).bits_as(signed), limits(signed)[1]
    flipped: Vector = bits ^ greatest
    return flipped.where(bits < 0, bits).where(x.equals(x), greatest).to(INT64)


def _keep_least(
    k: Kernel, pairs: Pointer, key: Callable[[Dim], Vector], length: Dim, count: Dim
) -> None:
    """Top-k by insertion into a sorted list of `count`, which most of a long row never enters."""
    for position in k.loop(length):
        new, seen = key(position), k.integer(position)
        filling = seen < k.integer(count)
        with k.when(filling | (new < pairs.vector(2 * (count - 1)))):
            slot = Variable(seen.at_most(k.integer(count - 1)))
            with k.repeat() as again:
                above = k.index((slot.get() - 1).at_least(0))
                moves = (slot.get() > 0) & (new < pairs.vector(2 * above))
                pairs.put(2 * k.index(slot.get()), pairs.vector(2 * above, 2))
                slot.set(slot.get() - moves.to(INT64))
                again.append(moves)
            pairs.put(2 * k.index(slot.get()), new)
            pairs.put(2 * k.index(slot.get()) + 1, seen)


def _merge_sort(k: Kernel, pairs: Pointer, length: Dim) -> Dim:
    """A stable, branchless merge sort of the first of the two arrays at `pairs`.

    Returns the offset of the array that holds the result.
    """
    total = k.integer(length)
    width, source = Variable(k.constant(1)), Variable(k.constant(0))
    with k.repeat() as doubling:
        here, there = (pairs + k.index(half) for half in (source.get(), total * 2 - source.get()))
        start = Variable(k.constant(0))
        with k.repeat() as advancing:
            middle = (start.get() + width.get()).at_most(total)
            stop = (middle + width.get()).at_most(total)
            left, right = Variable(start.get()), Variable(middle)
            for out in k.between(k.index(start.get()), k.index(stop), None):
                a, b = (
                    here.vector(2 * k.index(side.get().at_most(total - 1)))
                    for side in (left, right)
                )
                takes_left = (left.get() < middle) & ((right.get() >= stop) | (a <= b))
                there.put(
                    2 * out, here.vector(2 * k.index(left.get().where(takes_left, right.get())), 2)
                )
                left.set(left.get() + takes_left.to(INT64))
                right.set(right.get() + (~takes_left).to(INT64))
            start.set(stop)
            advancing.append(stop < total)
        source.set(total * 2 - source.get())
        width.set(width.get() * 2)
        doubling.append(width.get() < total)
    return k.index(source.get())
