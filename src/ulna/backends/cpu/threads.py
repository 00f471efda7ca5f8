"""The generated code that shares a job among threads.

A job is cut into parts, and each thread has a ticket for the same stretch of them every time, so
its rows stay in its cache from layer to layer. A thread that has used up its own ticket takes from
the others', so a slow or absent core holds nothing up.
"""

from __future__ import annotations

from ulna.backends.cpu.native.layout import LINE, Context, Pool
from ulna.backends.cpu.vocabulary.function import Address, Function, Variable
from ulna.backends.cpu.vocabulary.memory import Pointer
from ulna.backends.cpu.vocabulary.module import Module, once_per_module
from ulna.backends.cpu.vocabulary.vector import Vector
from ulna.ir.dims import Dim
from ulna.ir.types import INT64, UINT8

# An idle worker looks for work this many times, about a tenth of a millisecond, before it sleeps.
_SPINS = 6000
_SPINS_IN_A_RUN = 10 * _SPINS


def _is_open(ticket: Vector) -> Vector:
    """A ticket is the next part in its low half, and the end of its parts in its high half."""
    return (ticket & 0xFFFFFFFF) < (ticket >> 32)


@once_per_module
def _help(module: Module) -> Address:
    """`help(pool, thread)` runs parts until none is left to claim."""
    k = Function(module.isa, "pi")
    pool, thread = Pointer(k, k.parameters[0], INT64), k.index(k.parameters[1])
    threads = k.index(pool.vector(Pool.THREADS), low=1)
    for turn in k.loop(threads):
        slot = (thread + turn) % threads * LINE + Pool.TICKETS
        with k.repeat() as again:
            ticket = pool.observe(slot)
            with k.when(_is_open(ticket)), k.when(pool.replace(slot, ticket, ticket + 1)):
                # The job cannot end, or change, before this part is finished.
                part = k.index(ticket & 0xFFFFFFFF)
                units, parts = (k.index(pool.vector(n), low=1) for n in (Pool.UNITS, Pool.PARTS))
                scratch = Pointer(k, pool.address_at(Pool.SCRATCH), UINT8)
                own = scratch.at(thread * k.index(pool.vector(Pool.SCRATCH_STRIDE)))
                span = (units * part // parts, units * (part + 1) // parts)
                k.call(pool.address_at(Pool.KERNEL), pool.address_at(Pool.PARAMETERS), *span, own)
                pool.update("add", Pool.FINISHED, 1)
            again.append(_is_open(ticket))
    return module.add("help", k)


def add_worker(module: Module) -> None:
    """`work(pool)` is the life of a worker thread."""
    k = Function(module.isa, "p")
    pool = Pointer(k, k.parameters[0], INT64)
    thread = k.index(pool.update("add", Pool.JOINED, 1) + 1)
    idle = Variable(k.constant(0))
    with k.repeat() as again:
        k.isa.pause(k)
        idle.set(idle.get() + 1)
        with k.when(_is_open(pool.observe(thread * LINE + Pool.TICKETS))):
            k.call(_help(module), pool.address, thread)
            idle.set(k.constant(0))
        with (
            k.when(idle.get() > _SPINS),
            k.when(pool.observe(Pool.TAKEN).equals(0) | (idle.get() > _SPINS_IN_A_RUN)),
        ):
            pool.update("add", Pool.SLEEPERS, 1)
            k.call("sem_wait", pool.at(Pool.SEMAPHORE))
            idle.set(k.constant(0))
        again.append(pool.observe(Pool.STOPPING).equals(0))
    module.add("work", k, exported=True)


def share_function(module: Module) -> Address:
    """`share(context, kernel, parameters, units, parts for each thread)` runs a job to its end."""
    k = Function(module.isa, "pppii")
    context, kernel, parameters = Pointer(k, k.parameters[0], INT64), *k.parameters[1:3]
    units, each = k.parameters[3:]
    alone = context.vector(Context.HELD_POOL).equals(0) | each.equals(0) | (units < 2)
    with k.when(alone):
        k.call(kernel, parameters, 0, units, context.address_at(Context.SCRATCH))
    k.leave_if(alone)
    pool = Pointer(k, context.address_at(Context.HELD_POOL), INT64)
    threads = k.index(pool.vector(Pool.THREADS), low=1)
    parts = k.index(units.at_most(each * k.integer(threads)))
    pool.put_address(Pool.KERNEL, kernel)
    pool.put_address(Pool.PARAMETERS, parameters)
    pool.put(Pool.UNITS, units)
    pool.put(Pool.PARTS, k.integer(parts))
    pool.put(Pool.SCRATCH, context.vector(Context.SCRATCH, 2))
    pool.put(Pool.FINISHED, k.constant(0))
    for thread in k.loop(threads):
        first, end = (k.integer((parts * n + threads - 1) // threads) for n in (thread, thread + 1))
        pool.publish(thread * LINE + Pool.TICKETS, end << 32 | first)
    wake(k, pool)
    k.call(_help(module), pool.address, 0)
    _wait(k, pool, parts)
    return module.add("share", k)


def wake(k: Function, pool: Pointer) -> None:
    with k.when(pool.observe(Pool.SLEEPERS).differs(0)):
        for _ in k.loop(k.index(pool.update("xchg", Pool.SLEEPERS, 0))):
            k.call("sem_post", pool.at(Pool.SEMAPHORE))


def _wait(k: Function, pool: Pointer, parts: Dim) -> None:
    spins = Variable(k.constant(0))
    with k.repeat() as again:
        unfinished = pool.observe(Pool.FINISHED).differs(k.integer(parts))
        with k.when(unfinished):
            k.isa.pause(k)
            spins.set(spins.get() + 1)
            # A worker that is this late may be waiting for this very core.
            with k.when(spins.get() > _SPINS // 4):
                k.call("sched_yield")
        again.append(unfinished)
