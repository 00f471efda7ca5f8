"""The table of output errors that `quantize` and `compare` share."""

from collections.abc import Sequence

from rich.table import Table

from ulna.cli.console import styled, table
from ulna.tools.comparison.output_error import OutputError


def error_table(errors: Sequence[OutputError], allowed: float | None) -> Table:
    rows = (
        [
            part.name,
            styled(f"{part.error:.2g}", "red" * (allowed is not None and part.error > allowed)),
            "" if allowed is None else f"{allowed:g}",
            "" if part.top1 is None else f"{part.top1:.0%}",
        ]
        for part in errors
    )
    return table(["~output", ">error", ">allowed", ">same top-1"], rows)
