"""`ulna exec`."""

import os
from typing import Annotated

from ulna.cli.declarations import Argument, Option
from ulna.errors import InputError
from ulna.runtime.settings import check_precision
from ulna.substitution import standing_in
from ulna.system import SYSTEM


def exec(
    command: Annotated[
        list[str], Argument(metavar="-- COMMAND", help="A program and its arguments.")
    ],
    precision: Annotated[
        str | None,
        Option(metavar="NAME", help="float16 or bfloat16, for models whose program names none."),
    ] = None,
) -> None:
    """Run a program with Ulna in place of LiteRT, ONNX Runtime and PyArmNN."""
    environment = standing_in(os.environ)
    if precision is not None:
        check_precision(precision, "--precision")
        environment["ULNA_PRECISION"] = precision
    try:
        SYSTEM.become(command, environment)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"cannot run {command[0]!r}: {reason}") from None
