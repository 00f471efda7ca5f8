"""Filling the border of a padded tensor. One kernel serves every shape."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ulna.backends.codegen.statements import PaddingFill
from ulna.backends.cpu.irbuilder.function import Function
from ulna.backends.cpu.irbuilder.instructions import Address
from ulna.backends.cpu.irbuilder.memory import Pointer
from ulna.backends.cpu.irbuilder.module import Module, once_per_module
from ulna.backends.cpu.kernel import Job, Kernel
from ulna.backends.cpu.schedule.base import Schedule
from ulna.ir.dims import Dim, Shape, product
from ulna.ir.types import UINT8
from ulna.ops.movement import Pads

# Equally spaced contiguous runs of elements: (start, count, stride, length).
Strip = tuple[Dim, Dim, Dim, Dim]


def strips(shape: Shape, pads: Pads) -> Iterator[Strip]:
    """The border of a dense tensor of `shape`, in elements."""
    for axis, (before, after) in enumerate(pads):
        count, inner = product(shape[:axis]), product(shape[axis + 1 :])
        stride = shape[axis] * inner
        for start, size in ((0, before), (shape[axis] - after, after)):
            if size != 0:
                yield start * inner, count, stride, size * inner


def fill_pattern(padding: PaddingFill) -> int:
    """The padding value, repeated to fill 64 bits."""
    dtype = padding.node.output.dtype
    return int(np.full(8 // dtype.itemsize, padding.op.value, dtype).view(np.int64)[0])


def fill(k: Kernel, memory: Pointer, strip: Strip, word: Dim) -> None:
    start, count, stride, length = strip
    size = memory.dtype.itemsize
    k.call(_fill_function(k.module), memory.at(start), count, stride * size, length * size, word)


@once_per_module
def _fill_function(module: Module) -> Address:
    k = Function(module.isa, "piiii")
    start, *sizes, word = k.parameters
    count, stride, length = map(k.index, sizes)
    widest = k.isa.vector_bytes
    # Use the widest store that fits, and let the last one overlap. Lengths are whole elements, so
    # the pattern stays in phase.
    for width in sorted({1 << n for n in range(widest.bit_length())}, reverse=True):
        bytes_ = word.splat(widest // 8).bits_as(UINT8).first(width)
        fits = k.integer(length) >= width
        with k.when(fits):
            for n in k.loop(count):
                run = Pointer(k, start, UINT8) + n * stride
                for step in k.loop(length // width if width == widest else 1):
                    run.put(step * width, bytes_)
                run.put(length - width, bytes_)
        k.leave_if(fits)
    return module.add("fill", k)


def padding_job(padding: PaddingFill) -> Job:
    view, found = padding.view, list(strips(padding.view.shape, padding.op.pads))

    def generate(k: Kernel, begin: Dim, end: Dim) -> None:
        word = k.index(k.argument(fill_pattern(padding)), low=-np.inf)
        for start, *sizes in found:
            first, count, stride, length = (k.index(k.argument(n)) for n in (start, *sizes))
            fill(k, k.writing(view), (first, count, stride, length), word)

    return Job("Border", padding.node.origin, Schedule(work_items=1, cycles=0), generate)
