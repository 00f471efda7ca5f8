"""Getting a program while the caller waits: from the cache, or by compiling it."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from ulna.files import system_text
from ulna.runtime.compiling.graphs import WORTH_COLLECTING, reclaim_memory
from ulna.runtime.compiling.jobs import Job
from ulna.runtime.compiling.progress import show_progress
from ulna.runtime.context import Context
from ulna.runtime.program import Program

if TYPE_CHECKING:
    from ulna.ir.graph import Graph

# LLVM aborts its process if an allocation fails. With less than this left under `ulimit -v` or
# `ulimit -d`, a child process takes that risk.
_SAFE_HEADROOM = 4 << 30


def obtain(job: Job, context: Context) -> Program | Graph:
    cached: Program | None = context.cache.load(job.key)
    if cached is not None:
        return cached
    context.counts.add("compilations")
    with show_progress():
        if context.is_transferable and _headroom() < _SAFE_HEADROOM:
            from ulna.runtime.compiling.child import NoChildError, compile_in_child

            with suppress(NoChildError):
                return compile_in_child(job, context, in_background=False)
        compiled = job.compile(context)
        if not isinstance(compiled, Program):
            return compiled
        is_stored = job.store(compiled, context)
        if compiled.constant_bytes >= WORTH_COLLECTING:
            # The compiler's copies of the weights go before the store's is made.
            if is_stored:
                del compiled
            reclaim_memory()
            if is_stored:
                return context.cache.load(job.key) or job.compile(context)
        return context.cache.with_shared_weights(compiled) if context.is_transferable else compiled


def _headroom() -> float:
    """The bytes that this process may yet allocate before it meets one of its resource limits."""
    if sys.platform != "linux":
        return float("inf")
    import resource

    left = [float("inf")]
    for limit, field in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        if (allowed := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            pages = system_text("/proc/self/statm").split()
            left.append(allowed - (int(pages[field]) * os.sysconf("SC_PAGE_SIZE") if pages else 0))
    return min(left)
