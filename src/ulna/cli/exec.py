"""`ulna exec`."""

import os
import signal
from typing import Annotated

from ulna.cli.declarations import Argument
from ulna.errors import InputError
from ulna.substitution import standing_in


def exec(
    command: Annotated[
        list[str], Argument(metavar="-- COMMAND", help="A program and its arguments.")
    ],
) -> None:
    """Run a program with Ulna in place of LiteRT, ONNX Runtime and PyArmNN."""
    # Python ignores these signals, and the program would inherit that setting.
    for name in ("SIGPIPE", "SIGXFSZ"):
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, standing_in(os.environ))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"cannot run {command[0]!r}: {reason}") from None
