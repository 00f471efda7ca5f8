"""`ulna selftest`."""

import sys
from typing import Annotated

from ulna.backends.cpu import CpuBackend
from ulna.cli.console import EXIT_FAILURE, show, show_json, styled
from ulna.cli.declarations import Option
from ulna.cli.parameters import AsJson
from ulna.tools.selftest import run_checks

_NAME_WIDTH = 18


def selftest(
    isa: Annotated[
        str | None, Option(metavar="NAME", help="The instruction set; by default, the best.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the cpu backend on this machine, and describe it for a report."""
    if isa is not None:
        CpuBackend.choose_isa(isa)
    results = []
    for result in run_checks(isa):
        results.append(result)
        if not as_json:
            verdict = styled("ok    ", "green") if result.passed else styled("FAILED", "bold red")
            show(verdict, f"{result.name:{_NAME_WIDTH}}", result.detail)
    failures = sum(not result.passed for result in results)
    if as_json:
        show_json({"passed": not failures, "checks": results})
    else:
        show(f"{failures} of {len(results)} checks failed." if failures else "All checks passed.")
    if failures:
        sys.exit(EXIT_FAILURE)
