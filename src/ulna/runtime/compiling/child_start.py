"""The script that a compiling child process runs. It ties itself to its parent before all else.

Arguments: the parent's process id, 1 to run at the lowest priority, and then the module path.
"""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def main(parent: str, in_background: str, *path: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != int(parent):
        return
    # If memory runs out, the system is to kill this process and not the program.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if int(in_background):
        with suppress(OSError):
            os.nice(19)
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    sys.path[:] = path
    from ulna.runtime.compiling.child import serve

    serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
    # Tearing a large graph down would only keep the parent waiting.
    os._exit(0)
