"""Class names, from the files that people keep them in."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ulna.errors import InputError

MOST_CLASSES = 1_000_000
_WHOLE = re.compile(r"(\d{1,6})(\.0+)?")
_NUMBERED = re.compile(r"(\d{1,6})(?:\s*[:,;]\s*|\s+)(\S.*)")


def read_labels(path: Path) -> list[str]:
    """A name on each line, with or without its number before it; or a CSV, TSV or JSON file.

    Blank lines stay, as empty names: only the number of classes tells whether they count.
    """
    try:
        text = path.read_text(encoding="utf-8-sig").rstrip()
    except UnicodeDecodeError:
        raise InputError(f"the label file {path} is not UTF-8 text; save it as UTF-8") from None
    try:
        names = _READERS.get(path.suffix.lower(), _from_lines)(text)
    except (ValueError, RecursionError, csv.Error) as error:
        raise InputError(f"cannot read the label file {path}: {error}") from None
    if not any(names):
        raise InputError(f"the label file {path} has no names in it")
    return [" ".join(name.split()) for name in names]


def _by_number(names: Mapping[int, str]) -> list[str]:
    if wrong := [number for number in names if not 0 <= number < MOST_CLASSES]:
        raise ValueError(f"expected class numbers below {MOST_CLASSES}, but got {wrong[0]}")
    return [names.get(number, "") for number in range(max(names, default=-1) + 1)]


def _from_lines(text: str) -> list[str]:
    lines = [line.strip() for line in text.split("\n")]
    matches = [_NUMBERED.fullmatch(line) for line in lines if line]
    numbered = {int(match[1]): match[2] for match in matches if match}
    counts_from_start = min(numbered, default=2) <= 1
    return _by_number(numbered) if counts_from_start and len(numbered) == len(matches) else lines


def _from_table(text: str) -> list[str]:
    """Where a column has the classes' numbers, rows without one are headings."""
    tables = [
        [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(text), delimiter=mark)]
        for mark in ",;\t"
    ]
    rows, column = max(
        ((rows, column) for rows in tables for column in range(max(map(len, rows), default=0))),
        key=lambda place: len(_numbered_rows(*place)),
        default=([], 0),
    )
    numbered = _numbered_rows(rows, column)
    if min(numbered, default=2) > 1:
        return [", ".join(filter(None, row)) for row in tables[0]]
    above = filter(any, rows[: rows.index(next(iter(numbered.values())))])
    names = _name_column(numbered.values(), column, [[], *above][-1])
    return _by_number({n: "".join(row[names : names + 1]) for n, row in numbered.items()})


def _numbered_rows(rows: Sequence[list[str]], column: int) -> dict[int, list[str]]:
    """Gaps may be only in the first column: any other is as likely to count each class's photos."""
    cells = ((_WHOLE.fullmatch(row[column]), row) for row in rows if len(row) > max(column, 1))
    numbered = {int(match[1]): row for match, row in cells if match}
    return numbered if column == 0 or max(numbered, default=0) <= len(numbered) else {}


def _name_column(rows: Iterable[Sequence[str]], numbers: int, headings: Sequence[str]) -> int:
    """The only other column, or the one whose heading says so, or with no headings the last."""
    filled = sorted({n for row in rows for n, cell in enumerate(row) if cell} - {numbers})
    if filled and (len(filled) == 1 or not headings):
        return filled[-1]
    for word in ("display", "name", "label"):
        if found := [n for n, x in enumerate(headings) if word in x.lower() and n in filled]:
            return found[-1]
    raise ValueError(f"expected a column with the heading 'name', among {list(headings)}")


def _from_json(text: str) -> list[str]:
    found = json.loads(text)
    match found.get("id2label", found) if isinstance(found, dict) else found:
        case list(names):
            return list(map(_json_name, names))
        case dict(numbers) if all(isinstance(number, int) for number in numbers.values()):
            return _by_number({number: name for name, number in numbers.items()})
        case dict(names) if all(map(str.isdecimal, names)):
            return _by_number({int(number): _json_name(name) for number, name in names.items()})
    raise ValueError("expected a list of names, or a mapping between numbers and names")


def _json_name(item: object) -> str:
    """Keras's ImageNet index has a WordNet identifier before each name."""
    name = item[-1] if isinstance(item, list) and item else item
    return "" if name is None else str(name)


_READERS = {".csv": _from_table, ".tsv": _from_table, ".json": _from_json}


def fit_labels(labels: Sequence[str], classes: int) -> Sequence[str] | None:
    """A name for each of `classes`, or None if these labels are not for so many.

    ImageNet's lists and models come both with and without a first class for the background.
    """
    named = [label for label in labels if label]
    for candidate in (named, labels):
        if len(candidate) == classes:
            return candidate
    if len(named) == classes + 1 and "background" in named[0].lower():
        return named[1:]
    return ["background", *named] if (len(named), classes) == (1000, 1001) else None
