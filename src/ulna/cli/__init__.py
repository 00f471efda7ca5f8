"""The `ulna` command. Each subcommand is a module here, with a function of the same name."""

from __future__ import annotations

import atexit
import gc
import importlib
import io
import logging
import sys
from collections.abc import Sequence

import rich_click as click

from ulna import __version__
from ulna.cli.declarations import as_command
from ulna.errors import UlnaError
from ulna.system import SYSTEM

COMMANDS = (
    "run",
    "chat",
    "inspect",
    "bench",
    "profile",
    "compare",
    "convert",
    "quantize",
    "tune",
    "calibrate",
    "compile",
    "export",
    "exec",
    "execute-network",
    "selftest",
)


def make_group(commands: Sequence[str] = COMMANDS) -> click.Group:
    group = click.RichGroup(
        help="Run, inspect and time neural networks.",
        panels=[click.RichCommandPanel("Commands", commands=list(commands))],
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    click.version_option(__version__, message="ulna %(version)s", help="Show the version.")(group)
    for command in commands:
        name = command.replace("-", "_")
        function = getattr(importlib.import_module(f"{__name__}.{name}"), name)
        group.add_command(as_command(command, function))
    return group


def _set_up_process() -> None:
    SYSTEM.prepare_terminal()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # Garbage collection would only waste time on the imported modules, and at exit.
    gc.freeze()
    gc.set_threshold(5000)
    atexit.register(gc.freeze)


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
        _set_up_process()
    logging.basicConfig(format="%(name)s: %(message)s")
    # To start quickly, import only the command that is being run.
    group = make_group([command for command in COMMANDS if command in arguments[:1]] or COMMANDS)
    try:
        group(arguments, prog_name="ulna")
    except (UlnaError, OSError, MemoryError) as error:
        from ulna.cli.console import EXIT_USAGE_ERROR, show_error

        show_error(error)
        sys.exit(EXIT_USAGE_ERROR)
