"""Running work in a child process that has a cap on its memory and on its time."""

import faulthandler
import functools
import multiprocessing
import resource
import signal
import traceback
from contextlib import contextmanager
from pathlib import Path

from ulna import limits

# What a child may add to its address space, and the less that Ulna is told that it has.
SPARE_BYTES, MEMORY_BYTES = 2 << 30, 256 << 20
# A child that uses no CPU time is killed after this many times its allowance.
_PATIENCE = 60
# Seconds past its allowance, in which native code may still come back.
_GRACE = 1


class OverTime(BaseException):
    pass


def cap_memory():
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    cap = pages * resource.getpagesize() + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    limits.MEMORY_BYTES.value = MEMORY_BYTES


@contextmanager
def allowing(seconds):
    """CPU time for what is inside, in place of whatever was left."""
    # Python code is stopped by an exception, which says where it was; native code, by a signal.
    timers = {signal.ITIMER_VIRTUAL: seconds, signal.ITIMER_PROF: seconds + _GRACE}
    left = {timer: signal.setitimer(timer, time)[0] for timer, time in timers.items()}
    try:
        yield
    finally:
        for timer, time in left.items():
            signal.setitimer(timer, time)


def _serve(work, items, seconds, pipe):
    cap_memory()
    faulthandler.disable()
    was_cut_off = False

    def over_time(number, frame):
        nonlocal was_cut_off
        was_cut_off = True
        raise OverTime

    signal.signal(signal.SIGVTALRM, over_time)
    for item in items:
        with allowing(seconds):
            answer = work(item, lambda stage: pipe.send(("stage", stage)))
        # Work that was cut off may have left a lock held, or a thread running.
        pipe.send(("last answer" if was_cut_off else "answer", answer))


def confined(work, items, seconds, died):
    """`work(item, announce)` for each item, in at most `seconds` of CPU time.

    Where the child dies, the answer is `died(signal's name, what was last announced)`.
    """
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(items):
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(work, items[done:], seconds, writer))
        child.start()
        writer.close()
        kind = stage = None
        try:
            while done < len(items) and kind != "last answer":
                if not reader.poll(_PATIENCE * seconds):
                    child.kill()
                kind, stage = reader.recv()
                if kind != "stage":
                    done += 1
                    yield stage
        except EOFError:
            child.join()
            done += 1
            code = child.exitcode
            yield died(signal.Signals(-code).name if code < 0 else f"exit status {code}", stage)
        finally:
            child.kill()
            child.join()
            reader.close()


def in_a_child(test, seconds=10):
    """Makes a test run confined, so that a runaway fails it and disturbs nothing else."""

    @functools.wraps(test)
    def run(**arguments):
        def work(item, announce):
            try:
                test(**arguments)
            except BaseException:
                return traceback.format_exc()

        (failure,) = confined(work, [None], seconds, lambda signal, stage: f"killed by {signal}")
        assert failure is None, failure

    return run
