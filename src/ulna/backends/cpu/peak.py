"""Measuring one core's peak rate of multiply-adds, with the instructions that the kernels use."""

from __future__ import annotations

import ctypes
import time
from functools import cache

import numpy as np

from ulna.backends.cpu import CpuBackend
from ulna.backends.cpu.irbuilder.function import Function, Variable
from ulna.backends.cpu.irbuilder.memory import Pointer
from ulna.backends.cpu.irbuilder.module import Module
from ulna.backends.cpu.isa import host
from ulna.backends.cpu.isa.registry import instruction_set
from ulna.backends.cpu.native.image import Code, link
from ulna.ir.types import as_dtype

_ROWS, _COLUMNS, _STEPS = 6, 2, 50_000


@cache
def multiply_adds_per_second(numbers: str, isa: str | None = None) -> float:
    """The peak rate for operands of the dtype `numbers`: "int8", or a float type's name."""
    target = instruction_set(CpuBackend.choose_isa(isa), host.architecture())
    of_bytes = target.saturating_dot or target.integer_dots[0]
    special = {"int8": of_bytes, "float16": target.float16_dot}
    dot = special.get(numbers) or target.float_dot(as_dtype(numbers))
    lanes, rows = target.lanes(dot.accumulator), _ROWS * target.registers // 16
    k = Function(target, "p")
    memory = Pointer(k, k.parameters[0], dot.accumulator)
    width = lanes * dot.depth
    sums = [
        [Variable(memory.vector(n * lanes, lanes)) for n in range(_COLUMNS)] for _ in range(rows)
    ]
    columns = [memory.as_type(dot.weights).vector(n * width, width) for n in range(_COLUMNS)]
    for step in k.loop(_STEPS):
        for m, row in enumerate(sums):
            inputs = memory.as_type(dot.inputs).vector((step % 2 + m) * width, width)
            for total, column in zip(row, columns, strict=True):
                total.set(dot.add(total.get(), inputs, column))
    for n, total in enumerate(total for row in sums for total in row):
        memory.put(n * lanes, total.get())
    module = Module(target)
    module.add("spin", k, exported=True)
    code = Code(link(module.object_files(), target.architecture))
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address("spin"))
    zeros = np.zeros(4096, np.uint8)

    def seconds() -> float:
        start = time.perf_counter()
        spin(zeros.ctypes.data + -zeros.ctypes.data % 64)
        return time.perf_counter() - start

    return _STEPS * rows * _COLUMNS * width / min(seconds() for _ in range(200))
