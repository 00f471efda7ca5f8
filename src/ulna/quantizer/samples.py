"""The samples, kept in a temporary folder so that each pass can stream them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ulna.api import compile
from ulna.errors import InputError
from ulna.ir.dims import is_static
from ulna.ir.graph import Graph
from ulna.ir.types import Array
from ulna.runtime.model import Model
from ulna.tools.inputs.samples import Tracker

# Every fifth sample is held back from calibration, up to a limit.
_HELD_BACK_EVERY, _MOST_HELD_BACK = 5, 100


class Samples:
    """Some samples are for calibration. The others are held back, to measure the result on."""

    def __init__(self, samples: Iterable[Sequence[Array]], folder: Path, track: Tracker) -> None:
        self._folder, self._track = folder, track
        shapes: set[tuple[tuple[int, ...], ...]] = set()
        count = 0
        for count, arrays in enumerate(samples, 1):
            np.savez(self._path(count - 1), *arrays)
            if len(shapes) < 2:
                shapes.add(tuple(array.shape for array in arrays))
        if count < 2:
            raise InputError(
                f"expected samples to calibrate on and others to check with, but got {count}; "
                "about 100 are enough"
            )
        first = self.read(0)
        if all(all(map(np.array_equal, first, self.read(n))) for n in range(1, count)):
            raise InputError(f"all {count} samples are the same, so they cannot show the ranges")
        self._shapes = shapes.pop() if len(shapes) == 1 else None
        self._held_back = _evenly_spaced(
            range(count), min(count // _HELD_BACK_EVERY, _MOST_HELD_BACK) or 1
        )
        self._calibration = sorted(set(range(count)).difference(self._held_back))
        self.calibration_count, self.held_back_count = len(self._calibration), len(self._held_back)

    def _path(self, number: int) -> Path:
        return self._folder / f"{number}.npz"

    def read(self, number: int) -> list[Array]:
        with np.load(self._path(number)) as arrays:
            return [arrays[f"arr_{n}"] for n in range(len(arrays))]

    def for_calibration(self, stage: str, count: int | None = None) -> Iterator[list[Array]]:
        """All of the calibration samples, or `count` that are spread over them."""
        numbers = _evenly_spaced(
            self._calibration, min(count or self.calibration_count, self.calibration_count)
        )
        return map(self.read, self._track(stage, numbers))

    def held_back(self, stage: str) -> Iterator[list[Array]]:
        return map(self.read, self._track(stage, self._held_back))

    def compile(self, graph: Graph) -> Model:
        """Code for `graph` that is specialized if all samples have one shape, and is not cached."""
        shapes = zip(graph.inputs.items(), self._shapes or (), strict=False)
        fixed = {name: shape for (name, value), shape in shapes if not is_static(value.shape)}
        graph = dataclasses.replace(graph, tensors={})
        return compile(graph, input_shapes=fixed, specialize=False, cache_dir=False)


def _evenly_spaced(numbers: Sequence[int], count: int) -> list[int]:
    return [numbers[(2 * n + 1) * len(numbers) // (2 * count)] for n in range(count)]
