"""Formatting names, types and quantities for display."""

from __future__ import annotations

from collections.abc import Sequence


def printable(text: object) -> str:
    """`text` with control characters escaped, so that a terminal or viewer cannot act on them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def elide_middle(text: str, length: int) -> str:
    """`text` cut to `length` in the middle, since exported names tend to differ at either end."""
    if len(text) <= length:
        return text
    return f"{text[: length // 2]}…{text[len(text) - (length - 1) // 2 :]}"


def format_type(dtype: object, shape: Sequence[object]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def _with_unit(number: float, units: Sequence[str]) -> str:
    """Three significant digits. `number` is in `units[0]`; each unit is 1,000 of the one before."""
    power = sum(abs(number) >= 999.5 * 1000**n for n in range(len(units) - 1))
    scaled = number / 1000**power
    whole = abs(scaled) >= 99.95 or (power == 0 and isinstance(number, int))
    return f"{scaled:{'.0f' if whole else '#.3g'}} {units[power]}".rstrip()


def format_seconds(seconds: float) -> str:
    return _with_unit(seconds * 1e9, ("ns", "µs", "ms", "s"))


def format_bytes(count: float) -> str:
    return _with_unit(count, ("B", "kB", "MB", "GB"))


def format_count(count: float) -> str:
    return _with_unit(count, ("", "k", "M", "G", "T"))


def pluralize(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
