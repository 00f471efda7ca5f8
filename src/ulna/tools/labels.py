"""Class names, and the best classes of a classifier's scores."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ulna.errors import InputError
from ulna.ir.types import Array

_NUMBERED = re.compile(r"(\d{1,6})(?:\s*[:,;]\s*|\s+)(\S.*)")


class Ranked(NamedTuple):
    """`probability` is `score` if all scores lie between 0 and 1, and else their softmax."""

    number: int
    label: str
    score: float
    probability: float


def read_labels(path: Path) -> list[str]:
    """A name on each line, with or without its number before it; or a CSV or JSON file.

    Blank lines stay, as empty names: only the number of classes tells whether they count.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"the label file {path} is not UTF-8 text; save it as UTF-8") from None
    if path.suffix.lower() == ".json":
        return _from_json(text, path)
    lines = [" ".join(line.split()) for line in text.rstrip().split("\n")]
    if path.suffix.lower() == ".csv":
        lines = _from_csv(lines, path)
    matches = [_NUMBERED.fullmatch(line) for line in lines if line]
    numbered = {int(match[1]): match[2] for match in matches if match}
    counts_from_start = min(numbered, default=2) <= 1
    return _by_number(numbered) if counts_from_start and len(numbered) == len(matches) else lines


def _by_number(names: dict[int, str]) -> list[str]:
    return [names.get(number, "") for number in range(max(names) + 1)]


def _from_csv(lines: Sequence[str], path: Path) -> list[str]:
    """Where rows are numbered, the name is in the last column, and other rows are headings."""
    try:
        rows = [[cell.strip() for cell in row if cell.strip()] for row in csv.reader(lines)]
    except csv.Error as error:
        raise InputError(f"the label file {path} is not CSV: {error}") from None
    numbered = [f"{row[0]} {row[-1]}" for row in rows if len(row) > 1 and row[0].isdecimal()]
    return numbered or [", ".join(row) for row in rows]


def _from_json(text: str, path: Path) -> list[str]:
    try:
        found: Any = json.loads(text)
        if isinstance(found, list):
            return [str(name) for name in found]
        names = found.get("id2label", found)
        return _by_number({int(number): str(name) for number, name in names.items()})
    except (ValueError, AttributeError) as error:
        raise InputError(
            f"expected {path} to hold a list of names, or a mapping from numbers to names: {error}"
        ) from None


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


def as_scores(output: Array) -> Array | None:
    """`output` as `[items, classes]`, if it can be that."""
    classes = max(output.shape[1:] or output.shape, default=0)
    items = len(output) if output.ndim > 1 else 1
    return output.reshape(items, classes) if output.size == items * classes > 0 else None


def top_classes(scores: Array, labels: Sequence[str], count: int) -> list[Ranked]:
    probabilities = scores = scores.astype(np.float64)
    if scores.min() < 0 or scores.max() > 1:
        with np.errstate(invalid="ignore"):
            powers = np.exp(scores - scores.max())
        probabilities = powers / powers.sum()
    best = np.argsort(-scores, kind="stable")[:count].tolist()
    return [Ranked(n, labels[n], scores[n].item(), probabilities[n].item()) for n in best]
