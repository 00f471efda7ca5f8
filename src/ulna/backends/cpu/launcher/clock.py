"""The generated code that times each kernel of a profiled run."""

from __future__ import annotations

from ulna.backends.cpu.irbuilder.function import Function
from ulna.backends.cpu.irbuilder.instructions import Address
from ulna.backends.cpu.irbuilder.memory import Pointer
from ulna.backends.cpu.irbuilder.module import Module, once_per_module
from ulna.backends.cpu.launcher.system_calls import nanoseconds
from ulna.backends.cpu.native.layout import Context, Tally
from ulna.ir.types import INT64


@once_per_module
def clock_function(module: Module) -> Address:
    """`clock(context, n, threads)` adds a launch, and the time since its last call, to a tally.

    The tallies are numbered from -1, which holds the latest reading of the clock.
    """
    k = Function(module.isa, "pii")
    times = Pointer(k, Pointer(k, k.parameters[0], INT64).address_at(Context.TIMES), INT64)
    now = nanoseconds(k, module.abi)
    tally = times + (k.index(k.parameters[1], low=-1) + 1) * len(Tally)
    tally.put(Tally.NANOSECONDS, tally.vector(Tally.NANOSECONDS) + now - times.vector(0))
    tally.put(Tally.LAUNCHES, tally.vector(Tally.LAUNCHES) + 1)
    tally.put(Tally.THREADS, k.integer(k.index(k.parameters[2])))
    times.put(0, now)
    return module.add("clock", k, runs_once=True)
