"""The error of one model's outputs against another's, over many samples.

An output may hold numbers of very different sizes, as a detector's has boxes and scores. One
relative error would hide the loss of all the small ones, so each part is judged by itself.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ulna.arrays import dequantize, quantize
from ulna.ir.dims import product
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value
from ulna.ir.types import Array, Quantization, is_float
from ulna.ops.movement import Concat, Reshape, Transpose
from ulna.runtime.model import Model
from ulna.tools.comparison.agreement import differences

# An output is split if the root mean squares of its parts differ by this factor.
_DIFFERENT_RANGES = 3.0
_MOST_PARTS = 8
# How many samples are looked at to find the parts.
EXAMPLES = 8
# The error that quantization may cause, unless the user gives another.
DEFAULT_MAX_ERROR = 0.1


class Part(NamedTuple):
    """A whole output, or the positions from `start` to `stop` on one of its axes."""

    output: str
    axis: int | None = None
    start: int = 0
    stop: int = 0

    @property
    def name(self) -> str:
        if self.axis is None:
            return self.output
        return f"{self.output}[{':, ' * self.axis}{self.start}:{self.stop}]"

    def of(self, array: Array) -> Array:
        if self.axis is None:
            return array
        return array[(slice(None),) * self.axis + (slice(self.start, self.stop),)]


class OutputError(NamedTuple):
    """The L2 error relative to the baseline's norm, over all samples.

    For rows of scores, `top1` is the fraction whose largest is at the same place.
    """

    name: str
    error: float
    top1: float | None


def find_parts(graph: Graph, examples: Sequence[Mapping[str, Array]]) -> list[Part]:
    """The outputs, each split where the model concatenates tensors that have different ranges."""
    seams: dict[Value, dict[int, set[int]]] = {}
    for node in graph.nodes:
        if len(node.outputs) == 1:
            seams[node.output] = _seams(node, [seams.get(value, {}) for value in node.inputs])
    parts = []
    for name, value in graph.outputs.items():
        splits = [(_DIFFERENT_RANGES, [Part(name)])]
        for axis, inner in seams.get(value, {}).items():
            if isinstance(size := value.shape[axis], int) and len(inner) < _MOST_PARTS:
                ends = itertools.pairwise(sorted({0, *inner, size}))
                split = [Part(name, axis, *pair) for pair in ends]
                means = [mean_squares(part, examples)[0] for part in split]
                splits.append((math.sqrt(max(means) / (min(means) or 1e-30)), split))
        parts += max(splits, key=lambda each: each[0])[1]
    return parts


def _seams(node: Node, operands: Sequence[dict[int, set[int]]]) -> dict[int, set[int]]:
    """For each axis of the result, the positions at which concatenated tensors meet."""
    op, y = node.op, node.output
    found: dict[int, set[int]] = defaultdict(set)
    start = 0
    for x, seams in zip(node.inputs, operands, strict=True):
        for axis, places in seams.items():
            if isinstance(op, Transpose):
                found[op.order.index(axis)] |= places
            elif isinstance(op, Reshape):
                for new, size in enumerate(y.shape):
                    if size == x.shape[axis] and product(y.shape[:new]) == product(x.shape[:axis]):
                        found[new] |= places
            elif isinstance(op, Concat):
                found[axis] |= {place + start * (axis == op.axis) for place in places}
            elif op.elementwise and x.shape == y.shape:
                found[axis] |= places
        if isinstance(op, Concat) and isinstance(size := x.shape[op.axis], int):
            found[op.axis] |= {start} - {0}
            start += size
    return found


def mean_squares(part: Part, examples: Sequence[Mapping[str, Array]]) -> tuple[float, float]:
    """The sum of the squares of `part`, divided by its elements and divided by the examples."""
    arrays = [part.of(example[part.output]) for example in examples]
    total = sum(map(_squared_norm, arrays))
    return total / (sum(array.size for array in arrays) or 1), total / len(arrays)


def _squared_norm(array: Array) -> float:
    return float(np.square(np.abs(array[np.isfinite(array)], dtype=float)).sum())


def measure_errors(
    parts: Sequence[Part], pairs: Iterable[tuple[Mapping[str, Array], Mapping[str, Array]]]
) -> list[OutputError]:
    """The errors over `pairs` of actual and expected outputs. Only sums are kept."""
    sums = np.zeros((len(parts), 4))
    for actual, expected in pairs:
        for part, total in zip(parts, sums, strict=True):
            a, b = part.of(actual[part.output]), part.of(expected[part.output])
            if a.shape != b.shape:
                total[0] = math.inf
                continue
            total[:2] += np.square(differences(a, b)).sum(), _squared_norm(b)
            if b.ndim > 1 and b.size and is_float(b.dtype) and _are_scores(b.shape):
                best = (x.reshape(len(b), -1).argmax(1) for x in (a, b))
                total[2:] += np.equal(*best).sum(), len(b)
    return [
        OutputError(part.name, relative_error(error, norm), same / rows if rows else None)
        for part, (error, norm, same, rows) in zip(parts, sums.tolist(), strict=True)
    ]


def relative_error(squared_error: float, squared_norm: float) -> float:
    if not squared_error:
        return 0.0
    return math.sqrt(squared_error / squared_norm) if squared_norm else math.inf


def _are_scores(shape: Sequence[int]) -> bool:
    return sum(size > 1 for size in shape[1:]) == 1


class RealModel:
    """Runs `model` on real numbers, whatever the types of its inputs and outputs.

    The names and quantizations are those of `graph`, since some formats do not record them.
    """

    def __init__(self, model: Model, graph: Graph) -> None:
        self.model = model
        self._inputs = [value.quantization for value in graph.inputs.values()]
        self._outputs = {name: value.quantization for name, value in graph.outputs.items()}

    def stored(self, arrays: Sequence[Array]) -> list[Array]:
        return [
            quantize(array, each) if each and is_float(array.dtype) else array
            for array, each in zip(arrays, self._inputs, strict=True)
        ]

    def run(self, arrays: Sequence[Array]) -> dict[str, Array]:
        results = zip(
            self._outputs.items(), self.model.run(*self.stored(arrays)).values(), strict=True
        )
        return {name: as_real(array, quantization) for (name, quantization), array in results}


def as_real(array: Array, quantization: Quantization | None) -> Array:
    return dequantize(array, quantization) if quantization else array
