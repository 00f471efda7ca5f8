"""Which kernels are shared among threads, and in how many parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ulna.backends.choices import Stage
from ulna.backends.cpu.kernel import Job
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.schedule.base import Schedule, typical_size
from ulna.ir.dims import Expr, bounds


@dataclass(frozen=True)
class ThreadSplit:
    """A kernel's sizes may be known only at run time, so this holds the rule and not its result.

    The kernel gets a thread for each `min_thread_cycles` of its estimate, up to `threads`. If the
    estimate is over `min_stolen_cycles`, each thread's share is cut into `parts_per_thread`, so
    that a faster core can steal some.
    """

    threads: int
    min_thread_cycles: int
    min_stolen_cycles: int
    parts_per_thread: int


def split_among_threads(
    jobs: Sequence[Job], machine: Machine, has_loops: bool
) -> tuple[int, list[ThreadSplit | None]]:
    """The threads that a run uses, and each kernel's split; None if it stays on the caller's."""
    schedules = [job.schedule for job in jobs]
    splits = [_split(schedule, machine) for schedule in schedules]
    parallel_cycles = sum(
        typical_size(schedule.cycles)
        for schedule, split in zip(schedules, splits, strict=True)
        if split
    )
    # A run whose length is unknown may always turn out long enough.
    is_unknown = has_loops or any(isinstance(schedule.cycles, Expr) for schedule in schedules)
    least = 1 if is_unknown else machine.core.min_threaded_run_cycles
    if machine.threads > 1 and parallel_cycles >= least:
        pairs = zip(jobs, splits, strict=True)
        return machine.threads, [_tuned(job, split, machine) for job, split in pairs]
    return 1, [None] * len(schedules)


def _tuned(job: Job, split: ThreadSplit | None, machine: Machine) -> ThreadSplit | None:
    def candidates() -> dict[str, ThreadSplit | None]:
        core = machine.core
        if split is None:
            return {"all threads": ThreadSplit(machine.threads, 1, core.min_stolen_cycles, 1)}
        parts = 2 * core.max_parts_per_thread
        return {
            "no stealing": replace(split, parts_per_thread=1),
            "more stealing": replace(split, min_stolen_cycles=0, parts_per_thread=parts),
            "one thread": None,
        }

    if machine.choices is None or job.schedule.work_items == 1:
        return split
    subject = ("threads", job.name, [layer.index for layer in job.layers], job.schedule.work_items)
    return machine.for_layers(job.layers).choose(Stage.THREADS, subject, split, candidates)


def _split(schedule: Schedule, machine: Machine) -> ThreadSplit | None:
    core, threads = machine.core, machine.threads
    if schedule.work_items == 1 or bounds(schedule.cycles)[1] < 2 * core.min_thread_cycles:
        return None
    parts: float = core.max_parts_per_thread
    if schedule.overlap:
        share = typical_size(schedule.work_items) / threads
        parts = min(parts, share / (core.min_part_over_overlap * schedule.overlap))
    stolen = core.min_stolen_cycles * threads
    return ThreadSplit(threads, core.min_thread_cycles, stolen, max(int(parts), 1))
