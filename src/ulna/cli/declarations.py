"""Building a Click command from a function whose parameters are annotated as arguments or options.

A parameter whose type is a dataclass expands to that class's fields, so that commands can share a
group of options.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

import rich_click as click


class Argument:
    def __init__(self, *, help: str, metavar: str | None = None) -> None:
        self._help, self._metavar = help, metavar

    def declare(self, name: str, kind: type, many: bool, default: Any) -> click.Parameter:
        required = default is inspect.Parameter.empty
        usage = self._metavar or name.upper()
        return click.RichArgument(
            [name],
            type=_converter(kind),
            required=required,
            nargs=-1 if many else 1,
            metavar=(usage if required else f"[{usage}]") + "..." * many,
            help=self._help,
        )


class Option:
    """Without `flags`, the flag is the parameter's name. `panel` is its section in the help."""

    def __init__(
        self,
        *flags: str,
        help: str,
        metavar: str | None = None,
        panel: str | None = None,
        min: float | None = None,
        max: float | None = None,
    ) -> None:
        self._flags, self._bounds = flags, (min, max)
        self._shown: dict[str, Any] = {"help": help, "metavar": metavar, "panel": panel}

    def declare(self, name: str, kind: type, many: bool, default: Any) -> click.Parameter:
        word = name.replace("_", "-")
        flags = self._flags or [f"--{word}/--no-{word}" if kind is bool else f"--{word}"]
        given: dict[str, Any] = (
            {"required": True}
            if default is inspect.Parameter.empty
            else {"default": default, "show_default": bool(default)}
        )
        return click.RichOption(
            [name, *flags],
            type=_converter(kind, *self._bounds),
            is_flag=kind is bool or None,
            multiple=many,
            **given,
            **self._shown,
        )


def _converter(kind: type, low: Any = None, high: Any = None) -> Any:
    if kind is Path:
        return click.Path(path_type=Path, readable=False)
    if low is None and high is None:
        return kind
    return (click.IntRange if kind is int else click.FloatRange)(low, high)


def _declared(parameter: inspect.Parameter) -> click.Parameter:
    """The Click parameter for `Annotated[T, Argument or Option]`. `T` may be a list or optional."""
    kind, how = get_args(parameter.annotation)
    kind = get_args(kind)[0] if get_origin(kind) is UnionType else kind
    many = get_origin(kind) is list
    declared: click.Parameter = how.declare(
        parameter.name, get_args(kind)[0] if many else kind, many, parameter.default
    )
    return declared


def as_command(name: str, function: Callable[..., None]) -> click.Command:
    groups: dict[str, Any] = {}
    flat: list[inspect.Parameter] = []
    for parameter in inspect.signature(function, eval_str=True).parameters.values():
        if dataclasses.is_dataclass(kind := parameter.annotation) and isinstance(kind, type):
            groups[parameter.name] = kind
            flat += inspect.signature(kind).parameters.values()
        else:
            flat.append(parameter)

    def call(**parsed: Any) -> None:
        given = {key: list(x) or None if isinstance(x, tuple) else x for key, x in parsed.items()}
        for key, kind in groups.items():
            given[key] = kind(**{f.name: given.pop(f.name) for f in dataclasses.fields(kind)})
        function(**given)

    return click.RichCommand(
        name=name,
        callback=call,
        params=list(map(_declared, flat)),
        panels=[click.RichOptionPanel(first) for first in ("Arguments", "Options")],
        help=function.__doc__,
        no_args_is_help=any(each.default is inspect.Parameter.empty for each in flat),
    )
