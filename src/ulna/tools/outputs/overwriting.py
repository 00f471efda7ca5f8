"""Keeping a command from writing its output over a file that it reads."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from ulna.errors import InputError


def refuse_overwriting(outputs: Iterable[Path | None], inputs: Iterable[object]) -> None:
    """Raise if an output is one of the inputs, under any name. Non-paths are skipped."""
    read = {_file_id(Path(path)) for path in inputs if isinstance(path, str | Path)} - {None}
    for output in outputs:
        if output and _file_id(output) in read:
            raise InputError(f"{output} is one of this command's inputs; choose another output")


def _file_id(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    # A terminal or a pipe may be both read and written.
    return (status.st_dev, status.st_ino) if path.is_file() else None
