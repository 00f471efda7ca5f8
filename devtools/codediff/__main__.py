"""Show how the LLVM IR, WGSL and packed constants that two versions of Ulna generate differ.

The status is 0 if nothing differs, and 1 if anything does or the new version fails on a case.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from devtools.codediff.cases import (
    MAIN_TARGETS,
    TARGETS,
    Case,
    built_in_models,
    cases_of,
    catalog_models,
)
from devtools.codediff.listing import FAILURE, LABEL, without_labels
from devtools.codediff.machines import MACHINES
from devtools.codediff.versions import ROOT, Version, prune
from tests.support.resources import LARGE_MODELS, SHARED


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m devtools.codediff", description=__doc__)
    add = parser.add_argument
    add("old", nargs="?", default="HEAD", help="a commit or a checkout's folder; default: HEAD")
    add("new", nargs="?", default=str(ROOT), help="the same; default: the working tree")
    add("--quick", action="store_true", help=f"built-in models only, on {', '.join(MAIN_TARGETS)}")
    add(
        "-k",
        "--only",
        action="append",
        default=[],
        metavar="GLOB",
        help="only the cases whose name, MODEL:TARGET:VARIANT, contains this; repeatable",
    )
    add(
        "--catalog",
        action="append",
        type=Path,
        metavar="FOLDER",
        help="a folder of catalog models; repeatable; default: those that the tests use",
    )
    add("--list", action="store_true", help="print the names of the cases, and stop")
    add("--lines", type=int, default=40, help="the most lines to show of each diff; 0 for all")
    add("--jobs", type=int, default=2, help="how many processes compile at once")
    add("--fresh", action="store_true", help="use no cache, and compile each version separately")
    add("--cache", type=Path, default=ROOT / "build" / "codediff", metavar="FOLDER")
    return parser.parse_args(argv)


def choose_cases(arguments: argparse.Namespace) -> list[Case]:
    models = list(built_in_models())
    if not arguments.quick:
        models += catalog_models(arguments.catalog or [SHARED / "models", LARGE_MODELS])
    return [
        case
        for model in models
        for case in cases_of(model, MAIN_TARGETS if arguments.quick else list(TARGETS))
        if any(fnmatchcase(case.name, f"*{glob}*") for glob in arguments.only or "*")
    ]


def record_missing(version: Version, cases: Sequence[Case], jobs: int) -> None:
    missing = [case for case in cases if not version.has(case)]
    batches = {name: [case for case in missing if case.machine == name] for name in MACHINES}
    with ThreadPoolExecutor(jobs) as pool:
        for done in [pool.submit(version.record, *batch) for batch in batches.items() if batch[1]]:
            done.result()


def diff_lines(old: str, new: str, scratch: Path) -> list[str]:
    """Each hunk's heading names its kernel. difflib would take minutes on texts of this size."""
    (scratch / "old.txt").write_text(old)
    (scratch / "new.txt").write_text(new)
    options = (f"--ignore-matching-lines=^{LABEL}", f"--show-function-line=^{LABEL}")
    command = ["diff", "--unified", "--speed-large-files", *options, "old.txt", "new.txt"]
    done = subprocess.run(command, cwd=scratch, stdout=subprocess.PIPE, text=True)
    return done.stdout.splitlines()[2:]


def compare(old: Version, new: Version, cases: Sequence[Case], most: int, scratch: Path) -> int:
    """Print the differences and a summary, and return the exit status."""
    compared = differing = failing = 0
    for case in cases:
        before, after = old.listing(case), new.listing(case)
        # A model with no open dimension has no shape-generic code.
        compared += bool(before or after)
        if f"\n{FAILURE}" in after:
            failing += 1
            print(f"=== {case.name} fails:", after.partition(FAILURE)[2].partition("\n")[0])
        elif before != after and without_labels(before) != without_labels(after):
            differing += 1
            lines = diff_lines(before, after, scratch)
            print(f"=== {case.name} differs", *lines[: most or None], sep="\n")
            if 0 < most < len(lines):
                print(f"... and {len(lines) - most} more lines")
    print(f"{compared} cases compared: {differing} differ, {failing} fail")
    return int(differing + failing > 0)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    if not (cases := choose_cases(arguments)):
        raise SystemExit("no case has such a name; --list shows the names")
    if arguments.list:
        print(*(case.name for case in cases), sep="\n")
        return 0
    with tempfile.TemporaryDirectory() as folder:
        scratch, versions = Path(folder), []
        for side, name in (("old", arguments.old), ("new", arguments.new)):
            cache = scratch / side if arguments.fresh else arguments.cache.resolve()
            versions.append(Version(name, scratch / side, cache))
        for version in versions:
            record_missing(version, cases, arguments.jobs)
        prune(arguments.cache)
        return compare(*versions, cases, arguments.lines, scratch)


if __name__ == "__main__":
    sys.exit(main())
