"""The operating system. This is the only part of Ulna that asks which one it is running on.

    base            `System`: what Ulna needs of one, and what it does on one that it does not know
    linux           one subclass for each system that the cpu backend runs on
    macos
    windows
    posix           what Linux and macOS have in common
    shared_memory   Linux's System V segments, in which processes share weights
    page_protection Linux's record of the pages that were written to
    write_tracking  which spans of memory may have changed, by that record

The package imports nothing else of Ulna's, and its own modules by relative names. So a child
process can import it alone, as `system`, and be tied to its parent before it does anything slow.
"""

import os
import sys

from .base import System

SYSTEM: System
if sys.platform == "linux":
    from .linux import Linux

    SYSTEM = Linux()
elif sys.platform == "darwin":
    from .macos import MacOs

    SYSTEM = MacOs()
elif sys.platform == "win32":
    from .windows import Windows

    SYSTEM = Windows()
elif os.name == "posix":
    from .posix import Posix

    SYSTEM = Posix()
else:
    SYSTEM = System()

memory_headroom = SYSTEM.memory_headroom
python_interpreter = SYSTEM.python_interpreter
usable_cores = SYSTEM.usable_cores
usable_memory = SYSTEM.usable_memory
