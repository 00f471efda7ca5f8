"""The generated code that calls the operating system, by the names in the module's ABI."""

from __future__ import annotations

from ulna.backends.cpu.irbuilder.function import Function
from ulna.backends.cpu.irbuilder.memory import Pointer, stack_memory
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.ir.types import INT64
from ulna.system.base import Abi


def wait_semaphore(k: Function, abi: Abi, semaphore: Pointer) -> None:
    """It may return early, as after a signal."""
    name, arguments = abi.semaphore_wait
    k.call(name, semaphore.vector(0) if abi.semaphore_is_handle else semaphore.at(0), *arguments)


def post_semaphore(k: Function, abi: Abi, semaphore: Pointer) -> None:
    name, arguments = abi.semaphore_post
    k.call(name, semaphore.vector(0) if abi.semaphore_is_handle else semaphore.at(0), *arguments)


def nanoseconds(k: Function, abi: Abi) -> Vector:
    """The time on a monotonic clock."""
    reading = stack_memory(k, INT64, 2)
    if isinstance(abi.clock, int):
        k.call("clock_gettime", abi.clock, reading.address)
        return reading.vector(0) * 10**9 + reading.vector(1)
    for word, name in enumerate(abi.clock):
        k.call(name, reading.at(word))
    ticks, frequency = reading.vector(0), reading.vector(1)
    # Multiplying first would overflow.
    return ticks / frequency * 10**9 + ticks % frequency * 10**9 / frequency
