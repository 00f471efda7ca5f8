"""A pytest plugin that finds the tests that use anything from outside the repository.

While `ULNA_OUTSIDE_LOG` names a file, each such test's id is appended to it. That covers the tests
that ask `tests.support.resources`, and those that forget to ask: any that opens a file under the
catalog's folder or `build/`, starts a program other than this Python environment's, or looks up a
host name. `--only-logged FILE` then selects those tests, which `.ci/fresh-clone` runs with nothing
installed.
"""

import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path

# The cases of one function nearly always need the same things, so a few of them are enough.
CASES_PER_FUNCTION = 3
_LOCAL_HOSTS = (None, "localhost", "127.0.0.1", "::1")
_log = os.environ.get("ULNA_OUTSIDE_LOG")
_logged = set()


def log_outside_use():
    """Log the running test. This works in its child processes too, through their environment."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
    if _log and test and test not in _logged:
        _logged.add(test)
        with Path(_log).open("a", encoding="utf-8") as log:
            log.write(f"{test}\n")


def _audit_hook(folders):
    own_programs = Path(sys.executable).parent

    def is_outside(event, arguments):
        if event == "socket.getaddrinfo":
            return arguments[0] not in _LOCAL_HOSTS
        if event == "subprocess.Popen":
            program, command, *_ = arguments
            if Path(shutil.which(os.fsdecode(program)) or "").parent != own_programs:
                return True
            return any(str(word).startswith(folders) for word in command[1:])
        return str(arguments[0]).startswith(folders)

    def hook(event, arguments):
        is_watched = event in {"open", "os.scandir", "subprocess.Popen", "socket.getaddrinfo"}
        if is_watched and is_outside(event, arguments):
            log_outside_use()

    return hook


def pytest_addoption(parser):
    parser.addoption("--only-logged", type=Path, help="run the tests in this ULNA_OUTSIDE_LOG")


def pytest_configure():
    if _log:
        from tests.support.resources import LARGE_MODELS, ROOT, SHARED

        folders = (SHARED, SHARED.resolve(), LARGE_MODELS, ROOT / "build")
        sys.addaudithook(_audit_hook(tuple(map(str, folders))))


def pytest_collection_modifyitems(config, items):
    if not (log := config.getoption("--only-logged")):
        return
    logged, by_function = set(log.read_text(encoding="utf-8").splitlines()), defaultdict(list)
    for item in items:
        if item.nodeid in logged:
            by_function[item.nodeid.partition("[")[0]].append(item)
    chosen = {
        cases[n * (len(cases) - 1) // (CASES_PER_FUNCTION - 1)]
        for cases in by_function.values()
        for n in range(CASES_PER_FUNCTION)
    }
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]
