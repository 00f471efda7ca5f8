"""Summarizing a run's outputs: their first values and statistics, or the top classes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ulna.arrays import dequantize
from ulna.errors import InputError
from ulna.ir.types import Array, is_float
from ulna.runtime.model import Model
from ulna.runtime.signature import TensorInfo
from ulna.tools.labels import fit_labels

# A small output is shown whole. Of a larger one, only the first values are shown.
MAX_SHOWN_WHOLE, SHOWN_OF_LARGE = 16, 8


class RankedClass(NamedTuple):
    """One of the top classes.

    `probability` is `score` if all scores lie between 0 and 1, and otherwise their softmax. It is
    None for integer scores that have no quantization scale.
    """

    number: int
    label: str
    score: float
    probability: float | None


@dataclasses.dataclass(frozen=True)
class OutputSummary:
    """One output, dequantized. `top` has a list of classes for each item of the batch."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    first: list[Any]
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    argmax: list[int] | None = None
    top: list[list[RankedClass]] | None = None

    @property
    def has_more(self) -> bool:
        return math.prod(self.shape) > len(self.first)


def dequantized(array: Array, info: TensorInfo) -> Array:
    reals = dequantize(array, info.quantization) if info.quantization else array
    return reals.astype(np.float64) if is_float(reals.dtype) else reals


def summarize(
    model: Model, outputs: Mapping[str, Array], labels: Sequence[str] | None = None, top: int = 5
) -> list[OutputSummary]:
    """A summary of each output, with top classes for any that has one score for each label.

    It is an error if `labels` match no output. Labels from the model's metadata need not match.
    """
    names = model.metadata.get("labels", ()) if labels is None else labels
    summaries = [
        _string_summary(info.name, outputs[info.name], model.metadata["strings"])
        if info.name in model.metadata.get("string_tensors", ())
        else _summary(info, outputs[info.name], names, top)
        for info in model.outputs
    ]
    if labels is not None and not any(summary.top for summary in summaries):
        shapes = ", ".join(f"{one.name!r} is {list(one.shape)}" for one in summaries)
        raise InputError(
            f"--labels is for a classifier: expected an output with a score for each of "
            f"{sum(map(bool, labels))} labels, but {shapes}"
        )
    return summaries


def _first_values(array: Array) -> list[Any]:
    values: list[Any] = array.flat[
        : MAX_SHOWN_WHOLE if array.size <= MAX_SHOWN_WHOLE else SHOWN_OF_LARGE
    ].tolist()
    return values


def _string_summary(name: str, codes: Array, strings: Sequence[str]) -> OutputSummary:
    """A string tensor holds indices into the model's table of strings."""
    first = [strings[n] if 0 <= n < len(strings) else "?" for n in _first_values(codes)]
    return OutputSummary(name, "string", codes.shape, first)


def _summary(info: TensorInfo, array: Array, labels: Sequence[str], top: int) -> OutputSummary:
    reals = dequantized(array, info)
    summary = OutputSummary(info.name, str(array.dtype), array.shape, _first_values(reals))
    if not reals.size or reals.dtype.kind == "c":
        return summary
    with np.errstate(all="ignore"):
        return dataclasses.replace(
            summary,
            min=reals.min().item(),
            max=reals.max().item(),
            mean=float(reals.mean()),
            argmax=[int(index) for index in np.unravel_index(reals.argmax(), reals.shape)],
            top=_rankings(reals, labels, top),
        )


def _rankings(reals: Array, labels: Sequence[str], top: int) -> list[list[RankedClass]] | None:
    scores = _as_scores(reals)
    if scores is None or not (names := fit_labels(labels, scores.shape[1])):
        return None
    return [top_classes(row, names, top) for row in scores]


def _as_scores(output: Array) -> Array | None:
    """`output` reshaped to `[batch, classes]`, or None if it has more axes longer than 1."""
    classes = max(output.shape[1:] or output.shape, default=0)
    items = len(output) if output.ndim > 1 else 1
    return output.reshape(items, classes) if output.size == items * classes > 0 else None


def top_classes(scores: Array, labels: Sequence[str], count: int) -> list[RankedClass]:
    best = np.argsort(-scores.astype(np.float64), kind="stable")[:count].tolist()
    probabilities = (
        _probabilities(scores)[best].tolist() if is_float(scores.dtype) else [None] * count
    )
    return [
        RankedClass(n, labels[n], scores[n].item(), p)
        for n, p in zip(best, probabilities, strict=False)
    ]


def _probabilities(scores: Array) -> Array:
    if not (scores.min() < 0 or scores.max() > 1):
        return scores
    with np.errstate(invalid="ignore"):
        powers: Array = np.exp(scores - scores.max())
    return powers / float(powers.sum())
