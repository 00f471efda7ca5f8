"""Reading class names from text, CSV and JSON files."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ulna.errors import InputError

MAX_CLASSES = 1_000_000
_WHOLE = re.compile(r"(\d{1,6})(\.0+)?")
# A number before a name, set off by punctuation or a tab ("3: cat"), or by spaces alone ("3 cat").
_PUNCTUATED = re.compile(r"(\d{1,6})(?: *[:,;\t]|[.)]\s)\s*(\S.*)")
_SPACED = re.compile(r"(\d{1,6})\s+(\S.*)")
# "1,000 yen" and "16:9" start with a number that has punctuation inside it.
_COMPOUND_NUMBER = re.compile(r"\d+[:,]\d")
# If no more than this share of the names differ, they are units, such as "euro" or "km/h".
_MIN_DISTINCT_NAMES = 0.75


def read_labels(path: Path) -> list[str]:
    """The names in a text file, one to a line and perhaps after an index, or in CSV, TSV or JSON.

    Blank lines and skipped indices give empty names. `fit_labels` decides if those are classes.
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
    if wrong := [number for number in names if not 0 <= number < MAX_CLASSES]:
        raise ValueError(f"expected class numbers below {MAX_CLASSES}, but got {wrong[0]}")
    return [names.get(number, "") for number in range(max(names, default=-1) + 1)]


def _is_numbering(numbers: Sequence[int]) -> bool:
    """Whether these are all the numbers from 0, or from 1, in any order."""
    return min(numbers, default=2) <= 1 and sorted(numbers) == [
        *range(min(numbers), min(numbers) + len(numbers))
    ]


def _are_indices(numbers: Sequence[int], names: Sequence[str], punctuated: bool) -> bool:
    """Whether the numbers before these names can only be class indices, not part of the names."""
    if min(numbers, default=2) > 1 or len(set(numbers)) < len(numbers):
        return False
    if punctuated and _is_numbering(numbers):
        return True
    # "1 star", "2 stars"; "1 euro", "10 cent", "2 euro".
    if len({name.removesuffix("s") for name in names}) <= _MIN_DISTINCT_NAMES * len(names):
        return False
    if list(numbers) == sorted(numbers):
        # COCO's list skips a few indices; "1 penny", "5 nickel", "25 quarter" would skip most.
        return len(numbers) > 1 and (punctuated or 2 * len(numbers) > numbers[-1] + 1)
    # Sorting names as text, as training tools do with folders, gives 1, 10, 2.
    return punctuated or (_is_numbering(numbers) and list(numbers) != sorted(numbers, key=str))


def _from_lines(text: str) -> list[str]:
    lines = [line.strip() for line in text.split("\n")]
    filled = [line for line in lines if line]
    for pattern in (_PUNCTUATED, _SPACED):
        matches = [match for line in filled if (match := pattern.fullmatch(line))]
        if len(matches) == len(filled):
            numbers, names = [int(match[1]) for match in matches], [match[2] for match in matches]
            is_compound = all(map(_COMPOUND_NUMBER.match, filled)) and not _is_numbering(numbers)
            if is_compound or not _are_indices(numbers, names, pattern is _PUNCTUATED):
                break
            return _by_number(dict(zip(numbers, names, strict=True)))
    return lines


def _from_table(text: str) -> list[str]:
    """Where a column has the class indices, rows without an index are headings or titles."""
    tables = [
        [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(text), delimiter=mark)]
        for mark in ",;\t"
    ]
    rows, column = max(
        ((rows, column) for rows in tables for column in range(max(map(len, rows), default=0))),
        key=lambda place: len(_indexed_rows(*place)),
        default=([], 0),
    )
    if not (indexed := _indexed_rows(rows, column)):
        return _from_lines(
            "\n".join(" ".join(", ".join(filter(None, r)).split()) for r in tables[0])
        )
    above = filter(any, rows[: rows.index(next(iter(indexed.values())))])
    names = _name_column(indexed.values(), column, [[], *above][-1])
    return _by_number({n: "".join(row[names : names + 1]) for n, row in indexed.items()})


def _indexed_rows(rows: Sequence[list[str]], column: int) -> dict[int, list[str]]:
    """The rows by their number in `column`, or nothing if that column is not the class indices."""
    cells = ((_WHOLE.fullmatch(row[column]), row) for row in rows if len(row) > max(column, 1))
    found = [(int(match[1]), row) for match, row in cells if match]
    numbers, names = [number for number, _ in found], [str(row[1:]) for _, row in found]
    # A later column with gaps is as likely to count each class's photos.
    fits = _are_indices(numbers, names, True) if column == 0 else _is_numbering(numbers)
    return dict(found) if fits else {}


def _name_column(rows: Iterable[Sequence[str]], numbers: int, headings: Sequence[str]) -> int:
    """The column of names: the only other one, the last if there are no headings, or by heading."""
    filled = sorted({n for row in rows for n, cell in enumerate(row) if cell} - {numbers})
    if filled and (len(filled) == 1 or not headings):
        return filled[-1]
    for word in ("display", "name", "label"):
        if found := [n for n, x in enumerate(headings) if word in x.lower() and n in filled]:
            return found[-1]
    raise ValueError(f"expected a column with the heading 'name', among {list(headings)}")


def _from_json(text: str) -> list[str]:
    found = json.loads(text)
    if isinstance(found, dict) and isinstance(names := found.get("id2label"), dict):
        return _by_number({int(number): _json_name(name) for number, name in names.items()})
    if isinstance(found, list):
        return list(map(_json_name, found))
    if isinstance(found, dict):
        keys = [int(key) for key in found] if all(map(str.isdecimal, found)) else []
        values = list(found.values()) if {*map(type, found.values())} == {int} else []
        # Where both sides are numbers, the indices are the side that counts from 0, or from 1.
        if values and not (_is_numbering(keys) and (0 in keys or not _is_numbering(values))):
            if not _are_indices(values, list(found), True) and not _is_numbering(values):
                raise ValueError("expected each name to have its own index, counted from 0 or 1")
            return _by_number(dict(zip(values, found, strict=True)))
        if keys:
            return _by_number(dict(zip(keys, map(_json_name, found.values()), strict=True)))
    raise ValueError("expected a list of names, or a mapping between numbers and names")


def _json_name(item: object) -> str:
    """Keras's ImageNet index has a WordNet identifier before each name."""
    name = item[-1] if isinstance(item, list) and item else item
    if isinstance(name, dict):
        raise ValueError(f"expected a name, but got {json.dumps(name):.60}")
    return "" if name is None else str(name)


_READERS = {".csv": _from_table, ".tsv": _from_table, ".json": _from_json}


def fit_labels(labels: Sequence[str], classes: int) -> Sequence[str] | None:
    """A name for each of `classes` classes, or None if the labels are for another number.

    ImageNet's lists and models come both with and without a first class for the background.
    """
    named = [label for label in labels if label]
    for candidate in (named, labels):
        if len(candidate) == classes:
            return candidate
    if len(named) == classes + 1 and "background" in named[0].lower():
        return named[1:]
    return ["background", *named] if (len(named), classes) == (1000, 1001) else None
