"""The script that a compiling child process runs. It ties itself to its parent before all else.

Arguments: the parent's process id, 1 to run at the lowest priority, and then the module path.
"""

import importlib
import os
import sys
from pathlib import Path


def main(parent: str, in_background: str, *path: str) -> None:
    # As `ulna.system` it would come only after the rest of Ulna, and NumPy.
    sys.path.append(str(Path(__file__).parents[2]))
    system = importlib.import_module("system").SYSTEM
    if not system.end_with_parent(int(parent)):
        return
    if int(in_background):
        system.lower_priority()
    sys.path[:] = path
    from ulna.runtime.compiling.child import serve

    serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
    # Tearing a large graph down would only keep the parent waiting.
    os._exit(0)
