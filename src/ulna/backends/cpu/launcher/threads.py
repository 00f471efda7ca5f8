"""The generated code that shares a kernel's work items among threads, with work stealing.

The items are cut into parts. Each thread gets a ticket for the same stretch of parts every time, so
its rows stay in its cache from layer to layer. A thread that has used up its own ticket takes parts
from the others', so a slow or absent core holds nothing up.
"""

from __future__ import annotations

from ulna.backends.cpu.irbuilder.function import Function, Variable
from ulna.backends.cpu.irbuilder.instructions import Address
from ulna.backends.cpu.irbuilder.memory import Pointer
from ulna.backends.cpu.irbuilder.module import Module, once_per_module
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.backends.cpu.launcher.system_calls import post_semaphore, wait_semaphore
from ulna.backends.cpu.native.layout import LINE, Context, Pool, Seat
from ulna.backends.cpu.schedule.base import Schedule
from ulna.backends.cpu.schedule.threads import ThreadSplit
from ulna.ir.dims import Dim
from ulna.ir.types import INT64, UINT8
from ulna.system.base import Abi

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
    threads = k.index(pool.load_acquire(Pool.SHARERS), low=1)
    for turn in k.loop(threads):
        slot = (thread + turn) % threads * LINE + Pool.SEATS + Seat.TICKET
        with k.repeat() as again:
            ticket = pool.load_acquire(slot)
            with k.when(_is_open(ticket)), k.when(pool.compare_exchange(slot, ticket, ticket + 1)):
                # The job cannot end, or change, before this part is finished.
                part = k.index(ticket & 0xFFFFFFFF)
                units, parts = (k.index(pool.vector(n), low=1) for n in (Pool.UNITS, Pool.PARTS))
                scratch = Pointer(k, pool.address_at(Pool.SCRATCH), UINT8)
                own = scratch.at(thread * k.index(pool.vector(Pool.SCRATCH_STRIDE)))
                span = (units * part // parts, units * (part + 1) // parts)
                k.call(pool.address_at(Pool.KERNEL), pool.address_at(Pool.PARAMETERS), *span, own)
                pool.fetch_add(Pool.FINISHED)
            again.append(_is_open(ticket))
    return module.add("help", k)


def add_worker(module: Module) -> Address:
    """`work(pool)` is the life of a worker thread."""
    k = Function(module.isa, "p")
    pool = Pointer(k, k.parameters[0], INT64)
    thread = k.index(pool.fetch_add(Pool.JOINED) + 1)
    seat, idle = pool + (thread * LINE + Pool.SEATS), Variable(k.constant(0))
    with k.repeat() as again:
        k.isa.pause(k)
        idle.set(idle.get() + 1)
        with k.when(_is_open(seat.load_acquire(Seat.TICKET))):
            k.call(_help(module), pool.address, thread)
            idle.set(k.constant(0))
        with (
            k.when(idle.get() > _SPINS),
            k.when(pool.load_acquire(Pool.TAKEN).equals(0) | (idle.get() > _SPINS_IN_A_RUN)),
        ):
            seat.store_release(Seat.ASLEEP, k.constant(1))
            wait_semaphore(k, module.abi, seat + Seat.SEMAPHORE)
            idle.set(k.constant(0))
        again.append(pool.load_acquire(Pool.STOPPING).equals(0))
    return module.add("work", k, exported=not module.standalone)


def share_function(module: Module) -> Address:
    """`share(context, kernel, parameters, units, threads, parts)` runs a job to its end."""
    k = Function(module.isa, "pppiii")
    context, kernel, parameters = Pointer(k, k.parameters[0], INT64), *k.parameters[1:3]
    units, threads, parts = (k.index(number, low=1) for number in k.parameters[3:])
    alone = context.vector(Context.HELD_POOL).equals(0) | (k.integer(threads) < 2)
    with k.when(alone):
        k.call(kernel, parameters, 0, units, context.address_at(Context.SCRATCH))
    k.leave_if(alone)
    pool = Pointer(k, context.address_at(Context.HELD_POOL), INT64)
    pool.put_address(Pool.KERNEL, kernel)
    pool.put_address(Pool.PARAMETERS, parameters)
    for word, number in ((Pool.UNITS, units), (Pool.PARTS, parts), (Pool.SHARERS, threads)):
        pool.put(word, k.integer(number))
    pool.put(Pool.SCRATCH, context.vector(Context.SCRATCH, 2))
    pool.put(Pool.FINISHED, k.constant(0))
    for thread in k.loop(threads):
        seat = pool + (thread * LINE + Pool.SEATS)
        first, end = (k.integer(parts * n // threads) for n in (thread, thread + 1))
        seat.store_release(Seat.TICKET, end << 32 | first)
        # A worker that is only just falling asleep is missed, and woken for the next job.
        with k.when(seat.load_acquire(Seat.ASLEEP).differs(0)):
            seat.store_release(Seat.ASLEEP, k.constant(0))
            post_semaphore(k, module.abi, seat + Seat.SEMAPHORE)
    if module.standalone:
        # The caller's own parallel-for takes the workers' place, with `help` as its task.
        with k.when(pool.vector(Pool.PARALLEL_FOR).differs(0)):
            parallel_for, own = map(pool.address_at, (Pool.PARALLEL_FOR, Pool.CALLER_CONTEXT))
            k.call(parallel_for, own, _help(module), pool.address, threads)
    k.call(_help(module), pool.address, 0)
    _wait(k, module.abi, pool, parts)
    return module.add("share", k)


def threads_and_parts(k: Function, schedule: Schedule, split: ThreadSplit) -> tuple[Vector, Vector]:
    """How many threads a launch uses, and how many parts its work items are cut into."""
    cycles, items = k.integer(schedule.cycles), k.integer(schedule.work_items)
    repaid = k.integer(schedule.cycles // split.min_thread_cycles)
    threads = repaid.at_most(items.at_most(split.threads))
    each = k.constant(split.parts_per_thread).where(cycles > split.min_stolen_cycles, 1)
    return threads, items.at_most(threads * each)


def _wait(k: Function, abi: Abi, pool: Pointer, parts: Dim) -> None:
    spins = Variable(k.constant(0))
    with k.repeat() as again:
        unfinished = pool.load_acquire(Pool.FINISHED).differs(k.integer(parts))
        with k.when(unfinished):
            k.isa.pause(k)
            spins.set(spins.get() + 1)
            # A worker that is this late may be waiting for this very core.
            with k.when(spins.get() > _SPINS // 4):
                k.call(abi.yield_core)
        again.append(unfinished)
