"""Do what a page says, from top to bottom, in this folder: `python -m tests.manual.follow PAGE`.

Examples change the process, as `stand_in` does, so each page has its own.
"""

import io
import os
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

from tests.manual.givens import AFTER, BEFORE
from tests.manual.pages import PAGES, blocks_of, commands_in

# These install, test or benchmark. `test_references.py` checks what they name.
_NOT_RUN = re.compile(
    r"make |\.ci/|export |.*(pip install|pytest |python -m (benchmarks|devtools|tests)\b)",
)
# A cluster takes long to start, and `tests/fronts/test_clients.py` has one.
_NEEDS_A_CLUSTER = "import ray\n"


def run_ulna(arguments):
    from ulna.cli import main

    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as out:
        try:
            main(arguments)
        except SystemExit as stop:
            out.seek(0)
            return stop.code, out.read()
    raise AssertionError("the command did not exit")


def words_of(line):
    """Without fractions, units and bars, which differ between runs and models."""
    return set(re.sub(r"[\d.]+%|\d*\.\d+|\b([nµm]s|[kM]B)\b|[█-▏]", " ", line).split())


def run_command(command, shown):
    program, *arguments = shlex.split(command, comments=True)
    if program == "cd":
        os.chdir(*arguments)
        return
    if program == "ulna" and arguments[0] != "exec":
        status, printed = run_ulna(arguments)
    else:
        script = f'ulna() {{ {shlex.quote(sys.executable)} -m ulna "$@"; }}; {command}'
        done = subprocess.run(["bash", "-c", script], stdout=subprocess.PIPE, text=True)
        status, printed = done.returncode, done.stdout
    assert status == any("diverges" in line for line in shown), (command, status, printed)
    lines = list(map(words_of, printed.splitlines()))
    # Which kernels are the slowest is for the machine to say.
    for line in shown[:1] if arguments[:1] == ["profile"] else shown:
        assert any(words_of(line) <= found for found in lines), (command, line, printed)


def follow(page):
    scope = {"__name__": "__main__"}
    exec("import numpy as np, ulna\n" + BEFORE.get(page, ""), scope)
    for block in blocks_of(page):
        if block.language == "python":
            code = compile("\n" * block.line + block.text, PAGES[page], "exec")
            if _NEEDS_A_CLUSTER not in block.text:
                exec(code, scope)
        elif block.language == "c":
            Path("main.c").write_text(block.text)
        elif block.language in ("sh", "console"):
            for command, shown in commands_in(block):
                if not _NOT_RUN.match(command):
                    run_command(command, shown)
    exec(AFTER.get(page, ""), scope)


if __name__ == "__main__":
    follow(sys.argv[1])
