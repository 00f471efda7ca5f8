"""Terminal output. Text is never parsed as Rich markup, and control characters are escaped."""

from __future__ import annotations

import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console, ConsoleOptions, JustifyMethod, RenderableType, RenderResult
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from ulna.tools.outputs.formatting import elide_middle, printable

if TYPE_CHECKING:
    from ulna.tools.inputs.feed import PreparedInput

# Exit statuses: a comparison or some runs failed; the command or its files are invalid.
EXIT_FAILURE, EXIT_USAGE_ERROR = 1, 2
# The width to use for a file or a pipe, so that no line wraps.
_UNBOUNDED = 10_000
_MIN_NAME_WIDTH, _MAX_NAME_WIDTH = 12, 64
_SIDES: Mapping[str, JustifyMethod] = {"<": "left", ">": "right"}
_EIGHTHS = " ▏▎▍▌▋▊▉"


def console(stderr: bool = False) -> Console:
    found = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not found.is_terminal:
        found.width = _UNBOUNDED
    return found


def styled(text: object, style: str = "") -> Text:
    return Text(printable(text), style)


def show(*parts: RenderableType, stderr: bool = False) -> None:
    printer = console(stderr)
    with printer.capture() as captured:
        shown = (styled(part) if isinstance(part, str) else part for part in parts)
        printer.print(*shown, soft_wrap=not isinstance(parts[0], Table))
    lines = "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())
    printer.file.write(lines.encode(printer.encoding, "replace").decode(printer.encoding))


def show_sections(parts: Iterable[RenderableType], stderr: bool = False) -> None:
    """Print each part after a blank line."""
    for part in parts:
        show("", stderr=stderr)
        show(part, stderr=stderr)


def show_error(error: BaseException) -> None:
    if isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}"
    else:
        message = f"out of memory: {error}" if isinstance(error, MemoryError) else str(error)
    if "input_shapes" in message:
        message += "\nOn the command line, input_shapes is --input-shape, as in NAME=1,3,224,224."
    lines = Text("\n").join(map(styled, message.split("\n")))
    show(styled("error:", "bold red"), lines, stderr=True)


def show_feed(feed: Mapping[str, PreparedInput], stderr: bool = False) -> None:
    for name, fed in feed.items():
        show(styled(f"{name}:", "bold"), styled(fed.note, "dim"), stderr=stderr)


class _ElidedName:
    """A name that is shortened in the middle to fit its column."""

    def __init__(self, text: Text) -> None:
        self._text = text

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(
            *(min(self._text.cell_len, n) for n in (_MIN_NAME_WIDTH, _MAX_NAME_WIDTH))
        )

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text(elide_middle(self._text.plain, options.max_width), self._text.style)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A table in which a heading's first character chooses how its column is laid out.

    "<" and ">" align it left and right, and never wrap it. "~" shortens its cells when the terminal
    is narrow. A column with no such prefix wraps.
    """
    found = Table(box=None, pad_edge=False, header_style="bold underline")
    for heading in headings:
        if heading[:1] in _SIDES:
            found.add_column(heading[1:], justify=_SIDES[heading[0]], no_wrap=True)
        else:
            found.add_column(_cell(heading, heading.removeprefix("~")), overflow="fold")
    for row in rows:
        found.add_row(*map(_cell, headings, row))
    return found


def _cell(heading: str, content: object) -> RenderableType:
    text = content if isinstance(content, Text) else styled(content)
    return _ElidedName(text) if heading.startswith("~") else text


def bar(fraction: float, width: int = 20, style: str = "cyan") -> Text:
    """A bar that fills `fraction` of `width` characters, padded to that width."""
    whole, part = divmod(round(min(fraction, 1) * width * 8) if fraction > 0 else 0, 8)
    is_unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    blocks = "█" * whole + _EIGHTHS[part] if is_unicode else "#" * whole
    return Text(blocks.ljust(width)[:width], style)


def show_json(item: object) -> None:
    """Print `item` on one line, so that the output of many runs is JSON Lines."""
    print(json.dumps(_plain(item), allow_nan=False), flush=True)


def _plain(item: Any) -> Any:
    """`item` in JSON's types: records become objects; NaN and the infinities become strings."""
    if hasattr(item, "_asdict"):
        return _plain(item._asdict())
    if dataclasses.is_dataclass(item):
        return _plain(vars(item))
    if isinstance(item, Mapping):
        return {key: _plain(part) for key, part in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(part) for part in item]
    if isinstance(item, float) and not math.isfinite(item):
        return json.dumps(item)
    return item if isinstance(item, str | int | float | None) else str(item)
