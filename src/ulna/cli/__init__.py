"""The `ulna` command. Each subcommand is a module here, with a function of the same name."""

from __future__ import annotations

import importlib
import logging
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from ulna import __version__
from ulna.cli.console import MISTAKE, show_error
from ulna.cli.parameters import flattened
from ulna.errors import UlnaError

COMMANDS = (
    "run",
    "inspect",
    "bench",
    "profile",
    "compare",
    "convert",
    "export",
    "exec",
    "execute-network",
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"ulna {__version__}")
        raise typer.Exit


def _ulna(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Run, look into and time neural networks."""


def make_app(commands: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_ulna)
    for command in commands:
        name = command.replace("-", "_")
        function = getattr(importlib.import_module(f"{__name__}.{name}"), name)
        app.command(command, no_args_is_help=True)(flattened(function))
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    logging.basicConfig(format="%(name)s: %(message)s")
    # Only the command that is asked for is imported.
    app = make_app([command for command in COMMANDS if command in arguments[:1]] or COMMANDS)
    try:
        app(arguments, prog_name="ulna")
    except (UlnaError, OSError, MemoryError) as error:
        show_error(error)
        sys.exit(MISTAKE)
