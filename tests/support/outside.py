"""A pytest plugin that finds the tests that use anything from outside the repository.

While `ULNA_OUTSIDE_LOG` names a file, each such test is logged there with what it needs. That
covers the tests that ask `tests.support.resources`, and those that forget to ask: any that opens a
file under the catalog's folder or `build/`, starts a program other than this Python environment's,
or looks up a host name. `--only-logged=FILE` then selects those tests, which `.ci/fresh-clone` runs
with nothing installed.
"""

import json
import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path

# Of the cases of one function that need the same thing, a few evenly spaced ones are enough.
CASES_PER_NEED = 3
_LOCAL_HOSTS = (None, "localhost", "127.0.0.1", "::1")
_log = os.environ.get("ULNA_OUTSIDE_LOG")
_logged = set()


def log_outside_use(need):
    """Log the running test. This works in its child processes too, through their environment."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
    if _log and test and (line := json.dumps([test, need])) not in _logged:
        _logged.add(line)
        with Path(_log).open("a") as log:
            log.write(f"{line}\n")


def _audit_hook(folders):
    own_programs = Path(sys.executable).parent

    def need_of(event, arguments):
        if event == "socket.getaddrinfo":
            return "the network" if arguments[0] not in _LOCAL_HOSTS else None
        paths = arguments[:1]
        if event == "subprocess.Popen":
            program, paths = Path(os.fsdecode(arguments[0])), arguments[1]
            if Path(shutil.which(program) or "").parent != own_programs:
                return program.name
        return "a file" if any(str(path).startswith(folders) for path in paths) else None

    def hook(event, arguments):
        is_watched = event in {"open", "os.scandir", "subprocess.Popen", "socket.getaddrinfo"}
        if is_watched and (need := need_of(event, arguments)):
            log_outside_use(need)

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
    needs, alike = defaultdict(set), defaultdict(list)
    for test, need in map(json.loads, log.read_text().splitlines()):
        needs[test].add(need)
    for item in items:
        for need in needs[item.nodeid]:
            alike[item.nodeid.partition("[")[0], need].append(item)
    chosen = {
        cases[n * (len(cases) - 1) // (CASES_PER_NEED - 1)]
        for cases in alike.values()
        for n in range(CASES_PER_NEED)
    }
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]
