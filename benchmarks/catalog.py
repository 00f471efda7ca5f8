"""A catalog: a folder of models, with a `catalog.json` that says how to feed each."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ulna.ir.types import Array
from ulna.runtime.signature import TensorInfo
from ulna.tools.comparison.agreement import TOLERANCES, Agreement, worst_agreement
from ulna.tools.images import photo_as_input, read_photo
from ulna.tools.inputs.noise import noise
from ulna.tools.peers import OWN_ENGINES

TOKENS = (1000, 20000)


def fill_inputs(inputs: Sequence[Mapping[str, Any]], samples: Path, seed: int = 0) -> list[Array]:
    """Arrays for a catalog entry's `inputs`. The seed also chooses the photo from `samples`."""
    random = np.random.default_rng(seed)

    def make(shape: Sequence[int], dtype: np.dtype, fill: str | ArrayLike) -> Array:
        if fill == "photo":
            photos = sorted(samples.glob("*.png"))
            photo = read_photo(photos[seed % len(photos)])
            return photo_as_input(photo, TensorInfo("", tuple(shape), dtype, None))[0]
        if fill == "noise":
            return noise(shape, dtype, random)
        if fill == "tokens":
            return random.integers(*TOKENS, shape, dtype)
        return np.full(shape, fill, dtype)

    return [make(x["shape"], np.dtype(x["dtype"]), x["fill"]) for x in inputs]


def is_float_model(numbers: str) -> bool:
    return numbers.startswith("fp")


def tolerance_for(numbers: str) -> float:
    """The relative error allowed for a model whose entry has this number format, such as "int8"."""
    if "dynamic" in numbers or "QOperator" in numbers:
        return TOLERANCES["dynamic"]
    return TOLERANCES["float" if is_float_model(numbers) else "quantized"]


@dataclass
class Entry:
    path: Path
    group: str
    numbers: str
    inputs: Sequence[Mapping[str, Any]]
    samples: Path

    @cached_property
    def arrays(self) -> list[Array]:
        return fill_inputs(self.inputs, self.samples)

    @cached_property
    def _expected_outputs(self) -> tuple[list[Array], list[Array] | None]:
        engine, plain = OWN_ENGINES[self.path.suffix], None
        # LiteRT lacks reference kernels for some operators.
        with suppress(RuntimeError):
            plain = engine(self.path, plain=True).run(self.arrays)
        return engine(self.path, oracle=True).run(self.arrays), plain

    def check(self, outputs: Sequence[Array]) -> Agreement:
        """Compare the outputs of a model's first run on `arrays` with those of its own engine."""
        expected, plain = self._expected_outputs
        return worst_agreement(outputs, expected, tolerance_for(self.numbers), plain)


def read_catalog(folders: Sequence[Path], only: Sequence[str] = ()) -> list[Entry]:
    """The entries whose file or group matches a glob in `only`; with no globs, all of them.

    The group "untimed" is left out. A model's file may be in any of the folders. Photos come from
    the folder `samples` beside the one that has the `catalog.json`.
    """
    entries = []
    for listing in (folder / "catalog.json" for folder in folders):
        for item in json.loads(listing.read_text()) if listing.exists() else ():
            file, group = item["file"], item["group"]
            wanted = any(fnmatch(name, glob) for glob in only or "*" for name in (file, group))
            paths = [folder / file for folder in folders if (folder / file).exists()]
            if wanted and paths and group != "untimed":
                samples = listing.resolve().parent.parent / "samples"
                entries.append(Entry(paths[0], group, item["numbers"], item["inputs"], samples))
    return entries
